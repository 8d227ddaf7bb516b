"""Applies stored patches to the objects of this process."""

import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import cast

from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.state.user.baseline import Baseline, Entry
from rllib_restore_fix.state.user.changes import Patch
from rllib_restore_fix.state.user.code_state import is_definition, write_code_fields
from rllib_restore_fix.state.user.fields import STATE, Fields, is_same_value, write_fields, write_state
from rllib_restore_fix.state.user.graph import READ_ONLY_FIELDS, REDUCED, Node, Owner, read_node_fields
from rllib_restore_fix.state.user.kinds import Kind, get_kind, get_type_kind
from rllib_restore_fix.state.user.roots import FROZEN_PARAMETERS, Registry, write_root_extras
from rllib_restore_fix.state.user.stored_graph import Unresolved

Selector = Callable[[Owner], bool]
"""Returns whether the state under an attribute of a root is restored."""


class Patcher:
    """Changes the objects of one process, and collects what could not be restored."""

    def __init__(self, registry: Registry, baseline: Baseline) -> None:
        self.registry, self.baseline = registry, baseline
        self.failures: dict[Owner, str] = {}
        self._resolved_containers: dict[int, object] = {}

    def reset_objects(self, is_selected: Selector, patches: Iterable[Patch]) -> None:
        """Undo the changes since construction that `patches` do not overwrite, as a rollback requires."""
        patches_by_id = {id(patch.target): patch for patch in patches}
        patched_owners = {patch.owner for patch in patches_by_id.values()}
        patched_owners |= {Owner(patch.owner.root, name) for patch in patches_by_id.values() for name in patch.values}
        for key, entry in self.baseline.entries.items():
            patch = patches_by_id.get(key) or Patch(entry.owner, entry.value, {})
            if entry.kind is Kind.PICKLED:
                if entry.digest and entry.owner not in patched_owners and is_selected(entry.owner):
                    self._require_unchanged(entry)
            elif entry.fields or entry.kind is Kind.OBJECT:
                try:
                    self._reset_object(entry, {*patch.values, *patch.kept}, is_selected)
                except Exception as error:
                    self.failures[entry.owner] = str(error) if type(error) is ValueError else describe_error(error)

    def apply_patches(self, patches: list[Patch], is_selected: Selector) -> None:
        """Apply the selected part of `patches`. New objects are always completed, as others may refer to them."""
        for patch in sorted(patches, key=self._get_phase, reverse=True)[::-1]:
            if isinstance(patch.target, Unresolved):
                if is_selected(patch.owner) and patch.values:
                    self.failures[patch.owner] = f"the current code does not build {patch.target.description}"
                continue
            try:
                self._apply_patch(patch, is_selected)
            except Exception as error:
                self.failures[patch.owner] = describe_error(error)

    def _get_phase(self, patch: Patch) -> int:
        """Return when to apply `patch`. Within a phase, an object comes before the one through which it was found."""
        if REDUCED in patch.values:
            return 3  # An iterator's position is clipped to the current length of its sequence.
        if STATE in patch.values:
            return 2  # `restore_checkpoint_state` may read the objects in the state.
        return int(isinstance(patch.target, dict | set))  # A key's hash may depend on its attributes.

    def _apply_patch(self, patch: Patch, is_selected: Selector) -> None:
        entry, node = self.baseline.entries.get(id(patch.target)), self._make_node(patch.target, patch.owner)
        if entry is None and node.root is None and node.kind is not Kind.CODE:
            if REDUCED in patch.values:
                patch.target.__setstate__(patch.values[REDUCED])  # type: ignore[attr-defined]
            else:
                write_fields(patch.target, self._drop_unresolved(node, patch.values, is_selected), {})
            return
        values = {name: value for name, value in patch.values.items() if is_selected(node.get_field_owner(name))}
        values = self._drop_unresolved(node, values, is_selected)
        if entry:
            entry.restored_fields |= values.keys()
        if node.kind is Kind.STATEFUL:
            if values:
                write_state(patch.target, values[STATE])
            return
        deleted = [name for name in patch.deleted if is_selected(node.get_field_owner(name))]
        has_protocol_state, protocol_state = STATE in values, values.pop(STATE, None)
        self._write_fields(node, values, deleted)
        if has_protocol_state:
            patch.target.restore_checkpoint_state(protocol_state)  # type: ignore[attr-defined]

    def _drop_unresolved(self, node: Node, values: Fields, is_selected: Selector) -> Fields:
        resolved = {}
        for name, value in values.items():
            unresolved = self._find_unresolved(value)
            if unresolved is None:
                resolved[name] = value
            elif is_selected(owner := node.get_field_owner(name)):
                self.failures[owner] = f"the current code does not build {unresolved.description}"
        return resolved

    def _find_unresolved(self, value: object) -> Unresolved | None:
        """Search nested containers. One that many objects share is searched only once."""
        pending, visited = [value], dict[int, object]()
        while pending:
            item = pending.pop()
            if type(item) is Unresolved:
                return item
            is_known = id(item) in visited or id(item) in self._resolved_containers or id(item) in self.baseline.entries
            if issubclass(type(item), dict | list | tuple | deque) and not is_known:
                visited[id(item)] = item
                children = [*item, *item.values()] if isinstance(item, dict) else list(cast("Iterable[object]", item))
                if any(get_type_kind(cls) is not Kind.ATOM for cls in set(map(type, children))):
                    pending += children
        self._resolved_containers |= visited
        return None

    def _reset_object(self, entry: Entry, overwritten: set[str], is_selected: Selector) -> None:
        node = self._make_node(entry.value, entry.owner)
        if node.root is None and node.kind is not Kind.CODE and not is_selected(node.owner):
            return
        read_node_fields(node, self.baseline.code, is_constructed=True)
        ignored = {*overwritten, *node.undeclared_fields, *READ_ONLY_FIELDS}
        names = [name for name in entry.fields | node.fields if name not in ignored]
        names = [name for name in names if is_selected(node.get_field_owner(name))]
        values = {
            name: entry.fields[name]
            for name in names
            if name in entry.fields
            and not (name in node.fields and is_same_value(entry.fields[name], node.fields[name]))
            and not is_definition(entry.fields[name] if node.kind is Kind.CODE else None)
        }
        added = [
            name
            for name in names
            if name not in entry.fields
            and get_kind(node.fields[name]) is not Kind.RESOURCE
            and not (node.kind is Kind.CODE and is_definition(node.fields[name]))
        ]
        self._write_fields(node, values, added)

    def _require_unchanged(self, entry: Entry) -> None:
        if not entry.has_same_pickle(self.baseline.code):
            self.failures[entry.owner] = "it has changed since the save, and its initial value was not kept"

    def _make_node(self, value: object, owner: Owner) -> Node:
        root = self.registry.roots.get(self.registry.names_by_id.get(id(value), ""))
        return Node(value, Kind.OBJECT if root else get_kind(value), owner, root)

    def _write_fields(self, node: Node, values: Fields, deleted: list[str]) -> None:
        if node.kind is Kind.CODE:
            write_code_fields(cast("type | types.FunctionType", node.value), values, deleted)
            return
        if not values and not deleted:
            return
        read_node_fields(node, self.baseline.code, is_constructed=True)
        extras = {FROZEN_PARAMETERS, *READ_ONLY_FIELDS, *(node.root.included if node.root else ())}
        current = {name: value for name, value in node.fields.items() if name not in extras}
        fields = {
            name: value for name, value in (current | values).items() if name not in extras and name not in deleted
        }
        write_fields(node.value, fields, current)
        if node.root:
            write_root_extras(node.root, values)

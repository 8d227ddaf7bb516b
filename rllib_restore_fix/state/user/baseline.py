"""The object graph of a process as it was right after construction."""

import contextlib
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash

from rllib_restore_fix.state.user.data_frames import FrameSnapshot, snapshot_frame
from rllib_restore_fix.state.user.fields import ITEMS, LAYOUT, ArrayContent, Fields, iter_references, read_state
from rllib_restore_fix.state.user.graph import (
    READ_ONLY_FIELDS,
    CodeIndex,
    Node,
    Owner,
    get_variable_name,
    walk_graph,
)
from rllib_restore_fix.state.user.kinds import Kind, get_type_kind
from rllib_restore_fix.state.user.origins import is_custom
from rllib_restore_fix.state.user.reducers import PickleDigest, compute_pickle_digest
from rllib_restore_fix.state.user.roots import Registry

# Arrays up to this size are copied, so that a rollback can undo a change made after the save.
_MAX_COPIED_BYTES = 1 << 20
_MAX_PREVIEW_LENGTH = 60


@dataclass(slots=True, eq=False)
class Entry:
    """One object as it was constructed. Holding the object keeps its id from being reused."""

    value: object
    kind: Kind
    owner: Owner
    fields: Fields
    digest: PickleDigest | None = None
    frame: FrameSnapshot | None = None
    restored_fields: frozenset[str] = frozenset()
    """Always saved, because their constructed values may come from a checkpoint rather than from the code."""

    def has_same_pickle(self, code: CodeIndex) -> bool:
        """Return whether a `PICKLED` or undeclared `STATEFUL` object is unchanged."""
        with contextlib.suppress(Exception):  # Comparing `attrs` raises if they contain arrays.
            if self.frame is not None and not code.can_bypass_copy_on_write and self.frame.is_current(self.value):
                return True
        return self.digest is not None and _compute_digest(self.value, self.kind) == self.digest


class Step(NamedTuple):
    """How to reach a constructed object: by name, or from its parent."""

    parent_id: int | None
    name: str
    """The field of the parent, or the name of a root, class or function."""
    position: int = 0
    """Among the objects that the field refers to."""


@dataclass
class Baseline:
    """Gives each constructed object a path that identifies its counterpart in another process."""

    code: CodeIndex = field(default_factory=CodeIndex)
    entries: dict[int, Entry] = field(default_factory=dict)
    definitions: dict[str, object] = field(default_factory=dict)
    """The user's classes and functions, by name."""
    steps: dict[int, Step] = field(default_factory=dict)
    constants: dict[Owner, object] = field(default_factory=dict)
    """A comparable preview of the constructed value of each attribute."""
    layer_classes: dict[str, str] = field(default_factory=dict)
    """The class name of each environment layer, by root name."""
    _indexed_roots: dict[int, str] = field(default_factory=dict)

    def add_objects(self, registry: Registry, is_new: Callable[[Owner], bool]) -> None:
        """Treat the current state under each owner that `is_new` selects as constructed."""
        nodes = []
        for root_name, root in registry.roots.items():
            if root.is_environment and is_new(Owner(root_name)):
                self.layer_classes[root_name] = type(root.value).__name__
        for key, node in walk_graph(registry, self.code, lambda value: True).items():
            if node.root and key in self.entries:
                node.fields = {name: value for name, value in node.fields.items() if is_new(node.get_field_owner(name))}
                node.fields = {
                    name: value for name, value in node.fields.items() if name not in self.entries[key].fields
                }
                nodes.append(node)
            elif key not in self.entries and is_new(node.owner):
                nodes.append(node)
        self._add_nodes(nodes, registry)

    def is_constructed(self, value: object) -> bool:
        """Return whether `value` has a path. Call `update_paths` first."""
        return id(value) in self.steps

    def update_paths(self, registry: Registry) -> None:
        """Compute the paths from the current roots, and release the objects of roots that were replaced."""
        roots = {key: name for key, name in registry.names_by_id.items() if name in registry.roots}
        if roots == self._indexed_roots:
            return
        steps = {key: Step(None, name) for key, name in roots.items() if key in self.entries}
        steps |= {id(definition): Step(None, name) for name, definition in self.definitions.items()}
        pending = deque(steps)
        while pending:
            entry = self.entries[pending.popleft()]
            for name, field_value in entry.fields.items():
                if name == ITEMS and isinstance(entry.value, set):
                    continue  # The order of a set of objects differs between processes.
                for position, value in enumerate(iter_references(field_value)):
                    if id(value) in self.entries and id(value) not in steps:
                        steps[id(value)] = Step(id(entry.value), name, position)
                        pending.append(id(value))
        self.entries = {key: self.entries[key] for key in steps}
        self.steps, self._indexed_roots = steps, roots

    def _add_nodes(self, nodes: Iterable[Node], registry: Registry) -> None:
        digests: dict[Owner, int] = defaultdict(int)
        previews: dict[Owner, object] = {}
        for node in nodes:
            if node.kind is Kind.ITERATOR:
                continue
            fields = {name: _freeze_value(value) for name, value in node.fields.items()}
            entry = self.entries.setdefault(id(node.value), Entry(node.value, node.kind, node.owner, {}))
            entry.fields |= fields
            if node.kind is Kind.PICKLED or (node.kind is Kind.STATEFUL and node.is_undeclared):
                entry.digest, entry.frame = _compute_digest(node.value, node.kind), snapshot_frame(node.value)
            if node.kind is Kind.CODE and node.fields:
                self._add_definition(node.value)
            if node.kind is Kind.PICKLED and entry.digest and not self._is_process_specific(node.owner.label):
                digests[node.owner] += _hash_value(entry.digest.arrays)
            for name, value in fields.items():
                owner = node.get_field_owner(name)
                if not self._is_comparable(node, name, owner, registry):
                    continue
                with contextlib.suppress(Exception):  # `repr` raises for an int of more than 4,300 digits.
                    digests[owner] += _hash_value((name, _describe_value(value)))
                    if owner.label == name and _is_short_atom(value):
                        previews[owner] = value
        self.constants |= {owner: previews.get(owner, f"#{digest % 16**8:08x}") for owner, digest in digests.items()}
        self._indexed_roots = {}
        self.update_paths(registry)

    def _add_definition(self, definition: object) -> None:
        # A class that was pickled by value has lost its qualified name.
        stem = definition.__qualname__ if isinstance(definition, types.FunctionType) else definition.__name__  # type: ignore[attr-defined]
        name, count = stem, 1
        while name in self.definitions:
            count += 1
            name = f"{stem} #{count}"
        self.definitions[name] = definition

    def _is_process_specific(self, field_name: str) -> bool:
        return get_variable_name(field_name) in self.code.attributes.process_specific

    def _is_comparable(self, node: Node, name: str, owner: Owner, registry: Registry) -> bool:
        """Return whether a different constructed value of this field is worth reporting."""
        if name in (*READ_ONLY_FIELDS, LAYOUT) or any(map(self._is_process_specific, (name, owner.label))):
            return False
        if " " in owner.label:
            # A script's globals include its command line, which differs between a start and a resume.
            is_direct = node.kind is Kind.CODE or any(parent.kind is Kind.CODE for parent, _ in node.parents)
            return is_direct and type(node.fields[name]) in (int, float, ArrayContent)
        return node.root is not None or any(map(is_custom, type(registry.roots[owner.root].value).__mro__))


def _compute_digest(value: object, kind: Kind) -> PickleDigest | None:
    try:
        return compute_pickle_digest(read_state(value) if kind is Kind.STATEFUL else value)
    except Exception:
        return None


def _freeze_value(value: object) -> object:
    if type(value) is ArrayContent and value.array is not None:
        return ArrayContent(value.array.copy() if value.array.nbytes <= _MAX_COPIED_BYTES else None, value.digest)
    return value


def _is_short_atom(value: object) -> bool:
    return (
        type(value) in (type(None), bool, int, float, str) and value == value and len(str(value)) <= _MAX_PREVIEW_LENGTH
    )


def _describe_value(value: object) -> object:
    """Return data that is equal in any two processes that constructed the same value."""
    if type(value) in weakref.ProxyTypes:
        return None
    if isinstance(value, ArrayContent):
        return value.digest
    if isinstance(value, tuple | frozenset):
        classes = set(map(type, value))
        if classes == {str} or isinstance(value, frozenset):
            return sorted(map(repr, value))  # Their order often comes from a set.
        return value if classes <= {int, float, bool} else [_describe_value(item) for item in value]
    is_described = get_type_kind(type(value)) is Kind.ATOM and not isinstance(value, types.ModuleType)
    return (value.item() if isinstance(value, np.generic) else value) if is_described else type(value).__name__


def _hash_value(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode(errors="replace"))

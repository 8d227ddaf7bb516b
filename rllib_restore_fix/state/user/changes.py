"""Compares the current object graph with the baseline."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.state.user.baseline import Baseline, Entry
from rllib_restore_fix.state.user.code_state import is_definition
from rllib_restore_fix.state.user.fields import (
    ITEMS,
    LAYOUT,
    STATE,
    ArrayContent,
    Fields,
    is_same_value,
    iter_references,
    read_state,
)
from rllib_restore_fix.state.user.graph import READ_ONLY_FIELDS, REDUCED, Node, Owner, get_variable_name, walk_graph
from rllib_restore_fix.state.user.kinds import Kind, get_kind
from rllib_restore_fix.state.user.origins import is_custom
from rllib_restore_fix.state.user.reducers import can_pickle, can_recreate
from rllib_restore_fix.state.user.roots import Registry, get_declaration

# Unchanged data above this size is never stored. A restore reports it if construction does not reproduce it.
MAX_UNCHANGED_BYTES = 32 << 20
_CONNECTION_NAME = re.compile(
    r"(.*_)?(port|pid|fd|fileno|handle|client|sock(et)?|conn(ect(ion|ed))?|addr(ess)?|host|ur[il]|endpoint|session"
    r"|proc(ess)?|server|label|id|uid)s?(_.*)?",
    re.IGNORECASE,
)


class Patch(NamedTuple):
    """The difference between an object and its constructed state. All fields are in it if the object is new."""

    owner: Owner
    target: object
    values: Fields
    deleted: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    """Fields whose values cannot be saved, and which a restore leaves alone."""


class Finding(NamedTuple):
    """State under a root that no patch contains."""

    kind: Kind | None
    """OPAQUE, EXTERNAL, or RESOURCE for one that `reset` opens. None for an undeclared attribute that changed."""
    label: str
    description: str
    is_replayable: bool = True
    """False for an iterator that outlasts episodes, whose position a replay of the open episode cannot reach."""


@dataclass
class Changes:
    """What a save must store for one process."""

    registry: Registry
    baseline: Baseline
    nodes: dict[int, Node]
    constructed_ids: set[int] = field(default_factory=set)
    """The objects that a restore finds by their paths."""
    blank_ids: set[int] = field(default_factory=set)
    """The new objects that a restore creates empty and then patches."""
    patches: list[Patch] = field(default_factory=list)
    findings: dict[str, list[Finding]] = field(default_factory=lambda: defaultdict(list))
    """By root name."""


@functools.lru_cache(maxsize=4096)
def is_connection_name(field_name: str) -> bool:
    """Return whether an attribute or dict item may identify a connection. It is never restored beside one."""
    return bool(_CONNECTION_NAME.fullmatch(get_variable_name(field_name).strip("[]")))


def find_changes(registry: Registry, baseline: Baseline) -> Changes:
    """Walk the objects of `registry`, and return how they differ from `baseline`. Nothing is modified."""
    baseline.update_paths(registry)
    changes = Changes(registry, baseline, walk_graph(registry, baseline.code, baseline.is_constructed))
    changes.constructed_ids = changes.nodes.keys() & baseline.steps.keys()
    _discard_changed_pickles(changes)
    compare_objects(changes)
    return changes


def compare_objects(changes: Changes) -> None:
    """Compute the patches and findings of `changes` from its nodes, replacing any earlier ones."""
    changes.patches, changes.findings = [], defaultdict(list)
    _find_opaque_state(changes)
    unsavable_ids, kept_fields = _find_unsavable_fields(changes)
    new_nodes = {key: node for key, node in changes.nodes.items() if key not in changes.constructed_ids}
    changes.blank_ids = {key for key, node in new_nodes.items() if _is_created_blank(node)}
    new_references = {(id(parent.value), name) for node in new_nodes.values() for parent, name in node.parents}
    for key, node in changes.nodes.items():
        if key in unsavable_ids or node.kind is Kind.OPAQUE:
            continue
        try:
            changes.patches += _make_patches(changes, node, new_references, kept_fields.get(key) or set())
        except Exception as error:
            changes.findings[node.owner.root].append(Finding(Kind.OPAQUE, node.owner.label, describe_error(error)))


def _is_created_blank(node: Node) -> bool:
    """Return whether to create a new object empty and patch it, which needs no recursion and runs no user code."""
    cls = type(node.value)
    if node.is_undeclared or node.root or node.kind not in (Kind.OBJECT, Kind.CONTAINER):
        return False
    if node.kind is Kind.OBJECT:
        # An object with a hash of its own needs its fields before it is put into a frozenset.
        return cls.__hash__ in (None, object.__hash__) and cls.__module__[:6] != "numpy."
    if issubclass(cls, set) or (issubclass(cls, dict | list) and cls not in (dict, list) and is_custom(cls)):
        return True
    # A key in a reference cycle cannot be hashed until it is complete.
    keys = cast("tuple[object]", node.fields.get(ITEMS, [()]))[0] if issubclass(cls, dict) else ()
    return any(True for _ in iter_references(keys))


def _is_patched_in_place(changes: Changes, node: Node) -> bool:
    """Return whether the restoring process has this object already. It finds a class or function by name."""
    return bool(node.root) or id(node.value) in changes.constructed_ids or is_definition(node.value)


def _discard_changed_pickles(changes: Changes) -> None:
    """Treat each changed `PICKLED` object as new, and as opaque if it cannot be pickled."""
    nodes = [node for node in changes.nodes.values() if node.kind is Kind.PICKLED]
    replaced_packages, known_ids = set(), changes.nodes.keys() | changes.registry.names_by_id.keys()
    for node in nodes:
        entry = changes.baseline.entries[id(node.value)] if id(node.value) in changes.constructed_ids else None
        if entry and entry.has_same_pickle(changes.baseline.code):
            if (
                node.is_volatile
                and not node.is_undeclared
                and entry.digest
                and entry.digest.size <= MAX_UNCHANGED_BYTES
            ):
                changes.constructed_ids.discard(id(node.value))
        elif not can_pickle(node.value, known_ids):
            node.kind = Kind.OPAQUE
        else:
            changes.constructed_ids.discard(id(node.value))
            replaced_packages.add(type(node.value).__module__.partition(".")[0])
    # A physics engine's world, bodies and shapes refer to each other, so they are replaced together.
    replaced_packages -= {"pandas", "scipy", "builtins"}
    for node in nodes:
        if node.kind is Kind.PICKLED and type(node.value).__module__.partition(".")[0] in replaced_packages:
            changes.constructed_ids.discard(id(node.value))


def _find_opaque_state(changes: Changes) -> None:
    """Add a finding to every root from which an opaque or external object can be reached."""
    for kind in (Kind.EXTERNAL, Kind.OPAQUE):
        pending = [(node, node) for node in changes.nodes.values() if node.kind is kind]
        visited_ids, owners = {id(node.value) for node, _ in pending}, set()
        for node, cause in pending:
            description = cause.error or type(cause.value).__name__
            if node.root:
                changes.findings[node.owner.root].append(Finding(kind, "__dict__", description))
            is_replayable = not (id(cause.value) in changes.constructed_ids and issubclass(type(cause.value), Iterator))
            for parent, name in node.parents:
                if parent.root is None:
                    if id(parent.value) not in visited_ids:
                        visited_ids.add(id(parent.value))
                        pending.append((parent, cause))
                    continue
                declaration = get_declaration(type(parent.value))
                is_handled = declaration and declaration.has_own_methods and name in parent.undeclared_fields
                if not is_handled and (owner := parent.get_field_owner(name)) not in owners:
                    owners.add(owner)
                    label = cause.owner.label if name in READ_ONLY_FIELDS else name
                    changes.findings[owner.root].append(Finding(kind, label, description, is_replayable))


def _find_unsavable_fields(changes: Changes) -> tuple[set[int], dict[int, set[str]]]:
    """Return the new objects that cannot be recreated, and the fields of other objects that refer to them."""
    new_nodes = [node for key, node in changes.nodes.items() if key not in changes.constructed_ids and not node.root]
    pending = [node for node in new_nodes if node.kind in (Kind.OPAQUE, Kind.EXTERNAL)]
    pending += [node for node in new_nodes if node.kind is Kind.STATEFUL and not can_recreate(node.value)]
    unsavable_ids, kept_fields = {id(node.value) for node in pending}, defaultdict(set)
    for node in pending:
        for parent, name in node.parents:
            if _is_patched_in_place(changes, parent):
                kept_fields[id(parent.value)].add(name)
            elif id(parent.value) not in unsavable_ids and parent.kind is not Kind.CODE:
                unsavable_ids.add(id(parent.value))
                pending.append(parent)
    for node in new_nodes:
        if node.kind is not Kind.RESOURCE or can_recreate(node.value):
            continue
        # Inside a new object it becomes None.
        for parent, name in node.parents:
            if _is_patched_in_place(changes, parent):
                kept_fields[id(parent.value)].update([name] if parent.fields[name] is node.value else [])
                # With its flag restored, the code that creates the resource would never run.
                attributes = changes.baseline.code.attributes
                flags = [flag for flag in attributes.guards.get(name, ()) if type(parent.fields.get(flag)) is bool]
                kept_fields[id(parent.value)].update(flags)
                is_reset_assigned = name in attributes.reset_assigned
                if is_reset_assigned or flags:
                    kind = Kind.RESOURCE if is_reset_assigned else Kind.OPAQUE
                    changes.findings[parent.owner.root].append(Finding(kind, name, type(node.value).__name__))
    return unsavable_ids, kept_fields


def _make_patches(
    changes: Changes, node: Node, new_references: set[tuple[int, str]], kept: set[str]
) -> Iterator[Patch]:
    key, baseline = id(node.value), changes.baseline
    entry = baseline.entries[key] if key in changes.constructed_ids else None
    if node.kind is Kind.STATEFUL and entry:
        if not node.is_undeclared:
            yield Patch(node.owner, node.value, {STATE: read_state(node.value)})
        elif not entry.has_same_pickle(baseline.code):
            _report_undeclared(changes, node.owner)
    elif node.kind is Kind.ITERATOR and not node.is_undeclared:
        # Applied last, because `__setstate__` clips the index to a list that may not have been patched yet.
        reduced = node.fields[REDUCED]
        if isinstance(reduced, tuple) and len(reduced) > 2 and type(reduced[2]) is int:
            yield Patch(node.owner, node.value, {REDUCED: reduced[2]})
    elif _is_patched_in_place(changes, node) or key in changes.blank_ids:
        patch = _compare_fields(changes, node, entry, new_references, kept)
        if not node.root and entry and not node.is_undeclared and get_declaration(type(node.value)):
            patch.values[STATE] = node.value.checkpoint_state()  # type: ignore[attr-defined]
        if patch.values or patch.deleted or patch.kept:
            yield patch


def _compare_fields(
    changes: Changes, node: Node, entry: Entry | None, new_references: set[tuple[int, str]], kept: set[str]
) -> Patch:
    old_fields, values = entry.fields if entry else {}, {}
    volatile_names = changes.baseline.code.attributes.volatile
    is_connected = any(finding.kind is Kind.EXTERNAL for finding in changes.findings.get(node.owner.root, ()))
    for name, value in node.fields.items():
        if name in READ_ONLY_FIELDS or (node.kind is Kind.CODE and is_definition(value)):
            continue
        is_changed = (
            name not in old_fields
            or (id(node.value), name) in new_references
            or not is_same_value(old_fields[name], value)
        )
        if node.is_undeclared or name in node.undeclared_fields:
            # Without a baseline it is unknown whether an attribute has changed.
            if is_changed and entry and get_kind(value) is not Kind.RESOURCE:
                _report_undeclared(changes, node.get_field_owner(name))
        elif is_connected and (entry or node.root) and is_connection_name(name):
            kept.add(name)
        elif name not in kept:
            is_volatile = node.is_volatile or get_variable_name(name) in volatile_names
            is_large = type(value) is ArrayContent and value.nbytes > MAX_UNCHANGED_BYTES
            # Another part may have replaced a function in the config with a copy.
            is_setting = node.root is not None and name.endswith("policy_mapping_fn")
            if is_changed or is_setting or (is_volatile and not is_large) or (entry and name in entry.restored_fields):
                # A view, because the array itself would be stored as a reference.
                values[name] = cast(np.ndarray, value.array).view() if type(value) is ArrayContent else value
    if LAYOUT in node.fields and not kept and values.keys() & {ITEMS, LAYOUT}:
        values |= {name: node.fields[name] for name in (ITEMS, LAYOUT)}  # Each is valid only with the other.
    if node.is_undeclared:
        return Patch(node.owner, node.value, {})
    deleted = () if node.kind is Kind.CODE else tuple(name for name in old_fields if name not in node.fields)
    return Patch(node.owner, node.value, values, deleted, tuple(sorted(kept - node.undeclared_fields)))


def _report_undeclared(changes: Changes, owner: Owner) -> None:
    findings = changes.findings[owner.root]
    if all(finding.label != owner.label for finding in findings):
        findings.append(Finding(None, owner.label, "changed, but is not declared"))

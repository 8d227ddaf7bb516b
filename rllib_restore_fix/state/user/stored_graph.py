"""Pickles the patches of a process, with references in place of the objects that a restore builds itself."""

import contextlib
import io
import os
import pickle
import types
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypedDict, cast

import numpy as np

from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.state.codec.pickling import CheckpointUnpickler, PortablePickler
from rllib_restore_fix.state.user.baseline import Baseline
from rllib_restore_fix.state.user.changes import Changes, Finding, Patch, compare_objects
from rllib_restore_fix.state.user.fields import iter_references
from rllib_restore_fix.state.user.graph import REDUCED, Owner
from rllib_restore_fix.state.user.kinds import Kind
from rllib_restore_fix.state.user.reducers import Reduced, can_recreate, is_named_file, reduce_closure, reduce_special
from rllib_restore_fix.state.user.views import View, ViewIndex, create_view

# Stored: the first item of each persistent id.
_NAMED, _CONSTRUCTED, _BLANK, _FILE, _VIEW, _DROPPED = "named", "constructed", "blank", "file", "view", "dropped"
# Larger arrays stay out of the pickle, so that the checkpoint can share their blocks with the previous one.
_MIN_SEPARATE_ARRAY_BYTES = 64 << 10


class StoredGraph(TypedDict):
    """The stored patches of one process."""

    id: str
    """Equal in the copies that several workers of one process store."""
    patches: bytes
    buffers: list[np.ndarray]
    paths: list[tuple[int, str, int, str]]
    """For each constructed object: the index of its parent or -1, a field or name, a position, and its class name."""
    patched_roots: list[str]
    constants: dict[tuple[str, str], object]
    """`Baseline.constants`, for the attributes that have no patch."""


class Unresolved:
    """Stands for an object that the current code does not build."""

    def __init__(self, description: str) -> None:
        self.description = description


def store_changes(changes: Changes) -> StoredGraph:
    """Return the stored form of `changes`. A field that cannot be pickled is dropped, with a finding."""
    constructed = (node.value for key, node in changes.nodes.items() if key in changes.constructed_ids)
    views = ViewIndex(
        [*changes.registry.handles.values(), *constructed],
        (node.value for key, node in changes.nodes.items() if key not in changes.constructed_ids),
    )
    try:
        pickler = _GraphPickler(changes, views).dump_patches(changes.patches)
    except Exception:
        _drop_unpicklable_fields(changes, views)
        pickler = _GraphPickler(changes, views).dump_patches(changes.patches)
    patched = {owner for patch in changes.patches for owner in _iter_owners(changes, patch)}
    constants = changes.baseline.constants.items()
    return {
        "id": uuid.uuid4().hex,
        "patches": pickler.stream.getvalue(),
        "buffers": pickler.buffers,
        "paths": pickler.paths,
        "patched_roots": sorted({owner.root for owner in patched if not owner.label.endswith("policy_mapping_fn")}),
        "constants": {(owner.root, owner.label): preview for owner, preview in constants if owner not in patched},
    }


def _iter_owners(changes: Changes, patch: Patch) -> Iterator[Owner]:
    return map(changes.nodes[id(patch.target)].get_field_owner, (*patch.values, *patch.deleted, *patch.kept))


def _drop_unpicklable_fields(changes: Changes, views: ViewIndex) -> None:
    # A new object is dropped as a whole, so that a restore never installs one with missing attributes.
    for patch, _, error in _find_unpicklable_fields(changes, views):
        if id(patch.target) in changes.blank_ids:
            changes.nodes[id(patch.target)].mark_opaque(error)
    compare_objects(changes)
    for patch, name, error in _find_unpicklable_fields(changes, views):
        del patch.values[name]
        owner = changes.nodes[id(patch.target)].get_field_owner(name)
        changes.findings[owner.root].append(Finding(Kind.OPAQUE, owner.label, describe_error(error)))


def _find_unpicklable_fields(changes: Changes, views: ViewIndex) -> list[tuple[Patch, str, Exception]]:
    failures, pickler = [], _GraphPickler(changes, views)
    for patch in changes.patches:
        for name, value in patch.values.items():
            try:
                pickler.dump((patch.target, value))
            except Exception as error:
                failures.append((patch, name, error))
                pickler = _GraphPickler(changes, views)  # The old one's memo has objects that were not completed.
    return failures


class _GraphPickler(PortablePickler):
    def __init__(self, changes: Changes, views: ViewIndex) -> None:
        self.stream, self.buffers = io.BytesIO(), list[np.ndarray]()
        super().__init__(self.stream, 5, self._separate_buffer)
        self.changes, self.views, self.names_by_id = changes, views, changes.registry.names_by_id
        self.paths: list[tuple[int, str, int, str]] = []
        self._indices: dict[int, int] = {}

    def dump_patches(self, patches: list[Patch]) -> "_GraphPickler":
        # As plain tuples, so that the pickle names nothing of this package.
        self.dump([(*patch.owner, *patch[1:]) for patch in patches if any(patch[2:])])
        return self

    def _separate_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _MIN_SEPARATE_ARRAY_BYTES:
            return True
        self.buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    def persistent_id(self, obj: object) -> tuple[object, ...] | None:
        key = id(obj)
        if key in self.names_by_id:
            return _NAMED, self.names_by_id[key]
        node = self.changes.nodes.get(key)
        if node is None:
            return None
        if key in self.changes.constructed_ids:
            is_importable = node.kind is Kind.CODE and not node.fields and "<" not in cast(type, obj).__qualname__
            return None if is_importable else (_CONSTRUCTED, self._add_path(key))
        if key in self.changes.blank_ids:
            return _BLANK, self._indices.setdefault(key, len(self._indices)), type(obj)
        if view := self.views.find_view(obj):
            return _VIEW, self._indices.setdefault(key, len(self._indices)), *view
        if is_named_file(obj):
            file = cast(Any, obj)
            position = file.tell() if node.kind is Kind.STATEFUL else None
            index = self._indices.setdefault(key, len(self._indices))
            return _FILE, index, file.name, file.mode, getattr(file, "encoding", None), position
        return (_DROPPED,) if node.kind is Kind.RESOURCE and not can_recreate(obj) else None

    def _add_path(self, key: int) -> int:
        baseline, missing_keys = self.changes.baseline, []
        ancestor: int | None = key
        while ancestor is not None and -ancestor not in self._indices:
            missing_keys.append(ancestor)
            ancestor = baseline.steps[ancestor].parent_id
        for each in reversed(missing_keys):
            parent_id, name, position = baseline.steps[each]
            parent_index = -1 if parent_id is None else self._indices[-parent_id]
            self._indices[-each] = len(self.paths)  # Negative keys hold path indices.
            self.paths.append((parent_index, name, position, type(baseline.entries[each].value).__name__))
        return self._indices[-key]

    def _find_enclosing_function(self, function: types.FunctionType) -> object:
        name, separator, _ = function.__qualname__.partition(".<locals>.")
        parent = self.changes.baseline.definitions.get(name) if separator else None
        is_usable = id(parent) in self.changes.constructed_ids and parent is not function
        return parent if is_usable and getattr(parent, "__globals__", None) is function.__globals__ else None

    def reducer_override(self, obj: object) -> Any:
        node = self.changes.nodes.get(id(obj))
        if node and node.kind is Kind.ITERATOR:
            return cast(Reduced, node.fields[REDUCED])
        if node and type(obj) is types.FunctionType and (parent := self._find_enclosing_function(obj)):
            return reduce_closure(super().reducer_override(obj), parent)
        return reduce_special(obj) or super().reducer_override(obj)


def load_patches(graph: StoredGraph, baseline: Baseline, find_named: Callable[[str], object]) -> list[Patch]:
    """Return the patches of `graph`, bound to this process's objects. None of those is modified.

    Args:
        graph: A result of `store_changes`.
        baseline: The baseline of this process, in which the paths are followed.
        find_named: Returns the root or handle that a stored name stands for, or None.
    """
    rows = _GraphUnpickler(graph, _follow_paths(graph, baseline, find_named), find_named).load()
    return [Patch(Owner(root, label), *rest) for root, label, *rest in rows]


def _follow_paths(graph: StoredGraph, baseline: Baseline, find_named: Callable[[str], object]) -> list[object]:
    objects: list[object] = []
    references: dict[tuple[int, str], list[object]] = {}
    for parent_index, name, position, class_name in graph["paths"]:
        if parent_index < 0:
            value = baseline.definitions.get(name) or find_named(name)
        else:
            if (parent_index, name) not in references:
                entry = baseline.entries.get(id(objects[parent_index]))
                references[parent_index, name] = list(iter_references(entry.fields.get(name) if entry else None))
            value = next(iter(references[parent_index, name][position : position + 1]), None)
        is_found = value is not None and (parent_index < 0 or type(value).__name__ == class_name)
        objects.append(value if is_found else Unresolved(f"{class_name} {name}"))
    return objects


class _GraphUnpickler(CheckpointUnpickler):
    def __init__(self, graph: StoredGraph, constructed: list[object], find_named: Callable[[str], object]) -> None:
        # Copies, because the graph may be loaded again after the arrays have been modified.
        super().__init__(io.BytesIO(graph["patches"]), buffers=(buffer.copy() for buffer in graph["buffers"]))
        self.constructed, self.find_named = constructed, find_named
        self.created: dict[int, object] = {}

    def persistent_load(self, persistent_id: tuple[Any, ...]) -> object:
        tag, *details = persistent_id
        if tag == _NAMED:
            value = self.find_named(details[0])
            return Unresolved(details[0]) if value is None else value
        if tag == _CONSTRUCTED:
            return self.constructed[details[0]]
        if tag == _DROPPED:
            return None
        index, *arguments = details
        if index not in self.created:
            self.created[index] = {_BLANK: _create_blank, _VIEW: _create_view, _FILE: _reopen_file}[tag](*arguments)  # type: ignore[operator]
        return self.created[index]


def _create_blank(cls: type | Unresolved) -> object:
    if isinstance(cls, Unresolved):
        return cls
    base: Any = next(base for base in (dict, list, set, types.SimpleNamespace, object) if issubclass(cls, base))
    return base.__new__(cls)


def _create_view(base: object, *position: Any) -> object:
    return base if isinstance(base, Unresolved) else create_view(View(base, *position))


def _reopen_file(name: str, mode: str, encoding: str | None, position: int | None) -> object:
    """Open an input file at its position, or an output file for appending, which never truncates it."""
    binary_flag = "b" if "b" in mode else ""
    if position is not None:
        file = open(name, "r" + binary_flag, encoding=encoding)  # noqa: SIM115
        file.seek(position)
        return file
    with contextlib.suppress(OSError):
        return open(name, "a" + binary_flag, encoding=encoding)
    return open(os.devnull, "w" + binary_flag, encoding=encoding)

"""Stores a prioritized buffer's priorities as a base chunk and a patch of the leaves that changed since."""

from __future__ import annotations

from collections import deque
from itertools import chain, islice
from typing import TYPE_CHECKING, TypedDict, cast

import numpy as np
from ray.rllib.execution import segment_tree

from rllib_restore_fix.state.codec.segment_tree import build_tree
from rllib_restore_fix.state.core.attributes import set_attributes
from rllib_restore_fix.storage.chunks import Chunk, ChunkReader, ChunkWriter

if TYPE_CHECKING:
    from collections.abc import Sequence

# Each leaf keeps its type, because the width determines how sums round. The index in this tuple is stored.
_LEAF_TYPES = (float, np.float32, np.float64, int)
_TYPE_CODES: dict[type, int] = {leaf_type: code for code, leaf_type in enumerate(_LEAF_TYPES)}
_MAX_PATCH_FRACTION = 1 / 8


class PackedLeaves(TypedDict):
    """Leaves of mixed numeric types."""

    kinds: np.ndarray
    """The index in `_LEAF_TYPES` of each leaf."""
    single: np.ndarray
    """The values of the float32 leaves."""
    double: np.ndarray
    """The values of all other leaves."""


class PriorityLayout(TypedDict):
    """The stored form of a pair of segment trees."""

    capacity: int
    count: int
    """The number of leaves that were ever used."""
    base: str
    """The name of the chunk that contains the `PackedLeaves` to which the patch applies."""
    patched: np.ndarray
    """The delta-encoded indices of the leaves in `patch`."""
    patch: PackedLeaves
    freed: list[int] | None
    """The leaves that were used and are free again. None for a ring buffer."""


class SumSegmentTree(segment_tree.SumSegmentTree):
    """Records which leaves are set. RLlib sets the same leaves in the min tree, which therefore needs no tracking."""

    changed: set[int]

    def __setitem__(self, index: int, value: float) -> None:
        self.changed.add(index)
        segment_tree.SumSegmentTree.__setitem__(self, index, value)


def _make_tracking_tree(tree: segment_tree.SumSegmentTree) -> SumSegmentTree:
    tracking_tree = SumSegmentTree(1)
    set_attributes(tracking_tree, vars(tree) | {"changed": set()})
    return tracking_tree


class PriorityStore:
    """A columnar copy of the leaves of one sum tree, and the chunk that contains their base version."""

    def __init__(self) -> None:
        self.tree: SumSegmentTree | None = None
        self.nodes: list[float] | None = None
        self.values: np.ndarray = np.empty(0)
        self.type_codes: np.ndarray = np.empty(0, np.uint8)
        self.is_patched: np.ndarray = np.empty(0, bool)
        self.base_chunk: Chunk | None = None

    def save_priorities(
        self, tree: segment_tree.SumSegmentTree, free_leaves: deque[int] | None, item_count: int, writer: ChunkWriter
    ) -> PriorityLayout:
        """Write the leaves of `tree`. The caller must then replace the buffer's `tree` by `self.tree`.

        Args:
            tree: The buffer's sum tree.
            free_leaves: An episode buffer's unused leaves, or None for a ring buffer.
            item_count: The number of used leaves. Ignored if `free_leaves` is provided.
            writer: The destination of the base chunk.

        Returns:
            The argument for `load_priorities`.
        """
        if tree is self.tree and tree.value is self.nodes:
            self._copy_changed_leaves(self.tree)
        else:
            self._copy_all_leaves(tree, item_count if free_leaves is None else _count_leaves_ever_used(free_leaves))
        patched, count = np.flatnonzero(self.is_patched), len(self.values)
        if len(patched) > _MAX_PATCH_FRACTION * count or not (self.base_chunk and writer.reuse_chunk(self.base_chunk)):
            self.base_chunk, patched = writer.write_chunk(self._pack_leaves(slice(None))), patched[:0]
            self.is_patched[:] = False
        freed_leaves = None
        if free_leaves is not None:
            # The rest of the deque is the leaves that were never used, in ascending order.
            freed_leaves = list(islice(free_leaves, len(free_leaves) - (tree.capacity - count)))
        return {
            "capacity": tree.capacity,
            "count": count,
            "base": self.base_chunk.name,
            "patched": np.diff(patched, prepend=0).astype(np.uint32),
            "patch": self._pack_leaves(patched),
            "freed": freed_leaves,
        }

    def load_priorities(
        self, layout: PriorityLayout, reader: ChunkReader
    ) -> tuple[SumSegmentTree, segment_tree.MinSegmentTree, deque[int] | None]:
        """Return the sum tree, the min tree and the free leaves that `layout` describes."""
        capacity, count, freed_leaves = layout["capacity"], layout["count"], layout["freed"]
        self.base_chunk, patched = Chunk(layout["base"]), np.cumsum(layout["patched"], dtype=np.int64)
        self._resize_columns(count)
        (base,) = cast("list[PackedLeaves]", reader.read_chunks([self.base_chunk]))
        self._unpack_leaves(np.arange(len(base["kinds"])), base)
        self._unpack_leaves(patched, layout["patch"])
        self.is_patched[patched] = True
        leaves = np.empty(count, object)
        for code, leaf_type in enumerate(_LEAF_TYPES):
            has_type = self.type_codes == code
            values = self.values[has_type].astype(leaf_type)
            leaves[has_type] = values if leaf_type in (float, int) else np.fromiter(values, object, len(values))
        self.tree = _make_tracking_tree(build_tree(segment_tree.SumSegmentTree, capacity, leaves))
        self.nodes = self.tree.value
        leaves[freed_leaves or []] = float("inf")
        free_leaves = None if freed_leaves is None else deque(chain(freed_leaves, range(count, capacity)), capacity)
        return self.tree, build_tree(segment_tree.MinSegmentTree, capacity, leaves), free_leaves

    def _copy_all_leaves(self, tree: segment_tree.SumSegmentTree, count: int) -> None:
        self.tree, self.nodes, self.base_chunk = _make_tracking_tree(tree), tree.value, None
        self._resize_columns(count)
        self._set_leaves(slice(None), tree.value[tree.capacity : tree.capacity + count])

    def _copy_changed_leaves(self, tree: SumSegmentTree) -> None:
        changed = np.fromiter(tree.changed, np.int64, len(tree.changed))
        if len(changed) and changed.max() >= len(self.values):
            self._resize_columns(int(changed.max()) + 1)
        self._set_leaves(changed, list(map(tree.value.__getitem__, (changed + tree.capacity).tolist())))
        self.is_patched[changed] = True
        tree.changed.clear()

    def _set_leaves(self, indices: slice | np.ndarray, leaves: Sequence[float]) -> None:
        self.values[indices] = np.fromiter(leaves, np.float64, len(leaves))
        codes = bytes(map(_TypeCodes(_TYPE_CODES).__getitem__, map(type, leaves)))
        self.type_codes[indices] = np.frombuffer(codes, np.uint8)

    def _resize_columns(self, count: int) -> None:
        self.values, self.type_codes, self.is_patched = (
            np.pad(column[:count], (0, max(count - len(column), 0)))
            for column in (self.values, self.type_codes, self.is_patched)
        )

    def _pack_leaves(self, indices: slice | np.ndarray) -> PackedLeaves:
        values, codes = self.values[indices], self.type_codes[indices].copy()
        is_single = codes == _TYPE_CODES[np.float32]
        return {"kinds": codes, "single": values[is_single].astype(np.float32), "double": values[~is_single]}

    def _unpack_leaves(self, indices: np.ndarray, packed: PackedLeaves) -> None:
        self.type_codes[indices], is_single = packed["kinds"], packed["kinds"] == _TYPE_CODES[np.float32]
        self.values[indices[is_single]], self.values[indices[~is_single]] = packed["single"], packed["double"]


class _TypeCodes(dict[type, int]):
    def __missing__(self, leaf_type: type) -> int:
        return _TYPE_CODES[float]  # Any other numeric type keeps its value and is restored as a float.


def _count_leaves_ever_used(free_leaves: deque[int]) -> int:
    """Return the lowest leaf index from which all leaves are at the end of `free_leaves`, in ascending order."""
    leaves, capacity = np.fromiter(free_leaves, np.int64, len(free_leaves)), free_leaves.maxlen or 0
    out_of_order = np.flatnonzero(leaves != np.arange(capacity - len(leaves), capacity))
    return capacity - len(leaves) + (int(out_of_order[-1]) + 1 if len(out_of_order) else 0)

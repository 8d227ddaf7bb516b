"""Stores a prioritized buffer's segment trees as their used leaves, from which all other nodes are computed."""

from typing import Any, TypeVar

import numpy as np
from ray.rllib.execution.segment_tree import MinSegmentTree, SegmentTree, SumSegmentTree

from rllib_restore_fix.serialization.columns import TypeHandler

TreeT = TypeVar("TreeT", bound=SumSegmentTree | MinSegmentTree)


def make_tree_handler(name: str, cls: type[SumSegmentTree | MinSegmentTree]) -> TypeHandler:
    """Return the handler that stores trees of class `cls` under the type name `name`."""

    def pack_tree(tree: SegmentTree) -> dict[str, Any]:
        return {"capacity": tree.capacity, "leaves": get_used_leaves(tree)}

    def unpack_tree(fields: dict[str, Any]) -> SegmentTree:
        return build_tree(cls, fields["capacity"], fields["leaves"])

    return TypeHandler(name, cls, pack_tree, unpack_tree)


def build_tree(cls: type[TreeT], capacity: int, leaves: list[Any] | np.ndarray) -> TreeT:
    """Return a new tree of class `cls` whose first leaves are `leaves`."""
    tree = cls(1)
    tree.capacity = capacity
    fill_tree(tree, leaves)
    return tree


def get_used_leaves(tree: SegmentTree) -> list[Any]:
    """Return the leaves of `tree` up to the last one that is not the neutral element."""
    node = 1
    while node < tree.capacity:
        node = 2 * node + bool(tree.value[2 * node + 1] != tree.neutral_element)
    return list(tree.value[tree.capacity : node + 1])


def fill_tree(tree: SegmentTree, leaves: list[Any] | np.ndarray) -> None:
    """Replace the content of `tree` with `leaves`, a list or an object array, and recompute the inner nodes."""
    # The operation is applied to Python objects, so that mixed float widths round as they did in training.
    operation = np.minimum if isinstance(tree, MinSegmentTree) else np.add
    level = leaves if isinstance(leaves, np.ndarray) else np.fromiter(leaves, object, len(leaves))
    nodes, start = [tree.neutral_element] * (2 * tree.capacity), tree.capacity
    while start:
        nodes[start : start + len(level)] = level.tolist()
        if len(level) % 2:
            level = np.append(level, np.array(tree.neutral_element, object))
        level, start = operation(level[::2], level[1::2]), start // 2
    tree.value = nodes

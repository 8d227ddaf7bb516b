"""Traversal of nested containers.

`dm-tree` sorts dict keys, which fails on keys of mixed types and loses the insertion order.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

KeyPath = tuple[Hashable, ...]
Children = Iterable[tuple[Hashable, Any]]


def get_container_items(value: object) -> Children | None:
    """Return the `(key, item)` pairs of a dict, list, tuple or deque, or None for any other value."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    return None


def iter_leaves(
    value: object, get_children: Callable[[Any], Children | None] = get_container_items, path: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the key path and value of each leaf, depth first. A leaf is a value for which `get_children` is None."""
    children = get_children(value)
    if children is None:
        yield path, value
        return
    for key, child in children:
        yield from iter_leaves(child, get_children, (*path, key))


def map_leaves(function: Callable[[Any], Any], value: object) -> Any:
    """Return a copy of nested dicts, ordered dicts, lists and tuples with `function` applied to every other value."""
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) is OrderedDict:
        return OrderedDict((key, map_leaves(function, item)) for key, item in value.items())
    if type(value) is list:
        return [map_leaves(function, item) for item in value]
    if type(value) is tuple:
        return tuple(map_leaves(function, item) for item in value)
    return function(value)

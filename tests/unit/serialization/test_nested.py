"""Traversal of nested containers."""

from collections import Counter, OrderedDict, deque, namedtuple
from types import SimpleNamespace

import pytest

from rllib_restore_fix.serialization.nested import get_container_items, iter_leaves, map_leaves

pytestmark = pytest.mark.any_ray
Point = namedtuple("Point", ["x", "y"])


def test_iter_leaves_is_depth_first_in_insertion_order_with_mixed_key_types():
    value = {"b": [1, (2,)], 0: deque([3]), None: {}, "a": 4}
    assert list(iter_leaves(value)) == [(("b", 0), 1), (("b", 1, 0), 2), ((0, 0), 3), (("a",), 4)]


@pytest.mark.parametrize("value", [None, "text", b"bytes", {1, 2}])
def test_other_value_is_leaf_with_empty_key_path(value):
    assert list(iter_leaves(value)) == [((), value)]


def test_iter_leaves_uses_get_children_at_every_depth():
    def get_children(value):
        return get_container_items(vars(value) if isinstance(value, SimpleNamespace) else value)

    assert list(iter_leaves([SimpleNamespace(rates=[0.5])], get_children)) == [((0, "rates", 0), 0.5)]


def test_map_leaves_preserves_container_types_and_key_order_without_modifying_input():
    value = {"b": [1, (2,)], 0: {}}
    assert list(map_leaves(str, value).items()) == [("b", ["1", ("2",)]), (0, {})]
    assert value == {"b": [1, (2,)], 0: {}}
    assert repr(map_leaves(str, OrderedDict(a=1))) == repr(OrderedDict(a="1"))


@pytest.mark.parametrize("value", [Counter(a=1), Point(1, 2), deque([1])])
def test_map_leaves_treats_container_subclass_and_deque_as_leaf(value):
    assert map_leaves(type, [value]) == [type(value)]

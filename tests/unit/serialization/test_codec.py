"""Round trips through the columnar encoding."""

import math
import random
import sys
import threading

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from ray.rllib.execution.segment_tree import MinSegmentTree, SumSegmentTree
from support.values import make_exact_key, make_random_value

from rllib_restore_fix.serialization.bundle import Bundle, build_frame, read_bundle
from rllib_restore_fix.serialization.columns import MAX_DEPTH, UnavailableValue
from rllib_restore_fix.state.codec.type_handlers import CODEC


def encode_and_decode(value):
    return read_bundle(Bundle.encode({"value": value}, CODEC).to_bytes(), CODEC)[0]["value"]


@pytest.mark.parametrize("seed", range(10))
def test_plain_data_round_trips_exactly_without_pickle(seed):
    rng = random.Random(seed)
    for _ in range(40):
        value = make_random_value(rng)
        assert make_exact_key(encode_and_decode(value)) == make_exact_key(value)
        assert '"pickle"' not in repr(Bundle.encode({"value": value}, CODEC).nodes).replace("'", '"')


@pytest.mark.parametrize("cls", [SumSegmentTree, MinSegmentTree])
def test_segment_trees_round_trip_with_same_rounding(cls):
    rng = random.Random(0)
    for _ in range(50):
        tree = cls(rng.choice([1, 2, 64]))
        for _ in range(rng.randrange(60)):
            priority = rng.choice([float, np.float32])(rng.random())
            tree[rng.randrange(tree.capacity)] = rng.choice([priority, priority, tree.neutral_element])
        assert make_exact_key(encode_and_decode(tree).value) == make_exact_key(tree.value)


def test_tensors_preserve_dtype():
    for dtype in (torch.bfloat16, torch.float64, torch.bool, torch.int64):
        tensor = torch.arange(6).reshape(2, 3).T.to(dtype)
        assert encode_and_decode(tensor).dtype == dtype
        assert torch.equal(encode_and_decode(tensor), tensor)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (84, 84, 4)])
def test_box_preserves_bounds_and_stores_uniform_bound_as_scalar(shape):
    ramp = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    zeros = np.where(ramp == 1, np.float32(-0.0), np.float32(0.0))
    uniform_boxes = [Box(0, 255, shape, np.uint8), Box(-np.inf, np.inf, shape)]
    for box in [*uniform_boxes, Box(zeros, np.asarray(ramp + 1))]:
        restored = encode_and_decode(box)
        assert make_exact_key([restored.low, restored.high, restored.shape]) == make_exact_key(
            [box.low, box.high, box.shape]
        )
    assert Bundle.encode({"boxes": uniform_boxes}, CODEC).nbytes < 64


def test_object_of_each_step_is_decoded_into_separate_array():
    objects = [{"n": 1}, [1, 2], (3,), None, np.zeros(2)]
    restored = encode_and_decode([np.fromiter([item], object, 1) for item in objects])
    assert {(array.shape, array.dtype.kind) for array in restored} == {((1,), "O")}
    assert make_exact_key([array[0] for array in restored]) == make_exact_key(objects)


def test_decoded_steps_have_interned_keys_and_adjacent_arrays():
    steps = encode_and_decode([{"obs": np.zeros((1, 3)), "rewards": np.zeros(1)} for _ in range(20_000)])
    assert all(key is sys.intern(key) for key in steps[0])
    assert np.median([abs(id(step["obs"]) - id(step["rewards"])) for step in steps]) < 1 << 16


def test_node_kinds_absent_from_format_fixtures_decode_unchanged():
    nodes = {
        "once": ["list", ["json", [3]], ["once", "|u1", [1, 2], ["json", [0, 1, 0]], 2, True]],
        "objects": ["list", ["json", [2]], ["single_objects", ["list", ["json", [2]], ["json", ["a", "b"]]]]],
        "spliced": ["spliced", [[[2, ["number", "|u1"]], [1, ["none"]]]], ["list", ["json", [1]], ["json", [9]]]],
        "filled": ["filled", [[3]], ["array", "|u1", [], None]],
    }
    values, _ = read_bundle(build_frame(nodes, [memoryview(bytes(range(1, 8)))], 1), CODEC)
    assert [array.tolist() for array in values["once"]] == [[[1, 2]], [[3, 4]], [[1, 2]]]
    assert [array.tolist() for array in values["objects"]] == [["a"], ["b"]]
    assert (values["spliced"], values["filled"].tobytes()) == ([5, 6, None, 9], bytes([7, 7, 7]))


def test_decoded_arrays_are_writable():
    assert all(array.flags.writeable for array in encode_and_decode([np.zeros(3), np.zeros(9000), np.zeros(())]))


def test_cyclic_value_round_trips():
    info = {"n": 1}
    info["left"] = info["right"] = info
    restored = encode_and_decode([info, {"n": 2}])
    assert restored[0]["left"]["right"]["left"]["n"] == 1
    assert restored[1] == {"n": 2}


def test_deeply_nested_value_round_trips():
    value = 1
    for _ in range(2 * MAX_DEPTH):
        value = [value]
    assert encode_and_decode(value) == value


def test_unpicklable_value_does_not_affect_other_values():
    bundle = Bundle.encode({"infos": [{"lock": threading.Lock(), "n": 1}], "other": 2}, CODEC)
    values, _ = read_bundle(bundle.to_bytes(), CODEC)
    assert list(bundle.lost) == ["infos"]
    assert isinstance(values["infos"][0]["lock"], UnavailableValue)
    assert (values["infos"][0]["n"], values["other"]) == (1, 2)

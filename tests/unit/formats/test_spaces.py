"""`MultiDiscrete.start` and `Discrete.dtype` survive each representation of a space."""

import inspect
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple
from ray.rllib.utils.numpy import flatten_inputs_to_1d_tensor
from ray.rllib.utils.serialization import space_from_dict, space_to_dict

from rllib_restore_fix import ConfigError, compat
from rllib_restore_fix.formats.parsers.object_stubs import load_pickle
from rllib_restore_fix.formats.readers.values import parse_space
from rllib_restore_fix.inference.onnx_export import _flatten_leaf
from rllib_restore_fix.serialization.bundle import Bundle, read_bundle
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.transfer.spaces import build_space

pytestmark = pytest.mark.any_ray
HAS_START = "start" in inspect.signature(MultiDiscrete.__init__).parameters
HAS_DTYPE = "dtype" in inspect.signature(Discrete.__init__).parameters


def make_discrete():
    return Discrete(3, start=-1, **({"dtype": np.int16} if HAS_DTYPE else {}))


def make_multi_discrete():
    return MultiDiscrete([3, 4], dtype=np.int32, **({"start": [-1, -2]} if HAS_START else {}))


def copy_through_codec(space):
    return read_bundle(Bundle.encode({"space": space}, CODEC).to_bytes(), CODEC)[0]["space"]


def copy_through_record(space):
    return build_space(parse_space(load_pickle(pickle.dumps(space))))


def serialize_space(space):
    serialized = space_to_dict(space)
    compat.complete_serialized_space(serialized, space)
    return serialized


@pytest.mark.parametrize(
    "copy_space",
    [
        copy_through_codec,
        copy_through_record,
        lambda space: build_space(parse_space(serialize_space(space))),
        lambda space: space_from_dict(serialize_space(space)),
    ],
    ids=["codec", "pickle_reader", "policy_spec_reader", "policy_spec_in_rllib"],
)
def test_nested_discrete_spaces_round_trip(copy_space):
    space = Dict(a=make_discrete(), b=Tuple([make_multi_discrete()]))
    copied = copy_space(space)
    assert copied == space
    assert (copied["a"].dtype, copied["b"][0].dtype) == (space["a"].dtype, np.int32)


def test_spaces_stored_without_the_newer_parameters_get_their_defaults():
    assert CODEC.by_class[Discrete].unpack({"n": 3, "start": 0}) == Discrete(3)
    assert build_space({"kind": "MultiDiscrete", "nvec": np.array([2, 3])}) == MultiDiscrete([2, 3])


def test_spaces_stored_by_a_newer_gymnasium_are_built():
    assert CODEC.by_class[Discrete].unpack({"n": 3, "start": 0, "dtype": "<i2"}).dtype == np.int16
    fields = {"nvec": np.array([2, 3]), "start": np.array([0, 0]), "dtype": "<i8"}
    assert CODEC.by_class[MultiDiscrete].unpack(fields) == MultiDiscrete([2, 3])


def test_a_start_that_gymnasium_does_not_support_is_an_error(monkeypatch):
    monkeypatch.setattr(compat.spaces, "_MULTI_DISCRETE_HAS_START", False)
    with pytest.raises(ConfigError, match=r"start=\[1, 0\]"):
        build_space({"kind": "MultiDiscrete", "nvec": np.array([2, 3]), "start": np.array([1, 0])})


@pytest.mark.parametrize("make_space", [make_discrete, make_multi_discrete])
def test_onnx_one_hot_encoding_equals_that_of_each_stack(make_space):
    space = make_space()
    space.seed(0)
    batch = np.stack([space.sample() for _ in range(20)])
    preprocessed = np.stack([gym.spaces.flatten(space, row) for row in batch])
    np.testing.assert_array_equal(_flatten_leaf(torch.as_tensor(batch), space, subtracts_start=True), preprocessed)
    flattened = flatten_inputs_to_1d_tensor(batch, space)
    np.testing.assert_array_equal(_flatten_leaf(torch.as_tensor(batch), space, subtracts_start=False), flattened)

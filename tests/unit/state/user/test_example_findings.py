"""Kinds of user state that RLlib's example scripts showed to be mishandled."""

import struct

import gymnasium as gym
import numpy as np
import pytest
from google.protobuf import struct_pb2
from ray.rllib.examples.envs.classes.cartpole_with_protobuf_observation_space import (
    CartPoleWithProtobufObservationSpace,
)
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule
from support.user_state import Process


class SchemaEnv(gym.Env):
    def __init__(self, schema):
        self.schema = schema


def test_env_that_uses_a_generated_protobuf_class_resumes_its_episode():
    original, restored = CartPoleWithProtobufObservationSpace(), CartPoleWithProtobufObservationSpace()
    process = Process(original)
    original.reset(seed=1)
    outcome = Process(restored).restore(process.save())
    assert (outcome.lost, outcome.resumes) == ({}, True)
    assert restored.step(1)[0].tobytes() == original.step(1)[0].tobytes()


@pytest.mark.parametrize(
    "schema",
    [struct_pb2.DESCRIPTOR, struct_pb2.DESCRIPTOR.pool, struct_pb2.NullValue, struct.Struct("<4f")],
    ids=lambda schema: type(schema).__name__,
)
def test_serialization_schema_is_not_opaque_state(schema):
    process = Process(SchemaEnv(schema))
    process.save()
    assert process.save_losses == {}


def test_module_continues_the_generator_of_a_space_that_rllib_assigned():
    original, restored = (RandomRLModule(action_space=gym.spaces.Discrete(1000)) for _ in range(2))
    process = Process(module=original)
    original.forward_inference({"obs": np.zeros(3)})
    assert Process(module=restored).restore(process.save()).lost == {}
    batch = {"obs": np.zeros(5)}
    np.testing.assert_equal(restored.forward_inference(batch), original.forward_inference(batch))

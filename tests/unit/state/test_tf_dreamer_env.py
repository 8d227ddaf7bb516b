"""The env part of Ray 2.9's DreamerV3, with a stub runner so that TensorFlow is not needed."""

from types import SimpleNamespace

import gymnasium as gym
import pytest
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_restore_fix.state.core.part import RestoreContext
from rllib_restore_fix.state.environments import continuation
from rllib_restore_fix.state.environments.snapshot import EnvFailure, capture_env
from rllib_restore_fix.state.tf_dreamer.env import ENV

pytestmark = pytest.mark.any_ray


@pytest.mark.parametrize("is_complete", [True, False])
def test_an_incompletely_restored_simulator_is_reported(monkeypatch, is_complete):
    env, context = gym.make("CartPole-v1"), RestoreContext()
    env.reset(seed=0)
    runner = SimpleNamespace(env=env, config=AlgorithmConfig(), _done_episodes_for_metrics=[])
    saved = {"env": capture_env(env, context), "sampling": {}}
    del saved["env"]["needs_user_state"]
    failures = [] if is_complete else [EnvFailure("the sticky action is unknown", requires_restart=False)]
    monkeypatch.setattr(continuation, "apply_env", lambda *arguments: failures)
    ENV.apply(runner, saved, context)
    assert list(context.lost) == ([] if is_complete else ["env"])

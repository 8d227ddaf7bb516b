"""Capture and restore of the supported simulators."""

import gymnasium as gym
import numpy as np
import pytest
from support.user_state import Process


@pytest.mark.parametrize(
    "name", ["ale_py:ALE/Pong-v5", "ale_py:ALE/Seaquest-v5", "Humanoid-v5", "Blackjack-v1", "Acrobot-v1"]
)
def test_supported_environments_continue_exactly_from_any_step(name):
    original, reference, restored = (gym.make_vec(name, vectorization_mode="sync") for _ in range(3))
    saving_process, restoring_process = Process(original), Process(restored)
    original.reset(seed=0)
    reference.reset(seed=0)
    restored.reset(seed=1)
    original.action_space.seed(0)
    for _ in range(15):
        saved = saving_process.save()
        restored.step(restored.action_space.sample())
        outcome = restoring_process.restore(saved, is_rollback=True)
        assert (outcome.lost, outcome.resumes) == ({}, True)
        for _ in range(7):
            action = original.action_space.sample()
            expected = reference.step(action)[:4]
            np.testing.assert_equal(original.step(action)[:4], expected)
            np.testing.assert_equal(restored.step(action)[:4], expected)

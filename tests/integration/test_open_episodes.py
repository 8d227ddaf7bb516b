"""A runner stores an episode chunk for each step of an open episode. A save writes only the new chunks."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from support.scenarios import make_dqn_config
from support.training import build_algorithm, train_iterations

from rllib_restore_fix import CheckpointAttributes, from_checkpoint
from rllib_restore_fix.serialization.bundle import read_byte_ranges
from rllib_restore_fix.state.core.workers import RUNNER, call_on_workers
from rllib_restore_fix.state.environments.episode_history import HISTORY_ATTRIBUTE

OBSERVATION_BYTES, STEPS_PER_ITERATION = 4096, 40


class LongEpisodeEnv(CheckpointAttributes, gym.Env):
    checkpoint_attributes = ("steps", "offset")
    observation_space = gym.spaces.Box(0, 2, (OBSERVATION_BYTES // 4,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config=None):
        self.steps = self.offset = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), self.np_random.random(), self.steps == 230, False, {}

    def observe(self):
        return self.np_random.random(self.observation_space.shape, np.float32) + self.offset


def make_long_episode_config(runner_count):
    config = make_dqn_config(LongEpisodeEnv).reporting(min_sample_timesteps_per_iteration=STEPS_PER_ITERATION)
    return config.env_runners(num_env_runners=runner_count, rollout_fragment_length=1).training(training_intensity=None)


def get_episode_histories(algorithm):
    def get_observations(runner, worker_id):
        episodes = getattr(runner, HISTORY_ATTRIBUTE).values()
        return [np.stack(chunk.get_observations()).tobytes() for chunks in episodes for chunk in chunks]

    return call_on_workers(algorithm, RUNNER, get_observations)


def count_runner_bytes(directory, runner, only_new):
    sidecar = directory / f"full_state/env_runner.{runner}.zst"
    byte_count = 0
    for byte_range in read_byte_ranges(sidecar.read_bytes()):
        is_reused = byte_range.file and (directory / byte_range.file).stat().st_nlink > 1
        if not (only_new and is_reused):
            byte_count += byte_range.size
    return byte_count


@pytest.mark.parametrize("runner_count", [0, 1])
def test_a_save_late_in_an_episode_writes_no_more_than_one_early_in_it(cluster, tmp_path, runner_count):
    algorithm, written = build_algorithm(make_long_episode_config(runner_count)), []
    for index in range(5):
        train_iterations(algorithm, 1)
        algorithm.save(tmp_path / str(index))
        written.append(count_runner_bytes(tmp_path / str(index), runner_count, only_new=True))
    assert max(written) < 1.1 * written[0]
    assert count_runner_bytes(tmp_path / "4", runner_count, only_new=False) > 4 * written[0]
    for index in range(4):
        shutil.rmtree(tmp_path / str(index))
    history, expected = get_episode_histories(algorithm), train_iterations(algorithm, 1)
    restored = from_checkpoint(tmp_path / "4")
    assert get_episode_histories(restored) == history
    assert train_iterations(restored, 1) == expected
    assert "230" in expected[0]["train/episode_len_mean"]
    algorithm.save(tmp_path / "ended")
    assert count_runner_bytes(tmp_path / "ended", runner_count, only_new=False) < written[0]
    algorithm.stop()
    restored.stop()


def test_a_save_after_a_rollback_does_not_reuse_the_discarded_steps(cluster, tmp_path):
    algorithm = build_algorithm(make_long_episode_config(0))
    for name in ("fork", "first"):
        train_iterations(algorithm, 1)
        algorithm.save(tmp_path / name)
    algorithm.restore(tmp_path / "fork")
    algorithm.env_runner.env.unwrapped.envs[0].unwrapped.offset = 1
    train_iterations(algorithm, 1)
    algorithm.save(tmp_path / "second")
    assert get_episode_histories(from_checkpoint(tmp_path / "second")) == get_episode_histories(algorithm)

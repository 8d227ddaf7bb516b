"""A training script whose third iteration blocks in a remote runner until a test has sent its signal.

Usage: python -m support.preempted_driver INTERFACE DIRECTORY
"""

import os
import sys
import time
from pathlib import Path

import ray
from gymnasium.envs.classic_control import CartPoleEnv

BLOCKED_ITERATION, BATCH_SIZE = 3, 20
BLOCKED_MARKER, SENT_MARKER = "blocked", "sent"


class BlockingEnv(CartPoleEnv):
    """Writes its process id to `BLOCKED_MARKER` in the middle of `BLOCKED_ITERATION`, and waits for `SENT_MARKER`."""

    def __init__(self, config):
        super().__init__()
        self.directory, self.step_count = config["directory"], 0

    def step(self, action):
        self.step_count += 1
        if self.step_count == BLOCKED_ITERATION * BATCH_SIZE - BATCH_SIZE // 2:
            Path(self.directory, BLOCKED_MARKER).write_text(f"{os.getpid()}\n")
            while not Path(self.directory, SENT_MARKER).exists():
                time.sleep(0.05)
        return super().step(action)


def get_settings(directory):
    return {
        "env_config": {"directory": str(directory)},
        "num_env_runners": 1,
        "train_batch_size_per_learner": BATCH_SIZE,
        "minibatch_size": BATCH_SIZE,
        "num_epochs": 1,
    }


def make_config(directory):
    from ray.rllib.algorithms.ppo import PPOConfig

    return PPOConfig().environment(BlockingEnv).update_from_dict(get_settings(directory))


def start_ray():
    return ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)


def serve_cluster(directory):
    (directory / "address").write_text(f"{start_ray().address_info['gcs_address']}\n")
    time.sleep(600)


def train_with_manager(directory):
    from rllib_restore_fix import CheckpointManager

    with CheckpointManager(directory / "run", every=2) as manager:
        algorithm = manager.restore_or_create(make_config(directory))
        while not manager.should_stop:
            manager.save(algorithm, algorithm.train())
    algorithm.stop()
    sys.exit(128 + manager.stop_signal)


def train_with_tuner(directory):
    from ray import tune

    from rllib_restore_fix import Tuner

    run_config = tune.RunConfig("run", str(directory), verbose=0)
    Tuner.start_or_resume("PPO", param_space=make_config(directory), run_config=run_config).fit()


def train_with_callback(directory):
    from ray import tune

    from rllib_restore_fix import FullStateCallback

    start_ray()
    checkpoints = tune.CheckpointConfig(checkpoint_frequency=1, num_to_keep=1)
    run_config = tune.RunConfig(
        "run", str(directory), checkpoint_config=checkpoints, callbacks=[FullStateCallback()], verbose=0
    )
    tune.Tuner("PPO", param_space=make_config(directory), run_config=run_config).fit()


if __name__ == "__main__":
    functions = {
        "cluster": serve_cluster,
        "manager": train_with_manager,
        "tuner": train_with_tuner,
        "callback": train_with_callback,
    }
    functions[sys.argv[1]](Path(sys.argv[2]))

"""The checkpoints that `scripts/fixtures/make_old_checkpoints` wrote, and the outputs that their Ray computed."""

import gymnasium as gym
import numpy as np

from rllib_restore_fix import load_policy

CHECKPOINTS = [
    *(
        f"ray-1.13/{name}/checkpoint_000002"
        for name in ("a2c", "ppo_tf_conv", "ppo_tf_filter", "ppo_tf_lstm", "ppo_torch")
    ),
    *(
        f"ray-2.9/{name}/checkpoint"
        for name in (
            "dqn_tf", "dqn_torch", "ppo_tf2", "ppo_tf2_conv", "ppo_tf2_lstm", "ppo_torch_conv", "ppo_torch_filter",
            "ppo_torch_lstm_filter", "sac_full_state", "sac_tf", "sac_torch",
        )
    ),
    "ray-2.9/dqn_torch/msgpack",
    *(f"ray-2.40/{name}/checkpoint" for name in ("ppo_filter", "ppo_lstm_filter", "sac")),
]  # fmt: skip
PARTS = [
    "ray-1.13/ppo_torch/checkpoint_000002/checkpoint-2",
    "ray-2.9/ppo_torch_lstm_filter/checkpoint/policies/default_policy",
    "ray-2.40/sac/checkpoint/learner_group/learner/rl_module/default_policy",
]
EXPORTS = [
    "ray-1.13/a2c/exported_checkpoint",
    "ray-1.13/a2c/exported_checkpoint/model",
    "ray-1.13/a2c/exported_model",
    "ray-1.13/ppo_torch/exported_model",
    "ray-2.9/ppo_tf2/exported_model",
    "ray-2.9/ppo_torch_conv/exported_model",
]


class ImageEnv(gym.Env):
    """Replaces the environment class that is defined only in the script that wrote the fixtures."""

    def __init__(self, config=None):
        self.observation_space = gym.spaces.Box(-1, 1, (8, 8, 2), np.float32)
        self.action_space = gym.spaces.Box(-2, 2, (1,), np.float32)

    def reset(self, **kwargs):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action[0]), bool(action[0] > 0), False, {}


def get_spaces(name):
    env = ImageEnv() if "conv" in name else gym.make("CartPole-v1" if "a2c" in name else "Pendulum-v1")
    return {"observation_space": env.observation_space, "action_space": env.action_space}


def get_upgrade_arguments(name):
    """Return the `--set` options that `upgrade` requires for the checkpoint `name`."""
    if "conv" in name:
        return ["--set", "env=support.old_checkpoints:ImageEnv"]
    if "a2c" in name:
        return ["--set", "algorithm=PPO", "--set", "env=CartPole-v1"]
    return []


def load_expected(fixtures, name):
    return np.load(fixtures.joinpath(*name.split("/")[:2], "expected.npz"))


def compute_outputs(policy, observations):
    """Return the greedy actions for one episode's `observations`, and the network outputs that determine them."""
    actions, outputs = [], []
    for observation in observations:
        actions.append(policy.act(observation))
        outputs.append(policy.backend.outputs[0].get("action_dist_inputs"))
    return actions, outputs


def assert_matches_recorded_outputs(fixtures, name, path=None, **options):
    recorded = load_expected(fixtures, name)
    actions, outputs = compute_outputs(load_policy(path or fixtures / name, **options), recorded["observations"])
    np.testing.assert_allclose(actions, recorded["actions"], atol=1e-5, rtol=0)
    if outputs[0] is not None:  # DQN's RLModule outputs only actions.
        np.testing.assert_allclose(outputs, recorded["outputs"], atol=1e-5, rtol=0)

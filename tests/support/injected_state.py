"""A counter in each type of object that users write. Each counter changes what is learned."""

import gymnasium as gym
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2

from rllib_restore_fix import CheckpointAttributes
from support import envs
from support.scenarios import make_ppo_config, register_env


class Callback(DefaultCallbacks):
    episodes = 0

    def on_episode_end(self, **kwargs):
        self.episodes += 1

    def on_episode_step(self, *, episode, **kwargs):
        episode.rewards.data[-1] += self.episodes


class Env(envs.Walk):
    laps = 0

    def reset(self, **kwargs):
        self.laps += 1
        return super().reset(**kwargs)

    def observe(self):
        return super().observe() + self.laps


class Wrapper(gym.RewardWrapper):
    rewards = 0

    def reward(self, reward):
        self.rewards += 1
        return reward + self.rewards % 7


class Connector(ConnectorV2):
    calls = 0

    def __call__(self, *, batch, episodes, **kwargs):
        self.calls += 1
        episodes[0].rewards.data[-1] += self.calls
        return batch


class Learner(PPOTorchLearner):
    losses = 0

    def compute_loss_for_module(self, **kwargs):
        self.losses += 1
        return super().compute_loss_for_module(**kwargs) / self.losses


def add_checkpoint_attributes(cls, names):
    bases = (cls,) if issubclass(cls, CheckpointAttributes) else (CheckpointAttributes, cls)
    return type(cls)(cls.__name__, bases, {"checkpoint_attributes": names, "__module__": __name__})


def make_config(attributes=None):
    """`attributes` has the `checkpoint_attributes` by class name. By default each class omits its counter."""
    callback, env, wrapper, connector, learner = (
        add_checkpoint_attributes(cls, (attributes or {}).get(cls.__name__, ()))
        for cls in (Callback, Env, Wrapper, Connector, Learner)
    )

    def make_env(env_config):
        return wrapper(env(env_config))

    return (
        make_ppo_config(register_env(make_env))
        .callbacks(callback)
        .update_from_dict({"_learner_class": learner, "_learner_connector": lambda *spaces, **options: connector()})
    )

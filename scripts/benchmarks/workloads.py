"""Algorithms with full buffers of real transitions, for the benchmarks."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import SampleBatch


class Pong(gym.Wrapper):
    def __init__(self, config=None):
        frames = gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Pong-v5", frameskip=1))
        stacked = gym.wrappers.FrameStackObservation(frames, 4)
        space = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8)
        super().__init__(gym.wrappers.TransformObservation(stacked, lambda obs: obs.transpose(1, 2, 0).copy(), space))


class NoisyView(gym.ObservationWrapper):
    """Incompressible observations with the size and type of a driving simulator's top view."""

    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = gym.spaces.Box(0, 1, (200, 200, 5), np.float32)

    def observation(self, observation):
        return self.np_random.random(self.observation_space.shape, np.float32)


class Uint8DQNModule(DefaultDQNTorchRLModule):
    """Converts uint8 frames to floats, which RLlib's default encoder requires."""

    def setup(self):
        super().setup()
        self.encoder.register_forward_pre_hook(lambda module, inputs: ({"obs": inputs[0]["obs"].float()},))


@dataclass(frozen=True)
class Workload:
    name: str
    env: object
    steps: int
    policy_stack: bool = False
    times_all_interfaces: bool = False
    file: Path | None = None
    """The cache of the episodes, which gives every implementation the same transitions."""

    @property
    def title(self):
        return f"{self.name}, {'Policy' if self.policy_stack else 'Learner'} stack"

    @property
    def has_images(self):
        return not isinstance(self.env, str)

    def cache_episodes(self, directory):
        file = directory / f"{getattr(self.env, '__name__', self.env)}{self.steps}.pkl"
        if not file.exists():
            directory.mkdir(parents=True, exist_ok=True)
            file.write_bytes(pickle.dumps(self.load_episodes(), pickle.HIGHEST_PROTOCOL))
        return replace(self, file=file)

    def make_config(self):
        config = {"CartPole-v1": PPOConfig, "MountainCarContinuous-v0": SACConfig}.get(self.env, DQNConfig)()
        config.environment(self.env).env_runners(num_env_runners=0)
        if self.policy_stack:
            config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        if not self.steps:
            return config.training(num_epochs=1)
        buffer_type = "MultiAgentPrioritizedReplayBuffer" if self.policy_stack else "PrioritizedEpisodeReplayBuffer"
        buffer = {"type": buffer_type, "capacity": self.steps}
        config.training(num_steps_sampled_before_learning_starts=0, replay_buffer_config=buffer)
        config.reporting(min_time_s_per_iteration=1, min_sample_timesteps_per_iteration=0)
        if isinstance(config, SACConfig):
            return config
        frame_size = 84 if self.env is Pong else 200
        filters = [[16, 8, 4], [16, frame_size // 4, frame_size // 4]]
        if self.policy_stack:
            filters[-1][-1] = 1
            # On this stack, DQN reads the last layer's filter count from `fcnet_hiddens`, whose default is 256.
            model = {"conv_filters": filters, "fcnet_hiddens": filters[-1][:1]}
            return (
                config.environment(is_atari=False)
                .env_runners(preprocessor_pref=None)
                .training(model=model, hiddens=[16])
            )
        spec = RLModuleSpec(Uint8DQNModule)
        return config.rl_module(rl_module_spec=spec, model_config={"conv_filters": filters})

    def load_episodes(self):
        if self.file is None:
            return collect_random_episodes(self.env, self.steps)
        with self.file.open("rb") as stream:
            return pickle.load(stream)

    def fill_buffer(self, algorithm):
        for episode in self.load_episodes():
            algorithm.local_replay_buffer.add(convert_to_batch(episode) if self.policy_stack else episode)
        return algorithm


def collect_random_episodes(env_spec, steps):
    env = gym.make(env_spec) if isinstance(env_spec, str) else env_spec()
    episodes = []
    env.action_space.seed(0)
    env.reset(seed=0)
    while steps > 0:
        episode = SingleAgentEpisode(observation_space=env.observation_space, action_space=env.action_space)
        episode.add_env_reset(*env.reset())
        while not episode.is_done:
            action, steps = env.action_space.sample(), steps - 1
            observation, reward, terminated, truncated, info = env.step(action)
            done_flags = {"terminated": terminated, "truncated": truncated or not steps}
            episode.add_env_step(
                observation, action, reward, info, **done_flags, extra_model_outputs={"weights_seq_no": 0}
            )
        episodes.append(episode.to_numpy())
    return episodes


def concatenate_transitions(episodes):
    return {
        "obs": np.concatenate([episode.get_observations()[:-1] for episode in episodes]),
        "new_obs": np.concatenate([episode.get_observations()[1:] for episode in episodes]),
        "actions": np.concatenate([episode.get_actions() for episode in episodes]),
        "rewards": np.concatenate([episode.get_rewards() for episode in episodes]).astype(np.float32),
    }


def convert_to_batch(episode):
    """Return `episode` as a SampleBatch with the columns that a RolloutWorker produces."""
    count = len(episode)
    is_last, zeros = np.arange(count) == count - 1, np.zeros(count, np.int64)
    columns = concatenate_transitions([episode]) | {"infos": np.array(episode.get_infos()[1:]), "t": np.arange(count)}
    columns |= {"terminateds": is_last & episode.is_terminated, "truncateds": is_last & episode.is_truncated}
    columns |= {"eps_id": zeros + hash(episode.id_), "unroll_id": zeros, "agent_index": zeros}
    return SampleBatch(columns | {"weights": np.ones(count, np.float32)})


MILLION_STEPS = Workload("1M steps", "MountainCarContinuous-v0", 1_000_000, times_all_interfaces=True)
WORKLOADS = [
    Workload("PPO, no buffer", "CartPole-v1", 0),
    MILLION_STEPS,
    Workload("100k steps", "MountainCarContinuous-v0", 100_000, policy_stack=True),
    Workload("Pong, 20k steps", Pong, 20_000),
    Workload("Pong, 20k steps", Pong, 20_000, policy_stack=True),
    Workload("Noise, 1 GB", NoisyView, 1250),
]

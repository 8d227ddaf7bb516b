"""Configs with environments and classes written as users write them, none of which knows about checkpoints."""

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv, PettingZooEnv

from support import envs
from support.scenarios import SMALL, make_ppo_config, make_sac_config, register_env
from support.user_envs import Duel, Inventory


class Curriculum:
    gravity = 9.8


class CurriculumCallback(DefaultCallbacks):
    """Shares one object with the environment, from the first iteration on."""

    def __init__(self):
        self.curriculum, self.episode_count = None, 0

    def on_episode_start(self, *, env, **kwargs):
        self.episode_count += 1
        cart_pole = env.unwrapped.envs[0].unwrapped
        cart_pole.gravity = getattr(cart_pole, "curriculum", Curriculum).gravity + self.episode_count % 3

    def on_train_result(self, *, algorithm, **kwargs):
        if self.curriculum is None:
            self.algorithm, self.curriculum = algorithm, Curriculum()
            algorithm.env_runner.env.unwrapped.envs[0].unwrapped.curriculum = self.curriculum
        self.curriculum.gravity += self.algorithm.iteration


class CountingConnector(ConnectorV2):
    def __init__(self):
        super().__init__()
        self.call_count = 0

    def __call__(self, *, batch, episodes, **kwargs):
        self.call_count += 1
        if len(episodes[0]):
            episodes[0].rewards.data[-1] += self.call_count % 3
        return batch


class AnnealedModule(DefaultPPOTorchRLModule):
    def setup(self):
        super().setup()
        self.temperature = 5.0
        self.register_buffer("running_mean", torch.zeros(4), persistent=False)

    def _forward(self, batch, **kwargs):
        self.temperature *= 0.99
        output = super()._forward(batch, **kwargs)
        return output | {"action_dist_inputs": output["action_dist_inputs"] / self.temperature}

    def _forward_train(self, batch, **kwargs):
        self.running_mean = (self.running_mean + batch["obs"].mean(0)) / 2
        return super()._forward_train({**batch, "obs": batch["obs"] - self.running_mean}, **kwargs)


class AuxiliaryLearner(PPOTorchLearner):
    """Trains a network of its own, with an optimizer and a scheduler that RLlib does not know."""

    def build(self):
        super().build()
        self.predictor = torch.nn.Linear(4, 1)
        self.predictor_optimizer = torch.optim.Adam(self.predictor.parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.predictor_optimizer, step_size=2, gamma=0.9)

    def compute_loss_for_module(self, *, batch, **kwargs):
        error = (self.predictor(batch["obs"]) - 1).square().mean()
        self.predictor_optimizer.zero_grad()
        error.backward()
        self.predictor_optimizer.step()
        self.scheduler.step()
        return super().compute_loss_for_module(batch=batch, **kwargs) * (1 + error.item())


class CountingRunner(SingleAgentEnvRunner):
    sample_count = 0

    def sample(self, **kwargs):
        self.sample_count += 1
        self.env.unwrapped.envs[0].unwrapped.force_mag = 10.0 + self.sample_count
        return super().sample(**kwargs)


class GrowingPolePPO(PPO):
    def setup(self, config):
        super().setup(config)
        self.lengths = [0.5]

    def training_step(self):
        self.lengths.append(self.lengths[-1] * 1.2)
        self.env_runner.env.unwrapped.envs[0].unwrapped.length = self.lengths[-1]
        return super().training_step()


class League(DefaultCallbacks):
    """Adds an opponent after each iteration. The mapping function reads this callback through its closure."""

    def __init__(self):
        self.opponents, self.game_count = [], 0

    def choose_opponent(self):
        self.game_count += 1
        return self.opponents[self.game_count % len(self.opponents)]

    def on_train_result(self, *, algorithm, **kwargs):
        self.opponents.append(f"opponent{len(self.opponents)}")
        options = {"new_should_module_be_updated": ["main"]}
        if len(self.opponents) == 1:
            options["new_agent_to_module_mapping_fn"] = lambda agent, episode, **kwargs: (
                self.choose_opponent() if agent else "main"
            )
        algorithm.add_module(self.opponents[-1], RLModuleSpec.from_module(algorithm.get_module("main")), **options)


def map_agent_to_main(agent, episode, **kwargs):
    return "main"


def use_one_module(config):
    return config.multi_agent(policies=["main"], policy_mapping_fn=map_agent_to_main, policies_to_train=["main"])


def make_counting_connector(*arguments, **options):
    return CountingConnector()


def make_custom_classes_config():
    return (
        make_ppo_config()
        .rl_module(rl_module_spec=RLModuleSpec(AnnealedModule, model_config=SMALL))
        .env_runners(env_runner_cls=CountingRunner)
        .env_runners(env_to_module_connector=make_counting_connector, module_to_env_connector=make_counting_connector)
        .update_from_dict({"_learner_class": AuxiliaryLearner, "_learner_connector": make_counting_connector})
    )


def make_subclass_config():
    config = make_ppo_config().callbacks(CurriculumCallback)
    config.algo_class = GrowingPolePPO
    return config


def make_minigrid(env_config):
    from minigrid.wrappers import ImgObsWrapper

    env = gym.wrappers.FlattenObservation(ImgObsWrapper(gym.make("MiniGrid-Dynamic-Obstacles-6x6-v0")))
    return gym.wrappers.DtypeObservation(env, np.float32)


def make_rock_paper_scissors(env_config):
    from pettingzoo.classic import rps_v2

    return PettingZooEnv(rps_v2.env(max_cycles=7))


def make_particles(env_config):
    import supersuit
    from mpe2 import simple_spread_v4

    env = simple_spread_v4.parallel_env(N=2, max_cycles=11)
    return ParallelPettingZooEnv(supersuit.frame_stack_v1(supersuit.agent_indicator_v0(env), 2))


def make_aec_particles(env_config):
    from mpe2 import simple_spread_v4

    return PettingZooEnv(simple_spread_v4.env(N=2, max_cycles=11))


def flatten_each_agent(env, spaces=None, device=None):
    from ray.rllib.connectors.env_to_module import FlattenObservations

    return FlattenObservations(multi_agent=True)


SCENARIOS = {
    "custom_env": lambda: make_ppo_config(Inventory).env_runners(num_envs_per_env_runner=2),
    "custom_env_async": lambda: make_ppo_config(Inventory).env_runners(
        num_envs_per_env_runner=2, gym_env_vectorize_mode=gym.VectorizeMode.ASYNC
    ),
    "multi_agent_env": lambda: use_one_module(make_ppo_config(Duel)),
    "custom_classes": make_custom_classes_config,
    "custom_classes_remote": lambda: (
        make_custom_classes_config().env_runners(num_env_runners=1).learners(num_learners=1)
    ),
    "subclass_and_callback": make_subclass_config,
    "league": lambda: use_one_module(make_ppo_config(envs.TwoCartPoles, {"num_agents": 2})).callbacks(League),
    "lunar_lander": lambda: make_sac_config("LunarLander-v3", {"continuous": True, "enable_wind": True}),
    "minigrid": lambda: make_ppo_config(register_env(make_minigrid)),
    "pettingzoo_aec": lambda: use_one_module(make_ppo_config(register_env(make_rock_paper_scissors))).env_runners(
        env_to_module_connector=flatten_each_agent
    ),
    "mpe_aec": lambda: use_one_module(make_ppo_config(register_env(make_aec_particles))),
    "mpe_parallel_supersuit": lambda: use_one_module(make_ppo_config(register_env(make_particles))),
}

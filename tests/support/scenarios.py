"""Small, seeded configs of real algorithms on the Learner stack."""

import functools

import gymnasium as gym
import torch
from ray import tune
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_restore_fix import CheckpointAttributes, compat
from support import envs
from support.installed import RAY_MINOR
from support.paths import CONFIGS

SMALL = {"fcnet_hiddens": [16], "head_fcnet_hiddens": [16], "fusionnet_hiddens": [16]}


def get_default_config(name):
    """Look up the algorithm by `name`, because not every Ray version has it."""
    return compat.get_algorithm_class(name).get_default_config()


def make_small_config(config, env, env_config=None, steps=40):
    return (
        config.environment(env, env_config=env_config or {})
        # With a limit of one request, RLlib drops an update for a runner that is still handling the previous one.
        .env_runners(num_env_runners=0, max_requests_in_flight_per_env_runner=8)
        .rl_module(model_config=SMALL)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=steps)
        .debugging(seed=7, log_sys_usage=False)
    )


def make_off_policy_config(config, env, env_config=None, **buffer):
    return make_small_config(config, env, env_config, steps=24).training(
        train_batch_size_per_learner=8,
        num_steps_sampled_before_learning_starts=20,
        target_network_update_freq=7,
        replay_buffer_config={"capacity": 400, **buffer},
    )


def make_sac_config(env="Pendulum-v1", env_config=None, **buffer):
    return make_off_policy_config(SACConfig(), env, env_config, **buffer)


def make_dqn_config(env="CartPole-v1", env_config=None, **buffer):
    return make_off_policy_config(DQNConfig(), env, env_config, **buffer).training(epsilon=[[0, 1.0], [120, 0.1]])


def make_ppo_config(env="CartPole-v1", env_config=None):
    config = make_small_config(PPOConfig(), env, env_config, steps=0)
    return config.training(train_batch_size_per_learner=60, minibatch_size=30, num_epochs=2, lr=1e-3)


def make_impala_config(config):
    compat.switch_stack(config, learner_stack=True)  # It is not yet the default on Ray 2.39.
    return (
        make_small_config(config, "CartPole-v1")
        .env_runners(rollout_fragment_length=10)
        .training(train_batch_size_per_learner=30, entropy_coeff=[[0, 0.1], [300, 0.0]])
        .learners(num_learners=1 if compat.RESTRICTS_IMPALA_LEARNER else 0)
    )


def make_filter_connector(env, spaces=None, device=None):
    return MeanStdFilter()


def make_flatten_connector(env, spaces=None, device=None):
    return FlattenObservations()


def map_agent_to_module(agent, episode, **kwargs):
    return f"p{agent}"


def add_two_agents(config):
    return config.environment(env_config={"num_agents": 2}).multi_agent(
        policies=["p0", "p1"], policy_mapping_fn=map_agent_to_module
    )


def register_env(creator):
    tune.register_env(creator.__name__, creator)
    return creator.__name__


class Curriculum(CheckpointAttributes, DefaultCallbacks):
    """Its count changes the rewards that are learned from, so losing it changes the weights."""

    checkpoint_attributes = ("episodes",)

    def __init__(self):
        self.episodes = 0

    def on_episode_end(self, *, env, env_index, **kwargs):
        self.episodes += 1

    def on_episode_step(self, *, episode, **kwargs):
        episode.rewards.data[-1] += self.episodes


class LossDecayLearner(CheckpointAttributes, PPOTorchLearner):
    checkpoint_attributes = ("scale",)
    scale = 1.0

    def compute_loss_for_module(self, **kwargs):
        self.scale *= 0.9
        return self.scale * super().compute_loss_for_module(**kwargs)


class SelfPlay(DefaultCallbacks):
    """Freezes a new opponent after every second iteration."""

    def on_train_result(self, *, algorithm, **kwargs):
        if algorithm.iteration % 2 == 0:
            name = f"opponent{algorithm.iteration}"
            algorithm.add_module(
                name,
                RLModuleSpec.from_module(algorithm.get_module("p0")),
                new_agent_to_module_mapping_fn=lambda agent, episode, **kwargs: name if agent else "p0",
                new_should_module_be_updated=["p0"],
            )


def make_self_play_config():
    return add_two_agents(make_ppo_config(envs.TwoCartPoles)).callbacks(SelfPlay)


def make_dreamer_config():
    return (
        compat.get_algorithm_class("DreamerV3")
        .get_default_config()
        .environment("CartPole-v1")
        .training(model_size="nano", training_ratio=8, batch_size_B=2, batch_length_T=8, horizon_H=3)
        .reporting(min_sample_timesteps_per_iteration=0)
        .env_runners(rollout_fragment_length=4)
        .debugging(seed=7, log_sys_usage=False)
    )


def make_offline_config(config, batches_per_update=3):
    env = gym.make("Pendulum-v1")
    compat.switch_stack(config, learner_stack=True)  # It is not yet the default on Ray 2.39.
    return (
        make_small_config(config, "Pendulum-v1", steps=0)
        .environment(observation_space=env.observation_space, action_space=env.action_space)
        .offline_data(
            input_=[str(CONFIGS / "data/pendulum_random.parquet")],
            # With a larger value of either, stock RLlib's batch order is nondeterministic.
            map_batches_kwargs={"concurrency": 1},
            iter_batches_kwargs={"prefetch_batches": 1},
            # Older Ray requires a column of episode ids, and accepts any column.
            input_read_schema={"eps_id": "rewards"} if RAY_MINOR < 47 else {},
            dataset_num_iters_per_learner=batches_per_update,
        )
        .training(train_batch_size_per_learner=125)
        .reporting(min_train_timesteps_per_iteration=0)
    )


SCHEDULES = {"lr": [[0, 1e-3], [400, 1e-5]], "entropy_coeff": [[0, 0.1], [400, 0.0]]}
LOCAL = {
    "sac": make_sac_config,
    "sac_wrapped_buffer_n_step": lambda: make_sac_config(envs.Walk, capacity=50).training(n_step=(1, 3)),
    "sac_standard_wrappers": lambda: make_sac_config(
        register_env(envs.make_wrapped_pendulum), type="EpisodeReplayBuffer"
    ),
    "sac_mujoco": lambda: make_sac_config("Ant-v5"),
    "sac_multi_agent": lambda: add_two_agents(
        make_sac_config(
            envs.TwoPendulums,
            type="MultiAgentPrioritizedEpisodeReplayBuffer",
            alpha=0.6,
            beta=0.4,
            capacity=60,
        )
    ),
    "tqc": lambda: make_off_policy_config(get_default_config("TQC"), "Pendulum-v1").training(n_quantiles=5),
    "dqn_several_envs": lambda: make_dqn_config().env_runners(num_envs_per_env_runner=3).training(n_step=3),
    "dqn_dict_and_tuple_observations": lambda: make_dqn_config(envs.NestedWalk, {"discrete": True}).env_runners(
        env_to_module_connector=make_flatten_connector
    ),
    "dqn_multi_agent": lambda: add_two_agents(make_dqn_config(envs.TwoCartPoles, type="MultiAgentEpisodeReplayBuffer")),
    "ppo_schedules_filter": lambda: (
        make_ppo_config().training(**SCHEDULES).env_runners(env_to_module_connector=make_filter_connector)
    ),
    "ppo_lstm": lambda: (
        make_ppo_config()
        .rl_module(model_config=SMALL | {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 5})
        .env_runners(num_envs_per_env_runner=2)
    ),
    "ppo_async_vector": lambda: make_ppo_config(envs.Walk, {"length": 10}).env_runners(
        num_envs_per_env_runner=2, gym_env_vectorize_mode=gym.VectorizeMode.ASYNC
    ),
    "ppo_toy_text": lambda: make_ppo_config("Taxi-v3").env_runners(env_to_module_connector=make_flatten_connector),
    "ppo_atari": lambda: make_ppo_config(register_env(envs.make_wrapped_atari)).rl_module(
        model_config={"conv_filters": [[4, 8, 4]], "head_fcnet_hiddens": [8]}
    ),
    "ppo_torch_schedulers": lambda: make_ppo_config().experimental(
        _torch_lr_scheduler_classes=[functools.partial(torch.optim.lr_scheduler.StepLR, step_size=2, gamma=0.5)],
        _torch_grad_scaler_class=functools.partial(torch.amp.GradScaler, "cpu", growth_interval=3),
    ),
    "ppo_users_state": lambda: (
        make_ppo_config(envs.Walk).callbacks(Curriculum).update_from_dict({"_learner_class": LossDecayLearner})
    ),
    "ppo_evaluation": lambda: make_ppo_config().evaluation(
        evaluation_interval=1, evaluation_duration=25, evaluation_duration_unit="timesteps"
    ),
    "ppo_taking_turns": lambda: make_ppo_config(envs.TakingTurns).multi_agent(
        policies=["pleft", "pright"], policy_mapping_fn=map_agent_to_module
    ),
    "ppo_self_play": make_self_play_config,
    "dreamerv3": make_dreamer_config,
    "impala": lambda: make_impala_config(IMPALAConfig()),
}
REMOTE = {
    "sac_two_runners_two_learners": lambda: (
        make_sac_config(envs.Walk).env_runners(num_env_runners=2).learners(num_learners=2)
    ),
    "dqn_remote_runner_and_learner": lambda: (
        make_dqn_config().env_runners(num_env_runners=1, num_envs_per_env_runner=2).learners(num_learners=1)
    ),
    "ppo_remote_filter_schedules_evaluation": lambda: (
        make_ppo_config(envs.Walk)
        .training(**SCHEDULES)
        .env_runners(num_env_runners=2, env_to_module_connector=make_filter_connector)
        .env_runners(**{} if RAY_MINOR < 45 else {"create_local_env_runner": False})
        # Older Ray sends a remote evaluation runner a number of requests that depends on timing.
        .evaluation(evaluation_interval=1, evaluation_num_env_runners=0 if RAY_MINOR < 55 else 1, evaluation_duration=2)
        .callbacks(Curriculum)
    ),
    "ppo_remote_self_play": lambda: make_self_play_config().env_runners(num_env_runners=1),
}
OFFLINE = {
    "bc": lambda: make_offline_config(BCConfig(), batches_per_update=1),
    "marwil": lambda: make_offline_config(MARWILConfig()),
    "cql": lambda: make_offline_config(CQLConfig()).training(bc_iters=1, num_actions=2).update_from_dict({"lr": None}),
    "iql": lambda: make_offline_config(get_default_config("IQL")),
}
_APPO_BUFFER_SETTINGS = {"circular_buffer_num_batches": 1} if RAY_MINOR >= 40 else {}
# These are not reproducible from a seed even without a restore.
UNREPEATABLE = {
    "appo": lambda: make_impala_config(APPOConfig()).training(use_kl_loss=True, **_APPO_BUFFER_SETTINGS),
}
# The first Ray minor on which stock RLlib runs each of these scenarios, with the libraries that it is tested with.
_FIRST_MINORS = {
    "ppo_async_vector": 41, "sac_standard_wrappers": 47, "ppo_taking_turns": 43, "dreamerv3": 49, "iql": 49,
    "tqc": 54, "ppo_atari": 55,
}  # fmt: skip
_UNSUPPORTED_NAMES = {name for name, minor in _FIRST_MINORS.items() if minor > RAY_MINOR}
if RAY_MINOR < 54:
    UNREPEATABLE["impala"] = LOCAL.pop("impala")  # Those versions do not wait for the learner thread.
LOCAL, OFFLINE = ({name: group[name] for name in group if name not in _UNSUPPORTED_NAMES} for group in (LOCAL, OFFLINE))
SCENARIOS = LOCAL | REMOTE | OFFLINE | UNREPEATABLE

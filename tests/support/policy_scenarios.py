"""Small, seeded configs of real algorithms on the Policy stack, for every supported Ray."""

import functools
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.offline import JsonWriter
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_restore_fix import CheckpointAttributes, compat
from support import envs

SMALL = {"fcnet_hiddens": [16]}
SCHEDULES = {"lr_schedule": [[0, 1e-3], [400, 1e-5]], "entropy_coeff_schedule": [[0, 0.1], [400, 0.0]]}
PRIORITIZED = {"type": "MultiAgentPrioritizedReplayBuffer", "prioritized_replay_alpha": 0.6}


def make_config(algorithm, **settings):
    config = compat.get_algorithm_class(algorithm).get_default_config()
    compat.switch_stack(config, learner_stack=False)
    defaults = {"num_env_runners": 0, "model": SMALL, "min_time_s_per_iteration": 0, "seed": 7, "log_sys_usage": False}
    settings = defaults | settings
    if "train_batch_size" in settings and hasattr(config, "train_batch_size_per_learner"):
        config.train_batch_size_per_learner = None
    return config.update_from_dict({compat.SETTING_NAMES.get(key, key): value for key, value in settings.items()})


def make_off_policy_config(algorithm, buffer=None, **settings):
    defaults = {
        "min_sample_timesteps_per_iteration": 24,
        "rollout_fragment_length": 3,
        "train_batch_size": 8,
        "num_steps_sampled_before_learning_starts": 20,
        "target_network_update_freq": 7,
        "replay_buffer_config": PRIORITIZED | {"capacity": 400} | (buffer or {}),
    }
    return make_config(algorithm, **defaults | settings)


def make_sac_config(**settings):
    defaults = {"env": "Pendulum-v1", "q_model_config": SMALL, "policy_model_config": SMALL, "lr": 1e-3}
    return make_off_policy_config("SAC", **defaults | settings)


def make_dqn_config(**settings):
    defaults = {"env": "CartPole-v1", "hiddens": [8], "exploration_config": {"epsilon_timesteps": 120}}
    return make_off_policy_config("DQN", **defaults | settings)


def make_ppo_config(**settings):
    defaults = {"env": "CartPole-v1", "train_batch_size": 60, "minibatch_size": 30, "num_epochs": 2, "lr": 1e-3}
    return make_config("PPO", **defaults | settings)


def make_impala_config(algorithm, **settings):
    defaults = {"env": "CartPole-v1", "rollout_fragment_length": 10, "train_batch_size": 30, "num_gpus": 0}
    return make_config(
        algorithm,
        **defaults | {"min_sample_timesteps_per_iteration": 40, "lr_schedule": SCHEDULES["lr_schedule"]} | settings,
    )


@functools.cache
def write_offline_episodes():
    """Return a directory of JSON files, which all processes of a test run share."""
    directory = Path(os.environ["HOME"], "pendulum")
    if not directory.exists():
        writer, rng = JsonWriter(str(directory), max_file_size=4000), np.random.default_rng(0)
        for episode in range(20):
            columns = {name: rng.normal(size=(10, 3)).astype(np.float32) for name in ("obs", "new_obs")}
            columns |= {"actions": rng.uniform(-1, 1, (10, 1)).astype(np.float32), "rewards": rng.normal(size=10)}
            columns |= {"terminateds": np.arange(10) == 9, "truncateds": np.zeros(10, bool)}
            writer.write(SampleBatch(columns | {"eps_id": np.full(10, episode), "agent_index": np.zeros(10, int)}))
    return str(directory)


def make_offline_config(algorithm, **settings):
    env = gym.make("Pendulum-v1")
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    defaults = {"input": write_offline_episodes(), "train_batch_size": 30, "actions_in_input_normalized": True}
    return make_config(algorithm, **spaces | defaults | {"min_train_timesteps_per_iteration": 0} | settings)


def map_agent_to_policy(agent, *args, **kwargs):
    return f"p{agent}"


def make_two_agent_settings(**specs):
    policies = {"p0": PolicySpec(), "p1": PolicySpec()} | specs
    return {"env_config": {"num_agents": 2}, "policies": policies, "policy_mapping_fn": map_agent_to_policy}


class SelfPlay(DefaultCallbacks):
    """Freezes a new opponent after every iteration."""

    def on_train_result(self, *, algorithm, **kwargs):
        name, main = f"opponent{algorithm.iteration}", algorithm.get_policy("p0")
        algorithm.add_policy(
            name,
            type(main),
            policy_state=main.get_state(),
            policy_mapping_fn=self.make_policy_mapping(algorithm.iteration),
            policies_to_train=["p0"],
        )

    def make_policy_mapping(self, iteration):
        return lambda agent, *args, **kwargs: f"opponent{iteration}" if agent else "p0"


class SelfPlayWithRematches(SelfPlay):
    """Plays against the opponent from two iterations earlier, so that swapped-out policies affect training."""

    def make_policy_mapping(self, iteration):
        return super().make_policy_mapping(max(1, iteration - 2))


class Curriculum(CheckpointAttributes, DefaultCallbacks):
    """Its count changes the rewards that are learned from, and it changes a policy's config as users do."""

    checkpoint_attributes = ("batches",)

    def __init__(self):
        super().__init__()
        self.batches = 0

    def on_sample_end(self, *, worker, samples, **kwargs):
        self.batches += 1
        for batch in samples.as_multi_agent().policy_batches.values():
            batch["value_targets"] = batch["value_targets"] + self.batches

    def on_train_result(self, *, algorithm, **kwargs):
        algorithm.get_policy().config["vf_loss_coeff"] *= 0.5


class CoolingPolicy(CheckpointAttributes, PPOTorchPolicy):
    """Declares one value in `checkpoint_attributes`, and adds another to RLlib's state."""

    checkpoint_attributes = ("scale",)
    scale, shift = 1.0, 0.0

    def loss(self, model, dist_class, train_batch):
        self.scale, self.shift = self.scale * 0.9, self.shift + 0.1
        return self.scale * super().loss(model, dist_class, train_batch) + self.shift * model.value_function().mean()

    def get_state(self):
        return super().get_state() | {"shift": self.shift}

    def set_state(self, state):
        self.shift = state["shift"]
        super().set_state(state)


def make_self_play_config(callbacks=SelfPlay, **settings):
    return make_ppo_config(env=envs.TwoCartPoles, callbacks=callbacks, **make_two_agent_settings(), **settings)


LSTM = SMALL | {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 5, "lstm_use_prev_reward": True}
EVALUATION = {"evaluation_interval": 1, "evaluation_duration": 25, "evaluation_duration_unit": "timesteps"}
LOCAL = {
    "sac": make_sac_config,
    "sac_wrapped_buffer_n_step": lambda: make_sac_config(env=envs.Walk, buffer={"capacity": 50}, n_step=3),
    "sac_multi_agent": lambda: make_sac_config(
        env=envs.TwoPendulums, buffer={"type": "MultiAgentReplayBuffer"}, **make_two_agent_settings()
    ),
    "sac_two_towers": lambda: make_sac_config(num_gpus=2, _fake_gpus=True),
    "sac_correlated_noise": lambda: make_sac_config(
        exploration_config={"type": "OrnsteinUhlenbeckNoise", "random_timesteps": 0}
    ),
    "dqn_several_envs": lambda: make_dqn_config(num_envs_per_env_runner=3, lr_schedule=SCHEDULES["lr_schedule"]),
    "dqn_nested_observations": lambda: make_dqn_config(env=envs.NestedWalk, env_config={"discrete": True}),
    "ppo_schedules_filter_evaluation": lambda: make_ppo_config(
        observation_filter="MeanStdFilter", **SCHEDULES, **EVALUATION
    ),
    "ppo_lstm": lambda: make_ppo_config(model=LSTM, num_envs_per_env_runner=2),
    "ppo_whole_episodes": lambda: make_ppo_config(
        env=envs.Walk, batch_mode="complete_episodes", num_envs_per_env_runner=4
    ),
    "ppo_users_state": lambda: make_ppo_config(
        env=envs.Walk, callbacks=Curriculum, policies={"default_policy": PolicySpec(CoolingPolicy)}
    ),
    "ppo_self_play": lambda: make_self_play_config(observation_filter="MeanStdFilter"),
    "ppo_league": lambda: make_self_play_config(policy_map_capacity=3, policy_states_are_swappable=True),
    "ppo_league_rematches": lambda: make_self_play_config(
        SelfPlayWithRematches,
        lr=0.05,
        batch_mode="complete_episodes",
        policy_map_capacity=3,
        policy_states_are_swappable=True,
    ),
    "bc": lambda: make_offline_config("BC"),
    "marwil": lambda: make_offline_config("MARWIL", shuffle_buffer_size=3),
    "cql": lambda: make_offline_config(
        "CQL", bc_iters=2, num_actions=2, q_model_config=SMALL, policy_model_config=SMALL
    ),
}
REMOTE = {
    "sac_remote": lambda: make_sac_config(env=envs.Walk, num_env_runners=1, num_envs_per_env_runner=2),
    "dqn_remote_multi_agent": lambda: make_dqn_config(
        env=envs.TwoCartPoles, num_env_runners=1, **make_two_agent_settings()
    ),
    "ppo_remote_lstm_filter_schedules": lambda: make_ppo_config(
        num_env_runners=2, model=LSTM, observation_filter="MeanStdFilter", **SCHEDULES
    ),
}
# Their learner thread races with sampling, so they are not reproducible from a seed even without a restore.
UNREPEATABLE = {
    "impala": lambda: make_impala_config(
        "IMPALA", simple_optimizer=True, replay_proportion=0.5, replay_buffer_num_slots=4
    ),
    "appo": lambda: make_impala_config("APPO", use_kl_loss=True),
}
SCENARIOS = LOCAL | REMOTE | UNREPEATABLE

"""Cases that users reported on Ray 2.9, for every Ray before 2.39."""

import socket

import gymnasium as gym
import pytest
import yaml
from ray.rllib.env.policy_client import PolicyClient
from ray.rllib.env.policy_server_input import PolicyServerInput
from support import envs
from support.policy_scenarios import make_ppo_config
from support.processes import run_in_new_process
from support.training import build_algorithm, hash_weights
from support.tuning import (
    Tracing,
    assert_logs_have_each_iteration_once,
    list_trial_directories,
    make_run_config,
    read_column,
)

import rllib_restore_fix
from rllib_restore_fix import ConfigError, Tuner, from_checkpoint

pytestmark = [pytest.mark.old_ray, pytest.mark.usefixtures("cluster")]
DRIVING_YAML = """\
framework: torch
num_workers: 1
num_gpus_per_worker: 0
num_cpus_per_worker: 1
num_gpus: 0
seed: 1
rollout_fragment_length: 4
train_batch_size: 4
min_time_s_per_iteration: 0
min_sample_timesteps_per_iteration: 8
num_steps_sampled_before_learning_starts: 4
tau: 0.005
target_network_update_freq: 1
optimization: {actor_learning_rate: 0.0003, critic_learning_rate: 0.0003, entropy_learning_rate: 0.0003}
replay_buffer_config: {type: MultiAgentPrioritizedReplayBuffer, capacity: 100}
q_model_config: &model
  conv_filters: [[4, [10, 10], 10], [4, [20, 20], 1]]
  fcnet_hiddens: [8]
policy_model_config: *model
"""


class TracingSAC(Tracing):
    """Adds to each result the state after the last restore and the state at the end of the iteration."""

    def on_checkpoint_loaded(self, *, algorithm, **kwargs):
        self.loaded = self.describe_state(algorithm)

    def on_train_result(self, *, algorithm, result, **kwargs):
        super().on_train_result(algorithm=algorithm, result=result)
        result["loaded"], result["ended"] = getattr(self, "loaded", None), self.describe_state(algorithm)

    def describe_state(self, algorithm):
        policy = algorithm.get_policy()
        target = sum(tensor.double().sum().item() for tensor in policy.target_model.state_dict().values())
        steps = [int(next(iter(optimizer.state.values()))["step"]) for optimizer in policy._optimizers]
        return repr((target, policy.model.log_alpha.item(), steps, len(algorithm.local_replay_buffer)))


def test_sac_resumes_after_a_simulator_crash_with_only_the_tuner_import_changed(tmp_path):
    config = yaml.safe_load(DRIVING_YAML) | {"env": envs.DrivingSimulator, "callbacks": TracingSAC}
    config["env_config"] = {"crash_at": 28, "crash_marker": str(tmp_path / "crashed")}
    (crashed,) = Tuner("SAC", param_space=config, run_config=make_run_config(tmp_path / "run", 5, keep=2)).fit()
    assert "the simulator closed the connection" in str(crashed.error)
    (resumed,) = Tuner.restore(str(tmp_path / "run"), "SAC", resume_errored=True).fit()
    (trial,) = list_trial_directories(tmp_path / "run")
    assert resumed.error is None
    assert read_column(trial, "loaded")[3] == read_column(trial, "ended")[2]
    assert read_column(trial, "buffer") == [8, 16, 24, 32, 40]
    assert len(list(trial.glob("checkpoint_*"))) == 2
    assert_logs_have_each_iteration_once(trial, 5)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def make_server_input(port):
    return lambda context: PolicyServerInput(context, "127.0.0.1", port)


def run_episodes_and_train(algorithm, port):
    client, env = PolicyClient(f"http://127.0.0.1:{port}", inference_mode="remote"), gym.make("CartPole-v1")
    for seed in range(14):
        episode, (observation, _), done = client.start_episode(), env.reset(seed=seed), False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(client.get_action(episode, observation))
            client.log_returns(episode, reward)
            done = terminated or truncated
        client.end_episode(episode, observation)
    return algorithm.train()["training_iteration"]


def read_learning_state(algorithm):
    policy = algorithm.get_policy()
    slots = policy._optimizers[0].state_dict()["state"]
    return hash_weights(algorithm), policy.kl_coeff, [slot["exp_avg"].tolist() for slot in slots.values()]


def train_and_save_server(directory, port):
    env = gym.make("CartPole-v1")
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    algorithm = build_algorithm(
        make_ppo_config(env=None, input=make_server_input(port), enable_connectors=False, **spaces)
    )
    run_episodes_and_train(algorithm, port)
    algorithm.save(directory)
    return read_learning_state(algorithm)


def test_policy_server_resumes_on_the_same_or_another_port_and_serves_a_client(tmp_path):
    port = find_free_port()
    state = run_in_new_process(train_and_save_server, tmp_path, port)
    other_port = find_free_port()
    for server_port, overrides in ((port, None), (other_port, {"input": make_server_input(other_port)})):
        algorithm = from_checkpoint(tmp_path, overrides=overrides)
        assert read_learning_state(algorithm) == state
        assert algorithm.restore_report.lost.keys() == {"requests_in_flight"}
        assert run_episodes_and_train(algorithm, server_port) == 2
        assert read_learning_state(algorithm) != state


@pytest.mark.parametrize("name", ["RestorableTQC", "RestorableIQL"])
def test_class_that_this_ray_lacks_raises_config_error(name):
    with pytest.raises(ConfigError, match=r"Ray 2\.\d+\.\d+ cannot provide"):
        getattr(rllib_restore_fix, name)

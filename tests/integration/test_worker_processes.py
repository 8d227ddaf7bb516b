"""Aggregators, dead and restarted runners, and runners that record offline data."""

import json
import time

import gymnasium as gym
import numpy as np
import pytest
import ray
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from support import aggregators, policy_scenarios, scenarios
from support.commands import run_cli
from support.training import build_algorithm, hash_weights, train_and_save

from rllib_restore_fix import RestoreError, compat, load_policy
from rllib_restore_fix.audit.graph import capture_object_graph, find_differences
from rllib_restore_fix.state.core.workers import AGGREGATOR, LEARNER, RUNNER, WorkerId, call_on_workers
from rllib_restore_fix.state.user.process import PROCESS_ATTRIBUTE
from rllib_restore_fix.state.user.worker_objects import get_callbacks

pytestmark = pytest.mark.usefixtures("cluster")
STACKS = ["learner", pytest.param("policy", marks=pytest.mark.slow)]


@pytest.fixture
def build():
    """Builds algorithms, and stops them after the test."""
    algorithms = []

    def build_and_track(config):
        algorithms.append(build_algorithm(config))
        return algorithms[-1]

    yield build_and_track
    for algorithm in algorithms:
        algorithm.stop()


def call_on_role(algorithm, role, function):
    return list(call_on_workers(algorithm, role, function).values())


def read_sites(directory):
    return json.loads(run_cli("inspect", directory, "--json"))["sites"]


@pytest.fixture(scope="module")
def aggregator_run(cluster, tmp_path_factory):
    """The checkpoint of a run with one aggregator, and that run's object graph."""
    directory = tmp_path_factory.mktemp("aggregator")
    algorithm = build_algorithm(aggregators.make_aggregator_config(1))
    call_on_workers(algorithm, AGGREGATOR, aggregators.set_call_counts)
    algorithm.save(directory)
    graph = capture_object_graph(algorithm)
    algorithm.stop()
    return directory, graph


def test_an_aggregator_is_restored_and_audited(aggregator_run, build):
    directory, saved_graph = aggregator_run
    algorithm = build(aggregators.make_aggregator_config(1))

    def list_differences():
        graph = capture_object_graph(algorithm)
        return [each.path for each in find_differences(saved_graph["aggregator.0"], graph["aggregator.0"])]

    assert any(path.endswith(".call_count") for path in list_differences())
    algorithm.restore(directory)
    assert call_on_role(algorithm, AGGREGATOR, aggregators.get_call_counts) == [[5, 5, 5]]
    assert list_differences() == []
    assert algorithm.restore_report.lost.keys() == {"requests_in_flight"}
    assert read_sites(directory)[AGGREGATOR] == [0]


@pytest.mark.slow
def test_an_added_aggregator_gets_a_copy_of_the_state_and_its_own_seed(aggregator_run, build):
    algorithm = build(aggregators.make_aggregator_config(2))
    algorithm.restore(aggregator_run[0])
    assert call_on_role(algorithm, AGGREGATOR, aggregators.get_call_counts) == [[5, 5, 5]] * 2
    assert len(set(call_on_role(algorithm, AGGREGATOR, aggregators.get_random_state))) == 2


def test_without_aggregators_the_learner_gets_their_connector_state(aggregator_run, build):
    algorithm = build(aggregators.make_aggregator_config(0))
    algorithm.restore(aggregator_run[0])
    assert call_on_role(algorithm, LEARNER, aggregators.get_call_counts) == [[0, 5, 5]]
    assert "learner/CountingConnector cannot move" in algorithm.restore_report.lost["user_state"]


@pytest.mark.slow
def test_a_checkpoint_without_the_role_gives_aggregators_the_learners_connector_state(tmp_path, build):
    saved = build(aggregators.make_aggregator_config(0))
    call_on_workers(saved, LEARNER, aggregators.set_call_counts)
    saved.save(tmp_path)
    assert AGGREGATOR not in read_sites(tmp_path)
    algorithm = build(aggregators.make_aggregator_config(1))
    algorithm.restore(tmp_path)
    assert call_on_role(algorithm, AGGREGATOR, aggregators.get_call_counts) == [[0, 5, 5]]
    assert "connectors" not in algorithm.restore_report.lost
    assert "user_state" in algorithm.restore_report.lost


class EpisodeCounter(DefaultCallbacks):
    def __init__(self):
        super().__init__()
        self.episode_count = 0

    def on_episode_end(self, **kwargs):
        self.episode_count += 1


def make_remote_config(stack, restarts):
    config = scenarios.make_ppo_config() if stack == "learner" else policy_scenarios.make_ppo_config()
    config.env_runners(num_env_runners=1).callbacks(EpisodeCounter)
    return config.fault_tolerance(restart_failed_env_runners=restarts, delay_between_env_runner_restarts_s=0)


def kill_runner(algorithm, no_restart=True):
    actor = compat.get_actor_manager(algorithm.env_runner_group).actors()[1]
    ray.get(actor.ping.remote())  # A pending request would fail, and RLlib would then mark the runner as unhealthy.
    ray.kill(actor, no_restart=no_restart)
    # The kill is asynchronous. This call fails once the process has exited.
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(actor.apply.remote(lambda runner: time.sleep(60)))


@pytest.mark.parametrize("stack", STACKS)
def test_a_dead_runner_without_restarts_costs_only_its_own_state(tmp_path, build, stack):
    algorithm = build(make_remote_config(stack, restarts=False))
    initial_weights = hash_weights(algorithm)
    algorithm.save(tmp_path / "initial")
    run_cli("export", tmp_path / "initial", tmp_path / "initial.safetensors")
    algorithm.train()
    trained_weights = hash_weights(algorithm)
    kill_runner(algorithm)

    algorithm.save(tmp_path / "trained")
    assert read_sites(tmp_path / "trained")[RUNNER] == [0]
    # With these parts skipped, the dead runner is the export's only loss.
    absent_parts = ("env", "metrics", "rng", "optimizers", "coefficients", "counters")
    for name, skip in (("initial", ()), ("initial.safetensors", absent_parts)):
        with pytest.raises(RestoreError, match=r"would lose: env_runner\.1 \([^)]*\)\.$"):
            algorithm.restore(str(tmp_path / name), skip=skip, strict=True)
        assert hash_weights(algorithm) == trained_weights

    for name, expected_weights in (("initial", initial_weights), ("trained", trained_weights)):
        algorithm.restore(tmp_path / name)
        assert algorithm.restore_report.lost.keys() == {"env_runner.1"}
        assert hash_weights(algorithm) == expected_weights
    # The config does not tolerate the failure, and neither the save nor the restore may hide it.
    with pytest.raises(ray.exceptions.RayActorError):
        algorithm.train()


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["learner", "policy"])
def test_the_attributes_of_a_restarted_runner_are_saved_and_restored(tmp_path, build, stack):
    def call_on_runner(algorithm, function):
        return call_on_workers(algorithm, RUNNER, function, only=[WorkerId(RUNNER, 1)]).get(WorkerId(RUNNER, 1))

    def get_episode_count(runner, worker_id):
        return get_callbacks(runner)["EpisodeCounter"].episode_count

    def restart_runner(algorithm):
        kill_runner(algorithm, no_restart=False)
        wait_for_runner(algorithm)
        assert call_on_runner(algorithm, lambda runner, worker_id: PROCESS_ATTRIBUTE in vars(runner)) is False

    algorithm = build(make_remote_config(stack, restarts=True))
    restart_runner(algorithm)
    algorithm.train()
    expected_count = call_on_runner(algorithm, get_episode_count)
    assert expected_count > 0
    algorithm.save(tmp_path)
    algorithm.train()
    expected_weights = hash_weights(algorithm)

    restart_runner(algorithm)
    for restored in (algorithm, build(make_remote_config(stack, restarts=True))):
        restored.restore(tmp_path, strict=True)
        assert call_on_runner(restored, get_episode_count) == expected_count
        restored.train()
        assert hash_weights(restored) == expected_weights


def wait_for_runner(algorithm, timeout_s=120):
    actor, deadline = compat.get_actor_manager(algorithm.env_runner_group).actors()[1], time.monotonic() + timeout_s
    while True:
        try:
            return ray.get(actor.ping.remote())
        except ray.exceptions.RayActorError:
            assert time.monotonic() < deadline
            time.sleep(0.2)


def test_unwritten_rows_and_the_file_counter_are_restored(tmp_path, build):
    def make_config():
        return scenarios.make_ppo_config().offline_data(
            output=str(tmp_path / "output"), output_write_episodes=False, output_max_rows_per_file=1000
        )

    saved = train_and_save(make_config(), tmp_path / "checkpoint", iterations=1)
    restored = build(make_config())
    restored.restore(tmp_path / "checkpoint", strict=True)
    runners = saved.env_runner, restored.env_runner
    assert len(runners[0]._samples) == 60
    np.testing.assert_equal(*([runner._samples, runner._sample_counter] for runner in runners))
    for runner in runners:
        runner._samples.clear()  # Older Ray versions write the remaining rows in `stop`.
    saved.stop()


class OffsetEnv(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config=None):
        self.observation_space = gym.spaces.MultiDiscrete([3, 4], start=[5, -2])

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


def test_a_policy_checkpoint_and_its_exports_keep_the_start_of_a_space(tmp_path, build):
    build(policy_scenarios.make_ppo_config(env=OffsetEnv)).save(tmp_path / "checkpoint")
    for name in ("policy.safetensors", "policy.onnx"):
        run_cli("export", tmp_path / "checkpoint", tmp_path / name)
    assert load_policy(tmp_path / "policy.safetensors").observation_space == OffsetEnv().observation_space

"""Users' environments and classes on the Learner stack resume exactly, with no opt-in."""

import logging

import pytest
from support import simulator
from support.commands import run_cli
from support.resuming import Experiment, make_cases
from support.scenarios import make_ppo_config
from support.training import build_algorithm, hash_weights, train_iterations
from support.user_scenarios import SCENARIOS

from rllib_restore_fix import RestoreError, from_checkpoint

CASES = make_cases("user_scenarios", list(SCENARIOS), slow={"custom_classes_remote", "mpe_aec", "pettingzoo_aec"})


@pytest.fixture(scope="module")
def experiment(cluster, tmp_path_factory):
    return Experiment(tmp_path_factory.mktemp("user_state"), cluster, "user_scenarios")


@pytest.mark.parametrize("name", CASES)
def test_resumes_bit_exactly_in_a_new_process(experiment, name):
    experiment.assert_same_bits(name)


@pytest.mark.parametrize("name", CASES)
def test_the_object_graph_is_the_same_after_a_restore(experiment, name):
    assert experiment.list_differences(name) == []


@pytest.mark.parametrize(
    "name", make_cases("user_scenarios", ["custom_classes", "lunar_lander"], slow={"lunar_lander"})
)
def test_saving_changes_nothing(experiment, name):
    assert experiment.get_original(name).iterations == experiment.get_uninterrupted(name).iterations


@pytest.mark.parametrize("name", make_cases("user_scenarios", ["custom_classes"]))
def test_skipping_user_state_loses_the_attributes_of_each_class(experiment, name):
    resumed, differences = (
        experiment.get_resumed(name, ["user_state"]),
        experiment.list_differences(name, ["user_state"]),
    )
    assert resumed.iterations != experiment.get_original(name).iterations
    assert not resumed.report.exact
    for attribute in ("temperature", "running_mean", "predictor", "scheduler", "sample_count", "call_count"):
        assert any(attribute in difference for difference in differences), attribute


def test_a_rollback_repeats_the_same_iterations(cluster, tmp_path):
    algorithm = build_algorithm(SCENARIOS["subclass_and_callback"]())
    train_iterations(algorithm, 2)
    algorithm.save(tmp_path)
    expected = train_iterations(algorithm, 2)
    algorithm.restore(tmp_path)
    assert algorithm.restore_report.exact
    assert train_iterations(algorithm, 2) == expected


def test_data_that_outlasts_episodes_reaches_more_environments(cluster, tmp_path):
    algorithm = build_algorithm(make_ppo_config(simulator.CountingEnv))
    train_iterations(algorithm, 1)
    algorithm.save(tmp_path)
    restored = from_checkpoint(tmp_path, overrides={"num_envs_per_env_runner": 2})
    assert [env.unwrapped.finished_episodes for env in restored.env_runner.env.unwrapped.envs] == [8, 8]


@pytest.mark.parametrize("client_class", simulator.CLIENTS)
def test_a_simulators_episode_is_reported_as_lost_from_the_first_save_on(cluster, tmp_path, caplog, client_class):
    with simulator.run_simulator() as port:
        algorithm = build_algorithm(make_ppo_config(client_class, {"port": port}))
        with caplog.at_level(logging.WARNING, "rllib_restore_fix"):
            for _ in range(2):
                train_iterations(algorithm, 1)
                algorithm.save(tmp_path)
        assert caplog.text.count(f"{client_class.__name__} depends on something outside this process") == 1
        assert "checkpoint_state()" in caplog.text
        assert f"{client_class.__name__} depends on" in run_cli("inspect", tmp_path)

        untrained = build_algorithm(make_ppo_config(client_class, {"port": port}))
        weights, step_count = hash_weights(untrained), simulator.request_once(port, "count")
        with pytest.raises(RestoreError, match="strict=True"):
            untrained.restore(tmp_path, strict=True)
        assert hash_weights(untrained) == weights
        untrained.restore(tmp_path)
        assert simulator.request_once(port, "count") == step_count
        assert list(untrained.restore_report.lost) == ["env"]
        # The environment asserts that it is in the simulator's episode.
        assert untrained.train()["training_iteration"] == 3

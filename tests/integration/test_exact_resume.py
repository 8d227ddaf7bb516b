import functools

import pytest
from support.installed import IS_NEWEST_RAY, RAY_MINOR
from support.resuming import Experiment, make_cases
from support.scenarios import LOCAL, UNREPEATABLE
from support.training import build_algorithm, train_iterations

from rllib_restore_fix import from_checkpoint
from rllib_restore_fix.audit.graph import find_differences
from rllib_restore_fix.state.learner_stack.stack import STACK

# For each part, a scenario that cannot resume exactly without it.
SCENARIO_BY_PART = {
    "weights": "sac",
    "optimizers": "ppo_torch_schedulers",
    "coefficients": "sac",
    "counters": "dqn_several_envs",
    "metrics": "ppo_schedules_filter",
    "connectors": "ppo_schedules_filter",
    "replay_buffer": "dreamerv3",
    "env": "ppo_lstm",
    "user_state": "ppo_users_state",
    "modules": "ppo_self_play",
    "queues": "impala",
    "rng": "sac",
}


SLOW_SCENARIOS = {
    "sac_mujoco",
    "ppo_atari",
    "ppo_async_vector",
    "tqc",
    "appo",
    "sac_standard_wrappers",
    "dqn_multi_agent",
    "ppo_toy_text",
}
list_cases = functools.partial(make_cases, "scenarios", slow=SLOW_SCENARIOS)


@pytest.fixture(scope="module")
def experiment(cluster, tmp_path_factory):
    return Experiment(tmp_path_factory.mktemp("exact"), cluster, "scenarios")


@pytest.mark.parametrize("name", list_cases([*LOCAL]))
def test_resumes_bit_exactly_in_a_new_process(experiment, name):
    experiment.assert_same_bits(name)


@pytest.mark.parametrize("name", list_cases([*LOCAL], slow=LOCAL.keys() - {"sac", "ppo_self_play", "ppo_users_state"}))
def test_saving_does_not_affect_training(experiment, name):
    assert experiment.get_original(name).iterations == experiment.get_uninterrupted(name).iterations


@pytest.mark.parametrize("name", list_cases([*LOCAL, *UNREPEATABLE]))
def test_the_object_graph_is_the_same_after_a_restore(experiment, name):
    # Before Ray 2.43 an idle learner thread keeps polling, which updates its timers and consumes random numbers.
    ignored_paths = ("timer", "<rng>['python']") if RAY_MINOR < 43 and name in UNREPEATABLE else ()
    differences = experiment.list_differences(name)
    assert [difference for difference in differences if not any(path in difference for path in ignored_paths)] == []


@pytest.mark.parametrize("name", list_cases([*LOCAL, *UNREPEATABLE]))
def test_each_policy_of_the_checkpoint_acts_with_the_saved_weights(experiment, name):
    experiment.assert_each_policy_acts_with_saved_weights(name)


@pytest.mark.skipif(not IS_NEWEST_RAY, reason="Some scenarios require the newest Ray.")
@pytest.mark.parametrize("part", list_cases(SCENARIO_BY_PART))
def test_skipping_a_part_changes_the_results_the_object_graph_and_the_report(experiment, part):
    original, resumed = (
        experiment.get_original(SCENARIO_BY_PART[part]),
        experiment.get_resumed(SCENARIO_BY_PART[part], skip=[part]),
    )
    assert resumed.iterations != original.iterations
    assert any(find_differences(original.graph, resumed.graph))
    assert part in resumed.report.lost
    assert not resumed.report.exact


def test_every_part_has_a_scenario_that_depends_on_it():
    names = {part.name for parts in STACK.parts.values() for part in parts}
    # test_offline.py and test_recording.py cover the last two.
    assert names | {"replay_buffer"} == {*SCENARIO_BY_PART, "dataset_position", "recording"}


@pytest.mark.parametrize("source", ["stock", "another layout"])
def test_the_step_count_continues_when_runner_metrics_cannot_be_restored_exactly(cluster, tmp_path, source):
    config = LOCAL["sac"]()
    original = config.algo_class(config) if source == "stock" else build_algorithm(config)
    train_iterations(original, 2)
    original.save(str(tmp_path))
    restored = from_checkpoint(tmp_path, overrides={} if source == "stock" else {"num_envs_per_env_runner": 2})
    assert [restored.train()["num_env_steps_sampled_lifetime"] for _ in range(2)] == [72, 96]

import functools

import pytest
from support.policy_scenarios import LOCAL, REMOTE, SCENARIOS
from support.resuming import Experiment, make_cases

from rllib_restore_fix import from_checkpoint
from rllib_restore_fix.audit.graph import find_differences
from rllib_restore_fix.state.codec.pickling import loads
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.state.policy_stack.stack import STACK

pytestmark = pytest.mark.any_ray

# For each part, a scenario that cannot resume exactly without it.
SCENARIO_BY_PART = {
    "weights": "sac",
    "target_networks": "sac",
    "optimizers": "dqn_several_envs",
    "replay_buffer": "sac",
    "coefficients": "ppo_schedules_filter_evaluation",
    "exploration": "sac_correlated_noise",
    "counters": "dqn_several_envs",
    "metrics": "ppo_lstm",
    "connectors": "ppo_schedules_filter_evaluation",
    "env": "ppo_lstm",
    "user_state": "ppo_users_state",
    "policy_state": "ppo_users_state",
    "modules": "ppo_self_play",
    "swapped_out_policies": "ppo_league_rematches",
    "dataset_position": "bc",
    "rng": "sac",
    "queues": "impala",
}


SLOW_SCENARIOS = {
    "ppo_league",
    "sac_two_towers",
    "ppo_whole_episodes",
    "cql",
    "marwil",
    "appo",
    "sac_remote",
    "dqn_remote_multi_agent",
}
list_cases = functools.partial(make_cases, "policy_scenarios", slow=SLOW_SCENARIOS)


@pytest.fixture(scope="module")
def experiment(cluster, tmp_path_factory):
    return Experiment(tmp_path_factory.mktemp("policies"), cluster, "policy_scenarios")


@pytest.mark.parametrize("name", list_cases([*LOCAL, *REMOTE]))
def test_resumes_bit_exactly_in_a_new_process(experiment, name):
    experiment.assert_same_bits(name)


@pytest.mark.parametrize("name", list_cases([*LOCAL], slow=LOCAL.keys() - {"sac", "ppo_self_play", "ppo_lstm"}))
def test_saving_does_not_affect_training(experiment, name):
    assert experiment.get_original(name).iterations == experiment.get_uninterrupted(name).iterations


@pytest.mark.parametrize("name", list_cases([*SCENARIOS]))
def test_the_object_graph_is_the_same_after_a_restore(experiment, name):
    assert experiment.list_differences(name) == []


@pytest.mark.parametrize("name", list_cases([*SCENARIOS]))
def test_each_policy_of_the_checkpoint_acts_with_the_saved_weights(experiment, name):
    experiment.assert_each_policy_acts_with_saved_weights(name)


@pytest.mark.parametrize("part", list_cases(SCENARIO_BY_PART))
def test_skipping_a_part_changes_the_results_the_object_graph_and_the_report(experiment, part):
    original, resumed = (
        experiment.get_original(SCENARIO_BY_PART[part]),
        experiment.get_resumed(SCENARIO_BY_PART[part], skip=[part]),
    )
    assert any(find_differences(original.graph, resumed.graph))
    assert resumed.iterations != original.iterations
    assert part in resumed.report.lost
    assert not resumed.report.exact


@pytest.mark.parametrize("name", list_cases(["ppo_league_rematches"]))
def test_an_unloadable_swapped_out_policy_restarts_the_open_episodes(experiment, name, monkeypatch):
    def load_except_policy_states(pickled):
        if b"policy_spec" in pickled:
            raise ImportError("a class is missing")
        return loads(pickled)

    experiment.get_original(name)
    monkeypatch.setattr(CODEC, "loads", load_except_policy_states)
    algorithm = from_checkpoint(experiment.directory / name)
    assert algorithm.restore_report.lost.keys() == {"swapped_out_policies", "env"}
    assert algorithm.train()["training_iteration"] == 4
    algorithm.stop()


def test_every_part_has_a_scenario_that_depends_on_it():
    names = {part.name for parts in STACK.parts.values() for part in parts}
    # test_policy_tensorflow.py and test_recording.py cover the last two.
    assert names | {"replay_buffer"} == {*SCENARIO_BY_PART, "tensorflow_rng", "recording"}

import functools

import pytest
from support.resuming import Experiment, make_cases
from support.scenarios import REMOTE

SLOW_SCENARIOS = REMOTE.keys() - {"dqn_remote_runner_and_learner"}
list_cases = functools.partial(make_cases, "scenarios", slow=SLOW_SCENARIOS)


@pytest.fixture(scope="module")
def experiment(cluster, tmp_path_factory):
    return Experiment(tmp_path_factory.mktemp("remote"), cluster, "scenarios")


@pytest.mark.parametrize("name", list_cases([*REMOTE]))
def test_resumes_bit_exactly_with_remote_runners_and_learners(experiment, name):
    experiment.assert_same_bits(name)


@pytest.mark.parametrize("name", list_cases([*REMOTE]))
def test_the_object_graph_of_every_actor_is_the_same_after_a_restore(experiment, name):
    assert experiment.list_differences(name) == []


@pytest.mark.parametrize("name", list_cases(["sac_two_runners_two_learners"]))
def test_each_learner_restores_its_own_alpha(experiment, name):
    graph = experiment.get_resumed(name).graph
    assert graph["learner.0"][".curr_log_alpha"] != graph["learner.1"][".curr_log_alpha"]

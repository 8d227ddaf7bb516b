"""Users' environments and classes on the Policy stack resume exactly, with no opt-in."""

import pytest
from support.policy_user_scenarios import SCENARIOS
from support.resuming import Experiment, make_cases

pytestmark = pytest.mark.any_ray
CASES = make_cases("policy_user_scenarios", list(SCENARIOS), slow={"policy_custom_classes_remote"})


@pytest.fixture(scope="module")
def experiment(cluster, tmp_path_factory):
    return Experiment(tmp_path_factory.mktemp("user_state"), cluster, "policy_user_scenarios")


@pytest.mark.parametrize("name", CASES)
def test_resumes_bit_exactly_in_a_new_process(experiment, name):
    experiment.assert_same_bits(name)


@pytest.mark.parametrize("name", CASES)
def test_the_object_graph_is_the_same_after_a_restore(experiment, name):
    assert experiment.list_differences(name) == []


@pytest.mark.parametrize("name", CASES[:1])
def test_skipping_user_state_loses_the_attributes_of_each_class(experiment, name):
    differences = experiment.list_differences(name, ["user_state"])
    assert experiment.get_resumed(name, ["user_state"]).iterations != experiment.get_original(name).iterations
    for attribute in ("scale", "predictor", "trajectory_count"):
        assert any(attribute in difference for difference in differences), attribute

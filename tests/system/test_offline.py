"""Exact resumption of the offline algorithms, including their position in the dataset."""

import pytest
from support.installed import RAY_MINOR
from support.resuming import Experiment, make_cases
from support.scenarios import OFFLINE

requires_dataset_seek = pytest.mark.skipif(RAY_MINOR < 46, reason="This Ray's dataset position cannot be restored.")


@pytest.fixture(scope="module")
def experiment(cluster, tmp_path_factory):
    return Experiment(tmp_path_factory.mktemp("offline"), cluster)


@pytest.mark.parametrize("name", make_cases("scenarios", [*OFFLINE]))
def test_object_graph_is_restored_and_the_saved_policy_acts(experiment, name):
    differences = experiment.list_differences(name)
    expected_losses = []
    if RAY_MINOR < 46:
        differences = [difference for difference in differences if "offline_data" not in difference]
        expected_losses = ["dataset_position"]
    assert differences == []
    assert list(experiment.get_resumed(name).report.lost) == expected_losses
    experiment.assert_each_policy_acts_with_saved_weights(name)


@requires_dataset_seek
@pytest.mark.parametrize("name", make_cases("scenarios", [*OFFLINE]))
def test_offline_algorithms_resume_bit_exactly(experiment, name):
    experiment.assert_same_bits(name)


@requires_dataset_seek
@pytest.mark.parametrize("name", make_cases("scenarios", ["bc"]))
def test_skipping_dataset_position_changes_training(experiment, name):
    resumed = experiment.get_resumed(name, skip=["dataset_position"])
    assert resumed.iterations != experiment.get_original(name).iterations

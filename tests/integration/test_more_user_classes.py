"""Environments and classes in the style of public RLlib projects resume exactly with a real algorithm."""

import pytest
from support.more_user_classes import SCENARIOS
from support.resuming import Experiment, make_cases


@pytest.fixture(scope="module")
def experiment(cluster, tmp_path_factory):
    return Experiment(tmp_path_factory.mktemp("more_user_classes"), cluster, "more_user_classes")


@pytest.mark.parametrize("name", make_cases("more_user_classes", list(SCENARIOS), set(SCENARIOS) - {"shared_config"}))
def test_resumes_bit_exactly_in_a_new_process(experiment, name):
    experiment.assert_same_bits(name)

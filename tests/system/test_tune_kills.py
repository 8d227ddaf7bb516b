"""Two of the seeded driver kills of `scripts/tune_kills.py`."""

import pytest
from tune_kills import CHECKS, compute_reference_hash, kill_and_restore


@pytest.fixture(scope="module")
def expected_hash(cluster, tmp_path_factory):
    return compute_reference_hash(tmp_path_factory.mktemp("uninterrupted"), cluster)


@pytest.mark.parametrize("seed", [0, 1])
def test_killed_driver_resumes_exactly_without_repeating_saved_iterations(cluster, tmp_path, expected_hash, seed):
    outcome = kill_and_restore(tmp_path, cluster, stock=False, seed=seed, expected_hash=expected_hash)
    assert outcome == dict.fromkeys(CHECKS, True)

"""Restores in a process that has not called `ray.init`, which draws from `random` when Ray calls it automatically."""

import random

import pytest
import ray
from support.installed import IS_OLD_RAY
from support.processes import run_in_new_process
from support.resuming import make_scenario_config
from support.training import train_and_save, train_iterations

from rllib_restore_fix import from_checkpoint

pytestmark = pytest.mark.any_ray


def save_and_continue(directory, name, module_name):
    algorithm = train_and_save(make_scenario_config(name, module_name), directory, 1)
    return train_iterations(algorithm, 2), random.getstate()


def resume_without_init(directory):
    assert not ray.is_initialized()
    algorithm = from_checkpoint(directory, strict=True)
    return train_iterations(algorithm, 2), random.getstate(), ray.is_initialized()


def assert_resumes_exactly_without_init(address, directory, name, module_name="policy_scenarios"):
    """Return whether the resuming process has started Ray."""
    # Only child processes have a fixed PYTHONHASHSEED, on which the order of swapping policies depends.
    expected = run_in_new_process(save_and_continue, directory, name, module_name, address=address)
    # With the address "local", Ray starts a new cluster. Connecting to an existing one would draw no random numbers.
    *actual, has_started_ray = run_in_new_process(resume_without_init, directory, address="local")
    assert tuple(actual) == expected
    return has_started_ray


# On Ray 2.9, ppo_self_play starts Ray to synchronize its filters, and ppo_league to swap out a policy.
@pytest.mark.parametrize("name", ["ppo_self_play", pytest.param("ppo_league", marks=pytest.mark.slow)])
def test_the_policy_stack_resumes_exactly_when_ray_starts_automatically(cluster, tmp_path, name):
    assert assert_resumes_exactly_without_init(cluster, tmp_path, name)


@pytest.mark.slow
@pytest.mark.skipif(IS_OLD_RAY, reason="Ray 2.9 has no Learner stack.")
def test_the_learner_stack_resumes_exactly_when_ray_starts_automatically(cluster, tmp_path):
    assert_resumes_exactly_without_init(cluster, tmp_path, "ppo_self_play", "scenarios")


@pytest.mark.old_ray
@pytest.mark.parametrize("name", ["sac"])
def test_ray_is_not_started_if_training_does_not_need_it(cluster, tmp_path, name):
    assert not assert_resumes_exactly_without_init(cluster, tmp_path, name)

import math

import numpy as np
import pytest

from rllib_restore_fix.manager.stop_conditions import (
    STEPS,
    Metrics,
    StopCondition,
    make_stop_condition,
    merge_stop_conditions,
)

NEW_RESULT = {
    "num_env_steps_sampled_lifetime": 400,
    "env_runners": {"episode_return_mean": np.float32(20), "num_episodes_lifetime": 7, "score": 3},
    "evaluation": {"env_runners": {"episode_return_mean": 30.0}},
}
OLD_RESULT = {
    "timesteps_total": 400,
    "episodes_total": 7,
    "episode_reward_mean": 20.0,
    "custom_metrics": {"score": 3},
    "evaluation": {"sampler_results": {"episode_reward_mean": 30.0}},
}


@pytest.mark.parametrize("result", [NEW_RESULT, OLD_RESULT], ids=["new", "old"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("timesteps_total", 400),
        ("num_env_steps_sampled_lifetime", 400),
        ("episodes_total", 7),
        ("episode_reward_mean", 20),
        ("sampler_results/episode_reward_mean", 20),
        ("env_runners/episode_return_mean", 20),
        ("evaluation/sampler_results/episode_reward_mean", 30),
        ("evaluation/env_runners/episode_return_mean", 30),
        ("custom_metrics/score", 3),
    ],
)
def test_each_name_is_found_in_the_results_of_each_version(result, name, expected):
    assert Metrics(result).get_value(name) == expected


def test_offline_algorithm_counts_trained_steps_and_evaluation_returns():
    learners = {"__all_modules__": {"num_env_steps_trained_lifetime": 64}}
    metrics = Metrics({STEPS: 0, "learners": learners, "evaluation": NEW_RESULT["evaluation"]})
    assert (metrics.get_value("timesteps_total"), metrics.get_mean_return()) == (64, 30)


@pytest.mark.parametrize(
    ("result", "expected"),
    [({"loss": 1}, [True, True]), ({"loss": 2}, [True, False]), ({"loss": math.nan}, [False] * 2), ({}, [False] * 2)],
)
def test_bounds_are_inclusive_and_need_a_number(result, expected):
    conditions = [StopCondition("loss", 1), StopCondition("loss", 1, is_upper_bound=True)]
    assert [condition.is_met(Metrics(result)) for condition in conditions] == expected


def test_later_condition_replaces_one_on_the_same_metric_and_infinity_removes_it():
    values = [("timesteps_total", 10), ("episode_reward_mean", 5), (STEPS, "20"), ("episode_return_mean", "inf")]
    assert merge_stop_conditions(make_stop_condition(*item) for item in values) == [StopCondition(STEPS, 20)]

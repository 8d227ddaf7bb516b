"""State survives any change in the number of runners, environments and learners."""

import random

import numpy as np
import pytest
import torch
from support import envs
from support.scenarios import make_filter_connector, make_sac_config
from support.training import build_algorithm, train_iterations

from rllib_restore_fix import from_checkpoint
from rllib_restore_fix.audit.graph import capture_object_graph, find_differences

LAYOUTS = {"local": {"num_envs_per_env_runner": 2}, "remote": {"num_env_runners": 2, "num_learners": 2}}
CHANGES = {
    "runners 2→0 and learners 2→0": ("remote", {"num_env_runners": 0, "num_learners": 0}),
    "runners 2→1 without a local one": (
        "remote",
        {"num_env_runners": 1, "num_learners": 0, "create_local_env_runner": False},
    ),
    "runners 0→2": ("local", {"num_env_runners": 2}),
    "learners 0→1": ("local", {"num_learners": 1}),
    "envs 2→3": ("local", {"num_envs_per_env_runner": 3}),
    "envs 2→1": ("local", {"num_envs_per_env_runner": 1}),
}


def call_on_learners(algorithm, function):
    return [result.get() for result in algorithm.learner_group.foreach_learner(function)]


def call_on_runners(algorithm, function):
    return algorithm.env_runner_group.foreach_env_runner(
        function, local_env_runner=not algorithm.config.num_env_runners
    )


def get_learner_state(learner):
    return learner.get_state(components=["rl_module", "optimizer"]), learner.curr_log_alpha["default_policy"].item()


def get_runner_state(runner):
    stats = runner._env_to_module.connectors[0]._filters[None].running_stats
    return runner.module.get_state(), runner.num_env_steps_sampled_lifetime, stats.n, stats.mean, stats.var


def draw_random_numbers(runner):
    runner.sample(num_timesteps=1)
    positions = [env.unwrapped.position for env in runner.env.unwrapped.envs]
    return [random.random(), np.random.rand(), torch.rand(1).item(), *positions]


@pytest.fixture(scope="module")
def originals(cluster, tmp_path_factory):
    saved = {}
    for name, layout in LAYOUTS.items():
        algorithm = build_algorithm(
            make_sac_config(envs.Walk)
            .env_runners(env_to_module_connector=make_filter_connector)
            .update_from_dict(layout)
        )
        train_iterations(algorithm, 2)
        directory = algorithm.save(tmp_path_factory.mktemp(name)).checkpoint.path
        buffer = capture_object_graph(algorithm)["algorithm.0"][".local_replay_buffer"]
        saved[name] = (
            directory,
            call_on_learners(algorithm, get_learner_state)[0],
            call_on_runners(algorithm, get_runner_state)[0],
            buffer,
        )
        algorithm.stop()
    return saved


@pytest.mark.parametrize("change", CHANGES)
def test_state_survives_a_changed_layout(originals, change):
    layout, overrides = CHANGES[change]
    directory, learner, runner, buffer = originals[layout]
    restored = from_checkpoint(directory, overrides=overrides)
    assert {c.key: c.new for c in restored.restore_report.changes} == overrides
    np.testing.assert_equal(call_on_learners(restored, get_learner_state), [learner])
    np.testing.assert_equal(
        call_on_runners(restored, get_runner_state), [runner] * max(restored.config.num_env_runners, 1)
    )
    assert list(find_differences(buffer, capture_object_graph(restored)["algorithm.0"][".local_replay_buffer"])) == []

    result = restored.train()
    sampled = result["env_runners"]["num_env_steps_sampled"]
    assert (result["training_iteration"], result["num_env_steps_sampled_lifetime"]) == (
        3,
        runner[1] + sampled,
    )
    # The filter keeps synchronizing, and counts the restored samples only once.
    for _, _, filter_count, *_ in call_on_runners(restored, get_runner_state):
        assert sampled <= filter_count - runner[2] <= sampled + 8
    draws = [draw for draws in call_on_runners(restored, draw_random_numbers) for draw in draws]
    assert len(set(draws)) == len(draws)
    restored.stop()

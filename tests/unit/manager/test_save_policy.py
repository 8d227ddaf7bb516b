"""When saves are due, on a simulated clock."""

import itertools
import types
from datetime import timedelta

import pytest

from rllib_restore_fix import CheckpointManager, ConfigError
from rllib_restore_fix.manager import save_policy


def list_saved_iterations(monkeypatch, every, iteration_s, save_s, iteration_count):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(save_policy, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    policy, saved_iterations = save_policy.SavePolicy(every), []
    for iteration in range(1, iteration_count + 1):
        clock.now += iteration_s
        if policy.is_due(iteration):
            policy.record_start()
            clock.now += save_s
            policy.record_end()
            saved_iterations.append(iteration)
    return saved_iterations


@pytest.mark.parametrize(
    ("every", "iteration_s", "save_s", "interval"),
    [(None, 1, 0.5, 50), (None, 10, 0.05, 1), (None, 10, 60, 54), (7, 1, 60, 7), (timedelta(minutes=1), 20, 0, 3)],
)
def test_interval_between_saves(monkeypatch, every, iteration_s, save_s, interval):
    iterations = list_saved_iterations(monkeypatch, every, iteration_s, save_s, 200)
    assert iterations[0] == (1 if every is None else interval)
    assert {second - first for first, second in itertools.pairwise(iterations)} == {interval}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"every": 0}, "every must be"),
        ({"every": 1.5}, "every must be"),
        ({"every": timedelta()}, "every must be"),
        ({"keep_last": 0}, "keep_last must be"),
        ({"keep_every": "5"}, "keep_every must be"),
        ({"keep_best": 1}, "needs a metric"),
        ({"mode": "maximum"}, "mode must be"),
    ],
)
def test_invalid_argument_is_named(tmp_path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        CheckpointManager(tmp_path, **arguments)

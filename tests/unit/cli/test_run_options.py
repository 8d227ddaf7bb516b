"""The options of `run`, which are checked before Ray starts."""

from datetime import timedelta

import pytest
from support.commands import invoke_cli
from support.config_files import SMALL_SAC

from rllib_restore_fix.cli import run_options
from rllib_restore_fix.cli.experiment_file import RunOptions
from rllib_restore_fix.cli.run_options import SaveOptions, SaveSettings, resolve_save_settings
from rllib_restore_fix.manager.stop_conditions import StopCondition


@pytest.mark.parametrize(
    ("text", "expected"),
    [("5", 5), ("2e3", 2000), ("1.1k", 1100), ("1M", 10**6), ("auto", "auto"), ("1h30m", timedelta(minutes=90))],
)
def test_interval_is_a_count_or_a_duration(text, expected):
    assert run_options.parse_interval(text) == expected


def test_stop_condition_has_a_direction():
    assert run_options.parse_stop_condition("a/b=-1e2") == StopCondition("a/b", -100)
    assert run_options.parse_stop_condition("a/b >= 1") == StopCondition("a/b", 1)
    assert run_options.parse_stop_condition("loss<=0.5") == StopCondition("loss", 0.5, is_upper_bound=True)


@pytest.mark.parametrize(
    ("options", "file", "expected"),
    [
        ({}, {}, (1, 3, 0, None, None, "max")),
        ({"every": "auto", "keep_best": 2}, {}, (None, 3, 2, None, "default", "max")),
        ({}, {"checkpoint_frequency": 5}, (5, 3, 0, 5, None, "max")),
        ({}, {"checkpoint_frequency": 0}, (None, 3, 0, None, None, "max")),
        ({}, {"checkpoint_frequency": 5, "num_to_keep": 2}, (5, 2, 0, None, None, "max")),
        ({}, {"num_to_keep": 2, "metric": "loss", "mode": "min"}, (1, 1, 2, None, "loss", "min")),
        ({"every": 2, "keep_last": 4}, {"checkpoint_frequency": 5, "num_to_keep": 2}, (2, 4, 0, None, None, "max")),
    ],
)
def test_options_take_precedence_over_the_file(options, file, expected):
    assert resolve_save_settings(SaveOptions(**options), RunOptions(**file), "default") == SaveSettings(*expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--iterations", "0"], "not a positive integer"),
        (["--steps", "inf"], "not a positive integer"),
        (["--time", "10"], "not a positive duration"),
        (["--every", "often"], "not a number of iterations, a duration such as 10m, or auto"),
        (["--stop", "episode_return_mean"], "is not METRIC=VALUE"),
        (["--stop", "episode_retrun_mean=1"], "Did you mean 'episode_return_mean'"),
        (["--stop", "evaluation/episode_reward_mean=1"], "--set evaluation_interval=1"),
        (["--metric", "loss"], "Add --keep-best N"),
        (["--strict", "--set", "tau={grid_search: [0.1, 0.2]}"], "--strict applies to a single run"),
        (["--every", "10m", "--set", "tau={grid_search: [0.1, 0.2]}"], "A search cannot save by time"),
    ],
)
def test_invalid_option_is_rejected_before_anything_is_written(tmp_path, options, message):
    (tmp_path / "sac.yaml").write_text(SMALL_SAC)
    result = invoke_cli("run", tmp_path / "sac.yaml", "--dir", tmp_path / "run", *options)
    assert result.exit_code
    assert message in result.output
    assert not (tmp_path / "run").exists()


def test_single_run_rejects_the_directory_of_a_search(tmp_path):
    (tmp_path / "sac.yaml").write_text(SMALL_SAC)
    (tmp_path / "tuner.pkl").touch()
    assert "has the trials of a search" in invoke_cli("run", tmp_path / "sac.yaml", "--dir", tmp_path).output

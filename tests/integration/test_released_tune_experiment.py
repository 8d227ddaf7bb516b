"""A Tune experiment of released code, with one finished trial and one that SIGKILL interrupted after iteration 2."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from support.released import assert_same_training_state, get_fixture_directory, list_current_archives

from rllib_restore_fix import ConfigError, Tuner


def read_json_log(trial_directory):
    return [json.loads(line) for line in Path(trial_directory, "result.json").read_text().splitlines()]


@pytest.mark.parametrize("archive", list_current_archives("tune"))
def test_interrupted_experiment_resumes_exactly(cluster, fixtures, archive, tmp_path):
    directory = get_fixture_directory(fixtures, archive)
    experiment = shutil.copytree(directory / "experiment", tmp_path / "experiment")
    # Tune's snapshot is the fallback for an unreadable journal, and would hide that failure.
    for snapshot in experiment.glob("experiment_state-*.json"):
        snapshot.unlink()
    original_logs = [read_json_log(file.parent) for file in sorted(experiment.glob("*/result.json"))]
    assert list(map(len, original_logs)) == [4, 2]

    results = Tuner.restore(experiment, "SAC").fit()

    assert results.errors == []
    finished, resumed = sorted(results, key=lambda result: result.path)
    # ASHA stops the second trial at iteration 3 only if it still has the first trial's result for that rung.
    for result, original_log, iterations in zip(
        (finished, resumed), original_logs, ([1, 2, 3, 4], [1, 2, 3]), strict=True
    ):
        log = read_json_log(result.path)
        assert [row["training_iteration"] for row in log] == iterations
        assert [row["pid"] for row in log[: len(original_log)]] == [row["pid"] for row in original_log]
        with Path(result.path, "progress.csv").open(newline="") as stream:
            assert [int(row["training_iteration"]) for row in csv.DictReader(stream)] == iterations
    assert_same_training_state(directory / "next", resumed.checkpoint.path)
    assert resumed.config["custom_resources_for_main_process"] == {}


@pytest.mark.parametrize("archive", list_current_archives("tune"))
def test_scaled_down_trial_keeps_its_original_resource_request(cluster, fixtures, archive, tmp_path):
    experiment = shutil.copytree(get_fixture_directory(fixtures, archive) / "experiment", tmp_path / "experiment")
    # The trial's config requests no custom resource. Only its `_fitted_from` entry has the original request.
    with pytest.raises(ConfigError, match="missing_resource"):
        Tuner.restore(experiment, "SAC", fit=False).fit()

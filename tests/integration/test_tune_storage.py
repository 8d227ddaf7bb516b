"""Saves under Tune with redirected output, unshared storage and large results."""

import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from ray.train._internal.storage import _VALIDATE_STORAGE_MARKER_FILENAME
from support.policy_scenarios import make_ppo_config
from support.processes import run_in_new_process
from support.tuning import SignalAfter, Tracing, compute_reference_hashes, make_run_config

from rllib_restore_fix import Tuner, from_checkpoint

pytestmark = [pytest.mark.any_ray, pytest.mark.usefixtures("cluster")]


class StreamReportingCallback(Tracing):
    def on_train_result(self, *, result, **kwargs):
        result["stderr_type"] = type(sys.stderr).__name__


def test_a_trial_that_logs_to_a_file_saves(tmp_path):
    run_config = make_run_config(tmp_path / "run", 1, log_to_file=True)
    (result,) = Tuner(
        "PPO", param_space=make_ppo_config(callbacks=StreamReportingCallback), run_config=run_config
    ).fit()
    assert result.error is None
    assert result.metrics["stderr_type"] == "Tee"
    assert from_checkpoint(result.checkpoint, strict=True).iteration == 1


class MarkerRemovingCallback(Tracing):
    """Removes the driver's marker file, which a node that does not share `storage_path` cannot see."""

    def on_train_result(self, *, algorithm, **kwargs):
        Path(algorithm._storage.experiment_fs_path, _VALIDATE_STORAGE_MARKER_FILENAME).unlink(missing_ok=True)


def test_an_unshared_storage_path_fails_the_first_save_with_the_error_of_stock_tune(tmp_path):
    config = make_ppo_config(callbacks=MarkerRemovingCallback)
    (result,) = Tuner("PPO", param_space=config, run_config=make_run_config(tmp_path / "run", 3)).fit()
    assert "Unable to set up cluster storage" in str(result.error)
    assert result.checkpoint is None
    assert list(tmp_path.rglob("full_state.json")) == []


class LargeResultCallback(Tracing):
    """Adds an array of 3 MB to each result."""

    def on_train_result(self, *, result, **kwargs):
        super().on_train_result(result=result, **kwargs)
        result["video"] = np.random.default_rng(0).integers(256, size=(1, 4, 3, 512, 512), dtype=np.uint8)


def run_until_killed(directory):
    run_config = make_run_config(directory, 3, callbacks=[SignalAfter(3, directory.parent / "killed")])
    Tuner("PPO", param_space=make_ppo_config(callbacks=LargeResultCallback), run_config=run_config).fit()


def test_a_killed_experiment_resumes_when_its_result_contains_a_large_array(cluster, tmp_path):
    run_in_new_process(run_until_killed, tmp_path / "run", address=cluster, expected_exit_code=-signal.SIGKILL)
    (result,) = Tuner.restore(tmp_path / "run", "PPO").fit()
    assert result.error is None
    assert result.metrics["training_iteration"] == 3
    assert result.metrics["iterations_since_restore"] < 3
    assert result.metrics["weights"] == compute_reference_hashes(make_ppo_config(), 3)[-1]

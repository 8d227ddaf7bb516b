"""Which checkpoints a trial saves and keeps when its `CheckpointConfig` leaves that open."""

import json
from pathlib import Path

import pytest
from ray import tune
from support.scenarios import make_ppo_config
from support.tuning import make_run_config

from rllib_restore_fix import FullStateCallback, Tuner
from rllib_restore_fix.manager import save_policy

pytestmark = pytest.mark.usefixtures("cluster")


class RequestSave(tune.Callback):
    def on_trial_result(self, result, **info):
        if result["training_iteration"] == 2:
            result["should_checkpoint"] = True


def list_saved_iterations(directory):
    manifests = Path(directory).glob("**/checkpoint_*/full_state.json")
    return sorted(json.loads(file.read_text())["info"]["iteration"] for file in manifests)


def test_first_and_final_iterations_are_saved_under_tune_run(tmp_path, monkeypatch):
    monkeypatch.setattr(save_policy, "WALL_TIME_BUDGET", 1e-9)
    options = {"stop": {"training_iteration": 4}, "callbacks": [FullStateCallback()], "verbose": 0}
    tune.run("PPO", config=make_ppo_config(), storage_path=str(tmp_path), **options)
    assert list_saved_iterations(tmp_path) == [1, 4]


def test_newest_and_requested_checkpoints_are_kept_across_a_restore(tmp_path, monkeypatch):
    monkeypatch.setattr(save_policy, "MAX_INTERVAL_S", 0)
    run_config = make_run_config(tmp_path / "run", 6, every=0, callbacks=[RequestSave()])
    (result,) = Tuner("PPO", param_space=make_ppo_config(), run_config=run_config).fit()
    assert list_saved_iterations(tmp_path) == [2, 4, 5, 6]
    assert [metrics["training_iteration"] for _, metrics in result.best_checkpoints] == [2, 4, 5, 6]
    Tuner.restore(tmp_path / "run", "PPO", stop={"training_iteration": 8}).fit()
    assert list_saved_iterations(tmp_path) == [2, 6, 7, 8]


def test_checkpoints_from_before_the_default_retention_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(save_policy, "MAX_INTERVAL_S", 0)
    run_config = make_run_config(tmp_path / "run", 1, every=0)
    tune.Tuner("PPO", param_space=make_ppo_config(), run_config=run_config).fit()
    (stock_checkpoint,) = tmp_path.glob("run/*/checkpoint_*")
    (result,) = Tuner.restore(tmp_path / "run", "PPO", stop={"training_iteration": 6}).fit()
    assert [metrics["training_iteration"] for _, metrics in result.best_checkpoints] == [1, 4, 5, 6]
    assert stock_checkpoint.exists()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"checkpoint_frequency": 2}, [2, 4, 6, 8, 9]),
        ({"num_to_keep": 5, "checkpoint_at_end": False}, [4, 5, 6, 7, 8]),
        ({"checkpoint_score_attribute": "training_iteration", "checkpoint_score_order": "min"}, [1, 2, 3, 9]),
    ],
    ids=["frequency", "num_to_keep", "score"],
)
def test_explicit_settings_win(tmp_path, monkeypatch, settings, expected):
    monkeypatch.setattr(save_policy, "MAX_INTERVAL_S", 0)
    run_config = make_run_config(tmp_path / "run", 9)
    run_config.checkpoint_config = tune.CheckpointConfig(**settings)
    Tuner("PPO", param_space=make_ppo_config(), run_config=run_config).fit()
    assert list_saved_iterations(tmp_path) == expected

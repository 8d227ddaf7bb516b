"""`FullStateCallback` under stock `Tuner` and `tune.run`."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from ray import tune
from ray.rllib.algorithms.sac import SAC
from ray.tune.registry import get_trainable_cls
from ray.tune.schedulers import FIFOScheduler
from support import envs
from support.scenarios import make_flatten_connector, make_sac_config
from support.tuning import (
    SignalAfter,
    add_tracing,
    compute_reference_hashes,
    list_trial_directories,
    make_run_config,
    read_column,
)

from rllib_restore_fix import ConfigError, FullStateCallback, RestorableSAC, RestoreError, Tuner, from_checkpoint

pytestmark = pytest.mark.usefixtures("cluster")


class CustomSAC(SAC):
    pass


class CrashOnceEnv(envs.Walk):
    """Raises in the third iteration, unless the file `env_config["marker"]` records an earlier crash."""

    def __init__(self, config):
        super().__init__(config)
        self.marker = config.get("marker")

    def step(self, action):
        if self.marker and self.resets == 5 and not Path(self.marker).exists():
            Path(self.marker).touch()
            raise ConnectionError("the simulator disconnected")
        return super().step(action)


class CrashOnceCameraEnv(CrashOnceEnv):
    """Has the observation space of a driving simulator: a stack of images and an array of waypoints."""

    def __init__(self, config):
        super().__init__(config)
        self.observation_space = gym.spaces.Tuple(gym.spaces.Box(-1, 1, shape) for shape in [(200, 200, 5), (12, 3)])

    def observe(self):
        return tuple(np.full(space.shape, np.tanh(self.position), np.float32) for space in self.observation_space)


class KilledAfterSaveSAC(SAC):
    """Its actor is killed when its second checkpoint is durable but not yet reported."""

    def save(self, *args, **kwargs):
        result = super().save(*args, **kwargs)
        with open(self.config.env_config["saves"], "a") as stream:
            print(self.iteration, file=stream)
        if self.iteration == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return result


class AlwaysPauseScheduler(FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        return self.PAUSE


@pytest.fixture(scope="module")
def expected_hashes():
    return compute_reference_hashes(make_sac_config(envs.Walk), 4)


def test_retry_after_env_error_is_exact_and_leaves_registry_and_signal_handler_unchanged(tmp_path, expected_hashes):
    config = add_tracing(make_sac_config(CrashOnceEnv, {"marker": str(tmp_path / "crashed")}))
    failure_config = tune.FailureConfig(max_failures=1)
    run_config = make_run_config(tmp_path / "run", 4, callbacks=[FullStateCallback()], failure_config=failure_config)
    original_handler = signal.getsignal(signal.SIGTERM)
    (result,) = tune.Tuner("SAC", param_space=config, run_config=run_config).fit()
    assert (tmp_path / "crashed").exists()
    assert result.metrics["weights"] == expected_hashes[-1]
    assert type(from_checkpoint(result.checkpoint)) is RestorableSAC
    assert (get_trainable_cls("SAC"), signal.getsignal(signal.SIGTERM)) == (SAC, original_handler)


def test_stock_tuner_restore_resumes_exactly_after_env_error(tmp_path):
    def make_config(**env_config):
        config = make_sac_config(CrashOnceCameraEnv, env_config).rl_module(model_config={"fcnet_hiddens": [2]})
        return add_tracing(config).env_runners(env_to_module_connector=make_flatten_connector)

    run_config = make_run_config(tmp_path / "run", 4, keep=2, callbacks=[FullStateCallback()])
    crashing_config = make_config(marker=str(tmp_path / "crashed"))
    assert tune.Tuner("SAC", param_space=crashing_config, run_config=run_config).fit().num_errors == 1
    (result,) = tune.Tuner.restore(str(tmp_path / "run"), "SAC", resume_errored=True).fit()
    assert read_column(result.path, "weights") == compute_reference_hashes(make_config(), 4)
    assert read_column(result.path, "iterations_since_restore") == [1, 2, 1, 2]


@pytest.mark.parametrize("tuner_class", [tune.Tuner, Tuner], ids=["stock", "rllib_restore_fix"])
def test_restart_errored_restarts_a_failed_trial(tmp_path, expected_hashes, tuner_class):
    config = add_tracing(make_sac_config(CrashOnceEnv, {"marker": str(tmp_path / "crashed")}))
    run_config = make_run_config(tmp_path / "run", 4, callbacks=[FullStateCallback()])
    assert tune.Tuner("SAC", param_space=config, run_config=run_config).fit().num_errors == 1
    (result,) = tuner_class.restore(str(tmp_path / "run"), "SAC", restart_errored=True).fit()
    assert read_column(result.path, "weights") == expected_hashes
    assert read_column(result.path, "iterations_since_restore") == [1, 2, 3, 4]


def test_killed_actor_resumes_from_its_unreported_checkpoint(tmp_path, expected_hashes):
    analysis = tune.run(
        tune.with_resources(KilledAfterSaveSAC, {"cpu": 2}),
        config=add_tracing(make_sac_config(envs.Walk, {"saves": str(tmp_path / "saves")})),
        storage_path=str(tmp_path),
        stop={"training_iteration": 4},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1, num_to_keep=1),
        max_failures=1,
        callbacks=[FullStateCallback()],
        verbose=0,
    )
    assert (tmp_path / "saves").read_text().split() == ["1", "2", "3", "4"]
    assert analysis.trials[0].last_result["weights"] == expected_hashes[-1]
    assert type(from_checkpoint(analysis.trials[0].checkpoint)).__bases__[0] is KilledAfterSaveSAC


def test_trials_that_alternate_in_one_reused_actor_are_exact(tmp_path, expected_hashes):
    param_space = add_tracing(make_sac_config(envs.Walk)).debugging(seed=tune.grid_search([7, 8]))
    tune_config = tune.TuneConfig(scheduler=AlwaysPauseScheduler(), reuse_actors=True)
    run_config = make_run_config(tmp_path / "run", 4, every=0, callbacks=[FullStateCallback()])
    # With 7 of the cluster's 12 CPUs for each trial, only one runs at a time.
    trainable = tune.with_resources(CustomSAC, {"cpu": 7})
    results = tune.Tuner(trainable, param_space=param_space, tune_config=tune_config, run_config=run_config).fit()
    metrics_by_seed = {result.config["seed"]: result.metrics for result in results}
    assert metrics_by_seed[7]["weights"] == expected_hashes[-1]
    assert (
        metrics_by_seed[8]["weights"] == compute_reference_hashes(make_sac_config(envs.Walk).debugging(seed=8), 4)[-1]
    )
    assert metrics_by_seed[7]["pid"] == metrics_by_seed[8]["pid"]
    assert metrics_by_seed[7]["iterations_since_restore"] == 1


def test_sigterm_saves_and_exits_and_stock_tuner_restore_resumes_exactly(tmp_path, expected_hashes):
    callbacks = [SignalAfter(2, tmp_path / "sent", signal.SIGTERM), FullStateCallback()]
    run_config = make_run_config(tmp_path / "run", 4, every=0, callbacks=callbacks)
    with pytest.raises(SystemExit) as raised:
        tune.Tuner("SAC", param_space=add_tracing(make_sac_config(envs.Walk)), run_config=run_config).fit()
    assert raised.value.code == 143
    assert from_checkpoint(tmp_path / "run").iteration == 2

    tune.Tuner.restore(str(tmp_path / "run"), "SAC").fit()
    assert read_column(list_trial_directories(tmp_path / "run")[0], "weights") == expected_hashes

    for snapshot in tmp_path.glob("run/experiment_state-*.json"):
        snapshot.write_text("")
    with pytest.raises(RestoreError, match="would start from zero"):
        tune.Tuner.restore(str(tmp_path / "run"), "SAC").fit()


def test_restorable_class_needs_no_callback(tmp_path):
    (result,) = tune.Tuner(
        RestorableSAC, param_space=make_sac_config(), run_config=make_run_config(tmp_path / "run", 2)
    ).fit()
    restored = from_checkpoint(result.checkpoint)
    assert (restored.restore_report.exact, len(restored.local_replay_buffer)) == (True, 48)


def run_function_trainable(config):
    pass


def test_function_trainable_is_rejected_before_training(tmp_path):
    run_config = make_run_config(tmp_path / "run", 1, every=0, callbacks=[FullStateCallback()])
    with pytest.raises(ConfigError, match="needs an RLlib Algorithm"):
        tune.Tuner(run_function_trainable, run_config=run_config).fit()
    assert not list(tmp_path.glob("run/*/checkpoint_*"))

"""Real PBT and ASHA experiments, killed on a large cluster and resumed on a smaller one."""

import signal
import time
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.rllib.algorithms.ppo import PPO
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining
from support import envs
from support.processes import run_in_new_process
from support.scenarios import make_ppo_config, make_sac_config
from support.tuning import (
    SignalAfter,
    Tracing,
    add_tracing,
    list_trial_directories,
    make_run_config,
    read_column,
    read_results,
)

from rllib_restore_fix import Tuner


class ExploitedWhileSaving(Tracing):
    """Blocks the bottom trial in its third save until the top trial's third result has made PBT pause it."""

    blocks_in_save = False

    def on_train_result(self, *, algorithm, result, **kwargs):
        super().on_train_result(algorithm=algorithm, result=result)
        self.marker_directory = Path(algorithm._storage.experiment_fs_path).parent
        self.blocks_in_save = algorithm.iteration == 3 and not result["score"]
        if algorithm.iteration == 3 and result["score"]:
            wait_for_file(self.marker_directory / "saving")

    def checkpoint_state(self):
        if self.blocks_in_save:
            (self.marker_directory / "saving").touch()
            wait_for_file(self.marker_directory / "exploited")
        return {}

    def restore_checkpoint_state(self, state):
        pass


class RecordExploit(tune.Callback):
    def on_trial_result(self, trial, result, **info):
        if result["training_iteration"] == 3 and result["score"]:
            (Path(trial.storage.experiment_fs_path).parent / "exploited").touch()


def wait_for_file(file):
    deadline = time.monotonic() + 120
    while not file.exists():
        assert time.monotonic() < deadline, f"Timed out waiting for {file}"
        time.sleep(0.02)


def start_pbt(directory):
    scheduler = PopulationBasedTraining(
        "training_iteration",
        "score",
        "max",
        3,
        hyperparam_mutations={"actor_lr": lambda: 1.0},
        resample_probability=0,
        synch=True,
    )
    param_space = make_sac_config(envs.Walk, {"bonus": tune.grid_search([0.0, 1.0])}).training(actor_lr=1e-3)
    param_space.resources(num_cpus_for_main_process=3).callbacks(ExploitedWhileSaving)
    run_config = make_run_config(
        directory, 7, keep=1, callbacks=[RecordExploit(), SignalAfter(9, directory.parent / "killed")]
    )
    tune_config = tune.TuneConfig(scheduler=scheduler, reuse_actors=True)
    Tuner("SAC", param_space=param_space, tune_config=tune_config, run_config=run_config).fit()


def start_asha(directory):
    scheduler = ASHAScheduler(metric="score", mode="max", max_t=99, grace_period=2, reduction_factor=2)
    param_space = add_tracing(make_ppo_config(envs.Walk, {"bonus": tune.grid_search([5.0, 1.0, 0.0])})).env_runners(
        num_env_runners=1, num_cpus_per_env_runner=3
    )
    tune_config = tune.TuneConfig(scheduler=scheduler, max_concurrent_trials=1, reuse_actors=True)
    # The fifth result stops the second trial. The driver is killed before other callbacks receive it.
    run_config = make_run_config(directory, 3, callbacks=[SignalAfter(5, directory.parent / "killed")])
    Tuner("PPO", param_space=param_space, tune_config=tune_config, run_config=run_config).fit()


def resume_both_on_one_cpu(directory):
    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    pbt_tuner = Tuner.restore(directory / "pbt/run", "SAC")
    pbt_results = pbt_tuner.fit()
    asha_results = Tuner.restore(directory / "asha/run", "PPO", stop={"training_iteration": 4}).fit()
    return pbt_results.errors + asha_results.errors, pbt_tuner._local_tuner._tune_config.scheduler._num_perturbations


@pytest.fixture(scope="module")
def resumed_experiments(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("schedulers")
    for name, start_experiment in (("pbt", start_pbt), ("asha", start_asha)):
        (directory / name).mkdir()
        run_in_new_process(
            start_experiment, directory / name / "run", address=cluster, expected_exit_code=-signal.SIGKILL
        )
    errors, perturbation_count = run_in_new_process(resume_both_on_one_cpu, directory)
    assert errors == []
    return directory, perturbation_count


def test_pbt_clones_the_full_state_and_its_mutations_take_effect_and_survive_a_kill(resumed_experiments):
    directory, perturbation_count = resumed_experiments
    bottom_trial, top_trial = list_trial_directories(directory / "pbt/run")
    assert (
        read_column(bottom_trial, "training_iteration")
        == read_column(top_trial, "training_iteration")
        == [*range(1, 8)]
    )
    assert read_column(bottom_trial, "buffer") == read_column(top_trial, "buffer") == [24 * i for i in range(1, 8)]
    assert (
        read_column(bottom_trial, "run_id")[3]
        == read_column(top_trial, "run_id")[0]
        != read_column(bottom_trial, "run_id")[0]
    )
    learning_rates = read_column(bottom_trial, "live_lr")
    assert learning_rates == [config["actor_lr"] for config in read_column(bottom_trial, "config")]
    assert learning_rates[3] in (pytest.approx(8e-4), pytest.approx(1.2e-3))
    assert learning_rates[:6] == [1e-3] * 3 + [learning_rates[3]] * 3
    # One precedes the kill. The other follows one perturbation interval later, at iteration 6.
    assert perturbation_count == 2
    assert read_results(bottom_trial)[-1]["config"]["num_cpus_for_main_process"] == 1


def test_asha_keeps_its_rungs_and_extends_only_trials_ended_by_the_stop_criterion(resumed_experiments):
    directory, _ = resumed_experiments
    best, second, third = list_trial_directories(directory / "asha/run")
    assert [read_column(trial, "training_iteration") for trial in (best, second, third)] == [
        [1, 2, 3, 4],
        [1, 2],
        [1, 2],
    ]
    assert [config["num_env_runners"] for config in read_column(best, "config")] == [1, 1, 1, 0]
    assert read_results(third)[-1]["config"]["num_env_runners"] == 0


def test_hyperband_resumes_and_its_eliminated_trials_remain_stopped(cluster, tmp_path):
    scheduler = HyperBandScheduler(metric="score", mode="max", max_t=2, reduction_factor=2)
    param_space = add_tracing(make_ppo_config(envs.Walk, {"bonus": tune.grid_search([3.0, 2.0, 1.0, 4.0])}))
    tune_config = tune.TuneConfig(scheduler=scheduler, reuse_actors=True)
    run_config = make_run_config(
        tmp_path / "hyperband", 9, callbacks=[SignalAfter(1, tmp_path / "sent", signal.SIGTERM)]
    )
    trainable = tune.with_resources(PPO, {"cpu": 7})
    with pytest.raises(SystemExit):
        Tuner(trainable, param_space=param_space, tune_config=tune_config, run_config=run_config).fit()

    def resume_and_count_iterations(**restore_arguments):
        results = Tuner.restore(tmp_path / "hyperband", trainable, **restore_arguments).fit()
        return sorted(result.metrics["training_iteration"] for result in results)

    assert resume_and_count_iterations() == [1, 2, 2, 2]
    assert resume_and_count_iterations(stop={"training_iteration": 20}) == [1, 2, 2, 2]

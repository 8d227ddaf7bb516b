"""Tune's schedulers, in experiments that are killed, resumed and extended. BOHB is in `test_tune_searchers.py`."""

import functools
import json
import shutil

import pytest
import ray
from ray import tune
from ray.rllib.algorithms.ppo import PPO
from ray.tune.schedulers import (
    SCHEDULER_IMPORT,
    ASHAScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
    PopulationBasedTrainingReplay,
    ResourceChangingScheduler,
    create_scheduler,
)
from support import envs
from support.scenarios import make_ppo_config
from support.tuning import (
    SerialPPO,
    SignalAfter,
    Tracing,
    list_trial_directories,
    make_run_config,
    read_column,
    run_until_killed,
)

from rllib_restore_fix import Tuner

pytestmark = pytest.mark.usefixtures("cluster")
OBJECTIVE = {"time_attr": "training_iteration", "metric": "score", "mode": "max"}


class ResourceTracing(Tracing):
    def on_train_result(self, *, algorithm, result, **kwargs):
        super().on_train_result(algorithm=algorithm, result=result)
        result["cpus"] = ray.util.get_current_placement_group().bundle_specs[0]["CPU"]


def make_tuner(directory, scheduler, scores, iterations, result_count, every=1, trainable=SerialPPO, **tune_options):
    """Each trial reports its element of `scores`. The driver is killed at the experiment's result `result_count`."""
    param_space = make_ppo_config(envs.Walk, {"bonus": tune.grid_search(scores)}).callbacks(ResourceTracing)
    callbacks = [SignalAfter(result_count, directory.parent / "killed")]
    reuse_actors = not isinstance(scheduler, ResourceChangingScheduler)
    tune_config = tune.TuneConfig(scheduler=scheduler, reuse_actors=reuse_actors, **tune_options)
    run_config = make_run_config(directory, iterations, every=every, callbacks=callbacks)
    return Tuner(trainable, param_space=param_space, tune_config=tune_config, run_config=run_config)


def resume(directory, iterations=None, trainable=SerialPPO, **arguments):
    """Return the restored scheduler."""
    tuner = Tuner.restore(directory, trainable, stop=iterations and {"training_iteration": iterations}, **arguments)
    assert tuner.fit().errors == []
    return tuner._local_tuner._tune_config.scheduler


def count_iterations(directory):
    columns = [read_column(trial, "training_iteration") for trial in list_trial_directories(directory)]
    assert all(column == list(range(1, len(column) + 1)) for column in columns)
    return list(map(len, columns))


def test_every_scheduler_of_tune_has_a_test():
    aliases = {"asynchyperband", "medianstopping"}
    tested_elsewhere = {"fifo", "hb_bohb"}
    tested_here = {"async_hyperband", "median_stopping_rule", "hyperband", "pbt", "pb2", "pbt_replay"}
    assert set(SCHEDULER_IMPORT) == {*aliases, *tested_elsewhere, *tested_here, "resource_changing"}


def make_median_tuner(directory):
    scheduler = MedianStoppingRule(grace_period=3, min_samples_required=1, **OBJECTIVE)
    # The kill comes at the first result of the third trial.
    return make_tuner(directory, scheduler, [2.0, 1.0, 0.0], 4, 8, every=2, max_concurrent_trials=1)


def test_median_stopping_counts_each_result_once(cluster, tmp_path):
    directory = tmp_path / "run"
    run_until_killed(make_median_tuner, directory, cluster)
    resume(directory)
    assert count_iterations(directory) == [4, 3, 3]
    scheduler = resume(directory, 6)
    assert count_iterations(directory) == [6, 3, 3]
    (best_results,) = [results for results in scheduler._results.values() if results[0]["score"] == 2.0]
    assert [result["training_iteration"] for result in best_results] == [1, 2, 3, 4, 5, 6]


def make_hyperband_tuner(directory):
    # The first four trials form a bracket that never halves. The other three are halved at iteration 4.
    scheduler = HyperBandScheduler(max_t=8, reduction_factor=2, **OBJECTIVE)
    return make_tuner(directory, scheduler, [0.0, 0.0, 0.0, 0.0, 1.0, 3.0, 2.0], 2, 11)


def test_hyperband_extends_trials_within_their_own_brackets(cluster, tmp_path):
    directory = tmp_path / "run"
    run_until_killed(make_hyperband_tuner, directory, cluster)
    resume(directory)
    assert count_iterations(directory) == [2] * 7
    resume(directory, 5)
    assert count_iterations(directory) == [5, 5, 5, 5, 4, 5, 5]


def make_population_tuner(name, directory):
    options = {"perturbation_interval": 2, "synch": True, **OBJECTIVE}
    if name == "pb2":
        scheduler = create_scheduler(name, hyperparam_bounds={"lr": [1e-4, 1e-2]}, **options)
    else:
        scheduler = PopulationBasedTraining(hyperparam_mutations={"lr": tune.uniform(1e-4, 1e-2)}, **options)
    return make_tuner(directory, scheduler, [0.0, 1.0], 4, 6)


@pytest.mark.parametrize("name", ["pbt", pytest.param("pb2", marks=pytest.mark.searchers)])
def test_population_is_perturbed_after_a_kill_and_after_an_extension(cluster, tmp_path, name):
    directory = tmp_path / "run"
    run_until_killed(functools.partial(make_population_tuner, name), directory, cluster)
    assert resume(directory)._num_perturbations == 1
    assert count_iterations(directory) == [4, 4]
    assert resume(directory, 6)._num_perturbations == 2
    assert count_iterations(directory) == [6, 6]
    for trial in list_trial_directories(directory):
        assert read_column(trial, "live_lr") == [config["lr"] for config in read_column(trial, "config")]


def make_replay_tuner(directory):
    def make_config(lr):
        sizes = {"train_batch_size": 60, "minibatch_size": 30, "num_epochs": 1}
        return {"env": "CartPole-v1", "num_env_runners": 0, "log_sys_usage": False, "lr": lr, **sizes}

    rates = [1e-3, 2e-3, 3e-3, 4e-3]
    changes = [
        ["0", "0", step, step, make_config(rates[index]), make_config(rates[index + 1])]
        for index, step in enumerate([2, 5, 6])
    ]
    policy_file = directory.parent / "policy.txt"
    policy_file.write_text("".join(f"{json.dumps(change)}\n" for change in changes))
    tune_config = tune.TuneConfig(scheduler=PopulationBasedTrainingReplay(str(policy_file)), reuse_actors=True)
    run_config = make_run_config(directory, 5, callbacks=[SignalAfter(4, directory.parent / "killed")])
    return Tuner(PPO, param_space=make_config(rates[0]), tune_config=tune_config, run_config=run_config)


def read_learning_rates(directory):
    (trial,) = list_trial_directories(directory)
    return [metrics["default_policy"]["default_optimizer_learning_rate"] for metrics in read_column(trial, "learners")]


@pytest.fixture(scope="module")
def killed_replay(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("replay") / "run"
    run_until_killed(make_replay_tuner, directory, cluster)
    return directory


def test_replay_follows_its_policy_and_keeps_overrides(killed_replay, tmp_path):
    directory = shutil.copytree(killed_replay, tmp_path / "run")
    resume(directory, trainable=PPO, overrides={"gamma": 0.5})
    # The scheduler never received the result of iteration 5, at which the second change is due.
    resume(directory, 7, trainable=PPO)
    assert read_learning_rates(directory) == pytest.approx([1e-3, 1e-3, 2e-3, 2e-3, 2e-3, 3e-3, 4e-3])
    configs = read_column(list_trial_directories(directory)[0], "config")
    assert [config["gamma"] for config in configs] == [0.99] * 3 + [0.5] * 4


def test_replay_follows_its_policy_after_a_stock_restore(killed_replay, tmp_path):
    directory = shutil.copytree(killed_replay, tmp_path / "run")
    assert tune.Tuner.restore(str(directory), PPO).fit().errors == []
    assert read_learning_rates(directory) == pytest.approx([1e-3, 1e-3, 2e-3, 2e-3, 2e-3])


def allocate_once(controller, trial, result, scheduler):
    return tune.PlacementGroupFactory([{"CPU": 3}]) if result["training_iteration"] == 1 else None


def make_resource_changing_tuner(directory):
    base_scheduler = ASHAScheduler(max_t=4, grace_period=2, reduction_factor=2, **OBJECTIVE)
    scheduler = ResourceChangingScheduler(base_scheduler, allocate_once)
    return make_tuner(directory, scheduler, [1.0, 0.0], 4, 3, trainable=PPO, max_concurrent_trials=1)


@pytest.fixture(scope="module")
def killed_resource_changing(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("resource_changing") / "run"
    run_until_killed(make_resource_changing_tuner, directory, cluster)
    return directory


def test_resource_changing_scheduler_keeps_its_allocations_and_its_base_scheduler(
    killed_resource_changing, tmp_path, caplog
):
    directory = shutil.copytree(killed_resource_changing, tmp_path / "run")
    resume(directory, trainable=PPO)
    resume(directory, 9, trainable=PPO)
    assert count_iterations(directory) == [4, 2]
    assert "at the scheduler's max_t" in caplog.text
    assert [read_column(trial, "cpus") for trial in list_trial_directories(directory)] == [[1, 3, 3, 3], [1, 3]]


def test_resource_changing_scheduler_accepts_a_changed_resource_request(killed_resource_changing, tmp_path):
    directory = shutil.copytree(killed_resource_changing, tmp_path / "run")
    resume(directory, trainable=PPO, overrides={"num_cpus_for_main_process": 2})
    assert [read_column(trial, "cpus") for trial in list_trial_directories(directory)] == [[1, 3, 2, 2], [2, 3]]

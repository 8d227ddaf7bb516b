"""Each of Tune's searchers, in an experiment that is killed, and then resumed with a later stop criterion."""

import functools
import pickle
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from ray import tune
from ray.tune.schedulers import HyperBandForBOHB
from ray.tune.search import SEARCH_ALG_IMPORT, ConcurrencyLimiter, Repeater, Searcher, create_searcher
from support.scenarios import make_ppo_config
from support.tuning import SerialPPO, SignalAfter, Tracing, add_tracing, make_run_config, read_column, run_until_killed

from rllib_restore_fix import Tuner

pytestmark = pytest.mark.usefixtures("cluster")
OBJECTIVE = {"metric": "live_lr", "mode": "max"}


def create_library_searcher(name):
    space = {"lr": tune.uniform(1e-4, 1e-2)}
    if name == "nevergrad":
        import nevergrad

        return create_searcher(name, optimizer=nevergrad.optimizers.OnePlusOne, space=space, **OBJECTIVE)
    # `create_searcher` drops the arguments that a searcher does not take.
    return create_searcher(name, space=space, dim_dict=space, budget=20, seed=1, random_state_seed=1, **OBJECTIVE)


OBSERVATION_COUNTERS = {
    "ax": lambda searcher: sum(trial.status.is_completed for trial in searcher._ax.experiment.trials.values()),
    "bayesopt": lambda searcher: len(searcher._buffered_trial_results),
    "hebo": lambda searcher: len(searcher._opt.y),
    "hyperopt": lambda searcher: searcher._hpopt_trials.statuses().count("ok"),
    "nevergrad": lambda searcher: searcher._nevergrad_opt.num_tell,
    "optuna": lambda searcher: sum(trial.value is not None for trial in searcher._ot_study.trials),
    "zoopt": lambda searcher: searcher.optimizer.complete_num,
}


def make_tuner(create, directory, sample_count=4, result_count=4, param_space=None, **tune_options):
    """By default, the kill comes when one trial has completed, one is running, one is pending, and one is to come."""
    random.seed(0)
    np.random.seed(0)
    tune_config = tune.TuneConfig(search_alg=create(), num_samples=sample_count, reuse_actors=True, **tune_options)
    run_config = make_run_config(directory, 2, callbacks=[SignalAfter(result_count, directory.parent / "killed")])
    param_space = param_space or add_tracing(make_ppo_config())
    return Tuner(SerialPPO, param_space=param_space, tune_config=tune_config, run_config=run_config)


def resume(directory, iterations=None, **arguments):
    """Return the results and the restored searcher."""
    stop = iterations and {"training_iteration": iterations}
    tuner = Tuner.restore(directory, SerialPPO, stop=stop, **arguments)
    results = tuner.fit()
    assert results.errors == []
    return results, tuner._local_tuner._tune_config.search_alg


def assert_distinct_trials(results, trial_count, iterations):
    assert [read_column(result.path, "training_iteration") for result in results] == [
        list(range(1, iterations + 1))
    ] * trial_count
    assert len({result.config["lr"] for result in results}) == trial_count


def test_every_searcher_of_tune_has_a_test():
    assert set(SEARCH_ALG_IMPORT) == {*OBSERVATION_COUNTERS, "bohb", "random", "variant_generator"}


@pytest.mark.searchers
@pytest.mark.parametrize("name", OBSERVATION_COUNTERS)
def test_searcher_observes_each_trial_once(cluster, tmp_path, name):
    create = functools.partial(create_library_searcher, name)
    run_until_killed(functools.partial(make_tuner, create), tmp_path / "run", cluster)
    results, searcher = resume(tmp_path / "run", 3)
    assert_distinct_trials(results, 4, 3)
    assert OBSERVATION_COUNTERS[name](searcher) == 4


def make_bohb_tuner(directory):
    scheduler = HyperBandForBOHB(max_t=9, reduction_factor=3, **OBJECTIVE)
    return make_tuner(functools.partial(create_library_searcher, "bohb"), directory, 5, 3, scheduler=scheduler)


@pytest.mark.searchers
def test_bohb_eliminates_the_worst_trials_and_extends_the_others(cluster, tmp_path):
    def count_iterations(results):
        return [result.metrics["training_iteration"] for result in sorted(results, key=lambda r: r.config["lr"])]

    run_until_killed(make_bohb_tuner, tmp_path / "run", cluster)
    assert count_iterations(resume(tmp_path / "run")[0]) == [1, 1, 2, 2, 2]
    results, searcher = resume(tmp_path / "run", 3)
    assert count_iterations(results) == [1, 1, 3, 3, 3]
    assert (searcher.trial_to_params, searcher.running, searcher.paused) == ({}, set(), set())


def make_random_search_tuner(directory):
    param_space = add_tracing(make_ppo_config()).training(lr=tune.uniform(1e-4, 1e-2))
    return make_tuner(lambda: None, directory, 3, 3, param_space, max_concurrent_trials=1)


def test_seeded_random_search_continues_its_sequence(cluster, tmp_path):
    run_until_killed(make_random_search_tuner, tmp_path / "run", cluster)
    np.random.seed(0)  # As the script does when it runs again.
    assert_distinct_trials(resume(tmp_path / "run", 3)[0], 3, 3)


class StrictSearcher(Searcher):
    """Like most of Tune's searchers, raises `KeyError` for a trial that it has not suggested or has seen complete."""

    def __init__(self):
        super().__init__(**OBJECTIVE)
        self.open_trials, self.completions = {}, []

    def suggest(self, trial_id):
        self.open_trials[trial_id] = {"lr": (len(self.open_trials) + len(self.completions) + 1) / 1000}
        return self.open_trials[trial_id]

    def on_trial_result(self, trial_id, result):
        self.open_trials[trial_id]

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.completions.append((self.open_trials.pop(trial_id)["lr"], error))


class SavedStrictSearcher(StrictSearcher):
    def save(self, checkpoint_path):
        with open(checkpoint_path, "wb") as stream:
            pickle.dump(vars(self), stream)

    def restore(self, checkpoint_path):
        with open(checkpoint_path, "rb") as stream:
            vars(self).update(pickle.load(stream))


def create_repeater():
    return Repeater(SavedStrictSearcher(), repeat=2, set_index=False)


def test_repeater_reports_each_group_once(cluster, tmp_path):
    run_until_killed(functools.partial(make_tuner, create_repeater, result_count=6), tmp_path / "run", cluster)
    results, repeater = resume(tmp_path / "run", 3)
    assert [result.metrics["training_iteration"] for result in results] == [3] * 4
    assert repeater.searcher.completions == [(0.001, False), (0.002, False)]


def create_limited_searcher():
    return ConcurrencyLimiter(StrictSearcher(), 1)


def test_searcher_that_cannot_be_saved_receives_only_its_new_trials(cluster, tmp_path, caplog):
    make = functools.partial(make_tuner, create_limited_searcher, sample_count=2, result_count=1)
    run_until_killed(make, tmp_path / "run", cluster)
    results, limiter = resume(tmp_path / "run")
    assert [result.metrics["training_iteration"] for result in results] == [2, 2]
    assert limiter.searcher.completions == [(0.001, False)]
    assert "Skipped the searcher's state" in caplog.text


class ExperimentStopper(tune.Stopper):
    """Ends the experiment at its first result as a time budget does, without completing the trial."""

    has_result = False

    def __call__(self, trial_id, result):
        self.has_result = True
        return False

    def stop_all(self):
        return self.has_result


def test_extension_runs_the_samples_that_a_stopper_left_out(tmp_path):
    tune_config = tune.TuneConfig(
        search_alg=SavedStrictSearcher(), num_samples=2, max_concurrent_trials=1, reuse_actors=True
    )
    run_config = make_run_config(tmp_path / "run", 2)
    run_config.stop = ExperimentStopper()
    param_space = add_tracing(make_ppo_config())
    assert len(Tuner(SerialPPO, param_space=param_space, tune_config=tune_config, run_config=run_config).fit()) == 1
    results, searcher = resume(tmp_path / "run", 2)
    assert_distinct_trials(results, 2, 2)
    assert searcher.completions == [(0.001, False), (0.002, False)]


def test_open_trials_of_a_stock_experiment_are_derived_from_their_statuses(tmp_path):
    tune_config = tune.TuneConfig(search_alg=SavedStrictSearcher(), num_samples=2)
    run_config = make_run_config(tmp_path / "run", 2, callbacks=[SignalAfter(3, tmp_path / "sent", signal.SIGUSR1)])
    param_space = add_tracing(make_ppo_config())
    tune.Tuner(SerialPPO, param_space=param_space, tune_config=tune_config, run_config=run_config).fit()
    results, searcher = resume(tmp_path / "run", 3)
    assert_distinct_trials(results, 2, 3)
    assert searcher.completions == [(0.001, False), (0.002, False)]


class FailsOnce(Tracing):
    def on_train_result(self, *, algorithm, result, **kwargs):
        super().on_train_result(algorithm=algorithm, result=result)
        marker = Path(algorithm._storage.experiment_fs_path, "failed")
        if algorithm.iteration == 2 and not marker.exists():
            marker.touch()
            raise RuntimeError("Injected failure")


@pytest.fixture(scope="module")
def failed_experiment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("failed") / "run"
    results = make_tuner(SavedStrictSearcher, directory, 1, 99, make_ppo_config().callbacks(FailsOnce)).fit()
    assert results.num_errors == 1
    return directory


@pytest.mark.parametrize("action", ["resume_errored", "restart_errored"])
def test_failed_trial_that_runs_again_is_not_completed_twice(failed_experiment, tmp_path, action):
    results, searcher = resume(shutil.copytree(failed_experiment, tmp_path / "run"), **{action: True})
    assert_distinct_trials(results, 1, 2)
    assert searcher.completions == [(0.001, True)]


def test_stock_restore_resumes_a_failed_trial_without_completing_it_twice(failed_experiment, tmp_path):
    directory = shutil.copytree(failed_experiment, tmp_path / "run")
    results = tune.Tuner.restore(str(directory), SerialPPO, resume_errored=True).fit()
    assert results.errors == []
    assert results[0].metrics["training_iteration"] == 2

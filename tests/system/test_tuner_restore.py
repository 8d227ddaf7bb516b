"""`Tuner.restore` and `Tuner.start_or_resume`."""

import shutil
import signal
from pathlib import Path

import pyarrow.fs
import pytest
from ray import tune
from ray.tune.search import ConcurrencyLimiter, Searcher
from ray.tune.stopper import MaximumIterationStopper
from support import envs
from support.scenarios import make_ppo_config, make_sac_config
from support.tuning import (
    SignalAfter,
    add_tracing,
    assert_logs_have_each_iteration_once,
    compute_reference_hashes,
    list_trial_directories,
    make_run_config,
    read_column,
)

from rllib_restore_fix import ConfigError, CorruptCheckpointError, RestoreError, Tuner, from_checkpoint

pytestmark = pytest.mark.usefixtures("cluster")


def make_param_space():
    # Learning starts in the second iteration, which adds columns to the results.
    return add_tracing(make_sac_config(envs.Walk)).training(num_steps_sampled_before_learning_starts=30)


def make_stop_criterion(iteration):
    return {"training_iteration": iteration}


@pytest.fixture(scope="module")
def expected_hashes():
    return compute_reference_hashes(make_param_space(), 6)


@pytest.fixture(scope="module")
def finished_experiment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("completed") / "run"
    Tuner("SAC", param_space=make_param_space(), run_config=make_run_config(directory, 3)).fit()
    return directory


@pytest.fixture
def experiment(finished_experiment, tmp_path):
    """A copy at a different path, so that each test also covers a moved experiment."""
    return shutil.copytree(finished_experiment, tmp_path / "moved ünd renamed")


def test_finished_experiment_is_extended_exactly_from_a_relative_path(experiment, expected_hashes, monkeypatch):
    monkeypatch.chdir(experiment.parent)
    (result,) = Tuner.restore(Path(experiment.name), "SAC", stop=make_stop_criterion(5)).fit()
    assert read_column(result.path, "weights") == expected_hashes[:5]
    assert_logs_have_each_iteration_once(result.path, 5)
    assert "learners/default_policy/alpha_value" in result.metrics_dataframe
    assert from_checkpoint(result.checkpoint).iteration == 5
    # The new stop criterion is stored. Neither it nor a lower one trains another iteration.
    for stop in (
        None,
        make_stop_criterion(5),
        make_stop_criterion(4),
        lambda trial_id, result: result["training_iteration"] >= 5,
    ):
        (result,) = Tuner.restore(experiment.as_uri(), "SAC", stop=stop).fit()
        assert result.metrics["training_iteration"] == 5


def test_corrupt_checkpoints_and_snapshots_are_skipped_logged_and_preserved(experiment, expected_hashes, caplog):
    (trial,) = list_trial_directories(experiment)
    (trial / "checkpoint_000002/algorithm_state.pkl").write_bytes(b"corrupt")
    (snapshot,) = experiment.glob("experiment_state-*.json")
    snapshot.write_text(snapshot.read_text()[:100])
    with (trial / "result.json").open("a") as stream:
        stream.write('{"training_iter')
    Tuner.restore(experiment, "SAC", stop=make_stop_criterion(4)).fit()
    assert read_column(trial, "weights") == expected_hashes[:4]
    assert read_column(trial, "iterations_since_restore") == [1, 2, 1, 2]
    assert_logs_have_each_iteration_once(trial, 4)
    assert (trial / "checkpoint_000002/algorithm_state.pkl").read_bytes() == b"corrupt"
    assert len(snapshot.read_text()) == 100
    assert "Skipped a corrupt checkpoint" in caplog.text
    assert "empty or truncated" in caplog.text


def test_trial_with_only_corrupt_checkpoints_raises_instead_of_restarting(experiment):
    for manifest in experiment.glob("*/checkpoint_*/full_state.json"):
        manifest.unlink()
    with pytest.raises(CorruptCheckpointError, match="move them out of its directory"):
        Tuner.restore(experiment, "SAC", stop=make_stop_criterion(4)).fit()


def test_remote_storage_gets_the_same_checkpoints_and_logs(experiment, expected_hashes):
    filesystem = pyarrow.fs.SubTreeFileSystem(str(experiment.parent.parent), pyarrow.fs.LocalFileSystem())
    path = f"{experiment.parent.name}/{experiment.name}"
    Tuner.restore(path, "SAC", storage_filesystem=filesystem, stop=make_stop_criterion(5)).fit()
    assert read_column(list_trial_directories(experiment)[0], "weights") == expected_hashes[:5]
    assert_logs_have_each_iteration_once(list_trial_directories(experiment)[0], 5)


@pytest.mark.parametrize(
    ("make_arguments", "message"),
    [
        (lambda: {"overrides": {"actor_rl": 1}}, "Did you mean 'actor_lr'"),
        (lambda: {"param_space": make_param_space().training(tau=tune.uniform(0, 1))}, "changes how tau is searched"),
        (lambda: {"param_space": {"env": envs.Walk}}, "no longer has"),
        (lambda: {"overrides": {"num_env_runners": 50}}, "needs 51 CPU"),
    ],
    ids=["misspelled_override", "changed_search", "removed_key", "too_many_cpus"],
)
def test_invalid_restore_arguments_raise_and_leave_the_experiment_unchanged(experiment, make_arguments, message):
    with pytest.raises(ConfigError, match=message):
        Tuner.restore(experiment, "SAC", stop=make_stop_criterion(9), **make_arguments()).fit()
    assert Tuner.restore(experiment, "SAC").fit()[0].metrics["training_iteration"] == 3


def test_directory_without_an_experiment_is_rejected(tmp_path):
    with pytest.raises(RestoreError, match=r"no tuner\.pkl"):
        Tuner.restore(tmp_path, "SAC")


class CountingSearcher(Searcher):
    """Suggests increasing learning rates, so that an unrestored `count` would repeat one."""

    def __init__(self):
        super().__init__(metric="score", mode="max")
        self.count = 0

    def suggest(self, trial_id):
        self.count += 1
        return {"lr": self.count / 1000}

    def on_trial_complete(self, trial_id, result=None, error=False):
        pass

    def save(self, checkpoint_path):
        Path(checkpoint_path).write_text(str(self.count))

    def restore(self, checkpoint_path):
        self.count = int(Path(checkpoint_path).read_text())


def test_start_or_resume_applies_changes_to_existing_and_new_trials(tmp_path):
    def run_job(gamma, **options):
        return Tuner.start_or_resume(
            "PPO",
            param_space=add_tracing(make_ppo_config()).training(gamma=gamma),
            tune_config=tune.TuneConfig(
                search_alg=ConcurrencyLimiter(CountingSearcher(), 1), num_samples=2, reuse_actors=True
            ),
            run_config=make_run_config(
                tmp_path / "run", 3, every=0, callbacks=[SignalAfter(2, tmp_path / "sent", signal.SIGTERM)]
            ),
            **options,
        ).fit()

    with pytest.raises(SystemExit):
        run_job(0.9)
    results = run_job(0.5, overrides={"sgd_minibatch_size": 20})
    assert [
        (result.metrics["live_lr"], result.config["gamma"], result.config["minibatch_size"]) for result in results
    ] == [
        (0.001, 0.5, 20),
        (0.002, 0.5, 20),
    ]
    assert [config["gamma"] for config in read_column(results[0].path, "config")] == [0.9, 0.9, 0.5]
    assert_logs_have_each_iteration_once(results[0].path, 3)
    assert len(run_job(0.5)) == 2


@pytest.fixture(scope="module")
def stock_experiment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stock") / "stock"
    tune.Tuner("SAC", param_space=make_param_space(), run_config=make_run_config(directory, 3)).fit()
    return directory


@pytest.mark.parametrize("snapshot", ["valid", "empty"])
def test_stock_tune_experiment_is_resumed(stock_experiment, tmp_path, snapshot):
    experiment = shutil.copytree(stock_experiment, tmp_path / "run")
    (trial,) = list_trial_directories(experiment)
    saved_hashes = read_column(trial, "weights")
    param_space = None
    if snapshot == "empty":
        param_space = make_param_space()
        for file in experiment.glob("experiment_state-*.json"):
            file.write_text("")
    (result,) = Tuner.restore(experiment, "SAC", stop=make_stop_criterion(5), param_space=param_space).fit()
    assert list_trial_directories(experiment) == [trial]
    assert_logs_have_each_iteration_once(trial, 5)
    # A stock checkpoint has no replay buffer, so the saved weights do not change until the buffer is refilled.
    assert read_column(trial, "weights")[:4] == [*saved_hashes, saved_hashes[-1]]
    assert read_column(trial, "time_total_s") == sorted(read_column(trial, "time_total_s"))
    assert len(from_checkpoint(result.checkpoint).local_replay_buffer) == 48


class ActiveTrialCounter(tune.Callback):
    def __init__(self, file):
        self.file = file

    def on_trial_start(self, trials, **info):
        with self.file.open("a") as stream:
            print(sum(not trial.is_finished() for trial in trials), file=stream)


def test_moved_grid_search_resumes_at_its_new_path_and_keeps_its_concurrency_limit(tmp_path):
    grid = add_tracing(make_ppo_config()).training(lr=tune.grid_search([1e-3, 2e-3]))
    callbacks = [SignalAfter(1, tmp_path / "sent", signal.SIGTERM), ActiveTrialCounter(tmp_path / "active")]
    run_config = make_run_config(tmp_path / "old" / "grid", 2, callbacks=callbacks)
    tune_config = tune.TuneConfig(max_concurrent_trials=1)
    with pytest.raises(SystemExit):
        Tuner("PPO", param_space=grid, tune_config=tune_config, run_config=run_config).fit()
    experiment = (tmp_path / "old").rename(tmp_path / "new") / "grid"
    assert Tuner.restore(experiment, "PPO").fit().num_terminated == 2
    assert not (tmp_path / "old").exists()

    Tuner.restore(experiment, "PPO", stop=MaximumIterationStopper(3)).fit()
    first, second = list_trial_directories(experiment)
    assert read_column(first, "training_iteration") == read_column(second, "training_iteration") == [1, 2, 3]
    assert max(map(int, (tmp_path / "active").read_text().split())) == 1


def test_resume_unfinished_false_skips_a_trial_that_can_be_resumed_later(tmp_path, expected_hashes):
    interrupt = SignalAfter(1, tmp_path / "sent", signal.SIGTERM)
    with pytest.raises(SystemExit):
        Tuner(
            "SAC",
            param_space=make_param_space(),
            run_config=make_run_config(tmp_path / "run", 3, callbacks=[interrupt]),
        ).fit()
    (trial,) = list_trial_directories(tmp_path / "run")
    saved_hashes = read_column(trial, "weights")
    assert len(saved_hashes) < 3
    Tuner.restore(tmp_path / "run", "SAC", resume_unfinished=False).fit()
    assert read_column(trial, "weights") == saved_hashes
    Tuner.restore(tmp_path / "run", "SAC", stop=make_stop_criterion(3)).fit()
    assert read_column(trial, "weights") == expected_hashes[:3]


def test_new_experiment_does_not_overwrite_existing_checkpoints(experiment):
    name = list_trial_directories(experiment)[0].name
    tune_config = tune.TuneConfig(trial_dirname_creator=lambda trial: name)
    journal = (experiment / "full_state_journal/experiment.pkl").read_bytes()
    with pytest.raises(ConfigError, match="would overwrite the checkpoints"):
        Tuner(
            "SAC", param_space=make_param_space(), tune_config=tune_config, run_config=make_run_config(experiment, 1)
        ).fit()
    assert (experiment / "full_state_journal/experiment.pkl").read_bytes() == journal

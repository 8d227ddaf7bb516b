"""`CheckpointManager`."""

import functools
import os
import signal

import pyarrow.fs
import pytest
from ray import tune
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from support import policy_scenarios, scenarios
from support.corruption import flip_bit
from support.processes import run_in_new_process
from support.training import build_algorithm, hash_weights, train_iterations

from rllib_restore_fix import CheckpointManager, ConfigError, CorruptCheckpointError, SaveError, restorable

pytestmark = pytest.mark.usefixtures("cluster")
SCORES = [None, 1.0, 9.0, 2.0, float("nan"), 3.0, 4.0, 0.0, 5.0]


def list_iterations(directory):
    return [int(name.removeprefix("checkpoint_")) for name in sorted(os.listdir(directory))]


def train_until(directory, iteration_count, stack, is_remote=False, **options):
    config = {"learner": scenarios, "policy": policy_scenarios}[stack].make_dqn_config()
    if is_remote:
        filesystem = pyarrow.fs.SubTreeFileSystem(str(directory.parent), pyarrow.fs.LocalFileSystem())
        directory, options = directory.name, options | {"filesystem": filesystem}
    with CheckpointManager(directory, **options) as manager:
        algorithm = manager.restore_or_create(config, strict=True)
        while algorithm.iteration < iteration_count and not manager.should_stop:
            result = algorithm.train()
            manager.save(algorithm, result | {"test": {"score": SCORES[algorithm.iteration]}})
    return hash_weights(algorithm), manager.latest_checkpoint, manager.best_checkpoint


@pytest.mark.parametrize(("stack", "is_remote"), [("learner", False), ("policy", True)])
def test_run_resumes_exactly_and_keeps_the_last_the_best_and_milestones(cluster, tmp_path, stack, is_remote):
    options = {"keep_last": 2, "keep_best": 1, "keep_every": 3, "metric": "test/score", "every": 1}
    train_until(tmp_path / "run", 4, stack, is_remote, **options)
    assert list_iterations(tmp_path / "run") == [2, 3, 4]
    weights, latest, best = run_in_new_process(
        functools.partial(train_until, **options), tmp_path / "run", 8, stack, is_remote, address=cluster
    )
    assert list_iterations(tmp_path / "run") == [2, 3, 6, 7, 8]
    assert (latest[-21:], best[-21:]) == ("run/checkpoint_000008", "run/checkpoint_000002")
    assert weights == train_until(tmp_path / "uninterrupted", 8, stack, every=100)[0]
    assert list_iterations(tmp_path / "uninterrupted") == [8]
    assert CheckpointManager(tmp_path / "run", metric="test/score", mode="min").best_checkpoint.endswith("7")
    assert CheckpointManager(tmp_path / "run", metric="training_iteration").best_checkpoint.endswith("8")


def test_corrupt_checkpoints_and_those_of_another_run_are_never_replaced_by_a_new_run(tmp_path):
    manager, config = CheckpointManager(tmp_path), scenarios.make_dqn_config()
    assert (manager.latest_checkpoint, manager.best_checkpoint) == (None, None)
    train_until(tmp_path, 2, "learner")
    assert list_iterations(tmp_path) == [1, 2]
    with manager:
        with pytest.raises(SaveError, match="Another process is training"):
            CheckpointManager(tmp_path).restore_or_create(config)
        with pytest.raises(ConfigError, match="checkpoints of another run"):
            manager.save(build_algorithm(config), force=True)
        for file in tmp_path.glob("*/full_state/run.zst"):
            flip_bit(file)
        with pytest.raises(CorruptCheckpointError, match="No checkpoint in"):
            manager.restore_or_create(config)


class FailingCallbacks(DefaultCallbacks):
    failing_method = None

    def on_sample_end(self, **details):
        assert self.failing_method != "on_sample_end"

    def on_train_result(self, **details):
        assert self.failing_method != "on_train_result"


@pytest.mark.parametrize(
    ("ending", "expected"), [("script", [2]), ("stop", [2]), ("on_sample_end", []), ("on_train_result", [])]
)
def test_leaving_the_block_saves_the_last_iteration_unless_one_raised(tmp_path, monkeypatch, ending, expected):
    with pytest.raises(AssertionError), CheckpointManager(tmp_path, every=100) as manager:
        algorithm = manager.restore_or_create(scenarios.make_ppo_config().callbacks(FailingCallbacks))
        for _ in range(2):
            assert manager.save(algorithm, algorithm.train()) is False
        monkeypatch.setattr(FailingCallbacks, "failing_method", ending)
        if ending == "stop":
            algorithm.stop()
        assert ending.startswith("on_")
        algorithm.train()
    assert list_iterations(tmp_path) == expected


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signal_forces_the_next_save_and_its_handler_is_restored(tmp_path, signal_number):
    previous_handler = signal.getsignal(signal_number)
    with CheckpointManager(tmp_path, every=100) as manager:
        algorithm = manager.restore_or_create(scenarios.make_ppo_config())
        assert not manager.should_stop
        signal.raise_signal(signal_number)
        assert manager.save(algorithm, algorithm.train())
        assert (manager.should_stop, manager.stop_signal) == (True, signal_number)
    assert signal.getsignal(signal_number) == previous_handler
    assert list_iterations(tmp_path) == [1]


def test_background_failure_is_raised_by_the_next_call(tmp_path):
    with CheckpointManager(tmp_path, every=1) as manager:
        algorithm = manager.restore_or_create(scenarios.make_ppo_config())
        (tmp_path / "checkpoint_000001/algorithm_state.pkl").mkdir(parents=True)
        (tmp_path / "checkpoint_000001/full_state.json").mkdir()
        manager.save(algorithm, algorithm.train())
        with pytest.raises(SaveError):
            manager.save(algorithm, algorithm.train())
        assert manager.save(algorithm, algorithm.train())
    assert manager.latest_checkpoint == str(tmp_path / "checkpoint_000003")


def test_absent_metric_causes_one_warning_once_an_episode_has_ended(tmp_path, caplog):
    with CheckpointManager(tmp_path, keep_best=1, metric="env_runners/episode_return_meen") as manager:
        algorithm = manager.restore_or_create(scenarios.make_sac_config())
        manager.save(algorithm, {"env_runners": {"num_episodes_lifetime": 0}})
        assert "cannot be the best" not in caplog.text
        for _ in range(2):
            manager.save(algorithm, {"env_runners": {"num_episodes_lifetime": 1, "episode_return_mean": 1.0}})
    assert caplog.text.count("cannot be the best. Did you mean 'env_runners/episode_return_mean'?") == 1


def test_build_algo_returns_a_restorable_algorithm_after_one_line(tmp_path):
    config = scenarios.make_ppo_config()
    with CheckpointManager(tmp_path) as manager:
        with pytest.raises(ConfigError, match="PPO is not restorable"):
            manager.save(config.build_algo())
        config.algo_class = restorable(config.algo_class)
        algorithm = config.build_algo()
        assert manager.save(algorithm, algorithm.train())
        expected = train_iterations(algorithm, 1)
        algorithm.restore(manager.latest_checkpoint)
        assert train_iterations(algorithm, 1) == expected
    assert CheckpointManager(tmp_path).restore_or_create(config).restore_report.exact


def train_in_trial(parameters):
    with CheckpointManager(parameters["directory"]) as manager:
        algorithm = manager.restore_or_create(scenarios.make_dqn_config())
        while algorithm.iteration < 4:
            manager.save(algorithm, algorithm.train())
            if algorithm.iteration == 2 and algorithm.restore_report is None:
                manager.wait_until_finished()
                os.kill(os.getpid(), signal.SIGKILL)
    tune.report({"weights": hash_weights(algorithm), "is_restored": algorithm.restore_report.exact})


@pytest.mark.slow
def test_function_trainable_resumes_after_its_actor_was_killed(tmp_path):
    run_config = tune.RunConfig(storage_path=str(tmp_path), failure_config=tune.FailureConfig(1), verbose=0)
    parameters = {"directory": str(tmp_path / "run")}
    (result,) = tune.Tuner(train_in_trial, param_space=parameters, run_config=run_config).fit()
    assert result.metrics["is_restored"]
    assert result.metrics["weights"] == train_until(tmp_path / "uninterrupted", 4, "learner")[0]

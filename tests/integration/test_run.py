"""`rllib-restore run` as a complete way to train, and the commands that read its directory."""

import csv
import json
import os
import shutil
import subprocess
import sys

import pytest
from support.commands import invoke_cli, run_cli, run_cli_expecting_error
from support.config_files import OLD_SAC_EXPERIMENT, PPO_SCRIPT, SMALL_SAC
from support.processes import build_environment
from support.training import hash_weights
from tensorboardX.proto.event_pb2 import Event

from rllib_restore_fix import from_checkpoint
from rllib_restore_fix.cli.progress import TrainingProgress
from rllib_restore_fix.tune.tensorboard_log import EVENT_FILES, iter_event_records

pytestmark = pytest.mark.usefixtures("cluster")

ENV_MODULE = """\
import gymnasium as gym

def make_pendulum(env_config):
    print("Creating the environment.")
    return gym.make("Pendulum-v1", max_episode_steps=6)
"""


@pytest.fixture
def run_file(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def write_and_run(text, *options, name="experiment.yaml", directory="run"):
        (tmp_path / name).write_text(text)
        return run_cli("run", tmp_path / name, "--dir", tmp_path / directory, *options)

    return write_and_run


def list_checkpoints(directory):
    return json.loads(invoke_cli("inspect", directory, "--json").stdout)["checkpoints"]


def read_results(directory):
    return [json.loads(line) for line in (directory / "result.json").read_text().splitlines()]


def count_logged_events(directory):
    contents = [file.read_bytes() for file in directory.glob(EVENT_FILES)]
    events = [Event.FromString(record[12:-4]) for content in contents for _, record in iter_event_records(content)]
    return sum(value.tag == "ray/tune/time_this_iter_s" for event in events for value in event.summary.value)


def run_in_directory(directory, cluster, *arguments):
    environment = build_environment(cluster)
    # The subprocess must not inherit the import paths that a command in this process has added.
    environment["PYTHONPATH"] = os.pathsep.join(path for path in sys.path if not path.startswith(str(directory.parent)))
    directory.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "rllib_restore_fix", *map(str, arguments)]
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.any_ray
def test_old_experiment_file_stops_at_its_condition_and_resumes_exactly(run_file, tmp_path):
    assert "Note: Dropped settings" in run_file(OLD_SAC_EXPERIMENT, "--iterations", 1)
    output = run_file(OLD_SAC_EXPERIMENT, "--strict")
    assert ", exactly" in output
    assert f"Finished iteration 3 in {tmp_path / 'run'}, with timesteps_total >= 72." in output
    assert "already" in run_file(OLD_SAC_EXPERIMENT)
    run_file(OLD_SAC_EXPERIMENT, directory="uninterrupted")
    assert [row["iteration"] for row in list_checkpoints(tmp_path / "uninterrupted")] == [2, 3]
    assert hash_weights(from_checkpoint(tmp_path / "run")) == hash_weights(from_checkpoint(tmp_path / "uninterrupted"))


def test_logs_have_each_iteration_once_after_iterations_are_repeated(run_file, tmp_path):
    directory = tmp_path / "run"
    run_file(SMALL_SAC, "--iterations", 3)
    shutil.rmtree(directory / "checkpoint_000003")
    (directory / "checkpoint_000002/algorithm_state.pkl").write_bytes(b"")
    assert [row["status"] for row in list_checkpoints(directory)] == ["valid", "CORRUPT"]
    assert "Restored iteration 1" in run_file(SMALL_SAC, "--steps", 96)
    assert [row["training_iteration"] for row in read_results(directory)] == [1, 2, 3, 4]
    with (directory / "progress.csv").open(newline="") as stream:
        assert [row["training_iteration"] for row in csv.DictReader(stream)] == ["1", "2", "3", "4"]
    assert count_logged_events(directory) == 4


def test_events_are_written_during_training(run_file, tmp_path, monkeypatch):
    file_counts = []

    def record_file_count(self, metrics):
        file_counts.append(len(list((tmp_path / "run").glob(EVENT_FILES))))

    monkeypatch.setattr(TrainingProgress, "show_iteration", record_file_count)
    assert "with time_total_s >= 1e-05" in run_file(SMALL_SAC, "--time", "0.00001s")
    assert file_counts == [1]


@pytest.mark.slow
def test_best_checkpoint_is_kept_and_listed_with_its_return(run_file, tmp_path):
    text = SMALL_SAC + "env_config: {max_episode_steps: 8}\nmetrics_num_episodes_for_smoothing: 3\n"
    options = ["--keep", 1, "--keep-best", 1, "--metric", "episode_reward_mean"]
    run_file(text, "--iterations", 3, *options)
    run_file(text, "--iterations", 6, *options)
    returns = [row["env_runners"]["episode_return_mean"] for row in read_results(tmp_path / "run")]
    best_iteration = returns.index(max(returns)) + 1
    assert best_iteration < 6
    actual = [(row["iteration"], row["return"]) for row in list_checkpoints(tmp_path / "run")]
    assert actual == [(best_iteration, pytest.approx(max(returns))), (6, pytest.approx(returns[-1]))]
    assert f"{max(returns):.2f}" in run_cli("inspect", tmp_path / "run")
    assert "already" in run_file(text, "--stop", f"episode_return_mean={returns[-1] - 1}", *options)


def test_strict_rejects_a_resume_that_loses_state(run_file, tmp_path):
    run_file(SMALL_SAC, "--iterations", 1)
    command = ["run", tmp_path / "experiment.yaml", "--dir", tmp_path / "run", "--iterations", 2, "--strict"]
    assert "strict" in run_cli_expecting_error(*command, "--set", "num_envs_per_env_runner=2")
    assert len(read_results(tmp_path / "run")) == 1


def test_logs_of_another_program_are_not_overwritten(run_file, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/result.json").write_text('{"accuracy": 0.9}')
    run_file(SMALL_SAC, "--iterations", 1)
    assert (tmp_path / "run/result.json").read_text() == '{"accuracy": 0.9}'


@pytest.mark.slow
def test_evaluate_finds_the_users_module_from_another_directory(cluster, run_file, tmp_path):
    (tmp_path / "pendulum_envs.py").write_text(ENV_MODULE)
    run_file(SMALL_SAC.replace("Pendulum-v1", "pendulum_envs:make_pendulum"), "--iterations", 1)
    output = run_in_directory(tmp_path / "other", cluster, "evaluate", tmp_path / "run", "--episodes", 2, "--json")
    summary = json.loads(output)
    assert [episode["steps"] for episode in summary["episodes"]] == [6, 6]
    assert summary["mean_return"] == pytest.approx(sum(episode["return"] for episode in summary["episodes"]) / 2)


@pytest.mark.slow
def test_python_file_is_run_resumed_and_evaluated(cluster, run_file, tmp_path):
    run_file(PPO_SCRIPT, "--iterations", 1, name="ppo.py")
    output = run_in_directory(tmp_path / "other", cluster, "run", "../ppo.py", "--dir", "../run")
    assert ", exactly" in output
    assert "Finished iteration 2" in output
    output = run_in_directory(tmp_path / "other", cluster, "evaluate", "../run", "--episodes", 1, "--json")
    assert json.loads(output)["mean_return"] == 5

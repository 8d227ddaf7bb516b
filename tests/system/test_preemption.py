"""Real signals to a driver, its process group, or all of its processes, in the middle of an iteration."""

import contextlib
import json
import os
import subprocess
import sys
import time
from signal import SIGINT, SIGTERM, SIGUSR1

import psutil
import pytest
import yaml
from ray.tune.experiment import Trial
from support.preempted_driver import BLOCKED_ITERATION, BLOCKED_MARKER, SENT_MARKER, get_settings
from support.processes import build_environment, read_log_tail

from rllib_restore_fix.signals import DUPLICATE_INTERVAL_S
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.tune.internals.trials import SNAPSHOT_PATTERN, parse_snapshot_trials
from rllib_restore_fix.tune.saved_experiment import read_experiment

# Ray itself would wait for 60 s. The margin is for a loaded machine.
EXIT_TIMEOUT_S = 30


class Job:
    """A process in its own session, with its descendants."""

    def __init__(self, interface, directory, address=None):
        self.directory, self.log_file = directory, directory / f"{interface}.log"
        arguments = ["support.preempted_driver", interface, directory]
        if interface == "run":
            settings = {"algorithm": "PPO", "env": "support.preempted_driver:BlockingEnv", **get_settings(directory)}
            (directory / "config.yaml").write_text(yaml.safe_dump(settings))
            options = ["--dir", directory / "run", "--iterations", "100", "--every", "2"]
            arguments = ["rllib_restore_fix", "run", directory / "config.yaml", *options]
        with self.log_file.open("wb") as log:
            self.process = psutil.Popen(
                [sys.executable, "-m", *arguments],
                env=build_environment(address or "local"),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.members = [self.process]

    def wait_for_line(self, name):
        file = self.directory / name
        while not (file.exists() and file.read_text().endswith("\n")):
            assert self.process.poll() is None, read_log_tail(self.log_file)
            time.sleep(0.1)
        self.members = [self.process, *self.process.children(recursive=True)]
        return file.read_text().strip()

    def send_signal(self, number, scope):
        if scope == "group":
            os.killpg(self.process.pid, number)
            return
        members = self.members if scope == "tree" else [self.process]
        if scope == "runner":
            runner_pid = int(self.wait_for_line(BLOCKED_MARKER))
            members += [member for member in self.members if member.pid == runner_pid]
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def assert_exits_promptly(self, number, timeout=EXIT_TIMEOUT_S, other_codes=()):
        with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            self.process.wait(timeout)
        assert self.process.returncode in (128 + number, *other_codes), read_log_tail(self.log_file)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.members += self.process.children(recursive=True)
        for member in self.members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()


@pytest.fixture
def start_job(tmp_path):
    with contextlib.ExitStack() as stack:

        def start_job(interface, address=None):
            job = Job(interface, tmp_path, address)
            stack.callback(job.kill)
            return job

        yield start_job


def read_newest_info(directory):
    infos = [json.loads(file.read_text())["info"] for file in directory.glob("run/**/checkpoint_*/full_state.json")]
    return max(infos, key=lambda info: info["iteration"], default=None)


def wait_until_blocked(job):
    """Return the iteration of the newest checkpoint before the signal."""
    job.wait_for_line(BLOCKED_MARKER)
    while not (info := read_newest_info(job.directory)):
        time.sleep(0.1)  # The manager saves in the background.
    assert info["iteration"] < BLOCKED_ITERATION
    return info["iteration"]


def assert_resumes_at(directory, iteration):
    info = read_newest_info(directory)
    assert (info["iteration"], info["lost"]) == (iteration, {})
    if (directory / "run/tuner.pkl").exists():
        (snapshot,) = directory.glob(f"run/{SNAPSHOT_PATTERN}")
        trials = read_experiment(Location.resolve(directory / "run")).trials
        trials += parse_snapshot_trials(snapshot.read_bytes())
        assert [trial.status in (Trial.PENDING, Trial.RUNNING) for trial in trials] == [True, True]


@pytest.mark.parametrize(
    ("interface", "number", "scope"),
    [
        ("manager", SIGINT, "group"),
        ("run", SIGTERM, "driver"),
        ("run", SIGUSR1, "tree"),
        ("tuner", SIGUSR1, "group"),
        ("callback", SIGINT, "tree"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_iteration_is_saved_if_ray_survives(start_job, tmp_path, interface, number, scope):
    job = start_job(interface)
    wait_until_blocked(job)
    job.send_signal(number, scope)
    (tmp_path / SENT_MARKER).touch()
    job.assert_exits_promptly(number)
    assert_resumes_at(tmp_path, BLOCKED_ITERATION)


@pytest.mark.parametrize(
    ("interface", "number", "scope"),
    [
        ("manager", SIGTERM, "tree"),
        ("run", SIGTERM, "group"),
        ("tuner", SIGTERM, "tree"),
        # This script calls `ray.init` itself, so Ray's processes do not block SIGUSR1.
        ("callback", SIGUSR1, "group"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_last_checkpoint_stands_if_ray_dies(start_job, tmp_path, interface, number, scope):
    job = start_job(interface)
    saved_iteration = wait_until_blocked(job)
    job.send_signal(number, scope)
    # Ray's native code may exit with 1 when it finds the object store gone, and a user's script has no supervisor.
    job.assert_exits_promptly(number, other_codes=[1] if interface == "manager" else [])
    assert_resumes_at(tmp_path, saved_iteration)


@pytest.mark.parametrize("interface", ["manager", "callback"])
def test_last_checkpoint_stands_if_only_a_runner_dies(start_job, tmp_path, interface):
    job = start_job(interface)
    saved_iteration = wait_until_blocked(job)
    job.send_signal(SIGTERM, "runner")
    # RLlib may restart the runner, whose import of torch takes most of the time.
    job.assert_exits_promptly(SIGTERM, timeout=2 * EXIT_TIMEOUT_S)
    assert "Did not save" in job.log_file.read_text()
    assert_resumes_at(tmp_path, saved_iteration)


@pytest.mark.parametrize("interface", ["run", "tuner"])
def test_last_checkpoint_stands_if_a_cluster_dies_that_the_driver_did_not_start(start_job, tmp_path, interface):
    cluster_job = start_job("cluster")
    job = start_job(interface, cluster_job.wait_for_line("address"))
    saved_iteration = wait_until_blocked(job)
    cluster_job.wait_for_line("address")  # It has more processes now.
    job.send_signal(SIGTERM, "driver")
    cluster_job.send_signal(SIGTERM, "tree")
    job.assert_exits_promptly(SIGTERM)
    assert_resumes_at(tmp_path, saved_iteration)


def test_second_signal_exits_without_finishing_the_iteration(start_job, tmp_path):
    job = start_job("tuner")
    saved_iteration = wait_until_blocked(job)
    job.send_signal(SIGUSR1, "driver")
    time.sleep(3 * DUPLICATE_INTERVAL_S)
    job.send_signal(SIGINT, "driver")
    job.assert_exits_promptly(SIGINT, timeout=5)
    assert read_newest_info(tmp_path)["iteration"] == saved_iteration

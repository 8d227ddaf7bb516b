"""Corrupt checkpoints, failing saves and SIGKILL during a save, with real algorithms."""

import itertools
import os
import random
import resource
import shutil
import signal
import time

import numpy as np
import pytest
import ray
from support import policy_scenarios, scenarios
from support.commands import run_cli
from support.corruption import CORRUPTIONS, corrupt_temporarily, flip_bit
from support.processes import run_in_new_process
from support.scenarios import make_ppo_config, make_sac_config
from support.training import build_algorithm, hash_weights, train_and_save, train_iterations

from rllib_restore_fix import CorruptCheckpointError, SaveError, from_checkpoint, load_policy, read_weights
from rllib_restore_fix.audit.graph import capture_object_graph, find_differences
from rllib_restore_fix.formats.discovery import find_checkpoint
from rllib_restore_fix.storage import reuse

pytestmark = pytest.mark.usefixtures("cluster")
KILL_COUNT = 25


@pytest.fixture
def trained_algorithm(tmp_path):
    algorithm = build_algorithm(make_sac_config())
    train_iterations(algorithm, 2)
    algorithm.save(tmp_path / "checkpoint")
    train_iterations(algorithm, 1)
    yield algorithm
    algorithm.stop()


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_any_corrupt_file_is_named_and_is_repaired_or_leaves_the_algorithm_unchanged(
    trained_algorithm, tmp_path, corrupt
):
    directory, before = tmp_path / "checkpoint", capture_object_graph(trained_algorithm)
    files = [file for file in directory.rglob("*") if file.is_file()]
    chunk_files = [file for file in files if file.parent.name == "chunks"]
    assert len(files) > 20
    for file in set(files) - set(chunk_files):
        with corrupt_temporarily(file, corrupt), pytest.raises(CorruptCheckpointError) as error:
            trained_algorithm.restore(directory)
        assert str(file.relative_to(directory)) in str(error.value)
    assert list(find_differences(before, capture_object_graph(trained_algorithm))) == []

    trained_algorithm.restore(directory)
    expected = train_iterations(trained_algorithm, 1)
    for file in chunk_files:
        with corrupt_temporarily(file, corrupt):
            trained_algorithm.restore(directory, strict=True)
        assert (file.name in str(trained_algorithm.restore_report)) == (file.suffix != ".xor")
        assert train_iterations(trained_algorithm, 1) == expected


@pytest.mark.parametrize("scenario_module", [scenarios, policy_scenarios], ids=["learner", "policy"])
def test_only_the_files_that_are_read_are_needed(tmp_path, scenario_module):
    directory = tmp_path / "checkpoint"
    original = train_and_save(scenario_module.make_sac_config(), directory, 1)
    shutil.rmtree(directory / "full_state/chunks")
    with pytest.raises(CorruptCheckpointError, match=r'chunks/.* is missing.*skip=\["replay_buffer"\]'):
        from_checkpoint(directory)
    (directory / "full_state/local_replay_buffer.zst").unlink()
    restored = from_checkpoint(directory, skip=["replay_buffer"], strict=True)
    assert hash_weights(restored) == hash_weights(original)

    expected_weights = read_weights(directory)
    for file in directory.glob("full_state/*.zst"):
        file.unlink()
    np.testing.assert_equal(read_weights(directory), expected_weights)
    assert load_policy(directory).act(np.zeros(3, np.float32)).shape == (1,)
    run_cli("export", directory, tmp_path / "policy.safetensors")
    for file in [*directory.rglob("module_state.pkl"), *directory.rglob("policy_state.pkl")]:
        flip_bit(file)
    with pytest.raises(CorruptCheckpointError, match=r"_state\.pkl does not match its checksum"):
        read_weights(directory)


def test_a_fallback_is_reported_with_the_name_of_the_file(trained_algorithm, tmp_path):
    for number in (1, 2):
        trained_algorithm.save(tmp_path / f"run/checkpoint_{number}")
        train_iterations(trained_algorithm, 1)
    flip_bit(tmp_path / "run/checkpoint_2/full_state/run.zst")
    trained_algorithm.restore(tmp_path / "run")
    (sentence,) = trained_algorithm.restore_report.corruption
    assert "checkpoint_2: full_state/run.zst does not match its checksum" in sentence
    assert (trained_algorithm.iteration, trained_algorithm.restore_report.exact) == (3, True)


def test_a_save_that_finds_a_corrupt_file_late_writes_it_again(trained_algorithm, tmp_path, monkeypatch):
    monkeypatch.setattr(reuse, "SCRUB_BYTES", 0)
    for name, cached in trained_algorithm._save_cache.reusable_files.files.items():
        if name.endswith(".zst"):
            flip_bit(cached.file.path)
            cached.signature = reuse._read_local_signature(cached.file)
    trained_algorithm.save(tmp_path / "second")
    assert run_cli("verify", tmp_path / "second").startswith("valid")


def test_a_save_that_exceeds_the_file_size_limit_raises_and_preserves_the_previous_checkpoint(
    trained_algorithm, tmp_path
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(SaveError, match="still valid"):
            trained_algorithm.save(tmp_path / "checkpoint")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert find_checkpoint(tmp_path / "checkpoint").manifest.info["iteration"] == 2
    trained_algorithm.save(tmp_path / "checkpoint")
    assert find_checkpoint(tmp_path / "checkpoint").manifest.info["iteration"] == 3


def test_a_dead_runner_is_reported_and_a_dead_learner_fails_the_save(tmp_path):
    algorithm = build_algorithm(make_ppo_config().env_runners(num_env_runners=1).learners(num_learners=1))
    train_iterations(algorithm, 1)
    ray.kill(algorithm.env_runner_group._worker_manager.actors()[1])
    algorithm.save(tmp_path)
    assert "env_runner.1" in find_checkpoint(tmp_path).manifest.info["lost"]

    saved = (tmp_path / "full_state.json").read_bytes()
    ray.kill(algorithm.learner_group._workers[0])
    with pytest.raises(SaveError, match="Learner 0 is dead"):
        algorithm.save(tmp_path)
    assert (tmp_path / "full_state.json").read_bytes() == saved
    find_checkpoint(tmp_path)
    algorithm.stop()


def kill_save_after_delay(algorithm, directory, delay):
    if not (pid := os.fork()):
        try:
            while True:
                algorithm.save(directory)
        finally:
            os._exit(1)
    time.sleep(delay)
    os.kill(pid, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


def kill_save_at_fsync(algorithm, directory, fsync_index):
    """Return whether the save was killed, which it is unless it calls `os.fsync` at most `fsync_index` times."""
    if not (pid := os.fork()):
        counter, fsync = itertools.count(), os.fsync

        def kill_or_fsync(descriptor):
            if next(counter) == fsync_index:
                os.kill(os.getpid(), signal.SIGKILL)
            fsync(descriptor)

        try:
            os.fsync = kill_or_fsync
            algorithm.save(directory)
            os._exit(0)
        finally:
            os._exit(1)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0


def get_fingerprint(algorithm):
    return hash_weights(algorithm), len(algorithm.local_replay_buffer)


def run_timed_kills(directory):
    algorithm, rng = build_algorithm(make_sac_config()), random.Random(0)
    train_iterations(algorithm, 2)
    started = time.monotonic()
    algorithm.save(directory)
    duration, fingerprints = time.monotonic() - started, {2: (hash_weights(algorithm), 48)}
    for kill_index in range(KILL_COUNT):
        train_iterations(algorithm, 1)
        fingerprints[algorithm.iteration] = get_fingerprint(algorithm)
        kill_save_after_delay(algorithm, directory, duration * 4 * (kill_index + rng.random()) / KILL_COUNT)
        restored = from_checkpoint(directory)
        assert get_fingerprint(restored) == fingerprints[restored.iteration]


def run_counted_kills(directory):
    """Return, for each killed overwrite in the order of its kill point, which checkpoint it left."""
    algorithm, fingerprints, outcomes = build_algorithm(make_sac_config()), {}, []
    for outcome in ("old", "new"):
        train_iterations(algorithm, 1)
        fingerprints[get_fingerprint(algorithm)] = outcome
        if outcome == "old":
            algorithm.save(directory / "old")
    fsync_index = 0
    for step in (8, 1):  # The commit is among the last calls, so the second pass tries each of those.
        while True:
            shutil.rmtree(directory / "target", ignore_errors=True)
            target = shutil.copytree(directory / "old", directory / "target")
            if not kill_save_at_fsync(algorithm, target, fsync_index + step - 1):
                break
            fsync_index += step
            outcomes.append(fingerprints[get_fingerprint(from_checkpoint(target))])
    return outcomes


@pytest.mark.slow
def test_sigkills_at_random_times_always_leave_a_valid_checkpoint(cluster, tmp_path):
    run_in_new_process(run_timed_kills, tmp_path / "checkpoint", address=cluster)


def test_sigkills_across_a_save_leave_the_old_checkpoint_until_the_commit_and_the_new_one_after(cluster, tmp_path):
    outcomes = run_in_new_process(run_counted_kills, tmp_path, address=cluster)
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["old", "new"]

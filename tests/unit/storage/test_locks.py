"""Mutual exclusion of concurrent saves."""

import contextlib
import errno
import fcntl
import os

import pytest
from support.checkpoint_files import NEW, OLD, load, save

from rllib_restore_fix import SaveError
from rllib_restore_fix.storage.commit import commit_checkpoint
from rllib_restore_fix.storage.location import Location

LOCKED_EXIT_CODE = 3
NOBODY_UID = 65534


def start_process(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
        os._exit(0)
    except SaveError as error:
        os._exit(LOCKED_EXIT_CODE if "Another process is saving" in str(error) else 1)
    finally:
        os._exit(1)


def wait_for_exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@pytest.mark.parametrize("target_exists", [False, True])
def test_lock_is_held_before_and_after_rename(tmp_path, monkeypatch, target_exists):
    directory, exit_codes, rename, parent_pid = tmp_path / "checkpoint", [], os.rename, os.getpid()
    if target_exists:
        save(directory, OLD)

    def rename_between_other_saves(source, destination):
        if os.getpid() != parent_pid or not os.listdir(source):  # An empty directory probes the filesystem.
            return rename(source, destination)
        exit_codes.append(wait_for_exit_code(start_process(save, directory, OLD)))
        rename(source, destination)
        exit_codes.append(wait_for_exit_code(start_process(save, directory, OLD)))

    monkeypatch.setattr(os, "rename", rename_between_other_saves)
    save(directory, NEW)
    assert exit_codes == [LOCKED_EXIT_CODE] * 2
    assert load(directory) == NEW
    assert wait_for_exit_code(start_process(save, directory, OLD)) == 0


def test_racing_processes_leave_one_valid_checkpoint_and_no_temporary_files(tmp_path):
    def save_repeatedly(directory, files):
        for _ in range(8):
            try:
                save(directory, files)
            except SaveError as error:
                # A process that saw no checkpoint before it acquired the lock does not overwrite one.
                assert "Another process is saving" in str(error) or "would overwrite" in str(error)

    for index in range(8):
        directory = tmp_path / str(index)
        pids = [start_process(save_repeatedly, directory, files) for files in (OLD, NEW, OLD, NEW)]
        assert list(map(wait_for_exit_code, pids)) == [0] * 4
        assert load(directory) in (OLD, NEW)
    assert not list(tmp_path.rglob(".*"))


def test_first_save_excludes_others_after_target_was_created(tmp_path):
    directory = tmp_path / "checkpoint"
    with commit_checkpoint(Location.resolve(directory), False):
        directory.mkdir()
        assert wait_for_exit_code(start_process(save, directory, OLD)) == LOCKED_EXIT_CODE


def test_save_succeeds_when_parent_directory_is_read_only(tmp_path):
    def save_without_privileges():
        # Root ignores permissions, and another user cannot traverse the ancestors of tmp_path.
        descriptor = os.open(tmp_path, os.O_RDONLY)
        parent = f"/proc/self/fd/{descriptor}" if os.geteuid() == 0 else tmp_path
        if os.geteuid() == 0:
            os.seteuid(NOBODY_UID)
        with contextlib.suppress(PermissionError):
            os.mkdir(f"{parent}/probe")
        for files in (OLD, NEW):
            save(f"{parent}/checkpoint", files)

    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint").chmod(0o777)
    tmp_path.chmod(0o555)
    try:
        assert wait_for_exit_code(start_process(save_without_privileges)) == 0
    finally:
        tmp_path.chmod(0o700)
    assert os.listdir(tmp_path) == ["checkpoint"]
    assert load(tmp_path / "checkpoint") == NEW


def test_save_succeeds_on_filesystem_without_locks(tmp_path, monkeypatch):
    def reject_lock(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", reject_lock)
    for files in (OLD, NEW):
        save(tmp_path / "checkpoint", files)
        assert load(tmp_path / "checkpoint") == files

"""The commit protocol, on small files and without Ray."""

import errno
import itertools
import os
import shutil
import subprocess
import sys

import pyarrow.fs
import pytest
from support.checkpoint_files import NEW, OLD, load, save
from support.killing import kill_at_line

from rllib_restore_fix import SaveError
from rllib_restore_fix.formats.discovery import is_checkpoint
from rllib_restore_fix.storage.commit import commit_checkpoint, delete_checkpoint, write_atomically
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import MANIFEST


def locate(directory, is_remote):
    if not is_remote:
        return Location.resolve(directory)
    return Location(pyarrow.fs.SubTreeFileSystem(str(directory.parent), pyarrow.fs.LocalFileSystem()), directory.name)


@pytest.mark.usefixtures("skip_fsync", "run_tasks_inline")
@pytest.mark.parametrize("is_remote", [False, True])
def test_kill_at_any_line_of_overwrite_leaves_old_or_new_checkpoint(tmp_path, is_remote):
    directory = tmp_path / "checkpoint"
    target, outcomes = locate(directory, is_remote), []
    for kill_index in itertools.count():
        save(target, OLD)  # Over the state that the previous kill left.
        assert not list(directory.glob(".*"))
        (directory / "notes.txt").write_text("user data")
        is_killed = kill_at_line(tmp_path, kill_index, save, target, NEW)
        outcomes.append(load(target))
        assert (directory / "notes.txt").read_text() == "user data"
        if not is_killed:
            break
    assert [content for content, _ in itertools.groupby(outcomes)] == [OLD, NEW]
    assert sorted(os.listdir(directory)) == ["deep", "full_state", MANIFEST, "notes.txt", "state.pkl"]


@pytest.mark.usefixtures("skip_fsync")
def test_kill_at_any_line_of_first_save_leaves_valid_or_no_checkpoint(tmp_path):
    directory = tmp_path / "checkpoint"
    for kill_index in itertools.count():
        shutil.rmtree(directory, ignore_errors=True)
        is_killed = kill_at_line(tmp_path, kill_index, save, directory, NEW)
        assert not directory.exists() or load(directory) == NEW
        if not is_killed:
            break
    assert os.listdir(tmp_path) == ["checkpoint"]


@pytest.mark.usefixtures("skip_fsync")
def test_kill_at_any_line_of_first_upload_is_cleaned_up_without_deleting_user_files(tmp_path):
    directory = tmp_path / "checkpoint"
    target, has_partial_upload = locate(directory, is_remote=True), False
    for kill_index in itertools.count():
        shutil.rmtree(directory, ignore_errors=True)
        is_killed = kill_at_line(tmp_path, kill_index, save, target, NEW)
        if is_checkpoint(target):
            assert load(target) == NEW
        else:
            has_partial_upload |= (directory / "state.pkl").exists()
        directory.mkdir(exist_ok=True)
        (directory / "notes.txt").write_text("user data")
        save(target, OLD)
        assert load(target) == OLD
        assert target.list_files() == sorted([*OLD, MANIFEST, "notes.txt"])
        if not is_killed:
            break
    assert has_partial_upload


@pytest.mark.usefixtures("skip_fsync")
@pytest.mark.parametrize("has_user_file", [False, True])
def test_kill_at_any_line_of_deletion_leaves_valid_or_no_checkpoint(tmp_path, has_user_file):
    directory = tmp_path / "checkpoint"
    target = Location.resolve(directory)
    for kill_index in itertools.count():
        save(target, NEW)
        if has_user_file:
            (directory / "notes.txt").write_text("user data")
        is_killed = kill_at_line(tmp_path, kill_index, delete_checkpoint, target)
        assert not is_checkpoint(target) or load(target) == NEW
        if not is_killed:
            break
    expected_paths = [directory, directory / "notes.txt"] if has_user_file else []
    assert sorted(tmp_path.rglob("*")) == expected_paths


def test_kill_at_any_line_of_atomic_write_leaves_old_or_new_content(tmp_path):
    file = Location.resolve(tmp_path / "file")
    for kill_index in itertools.count():
        write_atomically(file, b"old")
        assert os.listdir(tmp_path) == ["file"]
        is_killed = kill_at_line(tmp_path, kill_index, write_atomically, file, b"new")
        assert file.read_bytes() in (b"old", b"new")
        if not is_killed:
            break


def test_staging_directory_of_killed_first_save_is_removed_after_target_was_created(tmp_path):
    directory = tmp_path / "checkpoint"
    for kill_index in itertools.count():
        assert kill_at_line(tmp_path, kill_index, save, directory, NEW)
        if os.listdir(tmp_path):
            break
    directory.mkdir()
    save(directory, NEW)
    assert os.listdir(tmp_path) == ["checkpoint"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_path_can_change_between_file_and_directory(tmp_path, is_remote):
    target = locate(tmp_path / "checkpoint", is_remote)
    for files in ({"a": b"1"}, {"a/b/c": b"2"}, {"a": b"3"}):
        save(target, files)
        assert load(target) == files


def test_every_file_and_directory_is_synced_before_checkpoint_appears(tmp_path, monkeypatch):
    directory, synced, fsync = tmp_path / "checkpoint", {}, os.fsync

    def record_fsync(descriptor):
        synced[os.fstat(descriptor).st_ino] = directory.exists()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    save(directory, NEW)
    assert {synced[path.stat().st_ino] for path in [directory, *directory.rglob("*")]} == {False}
    assert synced[tmp_path.stat().st_ino] is True


def test_file_that_changes_after_early_sync_is_synced_again(tmp_path, monkeypatch):
    synced, fsync = set(), os.fsync

    def record_fsync(descriptor):
        stat = os.fstat(descriptor)
        synced.add((stat.st_ino, stat.st_size))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    with commit_checkpoint(Location.resolve(tmp_path / "checkpoint"), False) as staged:
        staged.write_immutable_file("chunk", [b"chunk"])
        for name in ("unchanged", "changed"):
            (staged.directory / name).write_bytes(b"early")
        staged.start_syncing(["unchanged", "changed"])
        staged.sync_tasks.wait_for_tasks()
        (staged.directory / "changed").write_bytes(b"late")
    assert {(file.stat().st_ino, file.stat().st_size) for file in tmp_path.glob("checkpoint/*")} <= synced


def test_failed_early_sync_fails_save(tmp_path, monkeypatch):
    """The kernel reports a failed write to only one `fsync` call."""
    save(tmp_path, OLD)
    errors, fsync = [OSError(errno.EIO, "Input/output error")], os.fsync

    def fail_once(descriptor):
        if errors:
            raise errors.pop()
        fsync(descriptor)

    with pytest.raises(SaveError, match="Input/output"), commit_checkpoint(Location.resolve(tmp_path), True) as staged:
        monkeypatch.setattr(os, "fsync", fail_once)
        (staged.directory / "state.pkl").write_bytes(b"new")
        staged.start_syncing(["state.pkl"])
    assert load(tmp_path) == OLD


def test_save_succeeds_at_interpreter_exit(tmp_path):
    program = f"import atexit, support.checkpoint_files as t; atexit.register(t.save, {str(tmp_path)!r}, t.NEW)"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert load(tmp_path) == NEW


def test_full_disk_fails_save_and_preserves_old_checkpoint(tmp_path, monkeypatch):
    save(tmp_path, OLD)

    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SaveError, match="No space left"):
        patch.setattr(os, "fsync", raise_no_space)
        save(tmp_path, NEW)
    assert load(tmp_path) == OLD
    assert not list(tmp_path.glob(".*"))


def test_user_file_with_name_of_checkpoint_file_is_not_overwritten(tmp_path):
    (tmp_path / "state.pkl").write_text("user data")
    with pytest.raises(SaveError, match=r"would overwrite .*state\.pkl"):
        save(tmp_path, NEW)
    assert os.listdir(tmp_path) == ["state.pkl"]


def test_second_concurrent_save_to_directory_is_rejected(tmp_path):
    save(tmp_path, OLD)
    with (
        commit_checkpoint(Location.resolve(tmp_path), True),
        pytest.raises(SaveError, match="Another process is saving"),
    ):
        save(tmp_path, NEW)

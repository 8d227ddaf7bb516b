"""Saves on storage that lacks an operation. The failures are simulated, with the errors of the real filesystems."""

import errno
import fcntl
import itertools
import os
import shutil
import stat

import pyarrow
import pyarrow.fs
import pytest
from fsspec.implementations.local import LocalFileSystem
from support.checkpoint_files import NEW, OLD, load, save
from support.killing import kill_at_line

from rllib_restore_fix.formats.discovery import is_checkpoint
from rllib_restore_fix.storage.commit import delete_checkpoint, write_atomically
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import MANIFEST
from rllib_restore_fix.storage.reserved_names import INCOMING, INCOMPLETE_MARKER

pytestmark = pytest.mark.usefixtures("skip_fsync", "run_tasks_inline")


def reject_calls(monkeypatch, module, name, error_number, is_rejected=lambda *arguments: True):
    function = getattr(module, name)

    def call_or_raise(*arguments, **options):
        if is_rejected(*arguments):
            raise OSError(error_number, os.strerror(error_number))
        return function(*arguments, **options)

    monkeypatch.setattr(module, name, call_or_raise)


class FlatNamespaceHandler(pyarrow.fs.FSSpecHandler):
    def move(self, source, destination):
        raise pyarrow.ArrowNotImplementedError("Move() is not implemented for accounts without Hierarchical Namespace")


@pytest.fixture(params=["mountpoint", "gcsfuse", "cifs", "flat_azure"])
def target(request, tmp_path, monkeypatch):
    if request.param == "flat_azure":
        return Location.resolve(
            tmp_path / "checkpoint", pyarrow.fs.PyFileSystem(FlatNamespaceHandler(LocalFileSystem()))
        )
    reject_calls(monkeypatch, os, "link", errno.EPERM)
    reject_calls(monkeypatch, fcntl, "flock", errno.ENOSYS)
    reject_calls(monkeypatch, os, "fsync", errno.EINVAL, lambda descriptor: stat.S_ISDIR(os.fstat(descriptor).st_mode))
    if request.param == "mountpoint":
        for name in ("rename", "replace"):
            reject_calls(monkeypatch, os, name, errno.ENOSYS)
    elif request.param == "gcsfuse":
        reject_calls(monkeypatch, os, "rename", errno.EMFILE, lambda path, _: os.path.isdir(path) and os.listdir(path))
    return Location.resolve(tmp_path / "checkpoint")


def test_kill_at_any_line_of_first_save_leaves_valid_or_no_checkpoint(tmp_path, target):
    for kill_index in itertools.count():
        shutil.rmtree(target.path, ignore_errors=True)
        is_killed = kill_at_line(tmp_path, kill_index, save, target, NEW)
        assert not is_checkpoint(target) or load(target) == NEW
        save(target, OLD)
        assert target.list_files() == sorted([*OLD, MANIFEST])
        if not is_killed:
            break


def test_kill_at_any_line_of_overwrite_leaves_old_or_new_checkpoint(tmp_path, target):
    outcomes = []
    for kill_index in itertools.count():
        save(target, OLD)
        is_killed = kill_at_line(tmp_path, kill_index, save, target, NEW)
        outcomes.append(load(target))
        if not is_killed:
            break
    assert [content for content, _ in itertools.groupby(outcomes)] == [OLD, NEW]
    assert target.list_files() == sorted([*NEW, MANIFEST])


def test_deletion_and_atomic_write_work(tmp_path, target):
    save(target, OLD)
    delete_checkpoint(target)
    for content in (b"old", b"new"):
        write_atomically(target.parent / "file", content)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"file": b"new"}


def test_interrupted_upload_of_a_manifest_commits_nothing(tmp_path, target):
    save(tmp_path / "complete", NEW)
    manifest = (tmp_path / "complete" / MANIFEST).read_bytes()
    (tmp_path / "complete" / MANIFEST).write_bytes(manifest[:-20])
    directory = shutil.copytree(tmp_path / "complete", tmp_path / "checkpoint")
    (directory / INCOMPLETE_MARKER).write_bytes(manifest)
    assert not is_checkpoint(target)
    save(target, OLD)
    shutil.copytree(tmp_path / "complete", directory / INCOMING)
    assert load(target) == OLD


def test_first_save_needs_no_permission_to_delete(tmp_path, monkeypatch):
    filesystem = LocalFileSystem(skip_instance_cache=True)
    for name in ("rm", "mv"):
        reject_calls(monkeypatch, filesystem, name, errno.EACCES)
    target = Location.resolve(tmp_path / "checkpoint", filesystem)
    save(target, NEW)
    assert load(target) == NEW

"""Only files that the package wrote are deleted or overwritten, and the leftovers of earlier releases recover."""

import os
import shutil

import pyarrow.fs
import pytest
from support.checkpoint_files import NEW, OLD, load, save

from rllib_restore_fix import NoCheckpointError, SaveError
from rllib_restore_fix.formats.discovery import is_checkpoint
from rllib_restore_fix.storage.commit import commit_checkpoint, delete_checkpoint, write_atomically
from rllib_restore_fix.storage.location import Location, read_directory, write_directory
from rllib_restore_fix.storage.manifest import MANIFEST
from rllib_restore_fix.storage.reserved_names import INCOMING
from rllib_restore_fix.storage.reuse import MIN_REUSED_FILE_BYTES, ReusableFiles

USER_FILES = {
    "checkpoint/.uploading": b"",
    "checkpoint/.incoming/state.pkl": b"user data",
    f"checkpoint/.incoming/{MANIFEST}": b"{}",
    "checkpoint/.saving/notes.txt": b"user data",
    f"checkpoint/.{MANIFEST}.saving": b"user data",
    "checkpoint/gone/notes.txt": b"user data",
    ".checkpoint.saving/notes.txt": b"user data",
    ".deleting/notes.txt": b"user data",
}


@pytest.fixture(params=["local", "remote"])
def target(request, tmp_path):
    if request.param == "local":
        return Location.resolve(tmp_path / "checkpoint")
    return Location(pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem()), "checkpoint")


@pytest.mark.parametrize("prefix", ["", "."], ids=["inside_and_beside", "beside"])
def test_saves_and_deletion_preserve_user_files(tmp_path, target, prefix):
    user_files = {name: content for name, content in USER_FILES.items() if name.startswith(prefix)}
    write_directory(tmp_path, user_files)
    for files in (OLD, NEW):
        save(target, files)
        assert load(target) == files
    delete_checkpoint(target)
    assert read_directory(tmp_path) == user_files
    assert not is_checkpoint(target)
    assert target.exists() == (prefix == "")


@pytest.mark.parametrize("name", ["deep/er/only_new", "deep", "deep/er/only_new/notes.txt"])
def test_user_file_added_to_checkpoint_is_not_overwritten(tmp_path, target, name):
    save(target, OLD)
    write_directory(tmp_path / "checkpoint", {name: b"user data"})
    with pytest.raises(SaveError, match="would overwrite"):
        save(target, NEW)
    assert (target / name).read_bytes() == b"user data"
    assert load(target) == OLD


def test_deletion_removes_files_that_subclass_wrote_during_save(tmp_path, target):
    with commit_checkpoint(target, False) as staged:
        (staged.directory / "full_state/chunks").mkdir(parents=True)
        (staged.directory / "extra.txt").write_text("subclass data")
    delete_checkpoint(target)
    assert os.listdir(tmp_path) == []


def test_checkpoint_without_valid_manifest_is_not_deleted(tmp_path, target, caplog):
    save(target, OLD)
    (tmp_path / "checkpoint" / MANIFEST).write_text("{")
    delete_checkpoint(target)
    assert target.list_files() == sorted([*OLD, MANIFEST])
    assert "Did not delete" in caplog.text


def test_reuse_of_unchanged_file_preserves_subclass_file(target):
    files, reusable_files = {"state.pkl": bytes(MIN_REUSED_FILE_BYTES), ".written": b"subclass data"}, ReusableFiles()
    for _ in range(2):
        with commit_checkpoint(target, is_checkpoint(target), reusable_files) as staged:
            write_directory(staged.directory, files)
            staged.owned_files = {"state.pkl"}
    assert list(staged.reused_files) == ["state.pkl"]
    assert load(target) == files


def test_atomic_write_preserves_user_files_and_accepts_longest_name(tmp_path):
    (tmp_path / ".file.saving").write_bytes(b"user data")
    for name in ("file", "x" * 255):
        write_atomically(Location.resolve(tmp_path / name), b"content")
    assert read_directory(tmp_path) == {".file.saving": b"user data", "file": b"content", "x" * 255: b"content"}


@pytest.mark.parametrize("content", [b"", b"user data"])
def test_user_file_named_uploading_does_not_hide_stock_checkpoint(tmp_path, target, content):
    files = {"algorithm_state.pkl": b"", "policies/default/policy_state.pkl": b"", ".uploading": content}
    write_directory(tmp_path / "checkpoint", files)
    assert is_checkpoint(target)


@pytest.mark.parametrize("names", [["algorithm_state.pkl"], ["full_state/a.zst", "rllib_checkpoint.json"]])
def test_partial_upload_of_earlier_release_is_no_checkpoint_and_error_names_remedy(tmp_path, target, names):
    files = dict.fromkeys([".uploading", "notes.txt", *names], b"")
    write_directory(tmp_path / "checkpoint", files)
    with pytest.raises(NoCheckpointError):
        load(target)
    with pytest.raises(SaveError, match=r"earlier release.*delete the directory"):
        save(target, NEW)
    assert read_directory(tmp_path / "checkpoint") == files


@pytest.mark.parametrize("incoming_name", [".incoming", INCOMING])
def test_partly_installed_checkpoint_opens_and_recovers(tmp_path, target, incoming_name):
    directory = tmp_path / "checkpoint"
    save(target, OLD)
    save(tmp_path / "new", NEW)
    shutil.move(tmp_path / "new", directory / incoming_name)
    (directory / incoming_name / "state.pkl").replace(directory / "state.pkl")
    assert load(target) == NEW
    save(target, {"state.pkl": b"newest"})
    assert sorted(os.listdir(directory)) == [MANIFEST, "state.pkl"]


def test_corrupt_incoming_checkpoint_does_not_block_next_save(tmp_path, target):
    save(target, OLD)
    save(tmp_path / "new", NEW)
    (tmp_path / "new/deep/er/only_new").unlink()
    shutil.move(tmp_path / "new", tmp_path / "checkpoint" / INCOMING)
    save(target, OLD)
    assert load(target) == OLD

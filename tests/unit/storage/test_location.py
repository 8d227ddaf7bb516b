"""Path normalization, redaction of credentials, and storage that fails without an error."""

import traceback

import pyarrow.fs
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from support.checkpoint_files import NEW, OLD, load, save

from rllib_restore_fix import ConfigError, SaveError
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import MANIFEST
from rllib_restore_fix.storage.reserved_names import INCOMING

PASSWORD = "hunter2"


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    return MemoryFileSystem(skip_instance_cache=True)


def wrap_filesystem(filesystem):
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(filesystem))


def assert_overwrite_succeeds(target):
    for files in (OLD, NEW, OLD):
        save(target, files)
        assert load(target) == files
        assert target.list_files() == sorted([*files, MANIFEST])


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("path", ["/run/checkpoint", "memory://run/checkpoint", "run/checkpoint/"])
def test_overwrite_through_fsspec(memory, path, is_wrapped):
    target = Location.resolve(path, wrap_filesystem(memory) if is_wrapped else memory)
    assert target.path == "/run/checkpoint"
    assert_overwrite_succeeds(target)


@pytest.mark.parametrize("path", ["run/checkpoint", "./checkpoint", "file://{}/checkpoint"])
def test_overwrite_through_local_fsspec(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    assert_overwrite_succeeds(Location.resolve(path.format(tmp_path), LocalFileSystem()))


def test_overwrite_of_path_that_was_not_normalized(memory):
    assert_overwrite_succeeds(Location(wrap_filesystem(memory), "memory://run/checkpoint"))


@pytest.mark.parametrize("content", [None, b"new"], ids=["missing", "truncated"])
def test_upload_that_loses_data_fails_and_preserves_old_checkpoint(memory, monkeypatch, content):
    target, find = Location.resolve("/checkpoint", memory), memory.find
    save(target, OLD)

    def lose_data_and_list(path, **options):
        if memory.store.pop(f"/checkpoint/{INCOMING}/state.pkl", None) is not None and content:
            memory.pipe(f"/checkpoint/{INCOMING}/state.pkl", content)
        return find(path, **options)

    with monkeypatch.context() as patch, pytest.raises(SaveError, match=r"confirm.*state\.pkl"):
        patch.setattr(memory, "find", lose_data_and_list)
        save(target, NEW)
    assert load(target) == OLD


@pytest.mark.parametrize("name", [*NEW, MANIFEST])
def test_move_without_effect_fails_and_preserves_incoming_copy(memory, monkeypatch, name):
    target, move = Location.resolve("/checkpoint", memory), memory.mv
    save(target, OLD)

    def skip_one_move(source, destination, **options):
        if destination != f"/checkpoint/{name}":
            move(source, destination, **options)

    with monkeypatch.context() as patch:
        patch.setattr(memory, "mv", skip_one_move)
        for _ in range(2):  # The second save fails while it recovers the first.
            with pytest.raises(SaveError, match="Could not confirm"):
                save(target, NEW)
            assert load(target) == NEW
    assert_overwrite_succeeds(target)


def format_error_chain(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize("password", [PASSWORD, f"a/{PASSWORD}", f"a@{PASSWORD}", f"a {PASSWORD}"])
def test_credentials_are_absent_from_locations_and_errors(memory, password):
    for location in (
        Location.resolve(f"memory://user:{password}@host/run", memory),
        Location.resolve(f"file://user:{password}@host/run"),
    ):
        assert PASSWORD not in f"{location} {location!r} {location.parent}"
        assert location.name == "run"
    with pytest.raises(ConfigError, match="unknown-scheme://host/run") as raised:
        Location.resolve(f"unknown-scheme://user:{password}@host/run")
    assert PASSWORD not in format_error_chain(raised.value)


def test_port_and_at_sign_are_not_taken_for_credentials(memory):
    assert Location.resolve("memory://host:9000/a@b", memory).path == "/host:9000/a@b"


def test_credentials_are_absent_from_cause_of_save_error(memory, monkeypatch):
    uri = f"memory://user:{PASSWORD}@host/run"

    def fail_to_open(path, *arguments, **options):
        raise OSError(f"access denied: {uri}")

    monkeypatch.setattr(memory, "open", fail_to_open)
    target = Location(wrap_filesystem(memory), uri)
    assert PASSWORD not in f"{target} {target!r}"
    with pytest.raises(SaveError, match="access denied") as raised:
        save(target, NEW)
    assert PASSWORD not in format_error_chain(raised.value)

"""A checkpoint that is being written to a local staging directory, and is not committed yet."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import xxhash

from rllib_restore_fix.errors import SaveError
from rllib_restore_fix.storage.fsync import sync_path
from rllib_restore_fix.storage.location import LOCAL, Location
from rllib_restore_fix.storage.manifest import MANIFEST, CheckpointInfo, FileEntry, Manifest
from rllib_restore_fix.storage.reserved_names import TEMPORARY
from rllib_restore_fix.storage.reuse import ReusableFiles, link_or_copy
from rllib_restore_fix.storage.threads import TaskGroup


class _FileVersion(NamedTuple):
    name: str
    size: int
    mtime_ns: int


@dataclass
class StagedCheckpoint:
    """The files and the manifest data of a checkpoint that `commit_checkpoint` will publish at `target`."""

    directory: Path
    target: Location
    reusable_files: ReusableFiles
    sync_tasks: TaskGroup
    is_renamed_on_commit: bool
    """Whether the staged files themselves become the checkpoint. Otherwise they are copied, and need no sync."""
    info: CheckpointInfo = field(default_factory=lambda: CheckpointInfo())
    owned_files: set[str] = field(default_factory=set)
    """The files that RLlib or this package wrote. The manifest lists other mutable files as `extra`."""
    immutable_files: dict[str, FileEntry] = field(default_factory=dict)
    """Files that cannot change any more, with their checksums."""
    reused_files: dict[str, Location] = field(default_factory=dict)
    """The source of each reused file. It is linked into `directory` only if `is_renamed_on_commit`."""
    referenced_files: dict[str, FileEntry] = field(default_factory=dict)
    """Files that contain byte ranges of a sidecar, and so must not change."""
    single_use_files: set[str] = field(default_factory=set)
    """Files that the next save should not reuse."""
    parity: dict[str, list[str]] = field(default_factory=dict)
    """As in `Manifest`."""
    _synced: set[str | _FileVersion] = field(default_factory=set)
    """What is durable once `sync_tasks` have finished: the names of immutable files, and the versions of others."""
    _serialized_manifest: tuple[Manifest, bytes] | None = None
    _entry_cache: dict[_FileVersion, FileEntry] = field(default_factory=dict)

    def list_files(self) -> list[str]:
        """Return the relative paths of the files in the staging directory, except the manifest."""
        return [name for name in Location.resolve(self.directory).list_files() if name != MANIFEST]

    def reuse_file(self, name: str) -> bool:
        """Add the file `name` of the previous checkpoint to this one, and return whether that was possible."""
        cached = self.reusable_files.files.get(name)
        if name in self.reused_files or cached is None:
            return name in self.reused_files
        if not cached.file.filesystem.equals(self.target.filesystem):
            return False
        if self.is_renamed_on_commit:
            try:
                is_linked = link_or_copy(cached.file.path, f"{self.directory}/{name}")
            except FileNotFoundError:
                return False
            # A link to a synced file needs only its directory to be synced.
            if is_linked and self.reusable_files.are_synced:
                self._synced.add(name)
        self.reused_files[name], self.immutable_files[name] = cached.file, cached.entry
        return True

    def remove_reused_files(self, names: Iterable[str]) -> None:
        """Remove `names`, previously added by `reuse_file`, from this checkpoint."""
        for name in names:
            del self.reused_files[name], self.immutable_files[name]
            (self.directory / name).unlink(missing_ok=True)

    def write_manifest(self) -> Manifest:
        """Write the manifest and return it. A later call reads only the owned files that have changed.

        Raises:
            SaveError: A file in `referenced_files` has changed, or the manifest could not be read back.
        """
        files = dict(self.immutable_files)
        for name in self.list_files():
            if name in files:
                continue
            if name in self.owned_files:
                files[name] = self.get_file_entry(name)
            else:
                files[name] = FileEntry.from_file(self.locate_file(name), extra=True)
        for name, entry in self.referenced_files.items():
            if files.get(name) != entry:
                raise SaveError(
                    f"{name} was changed after RLlib wrote it, but a restore reads arrays from it. "
                    "Leave RLlib's files unchanged, and write your data to separate files."
                )
        manifest = Manifest(self.info.copy(), dict(sorted(files.items())), parity=dict(self.parity))
        if self._serialized_manifest is None or self._serialized_manifest[0] != manifest:
            self._serialized_manifest = manifest, manifest.serialize_for_commit()
        (self.directory / MANIFEST).write_bytes(self._serialized_manifest[1])
        return manifest

    def write_immutable_file(self, name: str, content: Iterable[bytes | memoryview], digest: str | None = None) -> str:
        """Write the new file `name` and return `name`. `digest` is the checksum of `content`, if already known."""
        size, hasher = 0, xxhash.xxh3_128()
        with open(f"{self.directory}/{name}", "xb") as stream:
            for data in content:
                size += stream.write(data)
                if not digest:
                    hasher.update(data)
        self.immutable_files[name] = FileEntry(size, digest or hasher.hexdigest())
        if self.is_renamed_on_commit:
            self.sync_tasks.submit_task(sync_path, self.directory / name)
            self._synced.add(name)
        return name

    def start_syncing(self, names: Iterable[str]) -> None:
        """Sync the files `names` in the background during the rest of the save. They may still be changed."""
        if not self.is_renamed_on_commit:
            return
        for name in names:
            previous_entry = self.reusable_files.get_entry(name)
            if previous_entry is None or self.get_file_entry(name) != previous_entry:
                self.sync_tasks.submit_task(_sync_if_exists, self.directory / name)
                self._synced.add(self._get_version(name))

    def finish_syncing(self, names: Iterable[str]) -> None:
        """Return once the current versions of the files and directories `names` are durable."""
        for name in names:
            if name not in self._synced and self._get_version(name) not in self._synced:
                self.sync_tasks.submit_task(sync_path, self.directory / name)
        self.sync_tasks.wait_for_tasks()

    def reuse_unchanged_files(self, manifest: Manifest) -> None:
        """Replace each owned file that equals the previous checkpoint's by a reuse of that file.

        Call it after the last write, because a write to a hard link would change the previous checkpoint too.
        """
        for name in self.owned_files - self.immutable_files.keys():
            if name in manifest.files and self.reusable_files.get_entry(name) == manifest.files[name]:
                path, backup = self.directory / name, self.directory / TEMPORARY
                path.rename(backup)
                if self.reuse_file(name):
                    backup.unlink()
                else:
                    backup.rename(path)

    def get_file_entry(self, name: str) -> FileEntry:
        """Return the size and checksum of the staged file `name`, reading it only if it has changed."""
        version = self._get_version(name)
        if version not in self._entry_cache:
            self._entry_cache[version] = FileEntry.from_file(self.locate_file(name))
        return self._entry_cache[version]

    def cache_file_entry(self, name: str, entry: FileEntry) -> None:
        """Record `entry` for the current version of `name`, which the caller has just read."""
        self._entry_cache[self._get_version(name)] = entry

    def locate_file(self, name: str) -> Location:
        """Return the location of the staged file `name`."""
        return Location(LOCAL, f"{self.directory}/{name}")

    def _get_version(self, name: str) -> _FileVersion:
        status = os.stat(f"{self.directory}/{name}")
        return _FileVersion(name, status.st_size, status.st_mtime_ns)


def _sync_if_exists(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        sync_path(path)

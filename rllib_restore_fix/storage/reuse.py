"""Tracks the files of the last saved or restored checkpoint, which the next save can reuse while they are valid."""

import contextlib
import logging
import os
import shutil
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from rllib_restore_fix.console import log_safely
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import CHUNKS, FileEntry, Manifest
from rllib_restore_fix.storage.threads import CPU_POOL, IO_POOL, run_all

MIN_REUSED_FILE_BYTES = 16 << 10
# Bit rot does not change a file's timestamps, so each save verifies this many bytes, in round-robin order.
SCRUB_BYTES = 48 << 20
# Opening a file takes as long as reading this many bytes.
_OPEN_COST_BYTES = 64 << 10
# An object store's listing has no ETags. Smaller files other than chunks are not worth a request for one.
_MIN_ETAG_FILE_BYTES = 1 << 20


class _FileSignature(NamedTuple):
    """The metadata of a file that changes when its content does."""

    size: int
    content_version: tuple[Hashable, ...]
    ctime_ns: int = 0
    link_count: int = 0


@dataclass
class _CachedFile:
    file: Location
    entry: FileEntry
    signature: _FileSignature | None = None


@dataclass
class ReusableFiles:
    """The reusable files of the previous checkpoint, by relative path."""

    directory: Location | None = None
    files: dict[str, _CachedFile] = field(default_factory=dict)
    parity: dict[str, list[str]] = field(default_factory=dict)
    """As in `Manifest`."""
    last_scrubbed_name: str = ""
    are_synced: bool = False
    """False after a restore, because that checkpoint may have been copied a moment ago."""

    def track_files(
        self, manifest: Manifest, directory: Location, names: Collection[str], are_synced: bool = False
    ) -> None:
        """Replace the tracked files by the files `names` of `manifest`, which are in `directory`."""
        self.directory = Location(directory.filesystem, directory.path)
        self.parity, self.are_synced = manifest.parity, are_synced
        # On an object store, a small file that is already in place saves as many requests as a large one.
        min_size = 0 if directory.is_object_store else MIN_REUSED_FILE_BYTES
        self.files = {
            name: _CachedFile(self.directory / name, entry)
            for name, entry in manifest.files.items()
            if name in names and (name.startswith(CHUNKS) or (entry.size >= min_size and not entry.extra))
        }
        for cached, signature in zip(self.files.values(), self._read_signatures(directory), strict=True):
            cached.signature = signature

    def remove_corrupt_files(self, verify_all: bool = False) -> None:
        """Stop tracking the files that were deleted or modified since they were written.

        Args:
            verify_all: Whether to read every file, instead of the next `SCRUB_BYTES`. An object store verifies the
                files itself, so none of its files is read.
        """
        if self.directory is None:
            return
        scrub_names = set(self.files) if verify_all else self._select_files_to_scrub()
        unverified_names = []
        for (name, cached), current in zip(
            list(self.files.items()), self._read_signatures(self.directory), strict=True
        ):
            previous = cached.signature
            if (
                current is None
                or previous is None
                or current.size != cached.entry.size
                or current.content_version != previous.content_version
            ):
                del self.files[name]
            # Adding or removing a link changes the ctime too. Any other change of it may hide a reset of the mtime.
            elif name in scrub_names or (
                current.ctime_ns != previous.ctime_ns and current.link_count == previous.link_count
            ):
                unverified_names.append(name)
        if not self.directory.is_object_store:
            run_all(CPU_POOL if self.directory.is_local else IO_POOL, self._verify_file, unverified_names)

    def discard_corrupt_file(self, name: str) -> None:
        """Stop tracking the file `name`, which does not match its checksum, and log that."""
        file = self.files.pop(name).file
        log_safely(logging.WARNING, f"{file} does not match its checksum. The new checkpoint will not reuse it.")

    def get_entry(self, name: str) -> FileEntry | None:
        """Return the manifest entry of `name`, or None if the file is not reusable."""
        return self.files[name].entry if name in self.files else None

    def _select_files_to_scrub(self) -> set[str]:
        selected_names, remaining_bytes, cursor = set(), SCRUB_BYTES, self.last_scrubbed_name
        for name in sorted(self.files, key=lambda name: (name <= cursor, name)):
            if remaining_bytes <= 0:
                break
            # Other files have a new copy in memory at every save, and are verified if they are linked instead.
            if name.startswith(CHUNKS) or any(name in group for group in self.parity.values()):
                selected_names.add(name)
                self.last_scrubbed_name = name
                remaining_bytes -= self.files[name].entry.size + _OPEN_COST_BYTES
        return selected_names

    def _verify_file(self, name: str) -> None:
        with contextlib.suppress(OSError):
            if FileEntry.from_file(self.files[name].file) == self.files[name].entry:
                return
        self.discard_corrupt_file(name)

    def _read_signatures(self, directory: Location) -> list[_FileSignature | None]:
        if directory.is_local:
            return [_read_local_signature(cached.file) for cached in self.files.values()]
        listed = directory if directory.listing else directory.cache_listing()

        def read_signature(name: str) -> _FileSignature | None:
            needs_etag = name.startswith(CHUNKS) or self.files[name].entry.size >= _MIN_ETAG_FILE_BYTES
            return _read_remote_signature(listed / name, needs_etag and directory.is_object_store)

        return run_all(IO_POOL, read_signature, self.files)


def _read_local_signature(file: Location) -> _FileSignature | None:
    try:
        stat = os.stat(file.path)
    except OSError:
        return None
    return _FileSignature(stat.st_size, (stat.st_ino, stat.st_mtime_ns), stat.st_ctime_ns, stat.st_nlink)


def _read_remote_signature(file: Location, with_etag: bool) -> _FileSignature | None:
    etag = None
    try:
        info = file.get_info()
        if info.is_file and with_etag:
            # An object store's timestamps have a resolution of one second, but its ETag changes with the content.
            with file.filesystem.open_input_file(file.path) as stream:
                etag = stream.metadata().get("ETag")
    except OSError:
        return None
    return _FileSignature(info.size or 0, (info.mtime_ns, etag)) if info.is_file else None


def link_or_copy(source: str, destination: str) -> bool:
    """Hard-link `source` to `destination`, or else copy it. Return whether it was linked."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)  # Another filesystem, or one without hard links.
        return False
    return True

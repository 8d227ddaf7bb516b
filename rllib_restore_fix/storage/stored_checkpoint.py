"""Read-only access to a committed checkpoint. Each file is verified before its first use, and repaired if possible."""

import contextlib
import errno
import logging
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from rllib_restore_fix.console import log_safely
from rllib_restore_fix.errors import CorruptCheckpointError, RestoreError, describe_error
from rllib_restore_fix.serialization.bundle import SUFFIX, read_byte_ranges
from rllib_restore_fix.serialization.columns import Codec
from rllib_restore_fix.storage.chunks import ChunkReader
from rllib_restore_fix.storage.commit.files import copy_file
from rllib_restore_fix.storage.commit.incoming import find_incoming_directory
from rllib_restore_fix.storage.location import Location, get_safe_cause
from rllib_restore_fix.storage.manifest import CHUNKS, MANIFEST, SIDECAR, FileEntry, Manifest, get_sidecar_name
from rllib_restore_fix.storage.parity import reconstruct_file
from rllib_restore_fix.storage.progress import show_progress
from rllib_restore_fix.storage.threads import CPU_POOL, IO_POOL, TaskGroup, run_all

_MIN_THREADED_FILE_BYTES = 1 << 20
_MAX_REPORTED_PROBLEMS = 3


def has_full_state(directory: Location) -> bool:
    """Return whether this package wrote a checkpoint to `directory`, whether or not it is still valid."""
    if (directory / MANIFEST).exists() or (directory / SIDECAR).exists():
        return True
    return find_incoming_directory(directory) is not None


class StoredCheckpoint:
    """The files of the checkpoint at `location`, even in the middle of a commit. They are never modified.

    Downloaded and repaired files are kept in a temporary directory.

    Attributes:
        manifest: None if stock RLlib wrote the checkpoint.
        corruption: A sentence for each corrupt file that was repaired, or was otherwise no obstacle.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self.corruption: list[str] = []
        self._incoming = find_incoming_directory(location)
        self.manifest = Manifest.read(self.locate_file(MANIFEST)) if has_full_state(location) else None
        self._valid_names: set[str] = set()
        self._repaired_names: set[str] = set()
        self._copied_names: set[str] = set()
        self._copy_directory: Location | None = None

    def locate_file(self, name: str) -> Location:
        """Return the current location of the stored file with the relative path `name`."""
        if self._incoming is not None and (self._incoming / name).exists():
            return self._incoming / name
        return self.location / name

    def list_files(self) -> list[str]:
        """Return the relative paths of the checkpoint's files, other than parity files."""
        if self.manifest is None:
            return self.location.list_files()
        return [name for name in self.manifest.files if name not in self.manifest.parity]

    def list_files_without_buffers(self) -> list[str]:
        """Return the files that a restore without replay buffers reads. This verifies the sidecars among them."""
        buffer_names = self.manifest.info.get("replay_steps", {}) if self.manifest else {}
        if not buffer_names:
            return self.list_files()
        excluded = set(map(get_sidecar_name, buffer_names))
        names = [name for name in self.list_files() if name not in excluded and not name.startswith(CHUNKS)]
        sidecars = [name for name in names if name.startswith(f"{SIDECAR}/") and name.endswith(SUFFIX)]
        frames = (self.fetch_file(name).read_bytes() for name in sidecars)
        blocks = {byte_range.file for frame in frames for byte_range in read_byte_ranges(frame)}
        return names + [name for name in self.list_files() if name in blocks and name.startswith(CHUNKS)]

    def list_reusable_files(self) -> set[str]:
        """Return the files in `location` itself that passed verification, and the parity files."""
        names = self._valid_names.union(self.manifest.parity if self.manifest else ())
        return {name for name in names if self.locate_file(name) == self.location / name}

    def fetch_file(self, name: str) -> Location:
        """Return the location of a valid copy of the file `name`, which is local if the manifest lists the file.

        The errors are those of `verify`.
        """
        if self.manifest and name in self.manifest.files:
            self.verify([name], download=True)
        return self._locate_copy(name) if name in self._copied_names else self.locate_file(name)

    def read_sidecar(self, name: str, codec: Codec) -> tuple[dict[str, Any], dict[str, str]]:
        """Read and verify one sidecar and the files that it refers to, without reading any other file.

        Args:
            name: The sidecar's name, as for `get_sidecar_name`.
            codec: Decodes the values.

        Returns:
            The values by name, and for each name the first reason why part of it could not be unpickled.

        Raises:
            CorruptCheckpointError: One of those files is missing or does not match the manifest.
            RestoreError: The storage failed, or a newer release wrote the sidecar.
        """
        return _VerifyingReader(self, codec).read_bundle(get_sidecar_name(name))

    def verify(self, names: Iterable[str] | None = None, download: bool = False) -> None:
        """Check the size and checksum of listed files, and reconstruct corrupt ones from parity.

        Args:
            names: The files to check. The default is `list_files()`.
            download: Whether to keep the remote files that are read, so that the verified bytes are the ones used.

        Raises:
            CorruptCheckpointError: A file is missing, truncated or modified, and cannot be reconstructed.
            RestoreError: The storage failed.
        """
        if self.manifest is None:
            return
        download = download and not self.location.is_local
        done_names = self._copied_names if download else self._copied_names | self._valid_names
        pending = [name for name in (self.list_files() if names is None else names) if name not in done_names]
        try:
            problems = self._find_problems(self.manifest, pending, download) if pending else {}
            unrepaired = [
                problem for name, problem in problems.items() if not self._repair_file(self.manifest, name, problem)
            ]
        except OSError as error:
            raise RestoreError(f"Could not read {self.location}: {describe_error(error)}.") from get_safe_cause(error)
        if unrepaired:
            message = "; ".join(unrepaired[:_MAX_REPORTED_PROBLEMS])
            if len(unrepaired) > _MAX_REPORTED_PROBLEMS:
                message += f", and {len(unrepaired) - _MAX_REPORTED_PROBLEMS} more files are corrupt"
            raise CorruptCheckpointError(f"{self.location}: {message}.")

    @contextlib.contextmanager
    def open_local_directory(self, names: Collection[str] | None = None) -> Iterator[Path]:
        """Yield a local directory with valid copies of the files `names`: the checkpoint's own, or a temporary one.

        The default for `names`, and the errors, are those of `verify`.
        """
        try:
            self.verify(names, download=True)
            if self.location.is_local and self._incoming is None and not self._copied_names:
                yield Path(self.location.path)
                return
            # Files that a subclass adds after the commit are not in the manifest, but its loader expects them.
            unlisted_names = {name for name in self.location.list_files() if not name.startswith(".")}
            unlisted_names -= self.manifest.files.keys() if self.manifest else set()
            directory = Path(self._locate_copy("").path)
            missing_names = unlisted_names.union(self.list_files() if names is None else names) - self._copied_names
            run_all(IO_POOL, self._link_or_download_file, missing_names)
            yield directory
        finally:
            if self._copy_directory:
                shutil.rmtree(self._copy_directory.path, ignore_errors=True)
            self._copied_names, self._copy_directory = set(), None

    def _locate_copy(self, name: str) -> Location:
        if self._copy_directory is None:
            self._copy_directory = Location.resolve(tempfile.mkdtemp(prefix="rllib_restore_fix."))
            weakref.finalize(self, shutil.rmtree, self._copy_directory.path, ignore_errors=True)
        return self._copy_directory / name

    def _link_or_download_file(self, name: str) -> None:
        source, destination = self.locate_file(name), self._locate_copy(name)
        if source.is_local:
            destination.parent.create_directory()
            with contextlib.suppress(OSError):  # Windows may not permit symbolic links.
                os.symlink(source.path, destination.path)
                return
        copy_file(source, destination)

    def _find_problems(self, manifest: Manifest, names: list[str], download: bool) -> dict[str, str]:
        """Return a description of each of the files `names` that is corrupt, and record the others as valid."""
        problem_by_name: dict[str, str | None] = dict.fromkeys(names)
        copies = {name: self._locate_copy(name) for name in names} if download else {}

        def verify_file(name: str) -> None:
            actual = self._read_entry(name, copies.get(name))
            problem_by_name[name] = _describe_mismatch(name, actual, manifest.files[name])
            report_progress(manifest.files[name].size)

        total_bytes, is_local = sum(manifest.files[name].size for name in names), self.location.is_local
        with (
            show_progress(f"Checking {self.location}", total_bytes) as report_progress,
            TaskGroup(CPU_POOL if is_local else IO_POOL) as tasks,
        ):
            for name in names:
                # A single file may be requested from a thread of the pool.
                if len(names) == 1 or (is_local and manifest.files[name].size < _MIN_THREADED_FILE_BYTES):
                    verify_file(name)
                else:
                    tasks.submit_task(verify_file, name)
        valid_names = {name for name, problem in problem_by_name.items() if problem is None}
        self._valid_names.update(valid_names)
        self._copied_names.update(valid_names & copies.keys())
        return {name: problem for name, problem in problem_by_name.items() if problem}

    def _read_entry(self, name: str, copy: Location | None) -> FileEntry | None:
        """Return the entry of the stored file `name`, or None if it is missing. Its bytes are written to `copy`."""
        file = self.locate_file(name)
        try:
            if copy:
                copy_file(file, copy)
            return FileEntry.from_file(copy or file)
        except OSError as error:
            # EIO is how a disk reports a bad sector.
            if file.is_file() and not (file.is_local and error.errno == errno.EIO):
                raise
            return None

    def _repair_file(self, manifest: Manifest, name: str, problem: str) -> bool:
        if name in manifest.parity:
            outcome = "It is a parity file, which a restore does not need"
        elif reconstruct_file(name, manifest, self.locate_file, self._locate_copy(name)):
            outcome = "It was reconstructed from parity"
            self._copied_names.add(name)
        else:
            return False
        if name not in self._repaired_names:
            self._repaired_names.add(name)
            self.corruption.append(f"{self.location}: {problem}. {outcome}.")
            log_safely(logging.WARNING, self.corruption[-1])
        return True


def _describe_mismatch(name: str, actual: FileEntry | None, expected: FileEntry) -> str | None:
    if actual is None:
        return f"{name} is missing or unreadable"
    if actual.size < expected.size:
        return f"{name} has {actual.size:,} of its {expected.size:,} bytes"
    return None if actual.xxh3 == expected.xxh3 else f"{name} does not match its checksum"


class _VerifyingReader(ChunkReader):
    """Reads from any filesystem, and verifies each file against the manifest."""

    def __init__(self, checkpoint: StoredCheckpoint, codec: Codec) -> None:
        super().__init__(Path(str(checkpoint.location)), codec)
        self._checkpoint = checkpoint
        self._lock = threading.Lock()

    def _resolve_path(self, name: str) -> Path:
        checkpoint = self._checkpoint
        if checkpoint.manifest is None or name not in checkpoint.manifest.files:
            raise CorruptCheckpointError(f"{checkpoint.location}: {name} is not listed in {MANIFEST}.")
        # Many byte ranges, which are read concurrently, refer to the same one of RLlib's files.
        with self._lock:
            return Path(checkpoint.fetch_file(name).path)

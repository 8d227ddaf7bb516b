"""The manifest, which lists the size and checksum of every file of a checkpoint."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, TypedDict, cast

import numpy as np
import xxhash

from rllib_restore_fix.errors import CorruptCheckpointError, RestoreError, SaveError
from rllib_restore_fix.serialization.bundle import SUFFIX
from rllib_restore_fix.serialization.columns import NewerFormatError
from rllib_restore_fix.storage.location import Location

FORMAT_VERSION = 2
MANIFEST = "full_state.json"
SIDECAR = "full_state"
CHUNKS = f"{SIDECAR}/chunks"
MAX_MANIFEST_BYTES = 64 << 20
# Parsing takes time and memory for each JSON value. A manifest of the maximum size has about half as many.
MAX_MANIFEST_VALUES = 5_000_000
READ_BUFFER_BYTES = 1 << 20
_FORMAT_FIELD = re.compile(rb'"format":\s*(\d{1,9})')


class CodeLocations(TypedDict, total=False):
    """Where the user's code was when a checkpoint was saved, as absolute paths."""

    import_paths: list[str]
    config_script: str


class CheckpointInfo(TypedDict, total=False):
    """The manifest's `info`. It is empty for a save whose state was provided by the caller."""

    algorithm: str
    stack: str
    env: Any
    """The fingerprint of `config.env`."""
    iteration: int
    env_steps: int
    replay_steps: dict[str, int]
    """The length of each replay buffer, by attribute name."""
    parts: list[str]
    lost: dict[str, str]
    """The reason why each part or worker was not saved."""
    run_id: str
    saved_at: str
    versions: dict[str, str]
    sites: dict[str, list[int]]
    """The indices of the saved workers, by role."""
    settings: dict[str, Any]
    """The fingerprint of each setting of the config."""
    scores: dict[str, float]
    """The metric by which a `CheckpointManager` ranks checkpoints, if it has one."""
    code: CodeLocations


class _StoredFileEntry(TypedDict):
    size: int
    xxh3: str
    extra: bool


@dataclass(frozen=True)
class FileEntry:
    """The size in bytes and the XXH3-128 checksum of one file."""

    size: int
    xxh3: str
    extra: bool = False
    """Written by a user's subclass, so a later save to the same directory never deletes it."""

    @classmethod
    def from_file(cls, file: Location, extra: bool = False) -> "FileEntry":
        """Read `file` and return its entry."""
        hasher, size, buffer = xxhash.xxh3_128(), 0, np.empty(READ_BUFFER_BYTES, np.uint8).data
        with file.open() as stream:
            while count := stream.readinto(buffer):
                hasher.update(buffer[:count])
                size += count
        return cls(size, hasher.hexdigest(), extra)

    @classmethod
    def from_bytes(cls, content: bytes | memoryview) -> "FileEntry":
        """Return the entry of a file with `content`."""
        return cls(len(content), xxhash.xxh3_128_hexdigest(content))


@dataclass(frozen=True)
class Manifest:
    """The description of a checkpoint, and the entry of each of its files by relative path."""

    info: CheckpointInfo
    files: dict[str, FileEntry]
    format: int = FORMAT_VERSION
    parity: dict[str, list[str]] = field(default_factory=dict)
    """The names of the files whose XOR each parity file is."""

    @property
    def size(self) -> int:
        """The total size of the listed files in bytes."""
        return sum(entry.size for entry in self.files.values())

    def to_bytes(self) -> bytes:
        """Return the manifest as JSON, whose first line has the checksum of the remaining lines."""
        files = {
            name: _StoredFileEntry(size=entry.size, xxh3=entry.xxh3, extra=entry.extra)
            for name, entry in self.files.items()
        }
        # `indent` would disable the C encoder.
        document = json.dumps({"format": self.format, "info": self.info, "files": files, "parity": self.parity})
        body = document.encode().removeprefix(b"{") + b"\n"
        return _make_checksum_line(body) + b"\n" + body

    def serialize_for_commit(self) -> bytes:
        """Return `to_bytes()`, or raise `SaveError` if `read` would reject it."""
        content = self.to_bytes()
        if _exceeds_limits(content):
            raise SaveError(
                f"Cannot save: {MANIFEST} would have {len(content):,} bytes for {len(self.files):,} files, over the "
                f"limit of {MAX_MANIFEST_BYTES:,} bytes or {MAX_MANIFEST_VALUES:,} values. Save fewer files, or "
                "remove large values from the config."
            )
        if (name := self._find_unsafe_name()) is not None:
            raise SaveError(f"Cannot save the file {name!r}: on Windows it would be outside the checkpoint. Rename it.")
        return content

    @classmethod
    def read(cls, file: Location) -> "Manifest":
        """Read and validate the manifest in `file`.

        Raises:
            CorruptCheckpointError: It is missing, truncated, modified or malformed.
            NewerFormatError: A newer release wrote it.
            RestoreError: It exceeds `MAX_MANIFEST_BYTES` or `MAX_MANIFEST_VALUES`.
        """

        def make_error(problem: str) -> CorruptCheckpointError:
            return CorruptCheckpointError(f"{file.parent}: {MANIFEST} {problem}.")

        try:
            with file.open() as stream:
                content = stream.read(MAX_MANIFEST_BYTES + 1)
        except FileNotFoundError:
            raise make_error("is missing") from None
        if _exceeds_limits(content):
            raise RestoreError(
                f"{file.parent}: {MANIFEST} is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MB or "
                f"{MAX_MANIFEST_VALUES:,} values that this release reads. If a newer release wrote it, upgrade "
                "rllib_restore_fix."
            )
        format_field = _FORMAT_FIELD.search(content)
        if format_field is None or not content.rstrip().endswith(b"}"):
            raise make_error("is truncated or unreadable")

        checksum_line, _, body = content.partition(b"\n")
        # A newer format may have another kind of checksum. But if the checksum matches with a known format
        # number, then that number is what was corrupted.
        variants = (_FORMAT_FIELD.sub(b'"format": %d' % version, body, 1) for version in range(1, FORMAT_VERSION + 1))
        if int(format_field[1]) > FORMAT_VERSION and checksum_line not in map(_make_checksum_line, variants):
            raise NewerFormatError(
                f"{file.parent} has format {int(format_field[1])}, newer than the format {FORMAT_VERSION} that this "
                "release reads. Upgrade rllib_restore_fix."
            )
        if checksum_line != _make_checksum_line(body):
            raise make_error("does not match its checksum")
        try:
            document = json.loads(content)
            stored_entries: dict[str, _StoredFileEntry] = document["files"]
            files = {
                name: FileEntry(entry["size"], entry["xxh3"], entry.get("extra", False))
                for name, entry in stored_entries.items()
            }
            parity = {name: list(members) for name, members in document.get("parity", {}).items()}
            if not all(files.keys() >= {name, *members} for name, members in parity.items()):
                raise ValueError("a parity group has a file that is not listed")
            manifest = cls(cast(CheckpointInfo, dict(document["info"])), files, document["format"], parity)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise make_error("is malformed") from None
        if (name := manifest._find_unsafe_name()) is not None:
            raise make_error(f"lists {name!r}, which is outside the checkpoint")
        return manifest

    def _find_unsafe_name(self) -> str | None:
        return next((name for name in self.files if {"", ".", ".."} & set(name.replace("\\", "/").split("/"))), None)


def _exceeds_limits(content: bytes) -> bool:
    if len(content) <= min(MAX_MANIFEST_VALUES, MAX_MANIFEST_BYTES):
        return False
    return len(content) > MAX_MANIFEST_BYTES or sum(map(content.count, (b",", b"[", b"{"))) > MAX_MANIFEST_VALUES


def _make_checksum_line(body: bytes) -> bytes:
    return b'{"checksum": "%s",' % xxhash.xxh3_128_hexdigest(body).encode()


def get_sidecar_name(name: str) -> str:
    """Return the relative path of the sidecar `name`, such as "run" or "learner.0"."""
    return f"{SIDECAR}/{name}{SUFFIX}"

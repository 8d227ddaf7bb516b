"""Parity files, from which any one file of a group can be reconstructed.

Consecutive local checkpoints share files through hard links, so one corrupt file would otherwise affect all of them.
"""

import contextlib
import functools
import secrets
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import xxhash

from rllib_restore_fix.errors import SaveError
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import CHUNKS, READ_BUFFER_BYTES, FileEntry, Manifest
from rllib_restore_fix.storage.staging import StagedCheckpoint
from rllib_restore_fix.storage.threads import CPU_POOL, run_all

PARITY_SUFFIX = ".xor"
MAX_GROUP_FILES = 8
# A parity file is as large as the largest file of its group, and is written again when any of them is removed.
_MAX_SIZE_RATIO = 4
_SMALL_FILE_BYTES = 256 << 10


class CorruptReusedFileError(SaveError):
    """A reused file was found corrupt too late to write it again. It is not reused if the save is repeated."""


class _MismatchError(Exception):
    """The file with the name `args[0]` does not match its entry."""


def add_parity_files(staged: StagedCheckpoint, entries: Mapping[str, FileEntry]) -> None:
    """Add parity for each of the staged files `entries` that is, or may later be, shared with another checkpoint.

    Raises:
        CorruptReusedFileError: A file of the previous checkpoint does not match its checksum.
        SaveError: A file that this save wrote does not.
    """
    uncovered = {name for name in entries if name.startswith(f"{CHUNKS}/") or name in staged.reused_files}
    groups = {
        name: group for name, group in staged.reusable_files.parity.items() if staged.reused_files.keys() >= {*group}
    }
    has_changes = bool(uncovered.difference(*groups.values()))
    for name, group in groups.items():
        # Otherwise each save would add a parity file for its few small files.
        is_merged = has_changes and len(group) < MAX_GROUP_FILES and entries[group[0]].size <= _SMALL_FILE_BYTES
        if not is_merged and staged.reuse_file(name):
            staged.parity[name] = group
            uncovered.difference_update(group)
    # Many new files are replaced by the next save, so large ones are not grouped with those that have lasted.
    lasting = {name for name in uncovered & staged.reused_files.keys() if entries[name].size > _SMALL_FILE_BYTES}
    new_groups = [*_group_by_size(lasting, entries), *_group_by_size(uncovered - lasting, entries)]
    names = run_all(CPU_POOL, functools.partial(_write_parity_file, staged, entries), new_groups)
    staged.parity |= zip(names, new_groups, strict=True)


def reconstruct_file(
    name: str, manifest: Manifest, locate_file: Callable[[str], Location], destination: Location
) -> bool:
    """Write the content of the file `name` to `destination`, and return whether that was possible.

    Args:
        name: A file of `manifest`.
        manifest: Has the parity groups and the checksums.
        locate_file: Returns the location of a file of `manifest`.
        destination: A local file.
    """
    group = next(([parity, *members] for parity, members in manifest.parity.items() if name in members), None)
    if group is None:
        return False
    sources = {other: (locate_file(other), manifest.files[other]) for other in group if other != name}
    expected = manifest.files[name]
    try:
        with destination.create() as stream:
            remaining_bytes = expected.size
            for window in _iter_xor(sources):
                remaining_bytes -= stream.write(window[:remaining_bytes])
    except _MismatchError:
        return False
    return FileEntry.from_file(destination).xxh3 == expected.xxh3


def _group_by_size(names: set[str], entries: Mapping[str, FileEntry]) -> list[list[str]]:
    """Return groups of files of similar size, each with its largest file first."""
    groups: list[list[str]] = []
    largest_size = 0
    for name in sorted(names, key=lambda name: (-entries[name].size, name)):
        is_similar = largest_size <= max(_MAX_SIZE_RATIO * entries[name].size, _SMALL_FILE_BYTES)
        if not (groups and is_similar and len(groups[-1]) < MAX_GROUP_FILES):
            groups.append([])
            largest_size = entries[name].size
        groups[-1].append(name)
    return groups


def _write_parity_file(staged: StagedCheckpoint, entries: Mapping[str, FileEntry], group: list[str]) -> str:
    sources = {name: (staged.locate_file(name), entries[name]) for name in group}
    (staged.directory / CHUNKS).mkdir(parents=True, exist_ok=True)
    try:
        return staged.write_immutable_file(f"{CHUNKS}/{secrets.token_hex(8)}{PARITY_SUFFIX}", _iter_xor(sources))
    except _MismatchError as error:
        (name,) = error.args
    if name in staged.reused_files:
        staged.reusable_files.discard_corrupt_file(name)
        raise CorruptReusedFileError(f"{staged.reused_files[name]} does not match its checksum. Save again.")
    raise SaveError(
        f"Could not confirm the save: {staged.locate_file(name)} differs from what was written. Check the storage."
    )


def _iter_xor(sources: Mapping[str, tuple[Location, FileEntry]]) -> Iterator[memoryview]:
    """Yield the XOR of the zero-padded files, window by window. Raises `_MismatchError` if one of them is corrupt."""
    total_bytes = max(entry.size for _, entry in sources.values())
    result, buffer = np.empty((2, min(total_bytes, READ_BUFFER_BYTES)), np.uint8)
    hashers = {name: xxhash.xxh3_128() for name in sources}
    with contextlib.ExitStack() as stack:
        streams = {}
        for name, (file, entry) in sources.items():
            if file.get_size() != entry.size:
                raise _MismatchError(name)
            streams[name] = stack.enter_context(file.open())
        for offset in range(0, total_bytes, READ_BUFFER_BYTES):
            result[:] = 0
            for name, stream in streams.items():
                count = stream.readinto(buffer.data)
                hashers[name].update(buffer[:count].data)
                result[:count] ^= buffer[:count]
            yield result[: total_bytes - offset].data
    for name, (_, entry) in sources.items():
        if hashers[name].hexdigest() != entry.xxh3:
            raise _MismatchError(name)

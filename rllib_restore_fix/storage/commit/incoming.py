"""Installs a committed checkpoint from the incoming directory into its parent, file by file.

While the incoming directory contains a complete manifest, that manifest defines the checkpoint, and readers look for
each file in the incoming directory first.
"""

import contextlib
from collections.abc import Collection

from rllib_restore_fix.errors import CorruptCheckpointError, RestoreError, SaveError
from rllib_restore_fix.storage.commit.files import (
    confirm_files,
    copy_within_filesystem,
    delete_files,
    get_parent_directories,
    move_file,
)
from rllib_restore_fix.storage.fsync import sync_locations
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import CHUNKS, MANIFEST, SIDECAR, FileEntry, Manifest
from rllib_restore_fix.storage.reserved_names import INCOMING
from rllib_restore_fix.storage.threads import IO_POOL, run_all

# Earlier releases used this name. A user might too, so it counts only while it contains a valid manifest.
LEGACY_INCOMING = ".incoming"


def find_incoming_directory(target: Location) -> Location | None:
    """Return the directory in `target` that contains a committed checkpoint that is not fully installed, if any."""
    if has_complete_manifest(target / INCOMING):
        return target / INCOMING
    if (target / LEGACY_INCOMING / MANIFEST).is_file() and read_valid_manifest(target / LEGACY_INCOMING / MANIFEST):
        return target / LEGACY_INCOMING
    return None


def has_complete_manifest(directory: Location) -> bool:
    """Return whether `directory` has a manifest of any format, other than one whose upload was interrupted."""
    if not (directory / MANIFEST).is_file():
        return False
    try:
        Manifest.read(directory / MANIFEST)
    except RestoreError as error:
        return not isinstance(error, CorruptCheckpointError)
    return True


def read_valid_manifest(file: Location) -> Manifest | None:
    """Return the manifest in `file`, or None if it is missing, corrupt or unsupported."""
    with contextlib.suppress(RestoreError):
        return Manifest.read(file) if file.is_file() else None
    return None


def recover_incoming_directory(target: Location) -> None:
    """Finish the installation that an interrupted save began, or discard its files if it had not committed."""
    incoming = find_incoming_directory(target)
    if incoming is not None:
        manifest = Manifest.read(incoming / MANIFEST)
        incoming_sizes = incoming.get_file_sizes(manifest.files)
        sizes = target.get_file_sizes(manifest.files) | incoming_sizes
        # Files that were corrupted after the interruption must not block the save that replaces them.
        corrupt_names = {name for name, entry in manifest.files.items() if sizes.get(name) != entry.size}
        install_incoming_files(
            incoming, manifest, read_valid_manifest(target / MANIFEST), incoming_sizes, corrupt_names
        )
    (target / INCOMING).delete()


def install_incoming_files(
    incoming: Location,
    manifest: Manifest,
    previous: Manifest | None,
    names: Collection[str],
    corrupt_names: Collection[str] = (),
) -> None:
    """Move a committed checkpoint from `incoming` to its parent, and remove the previous one. It is idempotent.

    Args:
        incoming: The incoming directory.
        manifest: The manifest in `incoming`.
        previous: The manifest in the parent, if there is a valid one.
        names: The files of `manifest` that are in `incoming`. The others are in the parent already.
        corrupt_names: Files whose size is not confirmed.

    Raises:
        SaveError: A file did not arrive. `incoming` is kept.
    """
    target, directories = incoming.parent, get_parent_directories(manifest.files)
    obsolete_names = _get_obsolete_names(previous, manifest)
    # A path that changes between file and directory must be free before the move.
    delete_files(target, [name for name in obsolete_names if _is_in_conflict(name, manifest, directories)])
    for directory in sorted(directories):
        (target / directory).create_directory()
    _transfer_files(incoming, names)
    sync_locations([target, *(target / directory for directory in directories)])
    confirm_files(target, {name: entry for name, entry in manifest.files.items() if name not in corrupt_names})
    delete_files(target, obsolete_names)
    # The manifest is last, once every file that it lists is durable.
    manifest_size = (incoming / MANIFEST).get_size() or 0
    _transfer_files(incoming, [MANIFEST])
    sync_locations([target])
    confirm_files(target, {MANIFEST: FileEntry(manifest_size, "")})
    if incoming.name == INCOMING:
        incoming.delete()
    else:
        for directory in sorted({*directories, CHUNKS, SIDECAR}, reverse=True):
            (incoming / directory).delete_if_empty()
        incoming.delete_if_empty()


def _transfer_files(incoming: Location, names: Collection[str]) -> None:
    target = incoming.parent
    if incoming.is_object_store:
        # Deleting the incoming directory afterwards takes far fewer requests than deleting each of its files.
        run_all(IO_POOL, lambda name: copy_within_filesystem(incoming / name, target / name), names)
        return
    for name in names:
        move_file(incoming / name, target / name)
    # The previous version of a file often has the same size, so sizes alone do not prove that it was replaced.
    if remaining_names := set(names).intersection(incoming.list_files()):
        raise SaveError(
            f"Could not confirm the save: {incoming / min(remaining_names)} was not moved to {target}, "
            "although the filesystem reported no error. Check the storage, and save again."
        )


def _get_obsolete_names(previous: Manifest | None, manifest: Manifest) -> list[str]:
    if previous is None:
        return []
    return [name for name, entry in previous.files.items() if name not in manifest.files and not entry.extra]


def _is_in_conflict(name: str, manifest: Manifest, directories: set[str]) -> bool:
    return name in directories or not manifest.files.keys().isdisjoint(get_parent_directories([name]))

"""Deletes a checkpoint without exposing a partial one, and without deleting files that its manifest does not list."""

import logging
import os
from pathlib import Path

from rllib_restore_fix.console import log_safely
from rllib_restore_fix.storage.commit.files import delete_files, get_parent_directories, move_file, try_rename_directory
from rllib_restore_fix.storage.commit.incoming import read_valid_manifest, recover_incoming_directory
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import CHUNKS, MANIFEST, SIDECAR, Manifest
from rllib_restore_fix.storage.reserved_names import DELETING, INCOMPLETE_MARKER, STAGING


def delete_checkpoint(checkpoint: Location) -> None:
    """Delete the files that the manifest of `checkpoint` lists, and the directory if it is then empty.

    That includes `extra` files, which a subclass wrote during the save. Files that were added afterwards stay. Without
    a valid manifest nothing is deleted, and a warning is logged.
    """
    if checkpoint.is_local and os.path.islink(checkpoint.path):
        os.unlink(checkpoint.path)
        return
    checkpoint = checkpoint.cache_listing()
    recover_incoming_directory(checkpoint)
    manifest = read_valid_manifest(checkpoint / MANIFEST)
    if manifest is None:
        log_safely(
            logging.WARNING,
            f"Did not delete {checkpoint}: it has no valid {MANIFEST} that lists its files. Delete it by hand.",
        )
        return
    (checkpoint / STAGING).delete()
    if checkpoint.is_local and not _has_unlisted_entries(Path(checkpoint.path), manifest):
        hidden = checkpoint.parent / DELETING
        hidden.delete()
        if try_rename_directory(checkpoint.path, hidden.path):
            hidden.delete()
            return
    move_file(checkpoint / MANIFEST, checkpoint / INCOMPLETE_MARKER)
    if checkpoint.is_object_store and set(checkpoint.list_files()) <= {INCOMPLETE_MARKER, *manifest.files}:
        # Few requests, but the marker must be last, and so the top-level files follow below.
        for child in checkpoint.list_children():
            if child.is_directory():
                child.delete()
    delete_files(checkpoint, manifest.files)
    # An empty sidecar directory would be taken for a corrupt checkpoint.
    for name in (CHUNKS, SIDECAR):
        (checkpoint / name).delete_if_empty()
    (checkpoint / INCOMPLETE_MARKER).delete()
    # A cached listing does not show the object that stands for an empty directory.
    Location(checkpoint.filesystem, checkpoint.path).delete_if_empty()


def _has_unlisted_entries(directory: Path, manifest: Manifest) -> bool:
    listed_names = {MANIFEST, *manifest.files, *get_parent_directories(manifest.files)}
    # A save can leave empty directories, such as the one for chunks, which no manifest lists.
    return any(
        path.relative_to(directory).as_posix() not in listed_names and (path.is_symlink() or not path.is_dir())
        for path in directory.rglob("*")
    )

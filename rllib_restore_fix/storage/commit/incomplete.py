"""Marks a directory whose files are being uploaded or deleted one by one, so that it is not taken for a checkpoint.

The marker is the manifest under a reserved name. It lists the files that the package may delete after an interruption.
"""

from rllib_restore_fix.errors import SaveError
from rllib_restore_fix.storage.commit.files import delete_files
from rllib_restore_fix.storage.commit.incoming import has_complete_manifest, read_valid_manifest
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import MANIFEST, SIDECAR
from rllib_restore_fix.storage.reserved_names import INCOMPLETE_MARKER
from rllib_restore_fix.storage.rllib_paths import (
    ALGORITHM_FILE,
    CONSTRUCTOR_FILE,
    METADATA_FILE,
    POLICY_STACK_DIRECTORY,
    TF_LEARNER_DIRECTORY,
)

# Earlier releases marked a first upload with an empty file of this name, which a user might have too.
LEGACY_MARKER = ".uploading"
# They uploaded in sorted order. Every stock checkpoint has one of the names that sort after the sidecar directory.
_NAMES_BEFORE_SIDECAR = {ALGORITHM_FILE, CONSTRUCTOR_FILE}
_NAMES_AFTER_SIDECAR = {TF_LEARNER_DIRECTORY, "learner_group", "metadata.json", POLICY_STACK_DIRECTORY, METADATA_FILE}


def is_unfinished_upload(directory: Location) -> bool:
    """Return whether `directory` contains part of a checkpoint whose first upload, or deletion, has not finished."""
    if (directory / INCOMPLETE_MARKER).exists():
        return not has_complete_manifest(directory)
    return _has_legacy_marker(directory) and not (directory / MANIFEST).exists()


def recover_incomplete_directory(directory: Location) -> None:
    """Delete the files that an interrupted upload or deletion left in `directory`, and no others.

    Raises:
        SaveError: An earlier release left the files, without a list of them.
    """
    marker = directory / INCOMPLETE_MARKER
    if marker.exists():
        # A truncated marker means that no file was uploaded yet.
        manifest = read_valid_manifest(marker)
        if manifest is not None and not has_complete_manifest(directory):
            (directory / MANIFEST).delete()
            # A file that is larger than listed was written by someone else.
            sizes = directory.get_file_sizes(manifest.files)
            delete_files(
                directory, [name for name, entry in manifest.files.items() if sizes.get(name, 0) <= entry.size]
            )
        marker.delete()
    elif _has_legacy_marker(directory) and not (directory / MANIFEST).exists():
        raise SaveError(
            f"Cannot save to {directory}: it contains an interrupted upload of an earlier release (an empty "
            f"{LEGACY_MARKER} and no {MANIFEST}), which did not record its files. Move any files of your own out "
            "of it and delete the directory, or save to another directory."
        )


def _has_legacy_marker(directory: Location) -> bool:
    if (directory / LEGACY_MARKER).get_size() != 0:
        return False
    names = {child.name for child in directory.list_children()}
    return SIDECAR in names or (bool(names & _NAMES_BEFORE_SIDECAR) and not names & _NAMES_AFTER_SIDECAR)

"""The steps that every commit shares: select a strategy, recover, stage, validate and publish."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rllib_restore_fix.errors import CorruptCheckpointError, SaveError, describe_error
from rllib_restore_fix.storage.commit.files import get_parent_directories
from rllib_restore_fix.storage.commit.incoming import read_valid_manifest, recover_incoming_directory
from rllib_restore_fix.storage.commit.incomplete import recover_incomplete_directory
from rllib_restore_fix.storage.commit.local import ExistingDirectoryCommit, NewDirectoryCommit
from rllib_restore_fix.storage.commit.strategy import CommitStrategy, TargetChangedError, UnsupportedStorageError
from rllib_restore_fix.storage.commit.upload import UploadCommit
from rllib_restore_fix.storage.location import Location, get_safe_cause
from rllib_restore_fix.storage.manifest import CHUNKS, MANIFEST, Manifest
from rllib_restore_fix.storage.parity import add_parity_files
from rllib_restore_fix.storage.reuse import ReusableFiles
from rllib_restore_fix.storage.staging import StagedCheckpoint
from rllib_restore_fix.storage.threads import IO_POOL, TaskGroup

STRATEGIES: tuple[type[CommitStrategy], ...] = (NewDirectoryCommit, ExistingDirectoryCommit, UploadCommit)
"""In order of preference."""
_MAX_SELECTION_ATTEMPTS = 10


@contextlib.contextmanager
def commit_checkpoint(
    target: Location, replaces_checkpoint: bool, reusable_files: ReusableFiles | None = None
) -> Iterator[StagedCheckpoint]:
    """Yield a staged checkpoint to fill, and on exit make it the durable checkpoint at `target`.

    Args:
        target: The checkpoint's directory, which may exist and contain the user's files.
        replaces_checkpoint: Whether `target` contains a checkpoint whose files may be overwritten.
        reusable_files: Files of the previous checkpoint that this one may reuse. It is updated to this one's files.

    Raises:
        SaveError: The storage failed, another process is saving to `target`, or a user's file would be overwritten.
    """
    target = target if target.listing else target.cache_listing()
    try:
        with _open_strategy(target) as (strategy, directory), TaskGroup(IO_POOL) as sync_tasks:
            recover_incomplete_directory(target)
            recover_incoming_directory(target)
            staged = StagedCheckpoint(
                directory, target, reusable_files or ReusableFiles(), sync_tasks, strategy.renames_staged_files
            )
            # Parity protects the files that are shared through links. A copy must not spread a corrupt file.
            staged.reusable_files.remove_corrupt_files(verify_all=not strategy.renames_staged_files)
            yield staged
            manifest = staged.write_manifest()
            staged.reuse_unchanged_files(manifest)
            if strategy.renames_staged_files:
                add_parity_files(staged, manifest.files)
                manifest = staged.write_manifest()
            target.clear_listing()  # Writing the staged files may have taken long.
            previous = read_valid_manifest(target / MANIFEST)
            # A stock or corrupt checkpoint has no list of its files.
            if previous or not replaces_checkpoint:
                _reject_unmanaged_files(target, manifest, previous if replaces_checkpoint else None)
            try:
                strategy.publish_checkpoint(staged, manifest, previous)
            except CorruptCheckpointError as error:
                raise SaveError(f"Could not confirm the save: {error} Check the storage, and save again.") from error
            if reusable_files:
                names = manifest.files.keys() - staged.single_use_files
                reusable_files.track_files(manifest, target, names, are_synced=True)
    except OSError as error:
        raise SaveError(
            f"Could not save to {target}: {describe_error(error)}. A checkpoint that was there is still valid."
        ) from get_safe_cause(error)


@contextlib.contextmanager
def _open_strategy(target: Location) -> Iterator[tuple[CommitStrategy, Path]]:
    candidates = STRATEGIES
    for _ in range(_MAX_SELECTION_ATTEMPTS):
        strategy = next(cls for cls in candidates if cls.supports_target(target))(target)
        with contextlib.ExitStack() as stack:
            try:
                directory = stack.enter_context(strategy.open_staging_directory())
            except TargetChangedError:
                continue
            except UnsupportedStorageError:
                candidates = tuple(cls for cls in candidates if not cls.renames_staged_files)
                continue
            yield strategy, directory
            return
    raise SaveError(f"Another process is creating and deleting {target}. Wait for it, or use another directory.")


def _reject_unmanaged_files(target: Location, manifest: Manifest, previous: Manifest | None) -> None:
    """Raise `SaveError` if installing `manifest` would overwrite a file that is not part of the `previous` one."""
    names, managed_names = set(manifest.files), set()
    if previous:
        managed_names = set(previous.files)
        # Chunk names are random or digests. A subclass may overwrite its own files, which it may have written after
        # the previous commit.
        names = {name for name in names if not name.startswith(CHUNKS) and not manifest.files[name].extra}
    directories = get_parent_directories(manifest.files) - get_parent_directories(managed_names)
    existing_names = {child.name for child in target.list_children()}
    for name in sorted((names | directories) - managed_names):
        if name.partition("/")[0] not in existing_names:
            continue
        entry = target / name
        if name in directories:
            is_conflict = entry.is_file()
        else:
            # A directory of the previous checkpoint may become a file, unless the user has added to it.
            nested_names = {f"{name}/{file}" for file in entry.list_files()}
            is_conflict = not nested_names <= managed_names if nested_names else entry.exists()
        if is_conflict:
            raise SaveError(
                f"Saving would overwrite {entry}, which is not part of a checkpoint. "
                "Move it, or save to another directory."
            )

"""Commit strategies for local filesystems that can rename a directory atomically.

Both lock the inode that is, or will become, the target directory. A `flock` follows its inode through a rename, so
the lock is continuous from the start of a first save to the end of any later one, and needs no lock file.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from rllib_restore_fix.errors import SaveError
from rllib_restore_fix.storage.commit.files import confirm_files, get_parent_directories, try_rename_directory
from rllib_restore_fix.storage.commit.incoming import install_incoming_files
from rllib_restore_fix.storage.commit.strategy import CommitStrategy, TargetChangedError, UnsupportedStorageError
from rllib_restore_fix.storage.commit.upload import UploadCommit
from rllib_restore_fix.storage.fsync import sync_path, sync_paths
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.locks import lock_directory
from rllib_restore_fix.storage.manifest import MANIFEST, Manifest
from rllib_restore_fix.storage.reserved_names import INCOMING, STAGING, TEMPORARY, make_sibling_name
from rllib_restore_fix.storage.staging import StagedCheckpoint


class NewDirectoryCommit(CommitStrategy):
    """Stages the checkpoint beside a target that does not exist yet, and renames it to the target."""

    renames_staged_files = True
    _is_renamed = False

    @classmethod
    def supports_target(cls, target: Location) -> bool:
        return target.is_local and not os.path.exists(target.path)

    @contextlib.contextmanager
    def open_staging_directory(self) -> Iterator[Path]:
        directory = _get_sibling_staging_directory(self.target)
        new_parents = [parent for parent in directory.parents if not parent.exists()]
        directory.parent.mkdir(parents=True, exist_ok=True)
        sync_paths(parent.parent for parent in new_parents)
        with contextlib.suppress(FileExistsError):
            directory.mkdir()
        with _lock_for_save(directory, self.target):
            try:
                if not self.supports_target(self.target):
                    raise TargetChangedError
                for leftover in Location.resolve(directory).list_children():
                    leftover.delete()
                _require_directory_rename(directory)
                yield directory
            finally:
                # After the rename, a directory at this path belongs to another process.
                if not self._is_renamed:
                    shutil.rmtree(directory, ignore_errors=True)

    def publish_checkpoint(self, staged: StagedCheckpoint, manifest: Manifest, previous: Manifest | None) -> None:
        _sync_and_confirm(staged, manifest)
        self._is_renamed = try_rename_directory(staged.directory, self.target.path)
        if not self._is_renamed:
            UploadCommit(self.target).publish_checkpoint(staged, manifest, previous)
        sync_path(Path(self.target.path).parent)


class ExistingDirectoryCommit(CommitStrategy):
    """Stages the checkpoint inside the target, renames it to the incoming directory, and installs it from there.

    The target itself cannot be replaced: it may contain the user's files, and its parent may be read-only.
    """

    renames_staged_files = True

    @classmethod
    def supports_target(cls, target: Location) -> bool:
        return target.is_local

    @contextlib.contextmanager
    def open_staging_directory(self) -> Iterator[Path]:
        if os.path.isfile(self.target.path):
            raise SaveError(f"Cannot save to {self.target}: it is a file. Pass the path of a directory.")
        with _lock_for_save(Path(self.target.path), self.target):
            # It exists if a first save was killed, or is still running, and the target was created since.
            sibling = _get_sibling_staging_directory(self.target)
            with contextlib.suppress(OSError, TargetChangedError), _lock_for_save(sibling, self.target):
                shutil.rmtree(sibling)
            (self.target / STAGING).delete()
            directory = Path(self.target.path, STAGING)
            directory.mkdir()
            try:
                _require_directory_rename(directory)
                yield directory
            finally:
                shutil.rmtree(directory, ignore_errors=True)

    def publish_checkpoint(self, staged: StagedCheckpoint, manifest: Manifest, previous: Manifest | None) -> None:
        _sync_and_confirm(staged, manifest)
        if not try_rename_directory(staged.directory, (self.target / INCOMING).path):
            UploadCommit(self.target).publish_checkpoint(staged, manifest, previous)
            return
        sync_path(Path(self.target.path))
        install_incoming_files(self.target / INCOMING, manifest, previous, manifest.files)


def _require_directory_rename(staging_directory: Path) -> None:
    """Reject a mounted object store before anything is staged on it, because its files cannot be rewritten either.

    Some rename only small directories, so the commit has a fallback too.
    """
    source, destination = staging_directory / TEMPORARY, staging_directory / STAGING
    source.mkdir()
    if not try_rename_directory(source, destination):
        raise UnsupportedStorageError
    destination.rmdir()


def _get_sibling_staging_directory(target: Location) -> Path:
    return Path(target.parent.path, make_sibling_name(STAGING, target.name))


@contextlib.contextmanager
def _lock_for_save(directory: Path, target: Location) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock_directory(directory, f"saving to {target}"))
        except FileNotFoundError as error:
            raise TargetChangedError from error
        yield


def _sync_and_confirm(staged: StagedCheckpoint, manifest: Manifest) -> None:
    names = [*manifest.files, MANIFEST]
    staged.finish_syncing([*names, *get_parent_directories(names), "."])
    confirm_files(Location.resolve(staged.directory), manifest.files)

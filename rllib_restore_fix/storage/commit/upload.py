"""The commit strategy for storage that cannot rename a directory. It only creates, lists and deletes files."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rllib_restore_fix.storage.commit.files import (
    confirm_files,
    copy_file,
    copy_within_filesystem,
    get_parent_directories,
)
from rllib_restore_fix.storage.commit.incoming import install_incoming_files
from rllib_restore_fix.storage.commit.strategy import CommitStrategy
from rllib_restore_fix.storage.fsync import sync_locations
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.locks import lock_directory
from rllib_restore_fix.storage.manifest import MANIFEST, Manifest
from rllib_restore_fix.storage.progress import show_progress
from rllib_restore_fix.storage.reserved_names import INCOMING, INCOMPLETE_MARKER, STAGING
from rllib_restore_fix.storage.staging import StagedCheckpoint
from rllib_restore_fix.storage.threads import IO_POOL, run_all


class UploadCommit(CommitStrategy):
    """Stages the checkpoint in a temporary directory and uploads it, with the manifest last.

    An empty target receives the files directly, and any other target through the incoming directory.
    """

    renames_staged_files = False

    @classmethod
    def supports_target(cls, target: Location) -> bool:
        return True

    @contextlib.contextmanager
    def open_staging_directory(self) -> Iterator[Path]:
        with contextlib.ExitStack() as stack:
            if self.target.is_local:
                self.target.create_directory()
                stack.enter_context(lock_directory(Path(self.target.path), f"saving to {self.target}"))
            yield Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def publish_checkpoint(self, staged: StagedCheckpoint, manifest: Manifest, previous: Manifest | None) -> None:
        target = self.target
        if all(child.name == STAGING for child in target.list_children()):
            copy_file(staged.locate_file(MANIFEST), target / INCOMPLETE_MARKER)
            sync_locations([target / INCOMPLETE_MARKER, target])
            self._upload_files(staged, manifest, target, list(manifest.files))
            # Beside a manifest the marker has no effect, and the storage may not permit deletions.
            with contextlib.suppress(OSError):
                (target / INCOMPLETE_MARKER).delete()
            return
        # Readers of the incoming directory fall back to the target for a file that is reused at the same path.
        names = [name for name in manifest.files if staged.reused_files.get(name) != target / name]
        confirm_files(target, {name: manifest.files[name] for name in manifest.files.keys() - names})
        self._upload_files(staged, manifest, target / INCOMING, names)
        install_incoming_files(target / INCOMING, manifest, previous, names)

    def _upload_files(
        self, staged: StagedCheckpoint, manifest: Manifest, destination: Location, names: list[str]
    ) -> None:
        entries = {name: manifest.files[name] for name in names}

        def upload_file(name: str) -> None:
            if name in staged.reused_files:
                copy_within_filesystem(staged.reused_files[name], destination / name)
            else:
                copy_file(staged.locate_file(name), destination / name)
            report_progress(entries[name].size)

        total_bytes = sum(entry.size for entry in entries.values())
        with show_progress(f"Uploading to {self.target}", total_bytes) as report_progress:
            run_all(IO_POOL, upload_file, names)
        sync_locations(destination / name for name in [*names, *get_parent_directories(names)])
        confirm_files(destination, entries)
        copy_file(staged.locate_file(MANIFEST), destination / MANIFEST)
        sync_locations([destination / MANIFEST, destination, destination.parent])
        confirm_files(destination, {MANIFEST: staged.get_file_entry(MANIFEST)})

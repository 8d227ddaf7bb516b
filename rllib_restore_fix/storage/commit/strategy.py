"""The interface between a commit and one kind of storage."""

import abc
from contextlib import AbstractContextManager
from pathlib import Path
from typing import ClassVar

from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import Manifest
from rllib_restore_fix.storage.staging import StagedCheckpoint


class TargetChangedError(Exception):
    """Another process changed the target before it was locked, so the strategy must be selected again."""


class UnsupportedStorageError(Exception):
    """The target's filesystem cannot rename a directory, so a strategy that does not need that must be selected."""


class CommitStrategy(abc.ABC):
    """Commits one checkpoint to `target`. To add a strategy, subclass this and list it in `transaction.STRATEGIES`.

    `commit_checkpoint` calls, in this order:

    1. `supports_target`, on each strategy until one returns True.
    2. `open_staging_directory`, whose context lasts until the commit has ended.
    3. `publish_checkpoint`, once the staging directory is complete and no user's file would be overwritten.
    """

    renames_staged_files: ClassVar[bool]
    """Whether the staged files themselves become the checkpoint, and so are synced and hard-linked while staging."""

    def __init__(self, target: Location) -> None:
        self.target = target

    @classmethod
    @abc.abstractmethod
    def supports_target(cls, target: Location) -> bool:
        """Return whether this strategy can commit to `target` in its current state."""

    @abc.abstractmethod
    def open_staging_directory(self) -> AbstractContextManager[Path]:
        """Lock the target, if the storage has locks, and yield an empty local directory that is removed on exit.

        Raises:
            SaveError: Another process holds the lock.
            TargetChangedError: `supports_target` no longer holds.
            UnsupportedStorageError: The filesystem cannot rename a directory.
        """

    @abc.abstractmethod
    def publish_checkpoint(self, staged: StagedCheckpoint, manifest: Manifest, previous: Manifest | None) -> None:
        """Make `staged` the durable checkpoint at the target, atomically for readers.

        `previous` is the manifest that the target has, if it has a valid one.

        Raises:
            SaveError: A file of `manifest` is missing from the storage or has the wrong size.
        """

"""Opens a checkpoint: finds and verifies it, makes it available locally, and determines which versions wrote it."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import ray

from rllib_restore_fix import compat
from rllib_restore_fix.checkpointing import stock
from rllib_restore_fix.checkpointing.cross_version import read_migrated_snapshot
from rllib_restore_fix.checkpointing.snapshot import Snapshot, StoredConfig, read_config, read_snapshot
from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.formats.discovery import VerifiedCheckpoint, fetch_all_files, find_checkpoint
from rllib_restore_fix.formats.parsers.limits import translate_parse_errors
from rllib_restore_fix.formats.readers.files import CheckpointFiles
from rllib_restore_fix.formats.records import MODULE
from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.storage.manifest import CheckpointInfo
from rllib_restore_fix.storage.rllib_paths import ALGORITHM_FILE, CONSTRUCTOR_FILE, POLICY_FILE

if TYPE_CHECKING:
    from os import PathLike

    from pyarrow.fs import FileSystem
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.train import Checkpoint
    from ray.train._internal.session import _TrainingResult

    from rllib_restore_fix.formats.records import CheckpointRecord
    from rllib_restore_fix.storage.location import Location
    from rllib_restore_fix.storage.stored_checkpoint import StoredCheckpoint

CheckpointPath: TypeAlias = "str | PathLike[str] | Checkpoint | _TrainingResult | Location"
"""A local path, a URI, a Ray `Checkpoint`, or the result of `Algorithm.save`."""

_PICKLED_STATE_FILES = (ALGORITHM_FILE, POLICY_FILE, CONSTRUCTOR_FILE)


@dataclass(frozen=True)
class Origin:
    """The versions that wrote a checkpoint. None means unknown: stock RLlib does not record the Python version."""

    ray_version: str | None
    python_version: str | None

    @property
    def has_other_ray(self) -> bool:
        """Whether the major or minor version differs from the installed Ray's."""
        return _is_other_minor_version(self.ray_version, ray.__version__)

    @property
    def has_other_python(self) -> bool:
        """Whether the major or minor version differs from the running Python's."""
        return _is_other_minor_version(self.python_version, platform.python_version())


@dataclass
class OpenCheckpoint:
    """A verified checkpoint whose files are in a local directory."""

    path: str
    """The original location, for messages."""
    directory: Path
    info: CheckpointInfo
    """The manifest's `info`. Empty for a stock checkpoint."""
    stored: VerifiedCheckpoint
    origin: Origin
    record: CheckpointRecord | None = None
    """If set, only this is restored, because the installed Ray cannot load the checkpoint's files."""

    @property
    def stack(self) -> str:
        """The name of the API stack that wrote the checkpoint."""
        if self.info:
            return str(self.info["stack"])
        if self.record is None:
            return stock.detect_stack_name(self.directory)
        if all(policy.dialect != MODULE for policy in self.record.policies.values()):
            return compat.POLICY_STACK
        is_tf_dreamer = self.record.algorithm == "DreamerV3" and self.record.config.get("framework_str") == "tf2"
        return compat.TF_DREAMER if is_tf_dreamer else compat.LEARNER_STACK

    def read_config(self) -> StoredConfig:
        """Read the algorithm's class and config. Raises `RestoreError` if the installed Ray cannot load them."""
        if self.origin.has_other_ray:
            problem = f"was written by Ray {self.origin.ray_version}, whose config Ray {ray.__version__} cannot load"
        elif self.record:
            problem = f"({self.record.layout}) has no config that Ray {ray.__version__} can load"
        else:
            with self._reject_other_python_code():
                return read_config(self.directory) if self.info else stock.read_config(self.directory)
        raise RestoreError(
            f"{self.path} {problem}. {_format_upgrade_hint(self.path)}. Or build the algorithm, and call its restore()."
        )

    def read_foreign_config(self) -> StoredConfig | None:
        """Read the class and config with the setting names of the Ray that wrote them. Return None if that fails."""
        if not self.info:
            return stock.read_foreign_config(self.directory)
        with self._reject_other_python_code():
            return read_config(self.directory)

    def read_snapshot(self, current_config: AlgorithmConfig, with_buffers: bool) -> Snapshot:
        """Read the saved state, converting it if stock RLlib, another Ray or another Python wrote it."""
        if not self.info:
            return stock.read_snapshot(self.directory, current_config)
        if not (self.origin.has_other_ray or self.origin.has_other_python):
            return read_snapshot(self.directory, self.info, with_buffers)
        with self._reject_other_python_code():
            return read_migrated_snapshot(
                self.directory, self.info, with_buffers, current_config, self.origin.has_other_ray
            )

    def read_dict_checkpoint(self) -> dict[str, Any] | None:
        """Return the dict that an override of `save_checkpoint` returned, if there is one that can be loaded.

        Raises:
            RestoreError: The dict contains code that another Python compiled.
        """
        file = self.directory / compat.DICT_CHECKPOINT_FILE
        if self.record or not file.exists():
            return None
        try:
            with self._reject_other_python_code():
                dict_checkpoint: dict[str, Any] = pickling.loads(file.read_bytes())
        except pickling.RejectedCodeError as error:
            raise RestoreError(f"{self.path}: {file.name} cannot be loaded, because {error}.") from error
        return dict_checkpoint

    def _reject_other_python_code(self) -> contextlib.AbstractContextManager[None]:
        reason = None
        if self.origin.has_other_python:
            hint = _format_upgrade_hint(self.path)
            reason = f"it contains code that Python {self.origin.python_version} compiled. {hint}"
        return pickling.reject_pickled_code(reason)


@contextlib.contextmanager
def open_checkpoint(
    path: CheckpointPath | VerifiedCheckpoint, filesystem: FileSystem | None = None, with_buffers: bool = True
) -> Iterator[OpenCheckpoint]:
    """Yield the verified checkpoint at `path`. A local copy of a remote checkpoint lasts until the block exits.

    Unless `with_buffers` is true, the files of replay buffers are neither verified nor downloaded.

    Raises:
        NoCheckpointError: There is no checkpoint at `path`.
        CorruptCheckpointError: A file is missing, truncated or modified.
    """
    stored = find_checkpoint(path, filesystem, fetch_all_files if with_buffers else _fetch_files_without_buffers)
    origin = read_origin(stored)
    info = stored.manifest.info if stored.manifest else CheckpointInfo()
    is_loadable = info or (has_loadable_pickles(stored, origin) and (stored.manifest or stored.is_algorithm_directory))
    with stored.open_local_directory(None if with_buffers else stored.list_files_without_buffers()) as directory:
        record = None if is_loadable else stored.record
        yield OpenCheckpoint(str(stored.location), directory, info, stored, origin, record)


def _fetch_files_without_buffers(checkpoint: VerifiedCheckpoint) -> None:
    checkpoint.verify(checkpoint.list_files_without_buffers(), download=True)


def read_origin(checkpoint: StoredCheckpoint) -> Origin:
    """Return the versions that wrote `checkpoint`, from its manifest or from RLlib's metadata."""
    if checkpoint.manifest and checkpoint.manifest.info:
        versions = checkpoint.manifest.info["versions"]
        return Origin(versions["ray"], versions["python"])
    if not checkpoint.location.is_directory():
        return Origin(None, None)
    with translate_parse_errors(checkpoint.location):
        return Origin(CheckpointFiles(checkpoint.location, checkpoint).read_ray_version(), None)


def has_loadable_pickles(checkpoint: StoredCheckpoint, origin: Origin) -> bool:
    """Return whether `checkpoint` has pickled RLlib state that the installed Ray can load."""
    return not origin.has_other_ray and any(checkpoint.locate_file(name).exists() for name in _PICKLED_STATE_FILES)


def _is_other_minor_version(saved: str | None, installed: str) -> bool:
    return saved is not None and saved.split(".")[:2] != installed.split(".")[:2]


def _format_upgrade_hint(path: str) -> str:
    return f"Convert it with `rllib-restore upgrade {path} NEW`"

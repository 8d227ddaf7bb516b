"""Resolves a path to a verified checkpoint: the checkpoint at that path, or the newest valid one of a run."""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rllib_restore_fix.console import log_safely
from rllib_restore_fix.errors import CorruptCheckpointError, NoCheckpointError, RestoreError
from rllib_restore_fix.formats.divergence import find_non_finite_tensors
from rllib_restore_fix.formats.layouts import (
    LEARNER_ALGORITHM,
    PIPELINES,
    POLICY_ALGORITHM,
    Layout,
    detect_layout,
    is_component_directory,
    is_single_file_directory,
    is_stock_checkpoint,
)
from rllib_restore_fix.formats.parsers.limits import UnsupportedCheckpointError
from rllib_restore_fix.formats.readers import read_record
from rllib_restore_fix.formats.records import CheckpointRecord
from rllib_restore_fix.formats.stock_files import read_stock_iteration, verify_stock_files
from rllib_restore_fix.storage.commit import is_unfinished_upload
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.rllib_paths import (
    ALGORITHM_FILE,
    CONSTRUCTOR_FILE,
    MODULES_DIRECTORY,
    POLICY_STACK_DIRECTORY,
    TF_LEARNER_DIRECTORY,
)
from rllib_restore_fix.storage.stored_checkpoint import StoredCheckpoint, has_full_state

_POLICY_FILES = re.compile(
    rf"{ALGORITHM_FILE}|{CONSTRUCTOR_FILE}|({MODULES_DIRECTORY}|{POLICY_STACK_DIRECTORY}|{TF_LEARNER_DIRECTORY})/"
    rf"|(\w*env_runner/)?({'|'.join(PIPELINES)})_connector/"
)


class VerifiedCheckpoint(StoredCheckpoint):
    """A checkpoint that passed a `Verification`. Its layout is detected, and its files are parsed, at most once."""

    @functools.cached_property
    def layout(self) -> Layout | None:
        """The detected layout, or None if the state file that identifies it is missing."""
        return detect_layout(self.location, self.list_files() if self.manifest else None)

    @functools.cached_property
    def is_algorithm_directory(self) -> bool:
        """Whether this is a directory that `Algorithm.save` of Ray 2 wrote, even if files are now missing."""
        if not is_stock_checkpoint(self.location) or any("\\" in child.name for child in self.location.list_children()):
            return False
        if self.layout is None:
            return not is_component_directory(self.location)
        return self.layout.kind in (LEARNER_ALGORITHM, POLICY_ALGORITHM)

    @functools.cached_property
    def record(self) -> CheckpointRecord:
        """The parsed contents. Parsing runs no stored code, and raises `ReaderLimitError` for a file over a limit."""
        return read_record(self, self.layout)

    @functools.cached_property
    def iteration(self) -> int | None:
        """The training iteration, if stored. Unlike `record.iteration`, it is available for files of any size."""
        if self.manifest and self.manifest.info:
            return self.manifest.info["iteration"]
        try:
            return self.record.iteration
        except UnsupportedCheckpointError:
            return read_stock_iteration(self.location)


Verification = Callable[[VerifiedCheckpoint], object]
"""Verifies the listed files that the caller needs. Any others are verified if they are read."""


def verify_all_files(checkpoint: VerifiedCheckpoint, download: bool = False) -> None:
    """Verify every file that a restore reads. The error says so if only a replay buffer is corrupt."""
    try:
        checkpoint.verify(download=download)
    except CorruptCheckpointError as error:
        try:
            checkpoint.verify(checkpoint.list_files_without_buffers())
        except RestoreError:
            raise error from None
        raise CorruptCheckpointError(
            f'{error} Only a replay buffer is affected: skip=["replay_buffer"] restores everything else.'
        ) from None


def fetch_all_files(checkpoint: VerifiedCheckpoint) -> None:
    """Like `verify_all_files`, and keep what it downloads for the restore that follows."""
    verify_all_files(checkpoint, download=True)


def verify_record_files(checkpoint: VerifiedCheckpoint) -> CheckpointRecord:
    """Verify the files that `checkpoint.record` is read from, by reading it."""
    return checkpoint.record


def verify_policy_files(checkpoint: VerifiedCheckpoint) -> None:
    """Verify the files from which a policy is built for inference."""
    verify_record_files(checkpoint)
    checkpoint.verify(list_policy_files(checkpoint), download=True)


def list_policy_files(checkpoint: VerifiedCheckpoint) -> list[str]:
    """Return the pickles of the config, the networks and the connectors. For another layout, return all files."""
    names = checkpoint.list_files()
    return [name for name in names if _POLICY_FILES.match(name)] if checkpoint.manifest else names


def is_checkpoint(directory: Location) -> bool:
    """Return whether `directory` is a committed checkpoint, valid or corrupt, of this package or of Ray 2."""
    return (
        directory.is_directory()
        and not is_unfinished_upload(directory)
        and (has_full_state(directory) or is_stock_checkpoint(directory))
    )


def parse_checkpoint_number(directory: Location) -> int | None:
    """Return N if `directory` is named `checkpoint_N`, and otherwise None."""
    match = re.fullmatch(r"checkpoint_(\d+)", directory.name)
    return int(match[1]) if match else None


def list_checkpoints(run_directory: Location) -> list[Location]:
    """Return the checkpoints directly inside `run_directory`, newest first. Numbered ones exclude all others."""
    children = _list_visible_children(run_directory)
    checkpoints = [child for child in children if is_checkpoint(child) or is_single_file_directory(child)]
    numbered = [checkpoint for checkpoint in checkpoints if parse_checkpoint_number(checkpoint) is not None]
    if numbered:
        return sorted(numbered, key=lambda checkpoint: parse_checkpoint_number(checkpoint) or 0, reverse=True)
    return sorted(checkpoints, key=lambda checkpoint: int(_read_info(checkpoint).get("iteration", -1)), reverse=True)


def open_verified(directory: Location, verify: Verification = verify_all_files) -> VerifiedCheckpoint:
    """Open and verify the checkpoint or export at `directory`.

    Raises:
        CorruptCheckpointError: A file is missing, truncated or modified.
        RestoreError: The checkpoint has a newer format, or is an export that exceeds a limit of the reader.
    """
    checkpoint = VerifiedCheckpoint(directory)
    if checkpoint.manifest:
        verify(checkpoint)
    elif checkpoint.is_algorithm_directory:
        verify_stock_files(directory)
    else:
        # Other layouts are verified by parsing them. The result is cached.
        _ = checkpoint.record
    return checkpoint


def open_newest_valid(candidates: list[Location], verify: Verification = verify_all_files) -> VerifiedCheckpoint:
    """Open the first checkpoint in `candidates` that is valid and finite. Its `corruption` names the skipped ones.

    Raises:
        CorruptCheckpointError: Every candidate is corrupt, or has non-finite weights.
        RestoreError: A candidate has a newer format or exceeds a limit. Skipping it would discard valid training.
    """
    error_messages = []
    for index, candidate in enumerate(candidates):
        try:
            checkpoint = open_verified(candidate, verify)
            _require_finite_state(checkpoint, candidates[index + 1 :])
        except CorruptCheckpointError as error:
            error_messages.append(str(error))
            continue
        notices = [f"Skipped a corrupt checkpoint. {message}" for message in error_messages]
        for notice in notices:
            log_safely(logging.WARNING, notice)
        checkpoint.corruption[:0] = notices
        return checkpoint
    raise CorruptCheckpointError(f"No checkpoint in {candidates[0].parent} is valid. {' '.join(error_messages[:3])}")


def _require_finite_state(checkpoint: VerifiedCheckpoint, older: list[Location]) -> None:
    """Raise `CorruptCheckpointError` if training had diverged when stock RLlib or format 1 wrote `checkpoint`."""
    if checkpoint.manifest and checkpoint.manifest.info and checkpoint.manifest.format > 1:
        return  # The save has checked it.
    optimizer_names, weight_names = list[str](), list[str]()
    # A restore does not depend on the reader, so a file that only the reader rejects is no obstacle.
    with contextlib.suppress(RestoreError):
        optimizer_names, weight_names = find_non_finite_tensors(checkpoint.record)
        if weight_names and not optimizer_names:
            # A weight that is NaN in the oldest checkpoint too is taken for a constant.
            oldest = VerifiedCheckpoint(older[-1]) if older else checkpoint
            weight_names = sorted(set(weight_names) - set(find_non_finite_tensors(oldest.record)[1]))
    if names := weight_names + optimizer_names:
        raise CorruptCheckpointError(f"{checkpoint.location}: {names[0]} is not finite, so training had diverged.")


def find_candidates(location: Location) -> list[Location]:
    """Return the checkpoints that a checkpoint, run, trial or experiment directory refers to, newest first.

    Raises:
        NoCheckpointError: `location` contains no checkpoint.
        RestoreError: `location` contains several runs.
    """
    if is_checkpoint(location):
        return [location]
    checkpoints = list_checkpoints(location)
    # A run directory may also contain an export. Its checkpoints take precedence.
    if not checkpoints and not is_unfinished_upload(location) and detect_layout(location):
        return [location]
    if not location.is_directory():
        problem = "is a file; specify the checkpoint's directory" if location.exists() else "does not exist"
        raise NoCheckpointError(f"{location} {problem}.")
    if checkpoints and _is_single_run(checkpoints):
        return checkpoints
    runs = checkpoints or [child for child in _list_visible_children(location) if list_checkpoints(child)]
    if not runs:
        raise NoCheckpointError(f"{location} contains no checkpoint.")
    if len(runs) > 1:
        raise RestoreError(f"{location} contains several runs. Specify one of: {', '.join(map(str, runs))}.")
    return find_candidates(runs[0])


def find_checkpoint(
    path: object, filesystem: object = None, verify: Verification = verify_all_files
) -> VerifiedCheckpoint:
    """Open and verify the checkpoint that `path` refers to. A `VerifiedCheckpoint` is returned unchanged.

    The arguments and errors are those of `read_checkpoint`.
    """
    if isinstance(path, VerifiedCheckpoint):
        return path
    location = Location.resolve(path, filesystem)
    candidates = find_candidates(location)
    if candidates != [location]:
        return open_newest_valid(candidates, verify)
    try:
        return open_verified(location, verify)
    except CorruptCheckpointError as error:
        raise CorruptCheckpointError(f"{error}{_describe_valid_sibling(location)}") from None


def read_checkpoint(path: object, filesystem: object = None) -> CheckpointRecord:
    """Read a checkpoint or an export of any Ray version, without running the code stored in it.

    Args:
        path: A path, a URI or a Ray `Checkpoint`. For a run directory, the newest valid checkpoint is read.
        filesystem: The pyarrow or fsspec filesystem of `path`. By default it is inferred from `path`.

    Returns:
        The weights, optimizer state, filters, counters and spaces, and the plain-data part of the config. A piece
        that is absent or has an unknown structure is logged, and is listed in `unreadable`.

    Raises:
        NoCheckpointError: There is no checkpoint at `path`.
        CorruptCheckpointError: A file is missing, truncated or modified.
        RestoreError: `path` contains several runs, or a file exceeds a limit or has an unsupported format.
    """
    record = find_checkpoint(path, filesystem, verify_record_files).record
    if record.unreadable:
        pieces = "; ".join(f"{piece} ({reason})" for piece, reason in record.unreadable.items())
        log_safely(logging.WARNING, f"Read {record.path} without: {pieces}.")
    return record


def read_weights(path: object, filesystem: object = None) -> dict[str, dict[str, np.ndarray]]:
    """Read the weights in a checkpoint or an export of any Ray version, without running the code stored in it.

    Args:
        path: A path, a URI or a Ray `Checkpoint`. For a run directory, the newest valid checkpoint is read.
        filesystem: The pyarrow or fsspec filesystem of `path`. By default it is inferred from `path`.

    Returns:
        `{policy_id: {weight_name: array}}`.

    Raises:
        NoCheckpointError: There is no checkpoint at `path`.
        CorruptCheckpointError: A file is missing, truncated or modified.
        RestoreError: `path` contains several runs, or a file exceeds a limit or has an unsupported format.
    """
    return {policy_id: policy.weights for policy_id, policy in read_checkpoint(path, filesystem).policies.items()}


def _describe_valid_sibling(corrupt_directory: Location) -> str:
    if parse_checkpoint_number(corrupt_directory) is not None:
        for sibling in list_checkpoints(corrupt_directory.parent):
            with contextlib.suppress(RestoreError):
                open_verified(sibling)
                return f" {sibling.name} passes verification."
    return ""


def _list_visible_children(directory: Location) -> list[Location]:
    # The staging directory of a save in progress is hidden.
    return [child for child in directory.list_children() if not child.name.startswith(".")]


def _read_info(directory: Location) -> Mapping[str, Any]:
    with contextlib.suppress(CorruptCheckpointError):
        if manifest := StoredCheckpoint(directory).manifest:
            return manifest.info
    return {}


def _is_single_run(checkpoints: list[Location]) -> bool:
    if len(checkpoints) == 1 or parse_checkpoint_number(checkpoints[0]) is not None:
        return True
    run_ids = {_read_info(checkpoint).get("run_id") for checkpoint in checkpoints}
    return len(run_ids) == 1 and None not in run_ids

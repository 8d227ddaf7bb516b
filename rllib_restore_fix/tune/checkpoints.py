"""Synchronizes the checkpoints that Tune tracks for a trial with those in storage."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, cast

from rllib_restore_fix import compat
from rllib_restore_fix.checkpointing.snapshot import RUN_SIDECAR
from rllib_restore_fix.errors import CorruptCheckpointError
from rllib_restore_fix.formats.discovery import (
    fetch_all_files,
    is_checkpoint,
    open_newest_valid,
    parse_checkpoint_number,
)
from rllib_restore_fix.formats.stock_files import read_stock_iteration
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.storage.commit import commit_checkpoint, copy_file
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.reuse import link_or_copy
from rllib_restore_fix.storage.stored_checkpoint import StoredCheckpoint
from rllib_restore_fix.tune.internals.trials import (
    get_registered_checkpoints,
    get_trial_directory,
    get_trial_storage,
    set_registered_checkpoints,
)
from rllib_restore_fix.tune.result_log import read_rows

if TYPE_CHECKING:
    from ray.train._internal.session import _TrainingResult
    from ray.tune import Checkpoint
    from ray.tune.experiment import Trial


def get_checkpoint_directory(trial: Trial, index: int) -> Location:
    """Return the directory of the trial's checkpoint number `index`."""
    return get_trial_directory(trial) / f"checkpoint_{index:06d}"


def register_stored_checkpoints(trial: Trial) -> bool:
    """Make Tune track the trial's stored checkpoints, up to the newest valid one.

    Returns:
        Whether a newer, corrupt checkpoint was skipped. Such a checkpoint is neither overwritten nor deleted.

    Raises:
        CorruptCheckpointError: The trial has checkpoints, but none is valid.
    """
    directories = _list_numbered_directories(get_trial_directory(trial))
    candidates = [directory for directory in directories if is_checkpoint(directory)]
    last_index = _get_last_index(trial, directories)
    if not candidates:
        set_registered_checkpoints(trial, [], last_index)
        return False
    try:
        newest = open_newest_valid(candidates[::-1]).location
    except CorruptCheckpointError as error:
        raise CorruptCheckpointError(
            f"{error} To start trial {trial} from zero, move them out of its directory."
        ) from None
    registered_metrics = {_split_path(result): result.metrics for result in get_registered_checkpoints(trial)}
    results = []
    for directory in candidates[: candidates.index(newest) + 1]:
        metrics = registered_metrics.get((directory.parent.name, directory.name))
        if not metrics:
            try:
                metrics = read_checkpoint_metrics(directory) | {"config": trial.config}
            except Exception:
                if directory == newest:
                    raise
                continue  # Older checkpoints were not verified, and the resume does not need them.
        results.append(compat.make_training_result(directory.filesystem, directory.path, metrics))
    set_registered_checkpoints(trial, results, last_index)
    return newest != candidates[-1]


def read_checkpoint_metrics(directory: Location) -> dict[str, Any]:
    """Return the result of the checkpoint's iteration. For a stock checkpoint, it comes from the trial's log."""
    checkpoint = StoredCheckpoint(directory)
    if checkpoint.manifest and checkpoint.manifest.info:
        run_state, _ = checkpoint.read_sidecar(RUN_SIDECAR, CODEC)
        return dict(run_state["last_result"], training_iteration=checkpoint.manifest.info["iteration"])
    iteration = read_stock_iteration(directory) or 0
    rows = [row for row in read_rows(directory.parent) if row["training_iteration"] == iteration]
    return rows[-1] if rows else {"training_iteration": iteration}


def get_exploited_checkpoint(trial: Trial) -> _TrainingResult | None:
    """Return the checkpoint in another trial's directory from which PBT has told `trial` to continue, if any."""
    registered = get_registered_checkpoints(trial)
    if registered and _split_path(registered[-1])[0] != trial.relative_logdir:
        return registered[-1]
    return None


def copy_exploited_checkpoint(trial: Trial, exploited: _TrainingResult) -> None:
    """Copy `exploited` into the directory of `trial`, and register the copy instead.

    The source trial may delete the original at any time, and a restore searches only a trial's own directory.
    If the original is already missing or corrupt, the source trial's newest valid checkpoint is copied.
    """
    source_trial_name, checkpoint_name = _split_path(exploited)
    source_trial_directory = get_trial_directory(trial).parent / source_trial_name
    directories = [source_trial_directory / checkpoint_name, *_list_numbered_directories(source_trial_directory)[::-1]]
    candidates = [directory for directory in directories if is_checkpoint(directory)]
    if not candidates:
        return
    source = open_newest_valid(candidates, fetch_all_files)
    # The next number may belong to a save that the trial's previous actor is still writing.
    index = _get_last_index(trial, _list_numbered_directories(get_trial_directory(trial))) + 2
    target = get_checkpoint_directory(trial, index)
    with commit_checkpoint(target, replaces_checkpoint=False) as staged:
        for name in source.list_files():
            _link_or_download_file(source.fetch_file(name), staged.locate_file(name))
        if source.manifest:
            staged.info = source.manifest.info
            staged.owned_files = {name for name, entry in source.manifest.files.items() if not entry.extra}
    results = [result for result in get_registered_checkpoints(trial)[:-1] if result is not exploited]
    metrics = exploited.metrics if source.location.name == checkpoint_name else read_checkpoint_metrics(target)
    results.append(compat.make_training_result(target.filesystem, target.path, metrics))
    set_registered_checkpoints(trial, results, index)


def _split_path(result: _TrainingResult) -> tuple[str, str]:
    """Return the names of a checkpoint's trial directory and of its own, which survive a move of the experiment."""
    trial_name, checkpoint_name = cast("Checkpoint", result.checkpoint).path.split("/")[-2:]
    return trial_name, checkpoint_name


def _list_numbered_directories(trial_directory: Location) -> list[Location]:
    """Return the `checkpoint_N` entries, oldest first."""
    numbered = [child for child in trial_directory.list_children() if parse_checkpoint_number(child) is not None]
    return sorted(numbered, key=lambda child: parse_checkpoint_number(child) or 0)


def _get_last_index(trial: Trial, directories: list[Location]) -> int:
    stored_indices = (parse_checkpoint_number(directory) or 0 for directory in directories)
    return max(compat.get_last_checkpoint_index(get_trial_storage(trial)), -1, *stored_indices)


def _link_or_download_file(source: Location, target: Location) -> None:
    os.makedirs(target.parent.path, exist_ok=True)
    if source.is_local:
        link_or_copy(source.path, target.path)
    else:
        copy_file(source, target)

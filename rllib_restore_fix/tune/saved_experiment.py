"""Reads the trials of an experiment from its journal, or else from the files of stock Tune."""

from __future__ import annotations

import fnmatch
import json
import logging
import pickle
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rllib_restore_fix.checkpointing.open import open_checkpoint
from rllib_restore_fix.compat.config_state import build_config_from_state
from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.errors import CorruptCheckpointError, describe_error
from rllib_restore_fix.formats.discovery import list_checkpoints
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.tune.internals.searchers import UnlistedTrial
from rllib_restore_fix.tune.internals.trials import SNAPSHOT_PATTERN, deserialize_trial, parse_snapshot_trials
from rllib_restore_fix.tune.journal import ExperimentEntry, Journal, TrialEntry
from rllib_restore_fix.tune.record_log import read_records
from rllib_restore_fix.tune.recorder import normalize_status
from rllib_restore_fix.tune.result_log import read_rows

if TYPE_CHECKING:
    from ray.tune.experiment import Trial

logger = logging.getLogger("rllib_restore_fix")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d")
_TRIAL_ID = re.compile(r"_([0-9a-f]{5}_\d{5}|[0-9a-f]{8})_")


@dataclass
class SavedExperiment:
    """The stored state of an experiment."""

    experiment_entry: ExperimentEntry = field(default_factory=ExperimentEntry)
    trials: list[Trial] = field(default_factory=list)
    trial_entries: dict[str, TrialEntry] = field(default_factory=dict)
    """By trial id. Empty if the experiment has no journal."""
    scheduler_records: list[Any] = field(default_factory=list)
    """The records of `experiment_entry.scheduler_log`."""
    unlisted_trials: list[UnlistedTrial] = field(default_factory=list)


def read_experiment(directory: Location) -> SavedExperiment:
    """Read the experiment in `directory`. A corrupt journal or snapshot is skipped with a warning."""
    snapshots = _list_valid_snapshots(directory)
    try:
        journal = Journal(directory)
        if experiment_entry := journal.read_experiment():
            entries = {trial_id: journal.read_trial(trial_id) for trial_id in experiment_entry.trial_ids}
            trials = [_create_trial(entry) for entry in entries.values()]
            return SavedExperiment(experiment_entry, trials, entries, _read_scheduler_log(journal, experiment_entry))
    except CorruptCheckpointError as error:
        logger.warning("%s Using Tune's own snapshot instead.", sanitize_text(str(error)))
    saved = SavedExperiment()
    for snapshot in snapshots:
        try:
            saved.trials = parse_snapshot_trials(snapshot.read_bytes())
        except Exception as error:
            logger.warning("Skipped the snapshot %s", sanitize_text(f"{snapshot}: {describe_error(error)}"))
            continue
        saved.experiment_entry.searcher_files = _read_session_files(directory, snapshot)
        break
    saved.unlisted_trials = _find_unlisted_trials(directory, saved.trials)
    return saved


def _read_scheduler_log(journal: Journal, entry: ExperimentEntry) -> list[Any]:
    """Return the scheduler's records. If they are corrupt, drop its state from `entry`, so that it is rebuilt."""
    try:
        return read_records(journal, entry.scheduler_log)
    except CorruptCheckpointError as error:
        logger.warning("%s Rebuilding the scheduler from the trials' results.", sanitize_text(str(error)))
        entry.scheduler_state = None
        return []


def _create_trial(entry: TrialEntry) -> Trial:
    trial = deserialize_trial(entry.state)
    trial.set_status(normalize_status(entry.status))
    return trial


def _list_valid_snapshots(directory: Location) -> list[Location]:
    """Return the snapshots that are valid JSON, newest first."""
    snapshots = []
    for file in directory.list_children()[::-1]:
        if fnmatch.fnmatch(file.name, SNAPSHOT_PATTERN):
            try:
                json.loads(file.read_bytes())
                snapshots.append(file)
            except ValueError:
                logger.warning("Skipped the snapshot %s, which is empty or truncated.", sanitize_text(str(file)))
    return snapshots


def _read_session_files(directory: Location, snapshot: Location) -> dict[str, bytes]:
    """Return the searcher and callback state files that Tune wrote in the same session as `snapshot`."""
    timestamp = _TIMESTAMP.findall(snapshot.name)[0]
    return {
        file.name: file.read_bytes()
        for file in directory.list_children()
        if timestamp in file.name and file != snapshot and not file.is_directory()
    }


def _find_unlisted_trials(directory: Location, listed_trials: list[Trial]) -> list[UnlistedTrial]:
    listed_names = {trial.relative_logdir or "" for trial in listed_trials}
    start_time = min(filter(None, map(_parse_creation_time, listed_names)), default="")
    unlisted = []
    for child in directory.list_children():
        creation_time = _parse_creation_time(child.name)
        # An earlier experiment may have had the same name, and `restart_errored` abandons a failed trial's directory.
        is_from_earlier_experiment = creation_time is not None and creation_time < start_time
        is_abandoned = bool(listed_trials) and (child / "error.txt").exists()
        if child.name in listed_names or is_from_earlier_experiment or is_abandoned:
            continue
        if list_checkpoints(child):
            unlisted.append(UnlistedTrial(child.name, _read_trial_id(child), _read_trial_config(child)))
    return unlisted


def _parse_creation_time(directory_name: str) -> str | None:
    timestamps = _TIMESTAMP.findall(directory_name)
    return timestamps[-1] if timestamps else None


def _read_trial_id(directory: Location) -> str:
    if rows := read_rows(directory):
        return str(rows[0]["trial_id"])
    match = _TRIAL_ID.search(directory.name)
    return match[1] if match else directory.name


def _read_trial_config(directory: Location) -> dict[str, Any]:
    try:
        return dict(pickle.loads((directory / "params.pkl").read_bytes()))
    except (OSError, EOFError, pickle.UnpicklingError):
        with open_checkpoint(directory, with_buffers=False) as checkpoint:
            return dict(build_config_from_state(checkpoint.read_config().state).to_dict())

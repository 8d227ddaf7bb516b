"""A durable record of an experiment. Tune's own snapshot lags behind the checkpoints, and a kill can truncate it."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rllib_restore_fix.errors import CorruptCheckpointError, RestoreError, describe_error
from rllib_restore_fix.serialization.nested import KeyPath
from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.state.common.rng import RngState
from rllib_restore_fix.storage.commit import write_atomically
from rllib_restore_fix.storage.location import Location

JOURNAL_DIRECTORY = "full_state_journal"
JOURNAL_VERSION = 2
_EXPERIMENT_FILE, _PARAM_SPACE_FILE, _TRIAL_FILE = "experiment.pkl", "param_space.pkl", "trial_{trial_id}.pkl"
_SEGMENT_PREFIX = "segment_"

# The stored key of each attribute. Attributes may be renamed; the keys are part of the format.
_TRIAL_KEYS = {
    "state": "state",
    "status": "status",
    "final_iteration": "ended_at",
    "ended_by_stop_condition": "ended_by_limit",
    # Since version 2.
    "kept_iterations": "kept_iterations",
}
_EXPERIMENT_KEYS = {
    "trial_ids": "trial_ids",
    "searcher_files": "searcher",
    "scheduler_state": "progress",
    "config_updates": "overrides",
    # Since version 2.
    "active_trial_ids": "active_trial_ids",
    "scheduler_log": "scheduler_log",
    "rng_state": "rng_state",
}

ConfigUpdate = list[tuple[KeyPath, Any]] | Mapping[str, Any] | Callable[[Any], Any]
"""A list of changed `param_space` values by key path, or else the `overrides` argument of a restore."""
LogPosition = tuple[str, int, list[bytes]]
"""The id of a `RecordLog`, the number of its segment files, and the pickled records that follow them."""


@dataclass
class TrialEntry:
    """The journal's entry for one trial."""

    state: tuple[str, str]
    """The result of `serialize_trial`."""
    status: str
    final_iteration: int | None = None
    """The iteration whose result ended the trial."""
    ended_by_stop_condition: bool = False
    """Whether `RunConfig.stop` ended the trial, rather than a scheduler or the trainable."""
    kept_iterations: list[int] | None = None
    """The iterations whose checkpoints the default retention never deletes, or None until it applies to the trial."""


@dataclass
class ExperimentEntry:
    """The journal's entry for the state that all trials share."""

    trial_ids: list[str] = field(default_factory=list)
    searcher_files: dict[str, bytes] = field(default_factory=dict)
    scheduler_state: bytes | None = None
    config_updates: list[ConfigUpdate] = field(default_factory=list)
    """The updates of all restores so far, in order, for trials that are generated later."""
    active_trial_ids: list[str] | None = None
    """The trials that had been added to the scheduler and had not ended when `scheduler_state` was captured."""
    scheduler_log: LogPosition | None = None
    """The part of the scheduler's state that grows with each result."""
    rng_state: RngState | None = None
    """The driver's global generators, from which most searchers and PBT draw."""


class Journal:
    """The entries of one experiment. Each is replaced atomically, and trials are written before they are listed.

    The read methods raise `CorruptCheckpointError` for an entry that cannot be loaded, and `RestoreError` for one
    of a newer format version.
    """

    def __init__(self, experiment_directory: Location) -> None:
        self.directory = experiment_directory / JOURNAL_DIRECTORY

    def exists(self) -> bool:
        """Return whether the experiment's entry has been written."""
        return (self.directory / _EXPERIMENT_FILE).exists()

    def delete_experiment_entry(self) -> None:
        """Discard an earlier experiment of the same name. Its trials' entries remain, but nothing refers to them."""
        (self.directory / _EXPERIMENT_FILE).delete()

    def write_experiment(self, entry: ExperimentEntry) -> None:
        """Replace the experiment's entry."""
        self._write_file(_EXPERIMENT_FILE, {key: getattr(entry, name) for name, key in _EXPERIMENT_KEYS.items()})

    def read_experiment(self) -> ExperimentEntry | None:
        """Return the experiment's entry, or None if there is none."""
        stored = self._read_file(_EXPERIMENT_FILE)
        if stored is None:
            return None
        return ExperimentEntry(**{name: stored[key] for name, key in _EXPERIMENT_KEYS.items() if key in stored})

    def write_trial(self, trial_id: str, entry: TrialEntry) -> None:
        """Replace the entry of the trial `trial_id`."""
        stored = {key: getattr(entry, name) for name, key in _TRIAL_KEYS.items()}
        self._write_file(_TRIAL_FILE.format(trial_id=trial_id), stored)

    def read_trial(self, trial_id: str) -> TrialEntry:
        """Return the entry of the trial `trial_id`, which must exist."""
        stored = self._read_required_file(_TRIAL_FILE.format(trial_id=trial_id))
        return TrialEntry(**{name: stored[key] for name, key in _TRIAL_KEYS.items() if key in stored})

    def write_segment(self, log_id: str, index: int, records: list[bytes]) -> None:
        """Write the segment number `index` of the log `log_id`."""
        self._write_file(_get_segment_name(log_id, index), {"records": records, "crc32": _compute_checksum(records)})

    def read_segment(self, log_id: str, index: int) -> list[bytes]:
        """Return the records of a segment, which must exist."""
        name = _get_segment_name(log_id, index)
        stored = self._read_required_file(name)
        records: list[bytes] = stored.get("records", [])
        if _compute_checksum(records) != stored.get("crc32"):
            raise CorruptCheckpointError(f"{self.directory / name} does not match its checksum.")
        return records

    def delete_other_segments(self, log_id: str) -> None:
        """Delete the segments of every log except `log_id`."""
        for file in self.directory.list_children():
            if file.name.startswith(_SEGMENT_PREFIX) and not file.name.startswith(_SEGMENT_PREFIX + log_id):
                file.delete()

    def write_param_space(self, param_space: dict[str, Any] | None) -> None:
        """Replace the stored `param_space`."""
        self._write_file(_PARAM_SPACE_FILE, param_space)

    def read_param_space(self) -> dict[str, Any] | None:
        """Return the stored `param_space`, or None if there is none."""
        return self._read_file(_PARAM_SPACE_FILE)

    def _write_file(self, name: str, content: dict[str, Any] | None) -> None:
        write_atomically(self.directory / name, pickling.dumps((JOURNAL_VERSION, content)))

    def _read_required_file(self, name: str) -> dict[str, Any]:
        stored = self._read_file(name)
        if stored is None:
            raise CorruptCheckpointError(f"{self.directory / name} is missing.")
        return stored

    def _read_file(self, name: str) -> dict[str, Any] | None:
        file = self.directory / name
        if not file.exists():
            return None
        try:
            version, content = pickling.loads(file.read_bytes())
        except Exception as error:
            raise CorruptCheckpointError(f"{file} cannot be loaded: {describe_error(error)}.") from error
        if version > JOURNAL_VERSION:
            raise RestoreError(
                f"{file} has format version {version} and was written by a newer release; this one reads up to "
                f"version {JOURNAL_VERSION}. Upgrade rllib_restore_fix."
            )
        return content


def _get_segment_name(log_id: str, index: int) -> str:
    return f"{_SEGMENT_PREFIX}{log_id}_{index:06d}.pkl"


def _compute_checksum(records: list[bytes]) -> int:
    return zlib.crc32(b"".join(records))

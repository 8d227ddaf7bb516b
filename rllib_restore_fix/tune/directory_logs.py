"""`result.json`, `progress.csv` and TensorBoard events in one directory, with each iteration once across restores."""

from __future__ import annotations

import contextlib
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ray.tune.logger import TBXLoggerCallback

from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.storage.commit import copy_file, write_atomically
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.tune.internals.trials import close_tensorboard_writer
from rllib_restore_fix.tune.result_log import (
    PROGRESS_FILE,
    RESULT_FILE,
    ResultLog,
    convert_to_row,
    read_rows,
    redact_flat_value,
)
from rllib_restore_fix.tune.tensorboard_log import is_trial_event_file, truncate_events

if TYPE_CHECKING:
    from ray.tune.experiment import Trial

logger = logging.getLogger("rllib_restore_fix")
UPLOAD_PERIOD_S = 10


@contextlib.contextmanager
def warn_on_failure(action: str, owner: str) -> Iterator[None]:
    """Log an exception instead of raising it, which would end training before the pending checkpoint is saved."""
    try:
        yield
    except Exception as error:
        logger.warning("%s", sanitize_text(f"Failed to {action} of {owner}: {describe_error(error)}"))


def is_log_file(file: Location) -> bool:
    """Return whether `file` is one of those that `DirectoryLogs` writes."""
    return file.name in (RESULT_FILE, PROGRESS_FILE) or is_trial_event_file(file)


def _get_step(row: dict[str, Any]) -> int:
    """Return the step at which Tune's TensorBoard logger writes `row`."""
    return int(row.get("timesteps_total") or row["training_iteration"])


class _TensorBoardTrial:
    """The part of `Trial` that Tune's TensorBoard logger uses, with another directory and without secrets."""

    def __init__(self, get_params: Callable[[], Mapping[str, object]], local_path: str) -> None:
        self._get_params = get_params
        self.local_path = local_path

    @property
    def evaluated_params(self) -> dict[str, object]:
        return {key: redact_flat_value(str(key), value) for key, value in self._get_params().items()}

    def init_local_path(self) -> None:
        Path(self.local_path).mkdir(parents=True, exist_ok=True)


class DirectoryLogs:
    """The three logs, written directly to local storage, or to a local mirror of remote storage.

    Args:
        directory: The directory of the trial or the run.
        owner: Names that trial or run in warnings.
        get_params: Returns the searched settings, for TensorBoard.
        confirm_lock: Called before each upload. It raises if another process has taken over `directory`.
    """

    def __init__(
        self,
        directory: Location,
        owner: str,
        get_params: Callable[[], Mapping[str, object]] = dict,
        confirm_lock: Callable[[], None] = lambda: None,
    ) -> None:
        self._storage_directory, self._owner, self._confirm_lock = directory, owner, confirm_lock
        self._mirror = None if self._storage_directory.is_local else tempfile.TemporaryDirectory()
        self._local_directory = Location.resolve(self._mirror.name) if self._mirror else self._storage_directory
        self._results = ResultLog(Path(self._local_directory.path))
        self._tensorboard = TBXLoggerCallback()
        self._tensorboard_trial = cast("Trial", _TensorBoardTrial(get_params, self._local_directory.path))
        self._last_iteration = 0
        self._last_upload_time = 0.0
        self._pending_results: list[dict[str, Any]] = []
        # The remote files that were downloaded to the mirror or uploaded from it. No others may be deleted.
        self._mirrored_names: set[str] = set()

        self._tensorboard_trial.init_local_path()
        if self._mirror:
            for file in filter(is_log_file, self._storage_directory.list_children()):
                copy_file(file, self._local_directory / file.name)
                self._mirrored_names.add(file.name)

    def truncate_after(self, checkpoint_result: dict[str, Any]) -> None:
        """Drop the rows after `checkpoint_result`, and append that result if it was never logged."""
        self._pending_results = []  # Their events are written from the rows below.
        self._last_iteration = checkpoint_result.get("training_iteration", 0)
        rows = [row for row in read_rows(self._local_directory) if row["training_iteration"] <= self._last_iteration]
        if self._last_iteration and (not rows or rows[-1]["training_iteration"] < self._last_iteration):
            rows.append(convert_to_row(checkpoint_result))
        self._results.replace_rows(rows)
        close_tensorboard_writer(self._tensorboard, self._tensorboard_trial)
        # The events of the last row may be incomplete, so they are dropped and written again.
        last_step = truncate_events(Path(self._local_directory.path), _get_step(rows[-1]) if rows else 0)
        for row in rows:
            if _get_step(row) > last_step:
                self._write_events(row)

    def resume_from(self, checkpoint_result: dict[str, Any]) -> None:
        """Truncate the logs after `checkpoint_result`, unless they are known to end there."""
        if not self._last_iteration or checkpoint_result.get("training_iteration", 0) != self._last_iteration:
            self.truncate_after(checkpoint_result)

    def append_result(self, result: dict[str, Any]) -> None:
        """Append `result` to each log, except that its events are left to `write_pending_events`."""
        with warn_on_failure(f"write {RESULT_FILE} and {PROGRESS_FILE}", self._owner):
            self._results.append_row(convert_to_row(result))
        self._pending_results.append(result)
        self._last_iteration = result["training_iteration"]

    def write_pending_events(self) -> None:
        """Write the TensorBoard events of the appended results. If a kill prevents that, the resume writes them."""
        while self._pending_results:
            self._write_events(self._pending_results.pop(0))

    def _write_events(self, result: dict[str, Any]) -> None:
        with warn_on_failure("write the TensorBoard events", self._owner):
            self._tensorboard.log_trial_result(0, self._tensorboard_trial, result)

    def upload_files(self, only_if_overdue: bool = False) -> None:
        """Upload the mirror, if any. With `only_if_overdue`, at most once in `UPLOAD_PERIOD_S` seconds."""
        if not self._mirror or (only_if_overdue and time.monotonic() < self._last_upload_time + UPLOAD_PERIOD_S):
            return
        self._confirm_lock()
        names = {file.name for file in self._local_directory.list_children()}
        self._mirrored_names |= names
        # The other files can be rebuilt from the results, so those are first.
        for name in sorted(names, key=lambda name: name != RESULT_FILE):
            write_atomically(self._storage_directory / name, (self._local_directory / name).read_bytes())
        # These are the event files that have been merged.
        for name in self._mirrored_names - names:
            (self._storage_directory / name).delete()
        self._mirrored_names = names
        self._last_upload_time = time.monotonic()

    def close(self) -> None:
        """Write the hyperparameter summary, upload the logs and remove the mirror."""
        self.write_pending_events()
        with warn_on_failure("close the TensorBoard event file", self._owner):
            self._tensorboard.log_trial_end(self._tensorboard_trial)
        self.upload_files()
        if self._mirror:
            self._mirror.cleanup()

"""Replaces Tune's JSON, CSV and TensorBoard loggers, which lose and duplicate rows across a restore.

Tune pickles the logger callbacks into `tuner.pkl`, so their names and this module's path must not change.
"""

from __future__ import annotations

import contextlib
import json
import logging
from typing import TYPE_CHECKING, Any, cast

from ray import cloudpickle
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback, LoggerCallback, TBXLoggerCallback
from ray.tune.utils.util import SafeFallbackEncoder

from rllib_restore_fix.redaction import redact
from rllib_restore_fix.storage.commit import write_atomically
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.tune.directory_logs import DirectoryLogs, is_log_file, warn_on_failure
from rllib_restore_fix.tune.internals.trials import (
    get_checkpoint_result,
    get_trial_directory,
    is_save_due,
)

if TYPE_CHECKING:
    from ray.tune import Callback
    from ray.tune.experiment import Trial

logger = logging.getLogger("rllib_restore_fix")
_PARAMS_JSON_FILE, _PARAMS_PICKLE_FILE = "params.json", "params.pkl"


def _warn_on_failure(action: str, trial: Trial) -> contextlib.AbstractContextManager[None]:
    return warn_on_failure(action, f"trial {trial}")


def _open_trial_logs(trial: Trial) -> DirectoryLogs:
    """Also move the logs that stock Tune has staged into storage, or it would keep uploading them over the new ones."""
    directory, staging_directory = get_trial_directory(trial), Location.resolve(cast(str, trial.local_path))
    if staging_directory != directory:
        for file in staging_directory.list_children():
            if file.name in (_PARAMS_JSON_FILE, _PARAMS_PICKLE_FILE) or is_log_file(file):
                write_atomically(directory / file.name, file.read_bytes())
                file.delete()
    return DirectoryLogs(directory, f"trial {trial}", lambda: trial.evaluated_params)


def finalize_logs(trial: Trial) -> None:
    """Make the logs end at the latest checkpoint of a trial that is terminated without being started again."""
    with _warn_on_failure("finalize the logs", trial):
        logs = _open_trial_logs(trial)
        logs.truncate_after(get_checkpoint_result(trial))
        logs.close()


def _write_params(trial: Trial) -> None:
    directory = get_trial_directory(trial)
    # A restore may need the real values from the pickle. Neither Tune nor this package reads the JSON file.
    write_atomically(directory / _PARAMS_PICKLE_FILE, cloudpickle.dumps(trial.config))
    params = json.loads(json.dumps(trial.config, sort_keys=True, cls=SafeFallbackEncoder))
    write_atomically(directory / _PARAMS_JSON_FILE, json.dumps(redact(params), indent=2).encode())


class DurableLogs(JsonLoggerCallback):
    """Writes the files of all three stock loggers. A failure is logged as a warning, and training continues."""

    def __init__(self) -> None:
        self._logs: dict[str, DirectoryLogs] = {}

    def __reduce__(self) -> tuple[type[DurableLogs], tuple[()]]:
        return type(self), ()

    def log_trial_start(self, trial: Trial) -> None:
        """Make the logs end at the checkpoint that the trial starts from, and write its config."""
        with _warn_on_failure("open the logs", trial):
            if trial.trial_id not in self._logs:
                self._logs[trial.trial_id] = _open_trial_logs(trial)
            self._logs[trial.trial_id].resume_from(get_checkpoint_result(trial))
        with _warn_on_failure(f"write {_PARAMS_PICKLE_FILE} and {_PARAMS_JSON_FILE}", trial):
            _write_params(trial)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        """Append `result`, and upload the logs before its checkpoint is saved."""
        if trial.trial_id not in self._logs:
            self.log_trial_start(trial)  # The previous attempt failed.
        if logs := self._logs.get(trial.trial_id):
            logs.append_result({key: value for key, value in result.items() if key != "should_checkpoint"})
            with _warn_on_failure("upload the logs", trial):
                logs.upload_files(only_if_overdue=not (is_save_due(trial, result) or result.get("done")))

    def on_step_end(self, iteration: int, trials: list[Trial], **info: object) -> None:
        """Write the TensorBoard events, the slowest of the logs, now that no trial is waiting for that."""
        for logs in self._logs.values():
            logs.write_pending_events()

    def log_trial_save(self, trial: Trial) -> None:
        """Upload the logs after a save that `log_trial_result` did not anticipate, such as a scheduler's."""
        if trial.trial_id in self._logs and not trial.should_checkpoint():
            with _warn_on_failure("upload the logs", trial):
                self._logs[trial.trial_id].upload_files()

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        """Close the trial's logs, if they are open."""
        if logs := self._logs.pop(trial.trial_id, None):
            with _warn_on_failure("close the logs", trial):
                logs.close()

    def on_experiment_end(self, trials: list[Trial], **info: object) -> None:
        """Close the logs of unfinished trials."""
        for trial in trials:
            self.log_trial_end(trial)


class _NoOpLogger(LoggerCallback):
    """Tune adds each of its default loggers unless the callbacks contain an instance of that logger's class."""

    def __init__(self) -> None:
        pass

    def log_trial_start(self, trial: Trial) -> None:
        pass

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        pass

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        pass


class NoCsvLogger(_NoOpLogger, CSVLoggerCallback):
    """Disables Tune's CSV logger."""


class NoTensorBoardLogger(_NoOpLogger, TBXLoggerCallback):
    """Disables Tune's TensorBoard logger."""


_REPLACEMENTS: dict[type[Callback], type[Callback]] = {
    JsonLoggerCallback: DurableLogs,
    CSVLoggerCallback: NoCsvLogger,
    TBXLoggerCallback: NoTensorBoardLogger,
}


def replace_stock_loggers(callbacks: list[Callback]) -> list[Callback]:
    """Return `callbacks` with this module's loggers, or unchanged if one is a user's subclass of a stock logger.

    A stock logger is replaced at its index, because Tune stores the state of callbacks by index.
    """
    supported_classes = {*_REPLACEMENTS, *_REPLACEMENTS.values()}
    for callback in callbacks:
        if isinstance(callback, tuple(_REPLACEMENTS)) and type(callback) not in supported_classes:
            name = type(callback).__name__
            logger.warning("%s writes Tune's log files, so they can lose or repeat rows across a restore.", name)
            return callbacks
    callbacks = [
        _REPLACEMENTS[type(callback)]() if type(callback) in _REPLACEMENTS else callback for callback in callbacks
    ]
    missing = [cls for cls in _REPLACEMENTS.values() if not any(isinstance(callback, cls) for callback in callbacks)]
    return callbacks + [cls() for cls in missing]

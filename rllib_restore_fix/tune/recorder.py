"""Updates the journal while an experiment runs, always before the checkpoints that depend on it."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from rllib_restore_fix.state.common.rng import capture_rng_state
from rllib_restore_fix.tune.internals.schedulers import SchedulerCapturer
from rllib_restore_fix.tune.internals.searchers import capture_searcher_state
from rllib_restore_fix.tune.internals.session import Session
from rllib_restore_fix.tune.internals.trials import serialize_trial
from rllib_restore_fix.tune.journal import ConfigUpdate, ExperimentEntry, Journal, TrialEntry
from rllib_restore_fix.tune.record_log import RecordLog

if TYPE_CHECKING:
    from ray.tune import Stopper

_FINAL_STATUSES = (Trial.TERMINATED, Trial.ERROR)
# A restore reads the metrics of the other checkpoints from their files.
_MAX_RECORDED_CHECKPOINTS = 5


def meets_stop_criteria(trial: Trial, result: dict[str, Any]) -> bool:
    """Return whether `result` reaches one of the limits in the trial's `stopping_criterion`."""
    metrics = flatten_dict(result)
    return any(key in metrics and metrics[key] >= limit for key, limit in trial.stopping_criterion.items())


def is_ended_by_stop_condition(
    trial: Trial, result: dict[str, Any], stopper: Stopper | None, has_scheduler: bool
) -> bool:
    """Return whether `RunConfig.stop`, rather than a scheduler or the trainable, made `result` the trial's last."""
    # The stopper is copied because it may count the results that it is called with.
    is_ended_by_stopper = stopper and (not has_scheduler or copy.deepcopy(stopper)(trial.trial_id, result))
    return meets_stop_criteria(trial, result) or bool(is_ended_by_stopper)


class Recorder:
    """Writes the changes of a session to its journal.

    Attributes:
        entries: The latest entry of each trial, by trial id.
        config_updates: The updates of all restores so far.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.journal = Journal(session.directory)
        self.entries: dict[str, TrialEntry] = {}
        self.config_updates: list[ConfigUpdate] = []
        self._recorded_configs: dict[str, dict[str, Any]] = {}
        self._scheduler_log = RecordLog(self.journal)
        self._scheduler_capturer = SchedulerCapturer(session, self._scheduler_log.append_records)
        self._has_written_experiment = False
        self._lost_trial_ids: set[str] = set()

    def record_result(self, trial: Trial, result: dict[str, Any]) -> None:
        """Record the effects of `result`. Call it before Tune requests the result's checkpoint."""
        session, entry = self._session, self.entries[trial.trial_id]
        if result.get("done") and entry.final_iteration is None:
            entry.final_iteration = result["training_iteration"]
            entry.ended_by_stop_condition = is_ended_by_stop_condition(
                trial, result, session.stopper, session.has_scheduler
            )
            self._write_trial(trial)
        self.record_changes(force=session.has_result_dependent_state)

    def record_trial_end(self, trial: Trial, status: str) -> None:
        """Record that `trial` has ended with `status`, which Tune may not have assigned yet."""
        entry = self.entries[trial.trial_id]
        if status == Trial.TERMINATED and entry.final_iteration is None:
            # There was no final result: a scheduler stopped the trial while it was paused.
            entry.final_iteration = trial.last_result.get("training_iteration", 0)
        self._write_trial(trial, status)
        self._write_experiment()

    def record_kept_iterations(self, trial: Trial, iterations: list[int]) -> None:
        """Record the iterations whose checkpoints the default retention must not delete."""
        self.entries[trial.trial_id].kept_iterations = iterations
        self._write_trial(trial)

    def ignore_failure(self, trial: Trial) -> None:
        """Stop updating the entries of `trial` and of the experiment, whose scheduler and searcher saw it fail.

        They remain as a kill just before the failure would have left them.
        """
        self._lost_trial_ids.add(trial.trial_id)

    def record_changes(self, force: bool = False) -> None:
        """Record each trial that is new or has another config or status.

        Args:
            force: Whether to write the experiment's entry even if no trial has changed.
        """
        has_changes = False
        for trial in self._session.trials:
            entry = self.entries.get(trial.trial_id)
            has_new_status = entry is None or normalize_status(entry.status) != normalize_status(trial.status)
            if has_new_status or self._recorded_configs.get(trial.trial_id) is not trial.config:
                self._write_trial(trial)
                has_changes = True
        if force or has_changes:
            self._write_experiment()

    def _write_trial(self, trial: Trial, status: str | None = None) -> None:
        if trial.trial_id in self._lost_trial_ids:
            return
        # Tune names the trial's directory on first use, and a restore must find the same name in the entry.
        trial.init_local_path()
        status = status or trial.status
        # A scheduler may pause a trial after every result, so an unfinished trial's entry must have a bounded size.
        state = serialize_trial(trial, None if status in _FINAL_STATUSES else _MAX_RECORDED_CHECKPOINTS)
        entry = self.entries.setdefault(trial.trial_id, TrialEntry(state, status))
        entry.state, entry.status = state, status
        self._recorded_configs[trial.trial_id] = trial.config
        self.journal.write_trial(trial.trial_id, entry)

    def _write_experiment(self) -> None:
        if self._lost_trial_ids:
            return
        session = self._session
        for trial in session.trials:
            if trial.trial_id not in self.entries:
                self._write_trial(trial)
        scheduler_state = self._scheduler_capturer.capture_state()
        added_ids = (trial.trial_id for trial in session.controller.get_trials())
        entry = ExperimentEntry(
            trial_ids=[trial.trial_id for trial in session.trials],
            searcher_files=capture_searcher_state(session),
            scheduler_state=scheduler_state,
            config_updates=self.config_updates,
            active_trial_ids=[trial_id for trial_id in added_ids if not self._has_ended(trial_id)],
            scheduler_log=self._scheduler_log.flush_records(),
            rng_state=capture_rng_state(),
        )
        self.journal.write_experiment(entry)
        if not self._has_written_experiment:
            self.journal.delete_other_segments(self._scheduler_log.log_id)
            self._has_written_experiment = True

    def _has_ended(self, trial_id: str) -> bool:
        return self.entries[trial_id].status in _FINAL_STATUSES


def normalize_status(status: str) -> str:
    """Return the status with which a trial is restored: PENDING for RUNNING, and otherwise `status`."""
    return Trial.PENDING if status == Trial.RUNNING else status

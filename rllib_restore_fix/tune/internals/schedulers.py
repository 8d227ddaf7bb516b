"""Saves and restores a session's scheduler and time budget, which Tune does not save."""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from ray.train._internal.session import _FutureTrainingResult
from ray.tune.experiment import Trial
from ray.tune.schedulers import (
    AsyncHyperBandScheduler,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
    PopulationBasedTrainingReplay,
)
from ray.tune.stopper import TimeoutStopper
from ray.tune.utils import flatten_dict

from rllib_restore_fix import compat
from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.state.codec.pickling import CheckpointUnpickler, PortablePickler
from rllib_restore_fix.tune.internals import median_stopping
from rllib_restore_fix.tune.internals.hyperband import advance_stalled_brackets, reconcile_brackets
from rllib_restore_fix.tune.internals.median_stopping import ResultChange
from rllib_restore_fix.tune.internals.pbt_replay import seek_replay
from rllib_restore_fix.tune.internals.reallocation import suspend_resource_check
from rllib_restore_fix.tune.internals.session import Session

if TYPE_CHECKING:
    from ray.tune.schedulers import TrialScheduler

logger = logging.getLogger("rllib_restore_fix")

# The kinds of persistent id. They are stored in the journal.
_SCHEDULER, _FUTURE, _CHECKPOINT, _TRIAL, _RESULTS = "scheduler", "future", "checkpoint", "trial", "results"
# Replaces the future of a save that was in progress.
_PENDING_CHECKPOINT = "a checkpoint that was being saved"


class SchedulerCapturer:
    """Captures a session's scheduler repeatedly, at a cost that does not depend on the number of results.

    Args:
        session: The running session.
        append_records: Receives the results that the scheduler accumulates, which the captured state omits.
    """

    def __init__(self, session: Session, append_records: Callable[[list[ResultChange]], None]) -> None:
        self._session, self._append_records = session, append_records
        self._tracker = median_stopping.ResultTracker()

    def capture_state(self) -> bytes | None:
        """Return the pickled scheduler and remaining time budget. If pickling fails, log a warning and return None."""
        session, stream = self._session, io.BytesIO()
        try:
            if isinstance(session.base_scheduler, MedianStoppingRule):
                self._append_records(self._tracker.collect_changes(session.base_scheduler))
            budgets = [stopper._budget for stopper in _find_timeout_stoppers(session)]
            _ReferencePickler(stream, session).dump((vars(session.scheduler), budgets))
        except Exception as error:
            logger.warning("The scheduler's state cannot be saved: %s", sanitize_text(describe_error(error)))
            self._tracker = median_stopping.ResultTracker()  # The changes may not have been appended.
            return None
        return stream.getvalue()


def restore_scheduler_state(
    session: Session, state: bytes, records: list[ResultChange], trials: Iterable[Trial], restore_time_budget: bool
) -> None:
    """Apply a state and the records from a `SchedulerCapturer`, resolving their trial ids among `trials`."""
    fields, budgets = _ReferenceUnpickler(io.BytesIO(state), session, records, trials).load()
    vars(session.scheduler).update(fields)
    scheduler = session.base_scheduler
    if restore_time_budget:
        for stopper, budget in zip(_find_timeout_stoppers(session), budgets, strict=False):
            stopper._budget = budget
    if isinstance(scheduler, PopulationBasedTraining):
        for trial, trial_state in scheduler._trial_state.items():
            if trial_state.last_checkpoint == _PENDING_CHECKPOINT:
                trial_state.last_checkpoint = trial.checkpoint


def _find_timeout_stoppers(session: Session) -> list[TimeoutStopper]:
    stoppers = [session.stopper]
    for stopper in stoppers:  # The list grows by the members of each CombinedStopper.
        stoppers += getattr(stopper, "_stoppers", ())
    return [stopper for stopper in stoppers if isinstance(stopper, TimeoutStopper)]


def rebuild_scheduler(session: Session, results_by_trial: dict[Trial, list[dict[str, Any]]]) -> None:
    """Derive ASHA's rungs, PBT's perturbation times or the running means of median stopping from flattened results.

    Stock Tune saves no scheduler.
    """
    scheduler = session.base_scheduler
    if isinstance(scheduler, MedianStoppingRule):
        median_stopping.add_logged_results(scheduler, results_by_trial)
    elif isinstance(scheduler, AsyncHyperBandScheduler):
        for trial, results in results_by_trial.items():
            for result in results:
                scheduler.on_trial_result(None, trial, result)  # type: ignore[arg-type]
    elif isinstance(scheduler, PopulationBasedTraining):
        interval = scheduler._perturbation_interval
        for trial, results in results_by_trial.items():
            state = scheduler._trial_state[trial]
            for result in results:
                time = result.get(scheduler._time_attr, 0)
                is_due = time >= max(state.last_perturbation_time + interval, scheduler._burn_in_period)
                if is_due and scheduler.metric in result:
                    scheduler._save_trial_state(state, time, result, trial)
                    state.last_perturbation_time = time
        earliest_time = min((state.last_train_time for state in scheduler._trial_state.values()), default=0)
        scheduler._next_perturbation_sync = max(scheduler._next_perturbation_sync, earliest_time + interval)


def add_trial_to_scheduler(session: Session, trial: Trial) -> None:
    """Register a trial that the scheduler's restored state lacks, because it had ended or is a replacement."""
    scheduler = session.base_scheduler
    # These schedulers still have an ended trial. Adding it again would reset its perturbation time, assign it to
    # another bracket, or raise.
    is_registered = (
        (isinstance(scheduler, PopulationBasedTraining) and trial in scheduler._trial_state)
        or (isinstance(scheduler, HyperBandScheduler) and trial in scheduler._trial_info)
        or isinstance(scheduler, PopulationBasedTrainingReplay)
    )
    if not is_registered:
        config = trial.config
        with suspend_resource_check(session.scheduler):
            session.scheduler.on_trial_add(session.controller._wrapped(), trial)
        trial.set_config(config)


def reconcile_scheduler(session: Session) -> None:
    """Make the scheduler consistent with the checkpoints that the trials resume from, which it may be ahead of."""
    scheduler = session.base_scheduler
    if isinstance(scheduler, HyperBandScheduler):
        reconcile_brackets(session, scheduler)
    elif isinstance(scheduler, MedianStoppingRule):
        median_stopping.discard_repeated_results(scheduler, session.trials)
    elif isinstance(scheduler, PopulationBasedTrainingReplay):
        for trial in session.trials:
            seek_replay(scheduler, trial)


def advance_stalled_scheduler(session: Session) -> None:
    """Make the decisions that a restored scheduler would otherwise wait for indefinitely."""
    if isinstance(scheduler := session.base_scheduler, HyperBandScheduler):
        advance_stalled_brackets(session, scheduler)


def has_reached_max_t(session: Session, result: dict[str, Any]) -> bool:
    """Return whether the scheduler stops trials at a `max_t` that `result` has reached."""
    scheduler: Any = session.base_scheduler  # The schedulers that have a limit share no base class.
    limit = getattr(scheduler, "_max_t", getattr(scheduler, "_max_t_attr", None))
    is_enforced = limit and getattr(scheduler, "_stop_last_trials", True)
    return bool(is_enforced and flatten_dict(result).get(scheduler._time_attr, 0) >= limit)


def get_exploitable_iteration(scheduler: TrialScheduler, trial: Trial) -> int | None:
    """Return the iteration of the checkpoint that PBT would give to a trial that exploits `trial`, if there is one."""
    state = scheduler._trial_state.get(trial) if isinstance(scheduler, PopulationBasedTraining) else None
    if state and state.last_checkpoint and state.last_result:
        return cast("int | None", state.last_result.get("training_iteration"))
    return None


def get_mutable_settings(scheduler: TrialScheduler) -> dict[str, Any]:
    """Return PBT's `hyperparam_mutations` or PB2's `hyperparam_bounds`, or an empty dict for other schedulers."""
    return dict(getattr(scheduler, "_hyperparam_mutations", None) or getattr(scheduler, "_hyperparam_bounds", {}))


class _ReferencePickler(PortablePickler):
    """Stores trials by id and checkpoints by relative path, so that the experiment can be moved."""

    def __init__(self, stream: BinaryIO, session: Session) -> None:
        super().__init__(stream)
        self._scheduler, base_scheduler = session.scheduler, session.base_scheduler
        self._logged_results = base_scheduler._results if isinstance(base_scheduler, MedianStoppingRule) else object()

    def persistent_id(self, obj: Any) -> tuple[str, str | None] | None:
        if obj is self._scheduler:
            return _SCHEDULER, None  # Some of HyperBand's attributes are closures over the scheduler.
        if obj is self._logged_results:
            return _RESULTS, None
        if isinstance(obj, _FutureTrainingResult):
            return _FUTURE, None
        if isinstance(obj, compat.Checkpoint):
            return _CHECKPOINT, "/".join(obj.path.split("/")[-2:])
        return (_TRIAL, obj.trial_id) if isinstance(obj, Trial) else None


class _ReferenceUnpickler(CheckpointUnpickler):
    def __init__(
        self, stream: BinaryIO, session: Session, records: list[ResultChange], trials: Iterable[Trial]
    ) -> None:
        super().__init__(stream)
        self._session, self._records = session, records
        self._trials = {trial.trial_id: trial for trial in trials}

    def persistent_load(self, reference: tuple[str, str]) -> object:
        kind, name = reference
        if kind == _TRIAL:
            return self._get_trial(name)
        if kind == _RESULTS:
            return median_stopping.apply_result_changes(self._records, self._get_trial)
        if kind == _CHECKPOINT:
            directory = self._session.directory
            return compat.Checkpoint((directory / name).path, directory.filesystem)
        return self._session.scheduler if kind == _SCHEDULER else _PENDING_CHECKPOINT

    def _get_trial(self, trial_id: str) -> Trial:
        if trial_id not in self._trials:
            self._trials[trial_id] = _create_failed_trial_stub(trial_id)
        return self._trials[trial_id]


def _create_failed_trial_stub(trial_id: str) -> Trial:
    trial = Trial("", trial_id=trial_id, stub=True)
    trial.set_status(Trial.ERROR)
    return trial

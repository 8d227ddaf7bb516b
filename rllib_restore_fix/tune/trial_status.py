"""Decides whether a saved trial resumes, and up to which iteration."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ray.tune.experiment import Trial

from rllib_restore_fix import compat
from rllib_restore_fix.config.overrides import Overrides
from rllib_restore_fix.tune.checkpoints import register_stored_checkpoints
from rllib_restore_fix.tune.internals.schedulers import has_reached_max_t
from rllib_restore_fix.tune.internals.session import Session
from rllib_restore_fix.tune.internals.trials import (
    clear_errors,
    get_checkpoint_result,
    get_trial_directory,
    get_trial_storage,
)
from rllib_restore_fix.tune.journal import TrialEntry
from rllib_restore_fix.tune.loggers import finalize_logs
from rllib_restore_fix.tune.recorder import meets_stop_criteria
from rllib_restore_fix.tune.result_log import read_rows

if TYPE_CHECKING:
    from ray.tune import Stopper

logger = logging.getLogger("rllib_restore_fix")
ErroredAction = Literal["skip", "resume", "restart"]


@dataclass
class ResumeOptions:
    """The arguments of `Tuner.restore`, with the stored values that they replace."""

    resume_unfinished: bool
    errored_action: ErroredAction
    overrides: Overrides
    scale_to_cluster: bool
    has_new_stop_condition: bool
    old_stopper: Stopper | None
    old_space: dict[str, Any] | None
    new_space: dict[str, Any] | None


def prepare_saved_trial(trial: Trial, entry: TrialEntry, session: Session, options: ResumeOptions) -> Trial:
    """Set the checkpoint, status and stop criteria of `trial`, and return it or the new trial that restarts it."""
    was_stopped_early = entry.final_iteration is not None and not entry.ended_by_stop_condition
    uses_new_stop_condition = options.has_new_stop_condition and not was_stopped_early
    if uses_new_stop_condition:
        trial.stopping_criterion = session.stop_criteria
    if trial.status == Trial.ERROR and options.errored_action == "restart":
        trial = trial.reset()
        compat.set_last_checkpoint_index(get_trial_storage(trial), -1)
        return trial
    has_corrupt_checkpoint = register_stored_checkpoints(trial)
    is_complete = trial.status == Trial.TERMINATED
    if trial.status == Trial.ERROR:
        if options.errored_action == "skip":
            logger.warning("Trial %s failed earlier and is skipped. Pass resume_errored=True to resume it.", trial)
            return trial
        clear_errors(trial)
        trial.set_status(Trial.PENDING)
    elif not is_complete and not options.resume_unfinished:
        _replay_results(trial, read_rows(get_trial_directory(trial)), session)
        trial.set_status(Trial.TERMINATED)
        return trial

    result = trial.run_metadata.last_result if is_complete else get_checkpoint_result(trial)
    iteration = result.get("training_iteration", 0)
    earlier_rows = [row for row in read_rows(get_trial_directory(trial)) if row["training_iteration"] < iteration]
    is_ended_by_stopper = _replay_results(trial, [*earlier_rows, result] if iteration else [], session)
    if uses_new_stop_condition:
        if is_ended_by_stopper or meets_stop_criteria(trial, result):
            entry.final_iteration, entry.ended_by_stop_condition = iteration, True
        elif is_complete and iteration and not trial.checkpoint:
            logger.warning("Trial %s cannot be extended: it has no checkpoint.", trial)
        elif is_complete and has_reached_max_t(session, result):
            logger.warning("Trial %s cannot be extended: it is at the scheduler's max_t.", trial)
        else:
            entry.final_iteration, is_complete = None, False
    if trial.status == Trial.TERMINATED and (has_corrupt_checkpoint or not is_complete):
        trial.set_status(Trial.PENDING)
    if not trial.is_finished() and terminate_if_complete(trial, entry, session):
        finalize_logs(trial)
    return trial


def terminate_if_complete(trial: Trial, entry: TrialEntry | None, session: Session) -> bool:
    """Terminate `trial` if its latest checkpoint is of its final iteration, and return whether it was terminated.

    Tune would train one more iteration before it checks the stop criteria.
    """
    result = get_checkpoint_result(trial)
    final_iteration = entry.final_iteration if entry else None
    if final_iteration is not None and result.get("training_iteration", 0) < final_iteration:
        # The final checkpoint was never written. A scheduler does not repeat its decision, so a criterion enforces it.
        trial.stopping_criterion = trial.stopping_criterion | {"training_iteration": final_iteration}
        return False
    if final_iteration is None and not meets_stop_criteria(trial, result):
        return False
    trial.update_last_result(result | {"done": True})
    session.terminate_trial(trial)
    return True


def _replay_results(trial: Trial, results: list[dict[str, Any]], session: Session) -> bool:
    """Pass `results` to the trial and to the session's new stopper. Return whether the last one stops the trial."""
    known_iteration = trial.run_metadata.last_result.get("training_iteration", 0)
    should_stop = False
    for result in results:
        should_stop = bool(session.stopper and session.stopper(trial.trial_id, result))
        if result["training_iteration"] > known_iteration:
            trial.update_last_result(dict(result))
    return should_stop

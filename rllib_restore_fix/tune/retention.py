"""Deletes a trial's old checkpoints while it trains again. Tune itself would keep the trial waiting meanwhile."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.manager.save_policy import DEFAULT_KEEP_LAST
from rllib_restore_fix.storage.commit import delete_checkpoint
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.tune.internals.schedulers import get_exploitable_iteration
from rllib_restore_fix.tune.internals.trials import (
    get_num_to_keep,
    get_registered_checkpoints,
    set_num_to_keep,
    unregister_checkpoints,
)

if TYPE_CHECKING:
    from collections.abc import Callable

    from ray.train._internal.session import _TrainingResult
    from ray.tune.experiment import Trial

    from rllib_restore_fix.tune.internals.session import Session
    from rllib_restore_fix.tune.recorder import Recorder

logger = logging.getLogger("rllib_restore_fix")


class TrialRetention:
    """Enforces `num_to_keep`, or else the default retention, for the trials of one session.

    For each save, call `suspend_num_to_keep` before Tune registers the checkpoint, `unregister_surplus` after that,
    and `delete_surplus` once Tune has scheduled the next iteration.
    """

    def __init__(self, session: Session, recorder: Recorder) -> None:
        self._session, self._recorder = session, recorder
        self._suspended_limits: dict[Trial, int] = {}
        self._deletions: list[tuple[Callable[[Location], None], Location]] = []

    def protect_checkpoints(self, trial: Trial, result: dict[str, Any]) -> None:
        """Exempt from the default retention the checkpoints that predate it, and one that `result` requests."""
        if not _has_default_retention(trial):
            return
        recorded = iterations = self._recorder.entries[trial.trial_id].kept_iterations
        if iterations is None:
            iterations = sorted({_get_iteration(each) for each in get_registered_checkpoints(trial)})
        if result.get("should_checkpoint"):
            iterations = [*iterations, result["training_iteration"]]
        if iterations != recorded:
            self._recorder.record_kept_iterations(trial, iterations)

    def suspend_num_to_keep(self, trial: Trial) -> None:
        """Keep Tune from deleting checkpoints of `trial`."""
        if num_to_keep := get_num_to_keep(trial):
            self._suspended_limits[trial] = num_to_keep
            set_num_to_keep(trial, None)

    def unregister_surplus(self, trial: Trial) -> None:
        """Make Tune stop tracking the checkpoints that are no longer kept."""
        # Oldest first, or worst first if there is a `checkpoint_score_attribute`. The latest follows them.
        registered = get_registered_checkpoints(trial)
        kept_iterations = self._recorder.entries[trial.trial_id].kept_iterations
        delete: Callable[[Location], None]
        if num_to_keep := self._suspended_limits.pop(trial, None):
            set_num_to_keep(trial, num_to_keep)
            # As in Tune, this also deletes stock checkpoints, and files that were added to the directory.
            surplus, delete = registered[:-1][:-num_to_keep], Location.delete
        elif _has_default_retention(trial) and kept_iterations is not None:
            exempt_iterations = {*kept_iterations, get_exploitable_iteration(self._session.base_scheduler, trial)}
            candidates = [each for each in registered[:-1] if _get_iteration(each) not in exempt_iterations]
            surplus, delete = candidates[:-DEFAULT_KEEP_LAST], delete_checkpoint
        else:
            return
        surplus = [each for each in surplus if each is not registered[-1]]
        unregister_checkpoints(trial, surplus)
        self._deletions += [(delete, Location.resolve(each.checkpoint)) for each in surplus]

    def delete_surplus(self) -> None:
        """Delete the checkpoints that have been unregistered. A failure is logged as a warning."""
        while self._deletions:
            delete, location = self._deletions.pop(0)
            try:
                delete(location)
            except OSError as error:
                logger.warning("%s", sanitize_text(f"Could not delete the old checkpoint {location}: {error}"))


def _has_default_retention(trial: Trial) -> bool:
    """With a `checkpoint_frequency`, a `num_to_keep` of None has Tune's meaning: all checkpoints are kept."""
    return not trial.checkpoint_freq and get_num_to_keep(trial) is None


def _get_iteration(checkpoint_result: _TrainingResult) -> int:
    return int(checkpoint_result.metrics.get("training_iteration", 0))

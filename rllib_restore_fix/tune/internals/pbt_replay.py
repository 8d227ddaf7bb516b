"""Derives the position of `PopulationBasedTrainingReplay` from the iteration that its trial resumes from.

The stored position can be behind the checkpoint or ahead of it, and Tune resets the config whenever it adds the trial.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ray.tune.schedulers import PopulationBasedTrainingReplay, TrialScheduler

from rllib_restore_fix.tune.internals.trials import get_checkpoint_result

if TYPE_CHECKING:
    from ray.tune.experiment import Trial


def get_replayed_config(scheduler: TrialScheduler, trial: Trial) -> dict[str, Any] | None:
    """Return the config for the iteration after the trial's checkpoint, or None if `scheduler` replays no changes."""
    if not (isinstance(scheduler, PopulationBasedTrainingReplay) and scheduler._policy):
        return None
    change_count = _count_changes(scheduler, trial)
    return dict(scheduler._policy[change_count - 1][1] if change_count else scheduler.config)


def seek_replay(scheduler: PopulationBasedTrainingReplay, trial: Trial) -> None:
    """Make `scheduler` continue `trial` with the first change after the trial's checkpoint."""
    change_count = _count_changes(scheduler, trial)
    scheduler._trial = trial  # type: ignore[assignment]
    scheduler._num_perturbations = change_count
    scheduler._policy_iter = iter(scheduler._policy[change_count:])
    scheduler._next_policy = next(scheduler._policy_iter, None)
    scheduler.current_config = get_replayed_config(scheduler, trial) or scheduler.config


def has_new_replayed_config(scheduler: TrialScheduler, trial: Trial) -> bool:
    """Return whether `scheduler` has just paused `trial` and assigned it a config from the policy file."""
    return (
        isinstance(scheduler, PopulationBasedTrainingReplay)
        and trial.status == trial.PAUSED
        and trial.config is scheduler.current_config
    )


def register_replay_checkpoint(trial: Trial) -> None:
    """Register the checkpoint that the scheduler has saved before a change, whose result Tune discards.

    The trial's next save would otherwise replace it, while the trial's entry kept its metrics.
    """
    if trial.latest_checkpoint_result:
        trial.on_checkpoint(trial.latest_checkpoint_result)


def _count_changes(scheduler: PopulationBasedTrainingReplay, trial: Trial) -> int:
    checkpoint_iteration = get_checkpoint_result(trial).get("training_iteration", 0)
    change_iteration = 0
    for index, (earliest_iteration, _) in enumerate(scheduler._policy):
        change_iteration = max(earliest_iteration, change_iteration + 1)  # Each result applies at most one change.
        if change_iteration > checkpoint_iteration:
            return index
    return len(scheduler._policy)

"""Requests the checkpoints that a `CheckpointManager` would save, where `CheckpointConfig` leaves that open."""

from typing import Any

from ray.tune.experiment import Trial

from rllib_restore_fix.manager.save_policy import SavePolicy
from rllib_restore_fix.tune.internals.session import Session


class TrialSavePolicies:
    """The default `SavePolicy` of each trial of one session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._policies: dict[Trial, SavePolicy] = {}
        self._saving_trials: set[Trial] = set()

    def request_save_if_due(self, trial: Trial, result: dict[str, Any]) -> None:
        """Request a checkpoint of `result` if the policy requires one, or if it is the trial's last."""
        if trial.status != Trial.RUNNING:
            return  # PBT has just replaced its state.
        if result.get("done"):
            # `Tuner` has replaced None with True, but `tune.run` has not.
            if trial.checkpoint_at_end is None:
                self._session.request_save(trial, result)
        elif not trial.checkpoint_freq:
            policy = self._policies.setdefault(trial, SavePolicy())
            if policy.is_due(result["training_iteration"]):
                policy.record_start()
                self._saving_trials.add(trial)
                self._session.request_save(trial, result)

    def record_save(self, trial: Trial) -> None:
        """Record that a save of `trial` has ended."""
        if trial in self._saving_trials:
            self._saving_trials.remove(trial)
            self._policies[trial].record_end()

    def reset_unfinished_save(self, trial: Trial) -> None:
        """Make a save due again if the previous actor of `trial` did not report the end of its last one."""
        if trial in self._saving_trials:
            self._saving_trials.remove(trial)
            del self._policies[trial]

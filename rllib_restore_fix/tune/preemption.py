"""Ends an experiment after a signal, once each running trial has saved its iteration or has lost its processes."""

from __future__ import annotations

import logging
import os
import signal
from typing import Any

from ray.exceptions import RayError
from ray.tune.experiment import Trial

from rllib_restore_fix.compat.processes import has_ray_died
from rllib_restore_fix.manager.lost_runners import has_lost_runners
from rllib_restore_fix.signals import RAY_DIED_MESSAGE, STOP_SIGNALS, StopRequest
from rllib_restore_fix.tune.internals.session import Session
from rllib_restore_fix.tune.internals.trials import call_in_actor, kill_actor

logger = logging.getLogger("rllib_restore_fix")


def create_stop_request() -> StopRequest:
    """Return a `StopRequest` for Tune's driver, which leaves SIGINT alone if Tune is configured to."""
    handles_sigint = not int(os.environ.get("TUNE_DISABLE_SIGINT_HANDLER", "0"))
    return StopRequest(has_ray_died, [number for number in STOP_SIGNALS if handles_sigint or number != signal.SIGINT])


class Preemption:
    """The shutdown of one session. Its methods must be called only after a signal."""

    def __init__(self, session: Session, stop_request: StopRequest) -> None:
        self._session, self._stop_request = session, stop_request
        self._awaited_trials: list[Trial] | None = None
        self._saved_trials: set[Trial] = set()
        self._lost_trials: set[Trial] = set()

    def save_or_discard(self, trial: Trial, result: dict[str, Any]) -> None:
        """Request a checkpoint of `result`. If the trial has lost runners, its save fails instead."""
        if trial.status == Trial.RUNNING and trial.checkpoint and not trial.is_saving and _is_degraded(trial):
            logger.warning("Did not save trial %s, because the signal has also ended its runners.", trial)
            # Tune would still save if `checkpoint_frequency` or a scheduler requires it.
            kill_actor(trial)
        self._session.request_save(trial, result)

    def record_save(self, trial: Trial) -> None:
        """Keep `trial`, whose save has just ended, from starting another iteration."""
        self._session.cancel_next_iteration(trial)
        self._saved_trials.add(trial)

    def record_failure(self, trial: Trial) -> None:
        """Record that `trial` has failed, probably because of the signal, so that it is resumed like the others."""
        self._lost_trials.add(trial)

    def advance_shutdown(self) -> None:
        """Interrupt the experiment if no trial is awaited any more. Call it at the end of each step of Tune.

        Raises:
            SystemExit: Ray has died. The callbacks have been told that the experiment has ended.
        """
        session = self._session
        if self._awaited_trials is None:
            name = signal.Signals(self._stop_request.signal).name
            logger.warning("%s: saving the running trials, then exiting. A second signal exits at once.", name)
            self._awaited_trials = [
                trial for trial in session.trials if trial.status == Trial.RUNNING and not trial.is_restoring
            ]
        is_ray_dead = has_ray_died()
        ended_trials = self._saved_trials | self._lost_trials
        if is_ray_dead or all(trial.status != Trial.RUNNING or trial in ended_trials for trial in self._awaited_trials):
            for trial in self._lost_trials:
                session.revert_failure(trial)
            session.interrupt_experiment()
        if is_ray_dead:
            logger.warning(RAY_DIED_MESSAGE)
            session.end_without_ray()
            raise SystemExit(self._stop_request.exit_code)


def _is_degraded(trial: Trial) -> bool:
    try:
        return call_in_actor(trial, has_lost_runners)
    except RayError:
        return True

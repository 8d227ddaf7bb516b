"""Trials and sessions for testing the handling of schedulers without a Ray cluster."""

from types import SimpleNamespace

import pyarrow.fs
from ray.tune.experiment import Trial

from rllib_restore_fix import compat


def make_result(iteration, score=0.0, **metrics):
    return {"training_iteration": iteration, "score": score, **metrics}


def make_trial(trial_id, status=Trial.PENDING, checkpoint_result=None):
    trial = Trial("", trial_id=trial_id, stub=True)
    trial.set_status(status)
    if checkpoint_result:
        add_checkpoint(trial, checkpoint_result)
    return trial


def add_checkpoint(trial, result):
    path = f"/{trial.trial_id}/checkpoint_{result['training_iteration']:06d}"
    training_result = compat.make_training_result(pyarrow.fs.LocalFileSystem(), path, result)
    trial.run_metadata.checkpoint_manager.register_checkpoint(training_result)
    trial.run_metadata.last_result = result


class StubController:
    """The methods of `TuneController` that schedulers call."""

    search_alg = None

    def __init__(self, scheduler, trials):
        self.scheduler, self.trials = scheduler, trials

    def _wrapped(self):
        return self

    def get_trials(self):
        return self.trials

    def get_live_trials(self):
        return [trial for trial in self.trials if not trial.is_finished()]

    def _set_trial_status(self, trial, status):
        trial.set_status(status)

    def stop_trial(self, trial):
        self.scheduler.on_trial_remove(self, trial)
        trial.set_status(Trial.TERMINATED)


def make_session(scheduler, trials=(), base_scheduler=None):
    trials = list(trials)
    return SimpleNamespace(
        scheduler=scheduler,
        base_scheduler=base_scheduler or scheduler,
        stopper=None,
        trials=trials,
        controller=StubController(scheduler, trials),
    )

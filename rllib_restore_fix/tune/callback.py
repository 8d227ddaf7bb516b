"""The Tune callback that makes every checkpoint of an RLlib trainable full-state.

Tune pickles the callback into `tuner.pkl`, so its name and this module's path must not change.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.tune.experiment import Trial
from ray.tune.registry import get_trainable_cls

from rllib_restore_fix.algorithms import FullStateAlgorithm, restorable
from rllib_restore_fix.errors import ConfigError, RestoreError
from rllib_restore_fix.formats.discovery import list_checkpoints
from rllib_restore_fix.signals import StopRequest
from rllib_restore_fix.tune.checkpoints import (
    copy_exploited_checkpoint,
    get_exploited_checkpoint,
    register_stored_checkpoints,
)
from rllib_restore_fix.tune.edited_code import log_stored_code, update_config_code, update_instance_class
from rllib_restore_fix.tune.internals.pbt_replay import (
    get_replayed_config,
    has_new_replayed_config,
    register_replay_checkpoint,
)
from rllib_restore_fix.tune.internals.reallocation import suspend_resource_check
from rllib_restore_fix.tune.internals.schedulers import advance_stalled_scheduler, reconcile_scheduler
from rllib_restore_fix.tune.internals.searchers import restore_trial_filter
from rllib_restore_fix.tune.internals.session import find_session
from rllib_restore_fix.tune.internals.trials import get_trial_directory, has_actor_method
from rllib_restore_fix.tune.preemption import Preemption, create_stop_request
from rllib_restore_fix.tune.recorder import Recorder
from rllib_restore_fix.tune.resume import ExperimentResumer
from rllib_restore_fix.tune.retention import TrialRetention
from rllib_restore_fix.tune.save_policies import TrialSavePolicies
from rllib_restore_fix.tune.trial_config import validate_trial_config
from rllib_restore_fix.tune.trial_status import ResumeOptions, terminate_if_complete


class FullStateCallback(tune.Callback):
    """Makes every checkpoint of an RLlib trainable full-state.

    Add it to `RunConfig(callbacks=...)` or `tune.run(callbacks=...)`; `rllib_restore_fix.Tuner` adds it itself. It
    takes no arguments, and only Tune calls its methods. While the experiment runs, it:

    - registers `restorable(cls)` in place of the trainable;
    - keeps a journal in the experiment's directory, from which `rllib_restore_fix.Tuner.restore` resumes;
    - saves and deletes checkpoints as a `CheckpointManager` does by default, unless `CheckpointConfig` says otherwise;
    - on SIGTERM, SIGINT or SIGUSR1, lets each running trial finish its iteration and save, and then raises
      `SystemExit` with 128 plus the signal's number.

    `Tuner.fit` or `tune.run` raises `ConfigError` if the trainable is not an RLlib Algorithm, if its config is not
    supported, or if a new trial's directory already contains checkpoints. It raises `RestoreError` if
    `tune.Tuner.restore` would restart trials because Tune's snapshot is truncated or out of date.

    Attributes:
        resume_options: Set by `Tuner.restore` to make `setup` add the saved trials.
        on_validated: Set by `Tuner`, and called once the start or the restore can no longer be rejected.
    """

    def __init__(self) -> None:
        self.resume_options: ResumeOptions | None = None
        self.on_validated: Callable[[], None] | None = None
        self._original_trainables: dict[str, type[Algorithm]] = {}
        self._stop_request: StopRequest | None = None

    def __reduce__(self) -> tuple[type[FullStateCallback], tuple[()]]:
        # Tune pickles the callback with the experiment, and a restore must start with a new one.
        return type(self), ()

    def setup(self, *args: object, **info: object) -> None:
        """Replace the trainable, start or resume the journal, and install the signal handlers."""
        self._session = session = find_session()
        self._recorder = Recorder(session)
        self._resumer = ExperimentResumer(session, self._recorder, self.resume_options) if self.resume_options else None
        self._known_trial_ids: set[str] = set()
        self._save_policies, self._retention = TrialSavePolicies(session), TrialRetention(session, self._recorder)
        self._stop_request = create_stop_request()
        self._preemption = Preemption(session, self._stop_request)
        try:
            self._stop_request.install_handlers()
            self._replace_trainables()
            if self._resumer:
                self._resumer.restore_trials()
            elif session.is_stock_resume:
                self._complete_stock_resume()
            else:
                # In this order, so that a rejected start leaves an earlier experiment's journal intact.
                self._prepare_new_trials()
                self._recorder.journal.delete_experiment_entry()
            if self._resumer or session.is_stock_resume:
                configs = [trial.config for trial in session.trials if not trial.is_finished()]
                log_stored_code(configs, list(map(type, session.user_objects)), session.stopper)
            session.unstage_tuner_file(publish=not (self._resumer or session.is_stock_resume))
            self._known_trial_ids = {trial.trial_id for trial in session.trials}
            self._recorder.record_changes(force=True)
            if self.on_validated:
                self.on_validated()
                # They keep the snapshot from referring to a deleted checkpoint, but `Tuner.restore` does not read it.
                session.disable_forced_snapshots()
        except BaseException:
            self.restore_global_state()
            raise

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: object) -> None:
        """Prepare new trials before Tune schedules them."""
        self._prepare_new_trials()
        if self._resumer or self._session.is_stock_resume:
            advance_stalled_scheduler(self._session)
        if any(trial.status in (Trial.PENDING, Trial.PAUSED) for trial in trials):
            # Looking up any RLlib name that is not registered yet registers all the stock classes again.
            self._replace_trainables()
        self._recorder.record_changes()

    def on_step_end(self, iteration: int, trials: list[Trial], **info: object) -> None:
        """Delete old checkpoints, add deferred trials, record the changes, and advance a shutdown after a signal."""
        self._retention.delete_surplus()
        if self._resumer:
            self._resumer.add_deferred_trials()
        self._recorder.record_changes()
        if self.signal_exit_code:
            self._preemption.advance_shutdown()

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: object) -> None:
        """Record the start of `trial`, and raise `RestoreError` if its actor is not of a restorable class."""
        self._session.clear_cached_decision(trial)
        self._save_policies.reset_unfinished_save(trial)
        self._recorder.record_changes()
        if not has_actor_method(trial, FullStateAlgorithm._run_save.__name__):
            raise RestoreError(
                f"Trial {trial} was started from the stock class, so its checkpoints would not be full-state. "
                "Pass restorable(YourAlgorithm) as the trainable."
            )

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: object
    ) -> None:
        """Copy the checkpoints that PBT has just exploited, record `result`, and request a save if one is due."""
        if self._session.has_scheduler:
            for other_trial in trials:
                if exploited := get_exploited_checkpoint(other_trial):
                    copy_exploited_checkpoint(other_trial, exploited)
        if has_new_replayed_config(self._session.base_scheduler, trial):
            register_replay_checkpoint(trial)
            if self._resumer:
                self._resumer.update_replayed_config(trial)
        self._recorder.record_result(trial, result)
        self._retention.protect_checkpoints(trial, result)
        if self.signal_exit_code:
            self._preemption.save_or_discard(trial, result)
        else:
            self._save_policies.request_save_if_due(trial, result)

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: tune.Checkpoint, **info: object
    ) -> None:
        """Defer the deletion of old checkpoints. After a signal, keep `trial` from starting another iteration."""
        self._retention.suspend_num_to_keep(trial)
        if self.signal_exit_code:
            self._preemption.record_save(trial)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: object) -> None:
        """Record the duration of the save, and select the checkpoints to delete at the end of this step."""
        self._save_policies.record_save(trial)
        self._retention.unregister_surplus(trial)

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **info: object) -> None:
        """Retry from the newest stored checkpoint, which the actor may have committed but not reported."""
        self._ignore_failure_after_signal(trial)
        self._resume_from_storage(trial)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: object) -> None:
        """Record that `trial` has terminated."""
        self._recorder.record_trial_end(trial, Trial.TERMINATED)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: object) -> None:
        """Record that `trial` has failed, unless it did so after a signal."""
        self._ignore_failure_after_signal(trial)
        self._recorder.record_trial_end(trial, Trial.ERROR)

    def on_experiment_end(self, trials: list[Trial], **info: object) -> None:
        """Restore the global state. After a signal, call the remaining callbacks and raise `SystemExit`."""
        exit_code = self.signal_exit_code
        self.restore_global_state()
        if exit_code:
            for callback in self._session.get_callbacks_after(self):
                callback.on_experiment_end(trials=trials, **info)
            # Returning would let the script continue as if training had finished.
            raise SystemExit(exit_code)

    def restore_global_state(self) -> None:
        """Undo the changes to Tune's registry and to the signal handlers. Idempotent."""
        for name, cls in self._original_trainables.items():
            tune.register_trainable(name, cls)
        if self._stop_request:
            self._stop_request.close()
        self._original_trainables = {}

    @property
    def signal_exit_code(self) -> int | None:
        """128 plus the number of the signal that the latest experiment has received, or None."""
        return self._stop_request.exit_code if self._stop_request and self._stop_request.signal else None

    def _ignore_failure_after_signal(self, trial: Trial) -> None:
        if self.signal_exit_code:
            self._recorder.ignore_failure(trial)
            self._preemption.record_failure(trial)

    def _prepare_new_trials(self) -> None:
        with suspend_resource_check(self._session.scheduler) if self._resumer else contextlib.nullcontext():
            self._session.generate_trials()
        new_trials = [trial for trial in self._session.trials if trial.trial_id not in self._known_trial_ids]
        for trial in new_trials:
            validate_trial_config(trial.get_trainable_cls(), trial.config)
            self._session.attach_trial(trial)
            directory = get_trial_directory(trial)
            if list_checkpoints(directory):
                raise ConfigError(
                    f"A new trial would overwrite the checkpoints in {directory}. Resume them with "
                    "Tuner.restore or Tuner.start_or_resume, or give this experiment another name."
                )
            if self._resumer:
                self._resumer.prepare_new_trial(trial)
            elif self._session.is_stock_resume:
                trial.set_config(update_config_code(trial.config))
            self._known_trial_ids.add(trial.trial_id)

    def _replace_trainables(self) -> None:
        for name in self._session.trainable_names:
            cls = get_trainable_cls(name) if isinstance(name, str) else None
            if not (isinstance(cls, type) and issubclass(cls, Algorithm)):
                raise ConfigError(
                    f"FullStateCallback needs an RLlib Algorithm as the trainable, and {name!r} is not one. "
                    "In a function trainable, use RestorableSAC or another restorable class, and remove the callback."
                )
            if not issubclass(cls, FullStateAlgorithm):
                tune.register_trainable(name, restorable(self._original_trainables.setdefault(name, cls)))

    def _complete_stock_resume(self) -> None:
        """Check the trials that Tune has loaded against the journal, and update their checkpoints from storage."""
        session, journal = self._session, self._recorder.journal
        saved = journal.read_experiment()
        entries = {trial_id: journal.read_trial(trial_id) for trial_id in saved.trial_ids} if saved else {}
        # `restart_errored` gives a failed trial a new id.
        expected_ids = {trial_id for trial_id, entry in entries.items() if entry.status != Trial.ERROR}
        missing_ids = expected_ids - {trial.trial_id for trial in session.trials}
        if missing_ids or (entries and not session.has_loaded_snapshot):
            raise RestoreError(
                f"Tune's snapshot in {session.directory} is truncated or out of date, and trials would start from "
                "zero. Use rllib_restore_fix.Tuner.restore, which does not need the snapshot."
            )
        self._recorder.entries = entries
        self._recorder.config_updates = saved.config_updates if saved else []
        restore_trial_filter(session)
        for instance in session.user_objects:
            update_instance_class(instance)
        for trial in session.trials:
            if not trial.is_finished():
                trial.set_config(update_config_code(trial.config))
                # Until it has its own directory, a restarted trial refers to that of the failed trial.
                trial.init_local_path()
                self._resume_from_storage(trial)
                trial.set_config(get_replayed_config(session.base_scheduler, trial) or trial.config)
        reconcile_scheduler(session)

    def _resume_from_storage(self, trial: Trial) -> None:
        register_stored_checkpoints(trial)
        terminate_if_complete(trial, self._recorder.entries.get(trial.trial_id), self._session)

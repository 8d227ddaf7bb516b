"""Adds the trials of a saved experiment to a running session, each at its newest valid checkpoint."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from rllib_restore_fix import compat
from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.serialization.nested import KeyPath
from rllib_restore_fix.state.common.rng import apply_rng_state
from rllib_restore_fix.tune import param_space
from rllib_restore_fix.tune.checkpoints import (
    copy_exploited_checkpoint,
    get_checkpoint_directory,
    get_exploited_checkpoint,
)
from rllib_restore_fix.tune.edited_code import update_config_code
from rllib_restore_fix.tune.internals.pbt_replay import get_replayed_config
from rllib_restore_fix.tune.internals.reallocation import resume_reallocations, set_base_resources
from rllib_restore_fix.tune.internals.schedulers import (
    add_trial_to_scheduler,
    get_mutable_settings,
    rebuild_scheduler,
    reconcile_scheduler,
    restore_scheduler_state,
)
from rllib_restore_fix.tune.internals.searchers import (
    complete_finished_trials,
    get_search_space,
    recover_missing_trials,
    restore_searcher_state,
    resume_generating_trials,
    stop_generating_trials,
)
from rllib_restore_fix.tune.internals.session import Session
from rllib_restore_fix.tune.internals.trials import get_resources, get_trial_directory, get_trial_storage
from rllib_restore_fix.tune.journal import ConfigUpdate, TrialEntry
from rllib_restore_fix.tune.recorder import Recorder, is_ended_by_stop_condition
from rllib_restore_fix.tune.result_log import read_rows
from rllib_restore_fix.tune.saved_experiment import SavedExperiment, read_experiment
from rllib_restore_fix.tune.trial_config import TrialScaler, override_trial_config, undo_scaling
from rllib_restore_fix.tune.trial_status import ResumeOptions, prepare_saved_trial

if TYPE_CHECKING:
    from ray.tune import PlacementGroupFactory

logger = logging.getLogger("rllib_restore_fix")


class ExperimentResumer:
    """Carries out `Tuner.restore` inside the session that `fit` starts."""

    def __init__(self, session: Session, recorder: Recorder, options: ResumeOptions) -> None:
        self._session, self._recorder, self._options = session, recorder, options
        self._scaler = TrialScaler(options.scale_to_cluster)
        self._deferred_resources: dict[Trial, PlacementGroupFactory] = {}

    def restore_trials(self) -> None:
        """Add the saved trials to the session, and restore its searcher and scheduler."""
        session, recorder, options = self._session, self._recorder, self._options
        saved = read_experiment(session.directory)
        entry = saved.experiment_entry
        saved_trials = self._collect_trials(saved)
        for trial in saved_trials:
            trial.set_config(update_config_code(trial.config, options.new_space))
        recorder.entries, recorder.config_updates = saved.trial_entries, entry.config_updates
        updates = self._get_new_updates(self._find_space_changes(saved_trials))
        recorder.config_updates = [*recorder.config_updates, *updates]

        active_ids = {trial.trial_id for trial in saved_trials if not trial.is_finished()}
        if entry.active_trial_ids is not None:
            # The entries of trials are written first, so after a kill their statuses can be ahead of the scheduler.
            active_ids = set(entry.active_trial_ids)
        _copy_exploited_checkpoints(saved_trials)
        trials = [prepare_saved_trial(trial, self._ensure_entry(trial), session, options) for trial in saved_trials]
        for trial in trials:
            if trial.status == Trial.PAUSED and not entry.scheduler_state:
                trial.set_status(Trial.PENDING)  # The state of the scheduler that paused it was not saved.
        saved_resources = {trial: get_resources(trial) for trial in trials if not trial.is_finished()}
        # Extended trials are added last, because the scheduler's state depends on those that were running.
        for trial in sorted(trials, key=lambda trial: trial.trial_id not in active_ids and not trial.is_finished()):
            self._add_trial(trial, updates, can_defer=trial.trial_id not in active_ids)
        self._restore_scheduler(saved, saved_trials, active_ids)
        self._restore_resources(saved_resources)
        complete_finished_trials(session, active_ids)
        for file in session.directory.list_children():
            if file.name.startswith("pbt_"):
                session.stage_file(file)  # PBT appends to the staged copies of its logs.
        if entry.rng_state:
            # Otherwise a script that seeds the global generators would sample its first configs again.
            apply_rng_state(entry.rng_state)

    def add_deferred_trials(self) -> None:
        """Add as many deferred trials to the controller as `max_concurrent_trials` allows."""
        session = self._session
        while session.deferred_trials and session.can_add_trial():
            trial = session.deferred_trials.pop(0)
            session.add_trial(trial)
            session.set_resources(trial, self._deferred_resources.pop(trial))

    def prepare_new_trial(self, trial: Trial) -> None:
        """Apply the config updates of all restores and the current stop criteria to a newly generated trial."""
        config = update_config_code(trial.config, self._options.new_space)
        config = param_space.resolve_placeholders(config, self._session.trials[0].config)
        config, resources = self._scale_config(trial, _apply_updates(trial, config, self._recorder.config_updates))
        trial.set_config(config)
        trial.stopping_criterion = self._session.stop_criteria
        self._session.set_resources(trial, resources)
        set_base_resources(self._session.scheduler, resources)

    def update_replayed_config(self, trial: Trial) -> None:
        """Apply the updates of all restores to the config that PBT replay has just assigned, and scale it."""
        config = _apply_updates(trial, trial.config, self._recorder.config_updates)
        config, resources = self._scale_config(trial, config)
        trial.set_config(config)
        self._session.set_resources(trial, resources)

    def _restore_scheduler(self, saved: SavedExperiment, saved_trials: list[Trial], active_ids: set[str]) -> None:
        """Restore or rebuild the scheduler, and report the trials that have ended or were extended since its save."""
        session, state = self._session, saved.experiment_entry.scheduler_state
        added_trials = session.controller.get_trials()
        if not state:
            if session.has_scheduler:
                rebuild_scheduler(session, {trial: _read_flat_results(trial) for trial in added_trials})
            reconcile_scheduler(session)
            return
        restore_time_budget = not self._options.has_new_stop_condition
        restore_scheduler_state(session, state, saved.scheduler_records, saved_trials, restore_time_budget)
        for trial in added_trials:
            if not trial.is_finished() and trial.trial_id not in active_ids:
                add_trial_to_scheduler(session, trial)
        ended_trials = [trial for trial in saved_trials if trial.is_finished() and trial.trial_id in active_ids]
        reconcile_scheduler(session)
        for trial in ended_trials:
            session.notify_scheduler_of_end(trial)

    def _restore_resources(self, saved_resources: dict[Trial, PlacementGroupFactory]) -> None:
        session = self._session
        kept_resources = resume_reallocations(session.scheduler, saved_resources, self._scaler.can_schedule)
        for trial, resources in kept_resources.items():
            if trial in self._deferred_resources:
                trial.update_resources(resources)
                self._deferred_resources[trial] = resources
            else:
                session.set_resources(trial, resources)

    def _get_new_updates(self, space_changes: dict[KeyPath, Any]) -> list[ConfigUpdate]:
        overrides = self._options.overrides
        earlier_overrides = [update for update in self._recorder.config_updates if not isinstance(update, list)]
        # A requeued job passes the same overrides again, which must not undo PBT's mutations since the last restore.
        is_repeated = not space_changes and param_space.has_same_fingerprint(earlier_overrides[-1:], [overrides])
        updates: list[ConfigUpdate] = []
        if space_changes:
            updates.append(list(space_changes.items()))
        if overrides and not is_repeated:
            updates.append(overrides)
        return updates

    def _collect_trials(self, saved: SavedExperiment) -> list[Trial]:
        """Restore the searcher, and return the saved trials followed by those that the snapshot lacks."""
        session = self._session
        has_searcher_state = restore_searcher_state(session, saved.experiment_entry.searcher_files, saved.trials)
        if self._options.has_new_stop_condition:
            resume_generating_trials(session)
        for trial in saved.trials:
            session.attach_trial(trial)
        if saved.unlisted_trials:
            names = sanitize_text(", ".join(unlisted.directory_name for unlisted in saved.unlisted_trials))
            logger.warning("Found trials that Tune's snapshot does not list: %s.", names)
        uncounted_trials = [] if has_searcher_state else saved.trials
        trials = saved.trials + recover_missing_trials(session, saved.unlisted_trials, uncounted_trials)
        if not has_searcher_state and not (self._options.new_space or self._options.old_space):
            logger.warning("No search space is stored, so no new trials are generated. Pass param_space= to get them.")
            stop_generating_trials(session)
        return trials

    def _find_space_changes(self, trials: list[Trial]) -> dict[KeyPath, Any]:
        options = self._options
        if options.new_space is None:
            return {}
        old_space = options.old_space or get_search_space(self._session)
        changes = param_space.find_changed_constants(old_space, options.new_space)
        mutable_settings = get_mutable_settings(self._session.base_scheduler)
        for trial in trials:
            param_space.reject_changes_to_mutated_settings(trial, old_space, changes, mutable_settings)
        return changes

    def _ensure_entry(self, trial: Trial) -> TrialEntry:
        """Return the trial's journal entry, deriving one from its last result if stock Tune ran it."""
        entries, has_scheduler = self._recorder.entries, self._session.has_scheduler
        if trial.trial_id not in entries:
            entry, result = TrialEntry(("", ""), trial.status), trial.run_metadata.last_result
            if result.get("done"):
                entry.final_iteration = result["training_iteration"]
                entry.ended_by_stop_condition = is_ended_by_stop_condition(
                    trial, result, self._options.old_stopper, has_scheduler
                )
            elif trial.status == Trial.TERMINATED and has_scheduler:
                entry.final_iteration = result.get("training_iteration", 0)
            entries[trial.trial_id] = entry
        return entries[trial.trial_id]

    def _add_trial(self, trial: Trial, updates: list[ConfigUpdate], can_defer: bool) -> None:
        session = self._session
        # A finished trial is updated too, because a later restore may extend it.
        config = _apply_updates(trial, undo_scaling(trial.config), updates)
        if trial.is_finished():
            trial.set_config(config)
            session.add_trial(trial)
            return
        if replayed_config := get_replayed_config(session.base_scheduler, trial):
            config = _apply_updates(trial, replayed_config, self._recorder.config_updates)
        config, resources = self._scale_config(trial, config)
        trial.set_config(config)
        if can_defer and not session.can_add_trial():
            trial.update_resources(resources)
            session.deferred_trials.append(trial)
            self._deferred_resources[trial] = resources
        else:
            session.add_trial(trial)
            session.set_resources(trial, resources)

    def _scale_config(self, trial: Trial, config: dict[str, Any]) -> tuple[dict[str, Any], PlacementGroupFactory]:
        _, fixed_settings = override_trial_config(trial.get_trainable_cls(), config, self._options.overrides)
        return self._scaler.scale_config(trial, config, fixed_settings)


def _apply_updates(trial: Trial, config: dict[str, Any], updates: list[ConfigUpdate]) -> dict[str, Any]:
    algorithm_class = trial.get_trainable_cls()
    for update in updates:
        if isinstance(update, list):
            config = param_space.apply_changes(config, dict(update))
        else:
            config, _ = override_trial_config(algorithm_class, config, update)
    return config


def _read_flat_results(trial: Trial) -> list[dict[str, Any]]:
    return list(map(flatten_dict, read_rows(get_trial_directory(trial))))


def _copy_exploited_checkpoints(trials: list[Trial]) -> None:
    """Complete each PBT exploit that was interrupted before the trial had a copy or a later checkpoint."""
    for trial in trials:
        trial.init_local_path()
        exploited = get_exploited_checkpoint(trial)
        next_index = compat.get_last_checkpoint_index(get_trial_storage(trial)) + 1
        if exploited and not get_checkpoint_directory(trial, next_index).exists():
            copy_exploited_checkpoint(trial, exploited)

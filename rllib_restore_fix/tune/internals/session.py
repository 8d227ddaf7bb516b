"""Access to the running experiment: its controller, trials and directories."""

from __future__ import annotations

import copy
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import (
    FIFOScheduler,
    HyperBandScheduler,
    PopulationBasedTraining,
    ResourceChangingScheduler,
    TrialScheduler,
)
from ray.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Searcher, SearchGenerator

from rllib_restore_fix import compat
from rllib_restore_fix.compat.frames import find_frame, read_locals
from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.storage.commit import write_atomically
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.tune.internals.reallocation import suspend_resource_check
from rllib_restore_fix.tune.internals.trial_filter import TrialFilter
from rllib_restore_fix.tune.internals.trials import clear_errors, get_final_result, get_trial_storage, is_save_due
from rllib_restore_fix.tune.internals.tuner_state import TUNER_FILE

if TYPE_CHECKING:
    from threading import Event

    from ray.train._internal.storage import StorageContext
    from ray.tune import Callback, Experiment, PlacementGroupFactory, Stopper


def find_session() -> Session:
    """Return the `tune.run` call on the stack, which Tune does not pass to callbacks. Call it from `Callback.setup`.

    Raises:
        RestoreError: The caller is not running inside `tune.run`.
        FrameInspectionError: `tune.run` lacks a local variable that is needed.
    """
    frame = find_frame(lambda frame: isinstance(frame.f_locals.get("runner"), TuneController))
    if frame is None:
        raise RestoreError("FullStateCallback cannot find Tune's controller. Pass the callback to Tuner or tune.run.")
    controller, experiments, interrupt_event, resume = read_locals(
        frame, "runner", "experiments", "experiment_interrupted_event", compat.RESUME_ARGUMENT
    )
    return Session(controller, experiments, interrupt_event, is_stock_resume=resume not in (None, False))


class Session:
    """One call of `tune.run`.

    Attributes:
        is_stock_resume: Whether Tune was asked to resume from its own snapshot.
        deferred_trials: Resumed trials that wait for `max_concurrent_trials`. The controller does not have them yet.
        directory: The experiment's directory in `storage_path`.
        staging_directory: The local directory that Tune's driver writes to and uploads from.
        trial_filter: The wrapper that this session has put around its `Searcher`, or None if it has no `Searcher`.
    """

    def __init__(
        self, controller: TuneController, experiments: list[Experiment], interrupt_event: Event, is_stock_resume: bool
    ) -> None:
        self.controller = controller
        self.experiments = experiments
        self._interrupt_event = interrupt_event
        self.is_stock_resume = is_stock_resume
        self.deferred_trials: list[Trial] = []
        self._storage: StorageContext = controller._storage  # type: ignore[assignment]
        self.directory = Location.resolve(self._storage.experiment_fs_path, self._storage.storage_filesystem)
        self.staging_directory = Path(compat.get_staging_path(self._storage))
        self.trial_filter: TrialFilter | None = None
        if isinstance(generator := controller.search_alg, SearchGenerator):
            generator.searcher = self.trial_filter = TrialFilter(generator.searcher, self._can_suggest_trial)

    @property
    def has_loaded_snapshot(self) -> bool:
        """Whether Tune has resumed from its own snapshot."""
        return bool(self.controller.resumed)

    @property
    def trials(self) -> list[Trial]:
        """The controller's trials, followed by the deferred ones."""
        return [*self.controller.get_trials(), *self.deferred_trials]

    @property
    def trainable_names(self) -> list[str]:
        """The name of each experiment's trainable in Tune's registry."""
        return [experiment.spec["run"] for experiment in self.experiments]

    @property
    def stop_criteria(self) -> dict[str, Any]:
        """A copy of `RunConfig.stop` if it is a dict, and otherwise an empty dict."""
        return dict(self.experiments[0].spec["stop"])

    @property
    def stopper(self) -> Stopper | None:
        """The controller's stopper, or None if the experiment configures none."""
        return self.controller._stopper if self.experiments[0].stopper else None

    @property
    def scheduler(self) -> TrialScheduler:
        """The trial scheduler."""
        return self.controller.scheduler_alg

    @property
    def base_scheduler(self) -> TrialScheduler:
        """The scheduler that stops, pauses and mutates trials, which a `ResourceChangingScheduler` may wrap."""
        scheduler = self.scheduler
        while isinstance(scheduler, ResourceChangingScheduler):
            scheduler = scheduler._base_scheduler
        return scheduler

    @property
    def searchers(self) -> list[Searcher]:
        """The wrappers of the experiment's `Searcher`, outermost first, followed by it. Excludes `trial_filter`."""
        searchers = [self.trial_filter.searcher] if self.trial_filter else []
        while searchers and hasattr(searchers[-1], "searcher"):
            searchers.append(searchers[-1].searcher)
        return searchers

    @property
    def user_objects(self) -> list[object]:
        """The callbacks, the stopper and the schedulers, whose classes the user's script may define."""
        schedulers = [self.scheduler] + ([] if self.base_scheduler is self.scheduler else [self.base_scheduler])
        return [*self.controller._callbacks, self.controller._stopper, *schedulers]  # type: ignore[misc]

    @property
    def has_scheduler(self) -> bool:
        """Whether the scheduler is other than the default, which never stops or pauses a trial."""
        return type(self.scheduler) is not FIFOScheduler

    @property
    def has_result_dependent_state(self) -> bool:
        """Whether a result can change the state of the scheduler, stopper or searcher."""
        if self.has_scheduler or self.stopper:
            return True
        if not self.trial_filter:
            return not isinstance(self.controller.search_alg, BasicVariantGenerator)
        stateless_methods = (Searcher.on_trial_result, ConcurrencyLimiter.on_trial_result)
        return any(type(searcher).on_trial_result not in stateless_methods for searcher in self.searchers)

    def generate_trials(self) -> None:
        """Generate the next trials now. Tune does so after `on_step_begin`, and schedules them without another hook."""
        self.controller._maybe_update_trial_queue()

    def add_trial(self, trial: Trial) -> None:
        """Add a saved trial to the controller, keeping its config."""
        # With resolvers, Tune would reset the config to its value before any mutation.
        resolvers, self.controller._placeholder_resolvers = self.controller._placeholder_resolvers, None
        config = trial.config
        try:
            trial._setup_default_resource = True
            with suspend_resource_check(self.scheduler):
                self.controller.add_trial(trial)
            trial.set_config(config)  # A scheduler may assign the initial config in `on_trial_add`.
            if not trial.is_finished() and isinstance(self.controller.search_alg, BasicVariantGenerator):
                self.controller.search_alg._live_trials.add(trial.trial_id)
        finally:
            self.controller._placeholder_resolvers = resolvers

    def set_resources(self, trial: Trial, resources: PlacementGroupFactory) -> None:
        """Change the resources of a trial that the controller has already queued."""
        pending_trials = self.controller._resources_to_pending_trials
        pending_trials[trial.placement_group_factory].discard(trial)  # type: ignore[index]
        trial.update_resources(resources)
        if trial.status == Trial.PENDING:
            pending_trials[resources].add(trial)

    def terminate_trial(self, trial: Trial) -> None:
        """Terminate a trial that has no actor, as if it had just reported its last result.

        If the controller does not have `trial` yet, the caller must notify the scheduler and the searcher.
        """
        if trial in self.controller._trials:
            self.controller._set_trial_status(trial, Trial.TERMINATED)
            self.controller._live_trials.discard(trial)
            self.controller._mark_trial_to_checkpoint(trial)
            self.notify_scheduler_of_end(trial)
            self.notify_searcher_of_end(trial)
        else:
            trial.set_status(Trial.TERMINATED)

    def request_save(self, trial: Trial, result: dict[str, Any]) -> None:
        """Make Tune save a checkpoint after `result`. Call it from `on_trial_result`."""
        if trial.is_saving or is_save_due(trial, result):
            return
        if compat.CALLBACKS_CAN_REQUEST_SAVE:
            result["should_checkpoint"] = True
        else:
            self.controller._schedule_trial_save(trial, result)

    def cancel_next_iteration(self, trial: Trial) -> None:
        """Keep a trial idle after its current save."""
        decisions = self.controller._cached_trial_decisions
        if decisions.get(trial.trial_id) == TrialScheduler.CONTINUE:
            decisions[trial.trial_id] = TrialScheduler.NOOP

    def clear_cached_decision(self, trial: Trial) -> None:
        """Drop the STOP that Tune caches when PBT pauses a saving trial, and would apply after its next save."""
        self.controller._cached_trial_decisions.pop(trial.trial_id, None)

    def interrupt_experiment(self) -> None:
        """Make Tune write its snapshot and shut down, as Ctrl-C does in stock Tune."""
        self._interrupt_event.set()

    def end_without_ray(self) -> None:
        """Write Tune's snapshot and call `on_experiment_end`. Tune's own shutdown would first wait for the actors."""
        self.controller.checkpoint(force=True, wait=True)
        self.controller.end_experiment_callbacks()

    def revert_failure(self, trial: Trial) -> None:
        """Make Tune's snapshot list `trial` as unfinished. Call it only after the last step has scheduled actors."""
        if trial.status == Trial.ERROR:
            clear_errors(trial)
            self.controller._set_trial_status(trial, Trial.PENDING)
            trial.run_metadata.invalidate_cache()
            self.controller._mark_trial_to_checkpoint(trial)

    def disable_forced_snapshots(self) -> None:
        """Keep Tune from writing and uploading its snapshot after every `num_to_keep` checkpoints of a trial."""
        self.controller._checkpoint_manager._sync_every_n_trial_checkpoints = None

    def get_callbacks_after(self, callback: Callback) -> list[Callback]:
        """Return the callbacks that Tune calls after `callback`."""
        callbacks = list(self.controller._callbacks)  # type: ignore[call-overload]
        return list(callbacks[callbacks.index(callback) + 1 :])

    def attach_trial(self, trial: Trial) -> None:
        """Point a trial that an earlier session created or planned at the experiment's current location."""
        checkpoint_index = get_trial_storage(trial).current_checkpoint_index
        trial.storage = self.create_trial_storage(trial.relative_logdir, checkpoint_index)
        trial.stub = False
        trial.init_local_path()

    def create_trial_storage(self, directory_name: str | None, checkpoint_index: int) -> StorageContext:
        """Return a copy of the experiment's storage context for one trial."""
        storage = copy.copy(self._storage)
        storage.trial_dir_name, storage.current_checkpoint_index = directory_name, checkpoint_index
        return storage

    def notify_scheduler_of_end(self, trial: Trial) -> None:
        """Report the end of a finished `trial` to the scheduler, which must still consider it active."""
        controller, result = self.controller._wrapped(), get_final_result(trial)
        if trial.status == Trial.ERROR:
            self.scheduler.on_trial_error(controller, trial)
        elif result and result.get("done"):
            self.scheduler.on_trial_complete(controller, trial, result)
        else:
            self.scheduler.on_trial_remove(controller, trial)

    def notify_searcher_of_end(self, trial: Trial) -> None:
        """Report the end of a finished `trial` to the searcher. Tune's own search algorithms ignore a repetition."""
        has_failed = trial.status == Trial.ERROR
        result = None if has_failed else get_final_result(trial)
        self.controller.search_alg.on_trial_complete(trial.trial_id, result=result, error=has_failed)

    def can_add_trial(self) -> bool:
        """Return whether `max_concurrent_trials` allows another trial. Tune checks only the trials it generates."""
        limiter = self.searchers[0] if self.trial_filter else self.controller.search_alg
        limit = getattr(limiter, "max_concurrent", 0)
        active_count = sum(not trial.is_finished() for trial in self.controller.get_trials())
        needs_all_trials = isinstance(self.base_scheduler, PopulationBasedTraining | HyperBandScheduler)
        return not limit or active_count < limit or needs_all_trials

    def _can_suggest_trial(self) -> bool:
        """Return false if trials that the searcher does not count exhaust the concurrency limit."""
        open_ids = self.trial_filter.open_trial_ids if self.trial_filter else set()
        has_uncounted_trial = any(not trial.is_finished() and trial.trial_id not in open_ids for trial in self.trials)
        return not has_uncounted_trial or self.can_add_trial()

    @property
    def _uses_staging(self) -> bool:
        return Location.resolve(self.staging_directory) != self.directory

    def unstage_tuner_file(self, publish: bool) -> None:
        """Remove the staged copy of `TUNER_FILE`, which Tune would upload repeatedly and not atomically.

        Args:
            publish: Whether to write it to the experiment's directory first. If false, the original is there already.
        """
        staged_file = self.staging_directory / TUNER_FILE
        if self._uses_staging and staged_file.exists():
            if publish:
                write_atomically(self.directory / TUNER_FILE, staged_file.read_bytes())
            staged_file.unlink()

    def stage_file(self, file: Location) -> None:
        """Copy `file` into the staging directory."""
        if not self._uses_staging:
            return
        self.staging_directory.mkdir(parents=True, exist_ok=True)
        with file.open() as source, (self.staging_directory / file.name).open("wb") as destination:
            shutil.copyfileobj(source, destination)

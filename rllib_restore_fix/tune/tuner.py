"""A drop-in replacement for `tune.Tuner` that resumes experiments exactly."""

from __future__ import annotations

import copy
import functools
import os
import pickle
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

import ray
from ray import tune
from ray.tune.stopper import CombinedStopper, FunctionStopper, Stopper

from rllib_restore_fix import compat
from rllib_restore_fix.config.overrides import Overrides
from rllib_restore_fix.console import suppress_log_warnings
from rllib_restore_fix.errors import ConfigError, CorruptCheckpointError, NoCheckpointError
from rllib_restore_fix.storage.commit import write_atomically
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.tune.callback import FullStateCallback
from rllib_restore_fix.tune.edited_code import update_value_code
from rllib_restore_fix.tune.internals.tuner_state import TUNER_FILE, TunerState, get_experiment_directory
from rllib_restore_fix.tune.journal import Journal
from rllib_restore_fix.tune.loggers import replace_stock_loggers
from rllib_restore_fix.tune.param_space import has_same_fingerprint
from rllib_restore_fix.tune.preemption import create_stop_request
from rllib_restore_fix.tune.trial_status import ErroredAction, ResumeOptions

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    # Tune's own annotations, as `tune.with_resources` returns a type that is wider than `type[Algorithm]`.
    TrainableSpec = str | type[tune.Trainable] | Callable[..., Any]
    ParamSpace = dict[str, Any] | AlgorithmConfig
    StopCondition = Mapping[str, float] | Stopper | list[Stopper] | Callable[[str, dict[str, Any]], bool]


class Tuner(tune.Tuner):
    """A `tune.Tuner` for RLlib whose trials write full-state checkpoints, and whose experiment survives a kill.

    It adds `FullStateCallback`, and replaces Tune's JSON, CSV and TensorBoard loggers with one that logs each
    iteration exactly once across restores. Resume with `Tuner.restore` or `Tuner.start_or_resume`.

    Args:
        trainable: An RLlib Algorithm: its registered name, its class, or `tune.with_resources` of its class.
        param_space: The search space, as a dict or an `AlgorithmConfig`.
        tune_config: As for `tune.Tuner`.
        run_config: As for `tune.Tuner`, except that `storage_path` may be relative. It is not modified.
        **kwargs: The private arguments of `tune.Tuner`.

    Raises:
        RestoreError: Ray is connected through Ray Client.
    """

    def __init__(
        self,
        trainable: TrainableSpec | None = None,
        *,
        param_space: ParamSpace | None = None,
        tune_config: tune.TuneConfig | None = None,
        run_config: tune.RunConfig | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("_tuner_internal"):
            super().__init__(**kwargs)
            return
        run_config = copy.copy(run_config) or compat.RunConfig()
        _add_callbacks(run_config)
        storage_path = run_config.storage_path
        if storage_path and run_config.storage_filesystem is None and "://" not in str(storage_path):
            run_config.storage_path = Location.resolve(storage_path).path
        super().__init__(
            trainable,
            param_space=param_space,  # type: ignore[arg-type]
            tune_config=tune_config,
            run_config=run_config,
            **kwargs,
        )
        state = TunerState(self)
        directory = state.directory
        write_param_space = functools.partial(Journal(directory).write_param_space, state.internal.param_space)
        _get_full_state_callback(state.run_config).on_validated = write_param_space
        # Scripts often construct a Tuner and then restore instead, so an existing experiment is unchanged until `fit`.
        if not _has_started(directory):
            write_param_space()
            write_atomically(directory / TUNER_FILE, state.to_bytes())

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: FileSystem | None = None) -> bool:
        """Return whether `path` is the directory of a Tuner's experiment.

        Args:
            path: An absolute or relative path, or a URI.
            storage_filesystem: The filesystem of `path`, if it is neither local nor given by the URI.

        Raises:
            ConfigError: `path` is empty, or is a URI that cannot be opened.
        """
        return (Location.resolve(path, storage_filesystem) / TUNER_FILE).exists()

    @classmethod
    def restore(  # type: ignore[override]
        cls,
        path: str | os.PathLike[str] | Location,
        trainable: TrainableSpec,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: ParamSpace | None = None,
        storage_filesystem: FileSystem | None = None,
        _resume_config: tune.ResumeConfig | None = None,
        *,
        overrides: Overrides = None,
        fit: bool = True,
        stop: StopCondition | None = None,
    ) -> Tuner:
        """Return a Tuner whose `fit` resumes each trial from its newest valid checkpoint.

        The experiment may have been started by stock Tune. `param_space` and `overrides` are validated when `fit`
        begins; if they are rejected, they and `stop` are not stored. Otherwise all three also apply to later restores.

        Args:
            path: The experiment's directory, as an absolute or relative path or a URI.
            trainable: The trainable with which the experiment was started.
            resume_unfinished: Whether to resume the unfinished trials. If false, they are terminated.
            resume_errored: Whether to resume the failed trials from their checkpoints.
            restart_errored: Whether to restart the failed trials from zero. `resume_errored` takes precedence.
            param_space: The search space; by default the stored one. Changed constants apply to all trials.
            storage_filesystem: The filesystem of `path`, if it is neither local nor given by the URI.
            _resume_config: As for `tune.Tuner.restore`. Replaces the three flags above.
            overrides: New settings for every trial: a dict with nested or dotted keys, or a function of the config.
            fit: Whether to scale trials down to this cluster. If false, an unschedulable trial is an error.
            stop: Replaces `RunConfig.stop`, and extends the trials that the previous condition ended.

        Returns:
            The Tuner. No trial runs until its `fit` is called.

        Raises:
            NoCheckpointError: `path` contains no `tuner.pkl`.
            CorruptCheckpointError: `tuner.pkl` is corrupt, or the stored search space is and `param_space` is None.
            RestoreError: Ray is connected through Ray Client, or a newer release wrote the journal.
        """
        directory = Location.resolve(path, storage_filesystem)
        state = _load_tuner_state(directory, trainable)
        run_config, journal = state.run_config, Journal(directory)
        errored_action: ErroredAction = "resume" if resume_errored else "restart" if restart_errored else "skip"
        if _resume_config:
            # Ray annotates both fields as str, but they are enum members.
            resume_unfinished = _resume_config.unfinished.value == "resume"  # type: ignore[attr-defined]
            errored_action = _resume_config.errored.value  # type: ignore[attr-defined]
        # The setter converts an AlgorithmConfig to a dict.
        state.internal.param_space = param_space  # type: ignore[assignment]
        new_space = state.internal.param_space
        old_space = _read_stored_space(journal, is_required=param_space is None)
        state.internal.param_space = new_space or old_space
        old_stopper = _convert_to_stopper(run_config.stop)
        _update_argument_code(state)
        if stop is not None:
            run_config.stop = stop  # type: ignore[assignment]
        _add_callbacks(run_config)
        # Serialized now, because `fit` changes the scheduler and the searcher that the state contains.
        tuner_bytes = state.to_bytes()

        def write_arguments() -> None:
            write_atomically(directory / TUNER_FILE, tuner_bytes)
            if new_space:
                journal.write_param_space(new_space)

        callback = _get_full_state_callback(run_config)
        callback.on_validated = write_arguments
        callback.resume_options = ResumeOptions(
            resume_unfinished=resume_unfinished,
            errored_action=errored_action,
            overrides=overrides,
            scale_to_cluster=fit,
            has_new_stop_condition=stop is not None,
            old_stopper=old_stopper,
            old_space=old_space,
            new_space=new_space,
        )
        state.disable_stock_resume()
        return cls(_tuner_internal=state.internal)

    @classmethod
    def start_or_resume(
        cls,
        trainable: TrainableSpec,
        *,
        run_config: tune.RunConfig,
        param_space: ParamSpace | None = None,
        tune_config: tune.TuneConfig | None = None,
        overrides: Overrides = None,
        fit: bool = True,
    ) -> Tuner:
        """Return a Tuner that starts the experiment `run_config.name`, or resumes it, failed trials included.

        Args:
            trainable: An RLlib Algorithm: its registered name, its class, or `tune.with_resources` of its class.
            run_config: Must have a `name`. On a resume, only a changed `stop` takes effect.
            param_space: The search space. On a resume, changed constants apply to all trials.
            tune_config: Used only by the first start.
            overrides: New settings for every trial: a dict with nested or dotted keys, or a function of the config.
            fit: Whether to scale trials down to this cluster. If false, an unschedulable trial is an error.

        Returns:
            The Tuner. No trial runs until its `fit` is called.

        Raises:
            ConfigError: `run_config` has no name, or `tune_config.num_samples` differs from the first start's.
            RestoreError: As for `restore`, including its subclasses.
        """
        if not run_config.name:
            raise ConfigError("start_or_resume needs RunConfig(name=...) to find the experiment again.")
        directory = get_experiment_directory(run_config, run_config.name)
        if not _has_started(directory):
            # The constructor writes the files that `restore` reads.
            cls(trainable, param_space=param_space, tune_config=tune_config, run_config=run_config)
        state = _load_tuner_state(directory, trainable)
        if tune_config and tune_config.num_samples != state.tune_config.num_samples:
            raise ConfigError(
                f"{directory} was started with num_samples={state.tune_config.num_samples}, which a resume cannot "
                f"change to {tune_config.num_samples}. Keep the value, or give the new experiment another name."
            )
        stop = None if has_same_fingerprint(state.run_config.stop, run_config.stop) else run_config.stop or {}
        return cls.restore(
            directory,
            trainable,
            resume_errored=True,
            param_space=param_space,
            overrides=overrides,
            fit=fit,
            stop=stop,
        )

    def fit(self) -> tune.ResultGrid:
        """Run the experiment.

        Returns:
            The result of each trial. A trial's failure is in its `Result.error`, and is not raised.

        Raises:
            ConfigError: The trainable, a trial's config, or the `param_space` or `overrides` of a restore cannot be
                used, or a trial cannot be scheduled on this cluster.
            CorruptCheckpointError: A trial has checkpoints, but none is valid.
            SystemExit: With 128 plus the number of SIGTERM, SIGINT or SIGUSR1, once the running trials have saved.
        """
        callback = _get_full_state_callback(TunerState(self).run_config)
        _start_ray()
        try:
            return super().fit()
        except Exception as error:
            if callback.signal_exit_code:
                # Tune's shutdown fails if the signal has also ended Ray's processes.
                raise SystemExit(callback.signal_exit_code) from error
            raise
        finally:
            callback.restore_global_state()


def _start_ray() -> None:
    """Call `ray.init` if Tune would, but so that Ray's processes survive SIGUSR1."""
    if ray.is_initialized() or os.environ.get("TUNE_DISABLE_AUTO_INIT") == "1":
        return
    with create_stop_request() as stop_request, stop_request.guard_ray_start():
        ray.init()
    if stop_request.signal:
        raise SystemExit(stop_request.exit_code)


def _add_callbacks(run_config: tune.RunConfig) -> None:
    callbacks = list(run_config.callbacks or [])
    if not any(isinstance(callback, FullStateCallback) for callback in callbacks):
        callbacks.append(FullStateCallback())
    run_config.callbacks = replace_stock_loggers(callbacks)


def _get_full_state_callback(run_config: tune.RunConfig) -> FullStateCallback:
    callbacks = cast("list[tune.Callback]", run_config.callbacks)
    return next(callback for callback in callbacks if isinstance(callback, FullStateCallback))


def _has_started(directory: Location) -> bool:
    """Return whether the experiment has trials. `TUNER_FILE` is no evidence: an early kill can leave it truncated."""
    journal = Journal(directory)
    has_trial_directory = any(
        child.is_directory() and child != journal.directory for child in directory.list_children()
    )
    return has_trial_directory or journal.exists()


def _load_tuner_state(directory: Location, trainable: TrainableSpec) -> TunerState:
    if not (directory / TUNER_FILE).exists():
        raise NoCheckpointError(f"{directory} is not the directory of a Tuner's experiment: it has no {TUNER_FILE}.")
    filesystem = None if directory.is_local else directory.filesystem
    try:
        # Tune would warn about a missing snapshot, which this restore does not need.
        with suppress_log_warnings():
            return TunerState(tune.Tuner.restore(directory.path, trainable, storage_filesystem=filesystem))
    except (EOFError, pickle.UnpicklingError) as error:
        raise CorruptCheckpointError(f"{directory / TUNER_FILE} is truncated or unreadable.") from error


def _update_argument_code(state: TunerState) -> None:
    """Give the callbacks, stop condition, scheduler and searcher in `TUNER_FILE` the current script's code."""
    run_config, tune_config = state.run_config, state.tune_config
    run_config.callbacks = [update_value_code(callback, "A callback") for callback in run_config.callbacks or []]
    run_config.stop = update_value_code(run_config.stop, "RunConfig.stop")
    for name in ("scheduler", "search_alg", "trial_name_creator", "trial_dirname_creator"):
        setattr(tune_config, name, update_value_code(getattr(tune_config, name), f"TuneConfig.{name}"))


def _read_stored_space(journal: Journal, is_required: bool) -> dict[str, Any] | None:
    try:
        return journal.read_param_space()
    except CorruptCheckpointError as error:
        if is_required:
            raise CorruptCheckpointError(f"{error} Pass param_space= to replace it.") from error
        return None


def _convert_to_stopper(stop: object) -> Stopper | None:
    """Return the `Stopper` that Tune creates for `RunConfig.stop`, or None for a dict of criteria."""
    if isinstance(stop, list):
        return CombinedStopper(*stop)
    if isinstance(stop, Stopper):
        return stop
    return FunctionStopper(stop) if callable(stop) else None

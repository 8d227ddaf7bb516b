"""Saving, retention, resuming and preemption for a training loop."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from ray.rllib.algorithms.algorithm import Algorithm

from rllib_restore_fix.algorithms import FullStateAlgorithm
from rllib_restore_fix.compat.processes import has_ray_died
from rllib_restore_fix.console import log_safely
from rllib_restore_fix.errors import (
    ConfigError,
    CorruptCheckpointError,
    RestoreError,
    describe_error,
    format_suggestion,
)
from rllib_restore_fix.formats.discovery import (
    VerifiedCheckpoint,
    fetch_all_files,
    is_checkpoint,
    list_checkpoints,
    open_newest_valid,
    open_verified,
)
from rllib_restore_fix.manager.lost_runners import has_lost_runners, has_omitted_runners
from rllib_restore_fix.manager.retention import RetentionPolicy, convert_to_score
from rllib_restore_fix.manager.save_policy import DEFAULT_KEEP_LAST, SavePolicy
from rllib_restore_fix.manager.startup import build_algorithm
from rllib_restore_fix.manager.stop_conditions import EPISODES, Metrics, flatten_result
from rllib_restore_fix.signals import StopRequest
from rllib_restore_fix.state.core.run_context import get_run_metadata, get_save_cache
from rllib_restore_fix.storage.lease import lock_run_directory
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.stored_checkpoint import StoredCheckpoint

if TYPE_CHECKING:
    from datetime import timedelta
    from os import PathLike

    from pyarrow.fs import FileSystem
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from typing_extensions import Self

    from rllib_restore_fix.config.overrides import Overrides
    from rllib_restore_fix.report import RestoreReport
    from rllib_restore_fix.storage.background import SaveFuture

RestorableT = TypeVar("RestorableT", bound=FullStateAlgorithm)
_LOST_RUNNERS_REASON = "the signal has also ended runners"


class _LostRunnersError(Exception):
    """Discards a save during which a signal has ended runners."""


class CheckpointManager:
    """Keeps the checkpoints of one run in `directory`, as `checkpoint_NNNNNN`, and saves them in the background.

    Inside a `with` block, SIGTERM, SIGINT and SIGUSR1 set `should_stop`. Leaving the block calls `close`.

    Args:
        directory: A local path or a URI, or a path on `filesystem`.
        keep_last: The number of newest checkpoints to keep.
        keep_best: The number of checkpoints with the best `metric` to keep as well.
        keep_every: If set, each iteration that is a multiple of it is saved and kept.
        metric: A key of the result, with "/" between nested keys, such as "env_runners/episode_return_mean".
        mode: Whether the largest or the smallest `metric` is best.
        every: The number of iterations, or the time, between saves. By default the first iteration is saved, and then
            as many as 1% of the wall time allows, but at least one every 10 minutes.
        filesystem: The filesystem of `directory`, if it is not implied by the path.

    Raises:
        ConfigError: An argument is invalid, or `directory` is a file or a checkpoint.
    """

    def __init__(
        self,
        directory: str | PathLike[str],
        *,
        keep_last: int = DEFAULT_KEEP_LAST,
        keep_best: int = 0,
        keep_every: int | None = None,
        metric: str | None = None,
        mode: Literal["max", "min"] = "max",
        every: int | timedelta | None = None,
        filesystem: FileSystem | None = None,
    ) -> None:
        self._directory = Location.resolve(directory, filesystem)
        is_uri = filesystem is None and not self._directory.is_local and isinstance(directory, str)
        self._uri = str(directory) if is_uri else None
        if self._directory.is_file() or is_checkpoint(self._directory):
            raise ConfigError(
                f"{self._directory} is a checkpoint or a file. Pass a run directory, which contains checkpoints."
            )
        self._retention = RetentionPolicy(keep_last, keep_best, keep_every, metric, mode)
        self._save_policy = SavePolicy(every)
        self._stop_request: StopRequest | None = None
        self._resources = contextlib.ExitStack()
        self._confirm_lock: Callable[[], None] | None = None
        self._algorithm: FullStateAlgorithm | None = None
        self._future: SaveFuture | None = None
        self._latest: Location | None = None
        self._saved_iteration: int | None = None
        self._report_at_save: RestoreReport | None = None
        self._scores_by_iteration: dict[int, dict[str, float]] = {}
        """For the latest iteration that was passed to `save`."""
        self._has_warned_about_metric = False
        self._before_save: Callable[[], None] = lambda: None
        """Called before each save, once the lock is confirmed."""
        self._has_lost_runners = False

    def __enter__(self) -> Self:
        """Lock the directory and install the signal handlers. Raises `SaveError` if another process has the lock."""
        self._acquire_lock()
        self._has_lost_runners = False
        self._stop_request = self._resources.enter_context(StopRequest(self._is_stuck))
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        """Call `close`. Its error is only logged if the block has raised another.

        Raises:
            SystemExit: With 128 plus `stop_signal`, in place of an exception that the block raised after a signal.
        """
        try:
            self.close()
        except Exception as close_error:
            is_caused_by_signal = self.should_stop and has_ray_died()
            if not is_caused_by_signal and (error is None or not isinstance(close_error, RestoreError)):
                raise
            if error:
                log_safely(logging.ERROR, str(close_error))
            error = error or close_error
        if self._stop_request and self.should_stop and isinstance(error, Exception):
            # The signal has probably ended Ray's processes too, for which RLlib raises errors of many types.
            log_safely(logging.WARNING, f"Stopped by {describe_error(error)}. The last checkpoint is valid.")
            raise SystemExit(self._stop_request.exit_code) from error

    @property
    def should_stop(self) -> bool:
        """Whether a signal has requested the end of training. Every later `save` is then forced."""
        return self.stop_signal is not None

    @property
    def stop_signal(self) -> int | None:
        """The number of the signal that set `should_stop`, or None."""
        return (self._stop_request and self._stop_request.signal) or None

    @property
    def latest_checkpoint(self) -> str | None:
        """The path or URI of the newest valid checkpoint, or None if there is none. It waits for a background save."""
        self.wait_until_finished()
        if self._latest is None and (candidates := list_checkpoints(self._directory.cache_listing())):
            return self._format_path(open_newest_valid(candidates).location)
        return self._format_path(self._latest) if self._latest else None

    @property
    def best_checkpoint(self) -> str | None:
        """The path or URI of the valid checkpoint with the best `metric`, or None. It waits for a background save."""
        self.wait_until_finished()
        for checkpoint in self._retention.rank_checkpoints(list_checkpoints(self._directory.cache_listing())):
            with contextlib.suppress(CorruptCheckpointError):
                return self._format_path(open_verified(checkpoint).location)
        return None

    @overload
    def restore_or_create(
        self,
        config: AlgorithmConfig,
        algorithm_class: type[RestorableT],
        *,
        overrides: Overrides = None,
        fit: bool = True,
        strict: bool = False,
    ) -> RestorableT: ...

    @overload
    def restore_or_create(
        self,
        config: AlgorithmConfig,
        algorithm_class: type[Algorithm] | None = None,
        *,
        overrides: Overrides = None,
        fit: bool = True,
        strict: bool = False,
    ) -> FullStateAlgorithm: ...

    def restore_or_create(
        self,
        config: AlgorithmConfig,
        algorithm_class: type[Algorithm] | None = None,
        *,
        overrides: Overrides = None,
        fit: bool = True,
        strict: bool = False,
    ) -> FullStateAlgorithm:
        """Restore the newest valid checkpoint. Only if the directory has no checkpoint, build a new algorithm.

        Args:
            config: The complete config. A setting that differs from the checkpoint's takes effect, and is reported.
            algorithm_class: A stock or restorable class. The default is the config's.
            overrides: Settings to change in `config`: a dict with nested or dotted keys, or a function of the config.
            fit: Whether to scale the config down to this cluster. If false, a request that cannot be met is an error.
            strict: Whether to raise if any state cannot be restored.

        Returns:
            The restorable algorithm. Its `restore_report` is None if it is new.

        Raises:
            CorruptCheckpointError: There are checkpoints, but none is valid.
            ConfigError: A setting is unknown, or is incompatible with the cluster or the saved weights.
            SaveError: Another process is training in the directory.
            RestoreError: `strict` is true and state cannot be restored.
        """
        return self._build_algorithm(self._open_latest(), config, algorithm_class, overrides, fit, strict)

    def save(self, algorithm: Algorithm, result: Mapping[str, Any] | None = None, *, force: bool = False) -> bool:
        """Start a background save of `algorithm` if one is due, and then delete the checkpoints that are not kept.

        Args:
            algorithm: A restorable algorithm. If its latest iteration raised, it is not saved.
            result: The result of its latest iteration, which contains `metric`. The default is that of its `train`.
            force: Whether to save even if no save is due.

        Returns:
            Whether a save was started.

        Raises:
            SaveError: The previous save failed, the state could not be captured, or another process has the lock.
            ConfigError: `algorithm` is not restorable, or the directory has the checkpoints of another run.
        """
        if not isinstance(algorithm, FullStateAlgorithm):
            raise ConfigError(
                f"{type(algorithm).__name__} is not restorable. Build it with restore_or_create, or set "
                "config.algo_class = restorable(config.algo_class) before config.build_algo()."
            )
        if self._future and self._future.done():
            self.wait_until_finished()
        if algorithm is not self._algorithm:
            self._reject_other_run(algorithm)
            self._attach_algorithm(algorithm, saved_iteration=None)
        if stop_request := self._get_open_stop_request():
            stop_request.install_handlers()  # The script may have called `ray.init`, which replaces that of SIGTERM.
        iteration = algorithm.iteration
        self._scores_by_iteration = {iteration: self._select_scores(result or algorithm._last_result or {})}
        is_due = self.should_stop or self._retention.is_milestone(iteration) or self._save_policy.is_due(iteration)
        return (force or (is_due and not self._is_saved(algorithm))) and self._start_save(algorithm)

    def wait_until_finished(self) -> None:
        """Wait for the background save, if there is one. Raises `SaveError` if it failed."""
        if future := self._future:
            concurrent.futures.wait([future])
            self._future = None
            future.wait_and_raise_once()

    def close(self) -> None:
        """Save the latest completed iteration, wait for that, restore the signal handlers and release the lock.

        Raises:
            SaveError: That save, or the previous one, failed.
        """
        with self._resources:
            try:
                self._save_final_state()
            finally:
                self._confirm_lock = None

    def _open_latest(self) -> VerifiedCheckpoint | None:
        self._acquire_lock()
        self.wait_until_finished()
        candidates = list_checkpoints(self._directory.cache_listing())
        return open_newest_valid(candidates, fetch_all_files) if candidates else None

    def _build_algorithm(
        self,
        checkpoint: VerifiedCheckpoint | None,
        config: AlgorithmConfig,
        algorithm_class: type[Algorithm] | None,
        overrides: Overrides,
        fit: bool,
        strict: bool,
    ) -> FullStateAlgorithm:
        stop_request = self._get_open_stop_request()
        with stop_request.guard_ray_start() if stop_request else contextlib.nullcontext():
            algorithm = build_algorithm(checkpoint, config, algorithm_class, overrides, fit, strict)
        self._latest = checkpoint.location if checkpoint else None
        self._attach_algorithm(algorithm, saved_iteration=algorithm.iteration)
        return algorithm

    def _acquire_lock(self) -> Callable[[], None]:
        """Lock the directory unless that has been done, and return the function that confirms the lock."""
        if self._confirm_lock is None:
            self._confirm_lock = self._resources.enter_context(lock_run_directory(self._directory))
        return self._confirm_lock

    def _get_open_stop_request(self) -> StopRequest | None:
        return self._stop_request if self._stop_request and self._stop_request.is_open else None

    def _is_stuck(self) -> bool:
        future = self._future
        return has_ray_died() and (future is None or future.done())

    def _reject_other_run(self, algorithm: FullStateAlgorithm) -> None:
        self._acquire_lock()
        self.wait_until_finished()
        for checkpoint in list_checkpoints(self._directory.cache_listing()):
            with contextlib.suppress(CorruptCheckpointError):
                manifest = StoredCheckpoint(checkpoint).manifest
                is_same_run = manifest and manifest.info.get("run_id") == get_run_metadata(algorithm).run_id
                if is_same_run or (manifest is None and algorithm.restore_report):
                    return
                raise ConfigError(
                    f"{self._directory} has the checkpoints of another run, which this one would overwrite. "
                    "Resume that run with restore_or_create, or use another directory."
                )

    def _attach_algorithm(self, algorithm: FullStateAlgorithm, saved_iteration: int | None) -> None:
        self._detach_algorithm()
        self._algorithm, self._scores_by_iteration = algorithm, {}
        self._record_saved_state(algorithm, saved_iteration)
        # A stopped algorithm cannot be saved any more.
        get_run_metadata(algorithm).before_stop = self._save_final_state

    def _detach_algorithm(self) -> None:
        if self._algorithm:
            get_run_metadata(self._algorithm).before_stop = None
        self._algorithm = None

    def _record_saved_state(self, algorithm: FullStateAlgorithm, iteration: int | None) -> None:
        # After a rollback, which replaces the report, an iteration with the same number has another state.
        self._saved_iteration, self._report_at_save = iteration, algorithm.restore_report

    def _is_saved(self, algorithm: FullStateAlgorithm) -> bool:
        if algorithm.restore_report is self._report_at_save:
            return algorithm.iteration == self._saved_iteration
        return algorithm._iterations_since_restore == 0

    def _save_final_state(self) -> None:
        algorithm = self._algorithm
        self._detach_algorithm()
        self.wait_until_finished()
        if algorithm and not self._is_saved(algorithm) and not self._has_lost_runners:
            self._start_save(algorithm)
            self.wait_until_finished()

    def _start_save(self, algorithm: FullStateAlgorithm) -> bool:
        metadata, iteration = get_run_metadata(algorithm), algorithm.iteration
        if reason := self._find_reason_not_to_save(algorithm):
            log_safely(logging.WARNING, f"Did not save, because {reason}.")
            return False
        self._save_policy.record_start()
        target = self._directory / f"checkpoint_{iteration:06d}"
        # Also if this save fails, so that `close` does not raise the same error again.
        self._record_saved_state(algorithm, iteration)
        metadata.scores = self._scores_by_iteration.get(iteration, {})
        try:
            self.wait_until_finished()
            self._acquire_lock()()
            self._before_save()
            earlier_losses = set(get_save_cache(algorithm).logged_losses)
            self._future = algorithm._start_background_save(
                target,
                after_commit=functools.partial(self._finish_save, target),
                after_capture=functools.partial(self._reject_degraded_capture, algorithm, earlier_losses),
            )
        except _LostRunnersError:
            self._save_policy.record_end()
            log_safely(logging.WARNING, f"Did not save, because {_LOST_RUNNERS_REASON}.")
            return False
        except BaseException:
            self._save_policy.record_end()
            raise
        finally:
            metadata.scores = {}
        self._future.add_done_callback(lambda future: self._save_policy.record_end())
        return True

    def _find_reason_not_to_save(self, algorithm: FullStateAlgorithm) -> str | None:
        if get_run_metadata(algorithm).has_failed_iteration:
            return "the latest iteration raised an exception"
        if self.should_stop and (self._latest or self._future):
            # Once, because a later iteration would no longer count the restarts of this one.
            self._has_lost_runners = self._has_lost_runners or has_lost_runners(algorithm)
        return _LOST_RUNNERS_REASON if self._has_lost_runners else None

    def _reject_degraded_capture(self, algorithm: FullStateAlgorithm, earlier_losses: set[str]) -> None:
        if self.should_stop and self._latest and has_omitted_runners(algorithm, earlier_losses):
            self._has_lost_runners = True
            raise _LostRunnersError

    def _finish_save(self, checkpoint: Location) -> None:
        self._latest = checkpoint
        try:
            self._retention.delete_old_checkpoints(checkpoint)
        except OSError as error:
            log_safely(logging.WARNING, f"Could not delete old checkpoints in {self._directory}: {error}")

    def _select_scores(self, result: Mapping[str, Any]) -> dict[str, float]:
        metric = self._retention.metric
        if not (metric and result):
            return {}
        metrics = flatten_result(result)
        # It is no error, because a result lacks the return until an episode has ended or an evaluation has run.
        if metric not in metrics and not self._has_warned_about_metric and Metrics(result).get_value(EPISODES) != 0:
            self._has_warned_about_metric = True
            suggestion = format_suggestion(metric, metrics)
            log_safely(logging.WARNING, f"The result has no {metric!r}, so it cannot be the best.{suggestion}")
        score = convert_to_score(metrics.get(metric))
        return {} if score is None else {metric: score}

    def _format_path(self, checkpoint: Location) -> str:
        if self._uri is None:
            return checkpoint.path
        base, separator, query = self._uri.partition("?")
        return f"{base.rstrip('/')}/{checkpoint.name}{separator}{query}"

"""The `Algorithm` subclasses that save and restore their full state.

Checkpoints name `FullStateAlgorithm` and the `Restorable` classes in pickles, so they must stay in this module.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import tempfile
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.utils.from_config import from_config
from ray.rllib.utils.replay_buffers import ReplayBuffer

from rllib_restore_fix import compat
from rllib_restore_fix.checkpointing.build import prepare_build
from rllib_restore_fix.checkpointing.config_changes import OVERRIDDEN
from rllib_restore_fix.checkpointing.divergence import count_constant_non_finite_values
from rllib_restore_fix.checkpointing.open import OpenCheckpoint, open_checkpoint
from rllib_restore_fix.checkpointing.plan import RestoreOptions, validate_skipped_parts
from rllib_restore_fix.checkpointing.requirements import require_ray_attributes
from rllib_restore_fix.checkpointing.restore import RestoreSession, prepare_restore
from rllib_restore_fix.checkpointing.save import SaveSession, begin_save, wait_for_background_save
from rllib_restore_fix.checkpointing.snapshot import copy_mutable_settings
from rllib_restore_fix.checkpointing.user_state import complete_driver_baseline, record_baselines
from rllib_restore_fix.compat.frames import find_frame, read_locals
from rllib_restore_fix.config.fingerprint import fingerprint_settings
from rllib_restore_fix.config.tensorflow import require_usable_tensorflow
from rllib_restore_fix.constants import ALGORITHM_NAMES
from rllib_restore_fix.errors import ConfigError, RestoreError
from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.state.codec.portable_class import WRAPPED_CLASS
from rllib_restore_fix.state.common.rng import apply_rng_state
from rllib_restore_fix.state.core.attributes import select_attributes
from rllib_restore_fix.state.core.part import REPLAY_BUFFER
from rllib_restore_fix.state.core.run_context import RunMetadata, SaveCache
from rllib_restore_fix.state.core.stack import get_stack
from rllib_restore_fix.state.core.workers import count_runner_restarts
from rllib_restore_fix.state.replay.restore import delay_learning, seed_buffers
from rllib_restore_fix.storage.background import SaveFuture
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.upgrade.settings import record_dropped_settings
from rllib_restore_fix.upgrade.stored_config import read_installed_config
from rllib_restore_fix.upgrade.translation import has_same_weight_format

if TYPE_CHECKING:
    from concurrent.futures import Future
    from os import PathLike

    from pyarrow.fs import FileSystem
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.rllib.utils.checkpoints import Checkpointable
    from ray.train._internal.session import _TrainingResult
    from typing_extensions import Self

    from rllib_restore_fix.checkpointing.open import CheckpointPath
    from rllib_restore_fix.config.overrides import Overrides
    from rllib_restore_fix.report import RestoreReport

AlgorithmT = TypeVar("AlgorithmT", bound=Algorithm)

FITTED_FROM = "_fitted_from"
"""The key, in a trial's config, of the values that were requested before the config was scaled down."""


class FullStateAlgorithm(Algorithm):
    """An `Algorithm` that saves and restores its full state.

    In the method resolution order it directly precedes `Algorithm`, and follows the concrete algorithm and the user's
    subclass. Whichever method starts a save, the save calls `save_checkpoint` and `save_to_path` once each. Likewise,
    a restore calls `load_checkpoint` and `restore_from_path` once each. An override of any of them therefore runs.

    Attributes:
        restore_report: The report of the latest restore, or None if there has been none.
    """

    restore_report: RestoreReport | None = None
    _save_session: SaveSession | None = None
    _restore_session: RestoreSession | None = None

    if TYPE_CHECKING:
        # Ray does not annotate these methods, so a strict type checker would reject calls to them.

        def train(self) -> dict[str, Any]: ...

        @property
        def iteration(self) -> int: ...

    def __init__(self, config: AlgorithmConfig | dict[str, Any] | None = None, *args: Any, **kwargs: Any) -> None:
        """Build the algorithm. The arguments are those of `Algorithm`.

        Raises:
            ConfigError: `config` selects an API stack or framework that is not supported on the installed Ray.
        """
        requested = {}
        if isinstance(config, dict):
            config = dict(config)
            requested = config.pop(FITTED_FROM, {})
        config = self._select_supported_stack(config)
        require_usable_tensorflow(config or self.get_default_config())
        # Ray accepts a dict too, although its annotation does not.
        super().__init__(cast("AlgorithmConfig | None", config), *args, **kwargs)
        self._run_metadata.requested = requested
        try:
            require_ray_attributes(self)
        except RestoreError:
            self.stop()
            raise
        if self.restore_report is None:
            seed_buffers(self, compat.get_config(self).seed)
            record_baselines(self)
        self._run_metadata.constant_non_finite_counts = count_constant_non_finite_values(self)

    def setup(self, config: AlgorithmConfig) -> None:  # type: ignore[override]
        """Initialize the run's metadata, and then run RLlib's setup."""
        own_config = compat.get_config(self)
        stack = get_stack(own_config)
        self._run_metadata: RunMetadata = RunMetadata(
            copy_mutable_settings(own_config), fingerprint_settings(own_config)
        )
        self._save_cache = SaveCache()
        with stack.wrap_setup(self):
            super().setup(config)

    def reset(self, new_config: dict[str, Any], **kwargs: Any) -> bool:  # type: ignore[override]
        """Rebuild the algorithm in this process for Tune's `reuse_actors`, so that every setting takes effect."""
        self.stop()
        self.__dict__.clear()
        type(self).__init__(self, new_config, **kwargs)
        return True

    def step(self) -> dict[str, Any]:
        """Run one training iteration, without learning while an emptied replay buffer is being refilled."""
        get_stack(self.config).prepare_step(self)
        complete_driver_baseline(self, self._run_metadata)
        self._run_metadata.has_run = self._run_metadata.is_mid_iteration = True
        self._run_metadata.has_failed_iteration = False
        self._run_metadata.runner_restart_count = count_runner_restarts(self)
        try:
            with self._record_failure(), delay_learning(self):
                return super().step()
        finally:
            self._run_metadata.is_mid_iteration = False

    def log_result(self, result: dict[str, Any]) -> None:
        """Run the `on_train_result` callbacks, which are the end of an iteration, and log `result`."""
        with self._record_failure():
            super().log_result(result)

    def stop(self) -> None:
        """Wait for a background save, and release the algorithm's resources. Raises `SaveError` if that save failed."""
        try:
            before_stop, self._run_metadata.before_stop = self._run_metadata.before_stop, None
            if before_stop:
                before_stop()
            wait_for_background_save(self._save_cache)
        finally:
            self._save_cache.copy_buffers = {}
            super().stop()

    def save(self, checkpoint_dir: str | PathLike[str] | None = None) -> _TrainingResult:
        """Save the full state atomically, and return once it is durable.

        Args:
            checkpoint_dir: A local path or a URI. The default is the trial's storage under Tune, and a new temporary
                directory otherwise.

        Returns:
            An object whose `checkpoint` is the saved checkpoint, and whose `metrics` are the latest result.

        Raises:
            SaveError: The save failed, or training has diverged to non-finite values. A checkpoint that was
                already at the target is still valid.
            RuntimeError: Under Tune, this node does not share the driver's `storage_path`.
        """
        metrics: dict[str, Any] = dict(self._last_result or {})
        storage = None if checkpoint_dir else self._storage
        if storage:
            # Raises unless the driver's marker file is visible here. Otherwise the driver would not see the checkpoint.
            storage._check_validation_file()
            # Written directly to Tune's storage, because RLlib's copy from a temporary directory is not atomic.
            target = Location.resolve(compat.allocate_checkpoint_path(storage, metrics), storage.storage_filesystem)
        else:
            target = Location.resolve(checkpoint_dir or tempfile.mkdtemp())
        self._run_save(target, self._save_through_overrides)
        if storage:
            storage.persist_artifacts(force=storage.sync_config.sync_artifacts_on_checkpoint)
        return compat.make_training_result(target.filesystem, target.path, metrics)

    def save_async(self, checkpoint_dir: str | PathLike[str]) -> Future[_TrainingResult]:
        """Capture the full state, and write it in the background, while training continues.

        One save is in progress at a time. The next save or restore, `stop` and interpreter exit wait for it. If it
        fails, and the error is not retrieved from the future, the next of those calls raises it.

        Args:
            checkpoint_dir: A local path or a URI.

        Returns:
            A future of what `save` returns. It is done once the checkpoint is durable.

        Raises:
            SaveError: The state could not be captured, or the previous background save failed.
        """
        return self._start_background_save(Location.resolve(checkpoint_dir))

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Save the full state to `checkpoint_dir`, as `save` does. An override may add files to that directory."""

        def write_state(session: SaveSession) -> None:
            if session.options is None:
                self.save_to_path(str(session.staged.directory))
            else:
                session.write_state(session.options)

        self._run_save(checkpoint_dir, write_state)

    def save_to_path(
        self, path: str | PathLike[str] | None = None, *, filesystem: FileSystem | None = None, **options: Any
    ) -> str:
        """Save the full state atomically, and return once it is durable.

        Args:
            path: A local path, a URI, or a path on `filesystem`. The default is a new temporary directory.
            filesystem: The filesystem of `path`, if it is not implied by the path.
            **options: The other arguments of RLlib's `save_to_path`.

        Returns:
            The path or URI of the checkpoint.

        Raises:
            SaveError: The save failed, or training has diverged to non-finite values. A checkpoint that was
                already at the target is still valid.
        """
        if self._save_session:
            self._save_session.write_state(options)
            return str(self._save_session.staged.directory)
        target = Location.resolve(path or tempfile.mkdtemp(), filesystem)
        self._run_save(target, self._save_through_overrides, options)
        return path if isinstance(path, str) and "://" in path else target.path

    def restore(self, checkpoint_path: CheckpointPath, *, skip: Collection[str] = (), strict: bool = False) -> None:
        """Restore a checkpoint or an export into this algorithm, and set `restore_report`.

        Args:
            checkpoint_path: A checkpoint, or a run, trial or experiment directory for its newest valid checkpoint.
            skip: The names of parts not to restore, such as "replay_buffer".
            strict: Whether to raise if any state, other than the parts in `skip`, cannot be restored.

        Raises:
            NoCheckpointError: There is no checkpoint at `checkpoint_path`.
            CorruptCheckpointError: A file is missing, truncated or modified.
            ConfigError: `skip` has an unknown name, or this config is incompatible with the saved weights.
            RestoreError: `strict` is true and state cannot be restored.
        """
        with self._begin_restore(checkpoint_path, None, skip, strict) as session:
            self._restore_through_overrides(session)
            if not session.checkpoint.info:
                # A stock checkpoint lacks the total time, but Tune passes the result that was saved with it.
                self._time_total = getattr(checkpoint_path, "metrics", {}).get("time_total_s", 0.0)

    def load_checkpoint(self, checkpoint_dir: CheckpointPath) -> None:  # type: ignore[override]
        """Restore `checkpoint_dir`, as `restore` does. An override may read the files that it added to the save."""
        with self._begin_restore(checkpoint_dir) as session:
            if not session.began_at_restore_from_path:
                self.restore_from_path(str(session.checkpoint.directory))
            session.apply_once()
            compat.call_on_checkpoint_loaded(self)

    def restore_from_path(
        self,
        path: CheckpointPath,
        *,
        filesystem: FileSystem | None = None,
        skip: Collection[str] = (),
        strict: bool = False,
        **kwargs: object,
    ) -> None:
        """Restore `path`, as `restore` does, with the same errors.

        Args:
            path: A checkpoint, or a run, trial or experiment directory for its newest valid checkpoint.
            filesystem: The filesystem of `path`, if it is not implied by the path.
            skip: The names of parts not to restore, such as "replay_buffer".
            strict: Whether to raise if any state, other than the parts in `skip`, cannot be restored.
            **kwargs: RLlib's arguments. With `component`, RLlib restores only that component, from its own files.
        """
        if kwargs.get("component"):
            location = Location.resolve(path, filesystem)
            super().restore_from_path(location.path, filesystem=location.filesystem, **kwargs)
        elif self._restore_session:
            self._restore_session.apply_once()
        else:
            with self._begin_restore(path, filesystem, skip, strict) as session:
                session.began_at_restore_from_path = True
                self._restore_through_overrides(session)

    @classmethod
    def from_checkpoint(
        cls,
        path: CheckpointPath | None = None,
        filesystem: FileSystem | None = None,
        *,
        overrides: Overrides = None,
        fit: bool = True,
        skip: Collection[str] = (),
        strict: bool = False,
        **kwargs: object,
    ) -> Self:
        """Build the algorithm that a checkpoint describes, and restore the checkpoint into it.

        The config of another Ray version's checkpoint is translated to the installed one.

        Args:
            path: A checkpoint, or a run, trial or experiment directory for its newest valid checkpoint.
            filesystem: The filesystem of `path`, if it is not implied by the path.
            overrides: New settings: a dict with nested or dotted keys, or a function of the config.
            fit: Whether to scale the config down to this cluster. If false, a request that cannot be met is an error.
            skip: The names of parts not to restore, such as "replay_buffer".
            strict: Whether to raise if any state, other than the parts in `skip`, cannot be restored.
            **kwargs: RLlib's keywords, such as `config`, and those of a subclass's constructor.

        Returns:
            The restored algorithm, whose `restore_report` is set.

        Raises:
            NoCheckpointError: There is no checkpoint at `path`.
            CorruptCheckpointError: A file is missing, truncated or modified.
            ConfigError: A setting is unknown, or is incompatible with the cluster or the saved weights.
            RestoreError: The saved class or config cannot be loaded, `strict` is true and state cannot be restored,
                or Ray is connected through Ray Client.
        """
        skipped_parts = validate_skipped_parts(skip)
        # Before Ray 2.33, the first parameter is named `checkpoint`.
        source = cast("CheckpointPath", kwargs.pop("checkpoint", path))
        with open_checkpoint(source, filesystem, with_buffers=REPLAY_BUFFER not in skipped_parts) as checkpoint:
            requested_class = None if cls is FullStateAlgorithm else cls
            stored = read_installed_config(checkpoint, requested_class)
            plan = prepare_build(checkpoint, stored, requested_class, overrides, fit, kwargs)
            if checkpoint.origin.has_other_ray and not has_same_weight_format(checkpoint.stored.record, plan.config):
                checkpoint.record = checkpoint.stored.record
            algorithm = cast("Self", restorable(plan.algorithm_class)(plan.config, *plan.arguments, **plan.keywords))
            algorithm._run_metadata.requested = plan.requested
            try:
                algorithm._restore_open_checkpoint(
                    checkpoint, RestoreOptions(skipped_parts, strict, plan.change_reasons)
                )
            except BaseException:
                algorithm.stop()
                raise
        record_dropped_settings(cast("RestoreReport", algorithm.restore_report), stored.dropped)
        return algorithm

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the full state if RLlib's `Algorithm.from_checkpoint` is the caller, as on the Policy stack."""
        # That function passes only the state from RLlib's files, so the checkpoint's path is read from its frame.
        stock_code = inspect.unwrap(Algorithm.from_checkpoint).__code__
        frame = None if self._restore_session else find_frame(lambda frame: frame.f_code is stock_code)
        if frame is None:
            # Without "worker", `state` contains only what a subclass added to `__getstate__`.
            if "worker" in state:
                super().__setstate__(state)
            return
        checkpoint_info, policies_to_train = read_locals(frame, "checkpoint_info", "policies_to_train")
        if policies_to_train is None:
            # RLlib has reset this setting, which must not count as a change by the user.
            del self._run_metadata.built_settings["policies_to_train"]
        self.restore(checkpoint_info["checkpoint_dir"])

    def get_checkpointable_components(self) -> list[tuple[str, Checkpointable]]:
        """Return RLlib's components, without a local runner that does not exist."""
        components = dict(super().get_checkpointable_components())
        if components.get("env_runner", True) is None:
            # Some versions list the missing local runner as None, and then fail to save it.
            del components["env_runner"]
            components |= select_attributes(self, ("env_to_module_connector", "module_to_env_connector"))
        # The TensorFlow DreamerV3's runner is not checkpointable.
        return [(name, component) for name, component in components.items() if hasattr(component, "save_to_path")]

    def _select_supported_stack(
        self, config: AlgorithmConfig | dict[str, Any] | None
    ) -> AlgorithmConfig | dict[str, Any] | None:
        """Return `config`, moved to the Policy stack if only its defaults select an experimental Learner stack."""
        complete_config = config or self.get_default_config()
        if isinstance(complete_config, dict):
            if compat.HAS_LEARNER_STACK or "class" in complete_config:
                return config
            complete_config = self.get_default_config().update_from_dict(complete_config)
        compat.get_stack_name(complete_config)  # Raises if the stack is not supported.
        return compat.resolve_experimental_default(complete_config)

    def _create_local_replay_buffer_if_necessary(self, config: dict[str, Any]) -> Any:
        options = config.get("replay_buffer_config") or {}
        if isinstance(options.get("type"), type) and not options.get("no_local_replay_buffer"):
            # On the Policy stack, validation converts "type" to a class, which RLlib then searches for a substring.
            return from_config(ReplayBuffer, options)
        return super()._create_local_replay_buffer_if_necessary(config)

    @contextlib.contextmanager
    def _record_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._run_metadata.has_failed_iteration = True
            raise

    def _run_save(
        self,
        target: str | PathLike[str] | Location,
        write: Callable[[SaveSession], None],
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Call `write` with the save that is in progress, or else with a new one that is then committed."""
        if self._save_session:
            write(self._save_session)
        else:
            commit = self._begin_save(Location.resolve(target), write, options)
            commit()

    def _start_background_save(
        self,
        target: Location,
        after_commit: Callable[[], None] | None = None,
        after_capture: Callable[[], None] | None = None,
    ) -> SaveFuture:
        """Start a save whose thread also calls `after_commit`. `after_capture` may raise to discard the save."""
        # An override expects the files to be complete when its call to `super()` returns.
        has_override = any(
            getattr(type(self), name) is not getattr(FullStateAlgorithm, name)
            for name in ("save_checkpoint", "save_to_path")
        )
        result = compat.make_training_result(target.filesystem, target.path, dict(self._last_result or {}))

        def capture_state(session: SaveSession) -> None:
            self._save_through_overrides(session)
            if after_capture:
                after_capture()

        commit = self._begin_save(target, capture_state, None, copies_model=not has_override)

        def finish_save() -> _TrainingResult:
            commit()
            if after_commit:
                after_commit()
            return result

        future = self._save_cache.background_save = SaveFuture.start(finish_save)
        return future

    def _begin_save(
        self,
        target: Location,
        write: Callable[[SaveSession], None],
        options: Mapping[str, Any] | None,
        copies_model: bool = False,
    ) -> Callable[[], None]:
        def write_in_session(session: SaveSession) -> None:
            self._save_session = session
            try:
                write(session)
            finally:
                del self._save_session

        return begin_save(self, self._run_metadata, self._save_cache, target, options, write_in_session, copies_model)

    def _save_through_overrides(self, session: SaveSession) -> None:
        staged = session.staged
        # An override may return a dict, which Tune's `Trainable` API passes back to `load_checkpoint`.
        result: object = self.save_checkpoint(str(staged.directory))  # type: ignore[func-returns-value]
        if not session.has_written_state:
            session.write_state({})
        if isinstance(result, dict):
            (staged.directory / compat.DICT_CHECKPOINT_FILE).write_bytes(pickling.dumps(result))
            staged.owned_files.add(compat.DICT_CHECKPOINT_FILE)

    @contextlib.contextmanager
    def _begin_restore(
        self,
        path: CheckpointPath,
        filesystem: FileSystem | None = None,
        skip: Collection[str] = (),
        strict: bool = False,
    ) -> Iterator[RestoreSession]:
        """Yield the restore that is in progress, or else open `path` and start one."""
        if self._restore_session:
            yield self._restore_session
            return
        wait_for_background_save(self._save_cache)
        # Under Tune, a trial's seed differs from the checkpoint's only if the user has changed it.
        change_reasons = {"seed": OVERRIDDEN} if self._storage else {}
        options = RestoreOptions(validate_skipped_parts(skip), strict, change_reasons)
        with (
            open_checkpoint(path, filesystem, with_buffers=REPLAY_BUFFER not in options.skip) as checkpoint,
            self._open_restore_session(checkpoint, options) as session,
        ):
            yield session

    @contextlib.contextmanager
    def _open_restore_session(self, checkpoint: OpenCheckpoint, options: RestoreOptions) -> Iterator[RestoreSession]:
        plan = prepare_restore(self, self._run_metadata, self._save_cache, checkpoint, options)
        self._restore_session = session = RestoreSession(self, self._run_metadata, checkpoint, plan)
        try:
            yield session
            rng_state = session.apply_once()
        finally:
            del self._restore_session
        # Callbacks and overrides may have drawn random numbers since the plan was applied.
        apply_rng_state(rng_state)

    def _restore_open_checkpoint(self, checkpoint: OpenCheckpoint, options: RestoreOptions | None = None) -> None:
        """Restore a checkpoint that is already open, through any override of `restore`."""
        with self._open_restore_session(checkpoint, options or RestoreOptions()):
            self.restore(str(checkpoint.directory))

    def _restore_through_overrides(self, session: RestoreSession) -> None:
        checkpoint, dict_checkpoint = session.checkpoint, None
        # Only an override uses the dict, so without one a dict that cannot be unpickled is no error.
        if type(self).load_checkpoint is not FullStateAlgorithm.load_checkpoint:
            dict_checkpoint = checkpoint.read_dict_checkpoint()
        argument = str(checkpoint.directory) if dict_checkpoint is None else dict_checkpoint
        self.load_checkpoint(cast("CheckpointPath", argument))


from_checkpoint = FullStateAlgorithm.from_checkpoint


def restorable(cls: type[AlgorithmT]) -> type[AlgorithmT]:
    """Return the subclass of `cls` that saves and restores its full state.

    Args:
        cls: A subclass of RLlib's `Algorithm`.

    Returns:
        The same class for every call with `cls`. It is `cls` itself if that is already restorable.

    Raises:
        ConfigError: `cls` is not a subclass of `Algorithm`.
    """
    if not (isinstance(cls, type) and issubclass(cls, Algorithm)):
        raise ConfigError(f"restorable() takes a subclass of RLlib's Algorithm, but got {cls!r}.")
    return cast("type[AlgorithmT]", _make_restorable_class(cast(type, cls)))


@functools.cache
def _make_restorable_class(cls: type) -> type:
    if issubclass(cls, FullStateAlgorithm):
        return cls
    if cls is Algorithm:
        return FullStateAlgorithm
    namespace = {"__module__": __name__, "__doc__": cls.__doc__, WRAPPED_CLASS: cls}
    return types.new_class(
        f"Restorable{cls.__name__}", (cls, FullStateAlgorithm), {}, lambda body: body.update(namespace)
    )


if TYPE_CHECKING:
    # At run time, `__getattr__` creates each of these classes on first use, because no Ray version has them all.
    from ray.rllib.algorithms.appo.appo import APPO
    from ray.rllib.algorithms.bc.bc import BC
    from ray.rllib.algorithms.cql.cql import CQL
    from ray.rllib.algorithms.dqn.dqn import DQN
    from ray.rllib.algorithms.dreamerv3.dreamerv3 import DreamerV3
    from ray.rllib.algorithms.impala.impala import IMPALA
    from ray.rllib.algorithms.iql.iql import IQL
    from ray.rllib.algorithms.marwil.marwil import MARWIL
    from ray.rllib.algorithms.ppo.ppo import PPO
    from ray.rllib.algorithms.sac.sac import SAC
    from ray.rllib.algorithms.tqc.tqc import TQC

    class _TypedConstructor(FullStateAlgorithm):
        """Takes precedence over the constructors that Ray does not annotate."""

        def __init__(
            self, config: AlgorithmConfig | dict[str, Any] | None = None, *args: object, **kwargs: object
        ) -> None: ...

    class RestorableAPPO(_TypedConstructor, APPO, FullStateAlgorithm):
        """`APPO` with full-state checkpoints."""

    class RestorableBC(BC, FullStateAlgorithm):
        """`BC` with full-state checkpoints."""

    class RestorableCQL(_TypedConstructor, CQL, FullStateAlgorithm):
        """`CQL` with full-state checkpoints."""

    class RestorableDQN(DQN, FullStateAlgorithm):
        """`DQN` with full-state checkpoints."""

    class RestorableDreamerV3(DreamerV3, FullStateAlgorithm):
        """`DreamerV3` with full-state checkpoints."""

    class RestorableIMPALA(IMPALA, FullStateAlgorithm):
        """`IMPALA` with full-state checkpoints."""

    class RestorableIQL(IQL, FullStateAlgorithm):
        """`IQL` with full-state checkpoints."""

    class RestorableMARWIL(MARWIL, FullStateAlgorithm):
        """`MARWIL` with full-state checkpoints."""

    class RestorablePPO(PPO, FullStateAlgorithm):
        """`PPO` with full-state checkpoints."""

    class RestorableSAC(_TypedConstructor, SAC, FullStateAlgorithm):
        """`SAC` with full-state checkpoints."""

    class RestorableTQC(_TypedConstructor, TQC, FullStateAlgorithm):
        """`TQC` with full-state checkpoints."""

else:

    def __getattr__(name: str) -> type[Algorithm]:
        algorithm_name = name.removeprefix("Restorable")
        if name.startswith("Restorable") and algorithm_name in ALGORITHM_NAMES:
            return restorable(compat.get_algorithm_class(algorithm_name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

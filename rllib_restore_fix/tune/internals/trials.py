"""Access to a trial's serialized state, checkpoint manager and actor."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Callable, Collection, Hashable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import ray
from ray.exceptions import RayError
from ray.train._internal.checkpoint_manager import _CheckpointManager
from ray.tune.experiment import Trial
from ray.tune.impl.placeholder import _FunctionResolver, _RefResolver
from ray.tune.utils import flatten_dict

from rllib_restore_fix import compat
from rllib_restore_fix.storage.location import Location

if TYPE_CHECKING:
    from ray.train._internal.session import _TrainingResult
    from ray.train._internal.storage import StorageContext
    from ray.tune import PlacementGroupFactory
    from ray.tune.logger import TBXLoggerCallback

ResultT = TypeVar("ResultT")
SNAPSHOT_PATTERN = "experiment_state-*.json"


def serialize_trial(trial: Trial, max_checkpoints: int | None = None) -> tuple[str, str]:
    """Return the JSON of the trial's fields and of its run metadata, bypassing Tune's caches.

    Args:
        trial: The trial to serialize.
        max_checkpoints: How many tracked checkpoints to include besides the latest, or None for all.
    """
    manager = _get_checkpoint_manager(trial)
    results = manager._checkpoint_results
    trial.invalidate_json_state()
    trial.run_metadata.invalidate_cache()
    try:
        manager._checkpoint_results = results[-max_checkpoints:] if max_checkpoints else results
        return trial.get_json_state()
    finally:
        manager._checkpoint_results = results
        trial.run_metadata.invalidate_cache()


def deserialize_trial(state: Collection[str]) -> Trial:
    """Return the trial for a result of `serialize_trial`."""
    fields, metadata = state
    trial = Trial.from_json_state(fields)
    trial.restore_run_metadata(metadata)
    return trial


def parse_snapshot_trials(content: bytes) -> list[Trial]:
    """Return the trials in the content of one of Tune's experiment snapshots."""
    return [deserialize_trial(state) for state in compat.load_tune_snapshot(content)["trial_data"]]


def get_trial_storage(trial: Trial) -> StorageContext:
    """Return `trial.storage`, which Ray annotates as optional."""
    return cast("StorageContext", trial.storage)


def get_resources(trial: Trial) -> PlacementGroupFactory:
    """Return `trial.placement_group_factory`, which Ray annotates as None."""
    return cast("PlacementGroupFactory", trial.placement_group_factory)


def get_trial_directory(trial: Trial) -> Location:
    """Return the trial's directory in `storage_path`."""
    return Location.resolve(cast(str, trial.path), get_trial_storage(trial).storage_filesystem)


def is_save_due(trial: Trial, result: dict[str, Any]) -> bool:
    """Return whether Tune will save a checkpoint after `result`."""
    frequency = trial.checkpoint_freq
    is_periodic = frequency and result["training_iteration"] % frequency == 0
    return bool(is_periodic or result.get("should_checkpoint") or (result.get("done") and trial.checkpoint_at_end))


def is_placeholder(value: object) -> bool:
    """Return whether `value` is Tune's placeholder for a class, function or other object in a search space."""
    tokens = (_RefResolver.TOKEN, _FunctionResolver.TOKEN)
    return isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[0], str) and value[0] in tokens


def get_checkpoint_result(trial: Trial) -> dict[str, Any]:
    """Return a copy of the result that belongs to the trial's latest checkpoint, or an empty dict if it has none."""
    if not trial.checkpoint:
        return {}
    return dict(cast("_TrainingResult", trial.latest_checkpoint_result).metrics)


def get_final_result(trial: Trial) -> dict[str, Any] | None:
    """Return the flattened last result of `trial`, or None if it has reported none."""
    result = trial.run_metadata.last_result
    return flatten_dict(result) if result.get("training_iteration") else None


def get_registered_checkpoints(trial: Trial) -> list[_TrainingResult]:
    """Return the checkpoints that Tune tracks for `trial`. The latest is last, and may also occur earlier."""
    manager = _get_checkpoint_manager(trial)
    results = list(manager._checkpoint_results)
    if manager.latest_checkpoint_result:
        results.append(manager.latest_checkpoint_result)
    return results


def set_registered_checkpoints(trial: Trial, results: list[_TrainingResult], last_index: int) -> None:
    """Replace the checkpoints that Tune tracks for `trial`. `num_to_keep` is not enforced until its next save.

    Args:
        trial: The trial to modify.
        results: The checkpoints with their metrics, oldest first.
        last_index: The highest checkpoint number in use. The next save takes the following one.
    """
    config = _get_checkpoint_manager(trial).checkpoint_config
    unlimited_config = copy.copy(config)
    unlimited_config.num_to_keep = None
    manager = _CheckpointManager(unlimited_config)
    for result in results:
        manager.register_checkpoint(result)
    manager._checkpoint_config = config
    trial.run_metadata.checkpoint_manager = manager
    compat.set_last_checkpoint_index(get_trial_storage(trial), last_index)
    trial.invalidate_json_state()


def unregister_checkpoints(trial: Trial, results: list[_TrainingResult]) -> None:
    """Make Tune stop tracking `results`, which must not include the latest checkpoint."""
    manager = _get_checkpoint_manager(trial)
    manager._checkpoint_results = [result for result in manager._checkpoint_results if result not in results]
    trial.run_metadata.invalidate_cache()


def get_num_to_keep(trial: Trial) -> int | None:
    """Return the trial's `CheckpointConfig.num_to_keep`."""
    return _get_checkpoint_manager(trial).checkpoint_config.num_to_keep


def set_num_to_keep(trial: Trial, num_to_keep: int | None) -> None:
    """Change the `CheckpointConfig.num_to_keep` of this trial only. It is not enforced until its next save."""
    manager = _get_checkpoint_manager(trial)
    manager._checkpoint_config = copy.copy(manager.checkpoint_config)
    manager._checkpoint_config.num_to_keep = num_to_keep


def _get_checkpoint_manager(trial: Trial) -> _CheckpointManager:
    return cast(_CheckpointManager, trial.run_metadata.checkpoint_manager)


def has_actor_method(trial: Trial, name: str) -> bool:
    """Return whether the class of the trial's running actor has the method `name`."""
    return hasattr(trial.temporary_state.ray_actor, name)


def call_in_actor(trial: Trial, function: Callable[[Any], ResultT]) -> ResultT:
    """Return `function(algorithm)`, computed in the trial's actor after the calls that are already queued."""
    actor: Any = trial.temporary_state.ray_actor
    return cast("ResultT", ray.get(actor.__ray_call__.remote(function)))


def kill_actor(trial: Trial) -> None:
    """Kill the trial's actor, so that Tune's next call to it fails."""
    actor: Any = trial.temporary_state.ray_actor
    ray.kill(actor)
    # The kill is asynchronous, and a call that arrives before it would still run.
    with contextlib.suppress(RayError):
        while True:
            call_in_actor(trial, lambda algorithm: time.sleep(0.05))


def clear_errors(trial: Trial) -> None:
    """Reset the trial's failure count and its references to error files. The files remain."""
    metadata = trial.run_metadata
    metadata.num_failures, metadata.error_filename, metadata.pickled_error_filename = 0, None, None


def close_tensorboard_writer(logger: TBXLoggerCallback, trial: Hashable) -> None:
    """Close the trial's writer without writing the hyperparameter summary that marks the end of a trial."""
    if writer := logger._trial_writer.pop(cast(Trial, trial), None):
        writer.close()

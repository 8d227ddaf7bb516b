"""Classes, paths and file formats of Ray Tune that differ between Ray versions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ray import tune

from rllib_restore_fix.compat.features import find_symbol, has_parameter

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem
    from ray.train._internal.session import _TrainingResult
    from ray.train._internal.storage import StorageContext

if TYPE_CHECKING or hasattr(tune, "RunConfig"):
    from ray.tune import Checkpoint as Checkpoint
    from ray.tune import RunConfig as RunConfig
else:
    from ray.train import Checkpoint as Checkpoint
    from ray.train import RunConfig as RunConfig

DICT_CHECKPOINT_FILE: str = find_symbol("ray.tune.trainable.trainable:_DICT_CHECKPOINT_FILE_NAME")
"""The file in which `Trainable.save` stores a dict that `save_checkpoint` returns."""
RESUME_ARGUMENT = "resume_config" if has_parameter(tune.run, "resume_config") else "resume"
"""The parameter of `tune.run` that determines whether it resumes an experiment."""


def make_training_result(filesystem: FileSystem, path: str, metrics: dict[str, Any]) -> _TrainingResult:
    """Return a checkpoint's location and metrics as `Trainable.save` returns and `Trainable.restore` accepts them."""
    from ray.train._internal.session import _TrainingResult

    return _TrainingResult(checkpoint=Checkpoint(path, filesystem), metrics=metrics)


def get_staging_path(storage: StorageContext) -> str:
    """Return the local directory that Tune's driver writes to before it uploads.

    Before Ray 2.10 the directory persists after the run, and may be the experiment's storage directory itself.
    """
    return str(getattr(storage, "experiment_local_path", None) or storage.experiment_driver_staging_path)


def get_default_storage_path() -> str:
    """Return the default `storage_path` before Ray 2.10. Later versions set the default in the `RunConfig` itself."""
    return str(find_symbol("ray.train._internal.storage:_get_defaults_results_dir")())


def load_tune_snapshot(content: bytes) -> dict[str, Any]:
    """Decode the content of an `experiment_state-*.json` file, including the pickles embedded in it."""
    if loads := find_symbol("ray.tune.utils.serialization:_loads_with_cloudpickle"):
        return loads(content)
    return find_symbol("ray.tune.utils.serialization:TuneFunctionDecoder")().decode(content.decode())


def get_last_checkpoint_index(storage: StorageContext) -> int:
    """Return the highest checkpoint number that the trial has used, or -1."""
    return int(storage.current_checkpoint_index) - _get_index_offset(storage)


def set_last_checkpoint_index(storage: StorageContext, index: int) -> None:
    """Make the trial's next save use the checkpoint number after `index`."""
    storage.current_checkpoint_index = index + _get_index_offset(storage)


def allocate_checkpoint_path(storage: StorageContext, metrics: dict[str, Any]) -> str:
    """Advance the trial's checkpoint number, and return the path for the checkpoint with the result `metrics`."""
    if not _get_index_offset(storage):
        storage._update_checkpoint_index(metrics)
    path = storage.checkpoint_fs_path
    storage.current_checkpoint_index += _get_index_offset(storage)
    return str(path)


def _get_index_offset(storage: StorageContext) -> int:
    """Ray 2.7 stores the number of the next checkpoint, and later versions that of the last one."""
    return 0 if hasattr(storage, "_update_checkpoint_index") else 1

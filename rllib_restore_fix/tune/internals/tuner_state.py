"""Access to the private state of a `tune.Tuner`."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from ray import cloudpickle

from rllib_restore_fix import compat
from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.storage.location import Location

if TYPE_CHECKING:
    from ray.tune import RunConfig, TuneConfig, Tuner
    from ray.tune.impl.tuner_internal import TunerInternal

TUNER_FILE = "tuner.pkl"


def get_experiment_directory(run_config: RunConfig, name: str) -> Location:
    """Return the directory of the experiment `name` in the storage of `run_config`."""
    storage_path = run_config.storage_path or compat.get_default_storage_path()
    return Location.resolve(storage_path, run_config.storage_filesystem) / name


class TunerState:
    """The arguments that a `Tuner` was constructed with.

    Raises:
        RestoreError: The Tuner is connected through Ray Client.
    """

    def __init__(self, tuner: Tuner) -> None:
        if tuner._is_ray_client:
            raise RestoreError(
                "rllib_restore_fix.Tuner does not work through Ray Client. Submit the script as a Ray job."
            )
        self.internal = cast("TunerInternal", tuner._local_tuner)

    @property
    def run_config(self) -> RunConfig:
        """The Tuner's `RunConfig`, not a copy."""
        return self.internal._run_config

    @property
    def tune_config(self) -> TuneConfig:
        """The Tuner's `TuneConfig`, not a copy."""
        return self.internal._tune_config

    @property
    def directory(self) -> Location:
        """The experiment's directory."""
        # Before Ray 2.10, a generated name is stored outside the RunConfig.
        name = self.run_config.name or self.internal._experiment_dir_name  # type: ignore[attr-defined]
        return get_experiment_directory(self.run_config, name)

    def to_bytes(self) -> bytes:
        """Return the content of `TUNER_FILE`."""
        return bytes(cloudpickle.dumps(self.internal.__getstate__()))

    def disable_stock_resume(self) -> None:
        """Make `fit` ignore Tune's snapshots, so that `FullStateCallback` can add the saved trials instead."""
        self.internal._is_restored = False

"""The bookkeeping that a restorable algorithm keeps between calls."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from ray.rllib.algorithms.algorithm import Algorithm

from rllib_restore_fix.storage.array_copies import BufferPool
from rllib_restore_fix.storage.reuse import ReusableFiles

if TYPE_CHECKING:
    from rllib_restore_fix.state.core.workers import WorkerId
    from rllib_restore_fix.state.replay.incremental.buffer import BufferFiles
    from rllib_restore_fix.storage.background import SaveFuture
    from rllib_restore_fix.storage.segments import SegmentFiles


@dataclass
class RunMetadata:
    """Facts about the run that RLlib does not record. Most are saved with each checkpoint."""

    built_config: dict[str, Any]
    """The initial values of the settings that training may change, as self-play does."""
    built_settings: dict[str, Any] = field(default_factory=dict)
    """The fingerprint of each setting when the algorithm was built."""
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    requested: dict[str, Any] = field(default_factory=dict)
    """The values that the config had before it was scaled down to this cluster."""
    scaling_notices: list[str] = field(default_factory=list)
    """A description of each setting that was scaled down when a `CheckpointManager` built a new algorithm."""
    learning_resumes_at: int = 0
    """The step count up to which an emptied replay buffer is refilled before learning resumes."""
    has_run: bool = False
    """Whether this instance has been trained or restored."""
    is_mid_iteration: bool = False
    has_failed_iteration: bool = False
    """Whether the latest iteration raised, which leaves state that no checkpoint should have."""
    runner_restart_count: int = 0
    """The result of `count_runner_restarts` when the latest iteration began."""
    scores: dict[str, float] = field(default_factory=dict)
    """The metrics by which a `CheckpointManager` ranks the checkpoint that it is saving."""
    before_stop: Callable[[], None] | None = None
    """Called once, before the algorithm's workers are stopped."""
    is_owned_by_command: bool = False
    """Whether `rllib-restore run` built the algorithm, so that no script of the user has a reference to it."""
    constant_non_finite_counts: dict[str, int] | None = None
    """The number of non-finite weights at construction, by tensor name. None until the algorithm is built."""
    offline_weights: dict[str, Any] | None = None
    """The weights with which offline data is preprocessed for the whole run."""


@dataclass
class SaveCache:
    """What the previous checkpoint contains, so that the next save writes only new data."""

    reusable_files: ReusableFiles = field(default_factory=ReusableFiles)
    buffer_files: dict[str, "BufferFiles"] = field(default_factory=dict)
    """The chunks of each replay buffer, by the buffer's attribute name."""
    segment_files: dict["WorkerId", "SegmentFiles"] = field(default_factory=dict)
    """The stored segments of each worker's open episodes."""
    logged_losses: dict[str, str] = field(default_factory=dict)
    copy_buffers: BufferPool = field(default_factory=dict)
    """The memory into which the previous background save copied the model."""
    background_save: "SaveFuture | None" = None
    """The latest background save, until a later call has waited for it."""
    frozen_policies: dict[str, Any] = field(default_factory=dict)


def get_run_metadata(algorithm: Algorithm) -> RunMetadata:
    """Return the `RunMetadata` of a restorable algorithm."""
    return cast(RunMetadata, vars(algorithm)["_run_metadata"])


def get_save_cache(algorithm: Algorithm) -> SaveCache:
    """Return the `SaveCache` of a restorable algorithm."""
    return cast(SaveCache, vars(algorithm)["_save_cache"])

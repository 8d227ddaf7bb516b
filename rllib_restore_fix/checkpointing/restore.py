"""Prepares the restore of an open checkpoint, and applies it exactly once."""

from dataclasses import dataclass

from ray.rllib.algorithms.algorithm import Algorithm

from rllib_restore_fix.checkpointing.open import OpenCheckpoint
from rllib_restore_fix.checkpointing.plan import RestoreOptions, RestorePlan
from rllib_restore_fix.checkpointing.restore_full_state import prepare_full_state_restore
from rllib_restore_fix.checkpointing.restore_weights import prepare_weights_restore
from rllib_restore_fix.state.common.rng import RngState, capture_rng_state
from rllib_restore_fix.state.core.run_context import RunMetadata, SaveCache


def prepare_restore(
    algorithm: Algorithm,
    metadata: RunMetadata,
    save_cache: SaveCache,
    checkpoint: OpenCheckpoint,
    options: RestoreOptions,
) -> RestorePlan:
    """Read `checkpoint` and validate it against `algorithm`, without modifying the algorithm.

    Raises:
        ConfigError: The API stack, the modules or the weight shapes differ from the checkpoint's.
        RestoreError: `options.strict` is true and some state cannot be restored.
    """
    plan: RestorePlan
    if checkpoint.record:
        plan = prepare_weights_restore(algorithm, checkpoint.record, checkpoint.directory, options)
    else:
        plan = prepare_full_state_restore(algorithm, metadata, save_cache, checkpoint, options)
    plan.report.corruption = list(checkpoint.stored.corruption)
    return plan


@dataclass
class RestoreSession:
    """One restore in progress, shared by the algorithm's restore methods and by overrides of them."""

    algorithm: Algorithm
    metadata: RunMetadata
    checkpoint: OpenCheckpoint
    plan: RestorePlan
    began_at_restore_from_path: bool = False
    """Whether `restore_from_path` is already on the call stack, so that `load_checkpoint` must not call it."""
    _restored_rng_state: RngState | None = None

    def apply_once(self) -> RngState:
        """Apply the plan, unless it has been applied. Return the RNG state from immediately after it was applied."""
        if self._restored_rng_state is None:
            algorithm = self.algorithm
            algorithm.restore_report = self.plan.apply()  # type: ignore[attr-defined]
            self.metadata.run_id = self.checkpoint.info.get("run_id", self.metadata.run_id)
            self.metadata.has_failed_iteration = False
            algorithm._restored = True
            algorithm._time_since_restore = 0.0
            algorithm._iterations_since_restore = algorithm._timesteps_since_restore = 0
            self._restored_rng_state = capture_rng_state()
        return self._restored_rng_state

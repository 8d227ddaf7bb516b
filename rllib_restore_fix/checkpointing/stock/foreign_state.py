"""Reads the metrics and the replay buffer of another Ray's stock checkpoint, if they fit the installed classes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from rllib_restore_fix import compat
from rllib_restore_fix.checkpointing.stock.files import unpickle_file
from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.formats.records import MODULE, CheckpointRecord
from rllib_restore_fix.state.codec.foreign_pickles import find_load_failure, loads_leniently
from rllib_restore_fix.state.replay.restore import convert_stock_buffer
from rllib_restore_fix.storage.rllib_paths import ALGORITHM_FILE

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    from rllib_restore_fix.state.replay.incremental.buffer import SavedBuffer


@dataclass
class ForeignState:
    """The state that a `CheckpointRecord` omits. A field is None if it is absent or has another schema."""

    stats: dict[str, Any] | None = None
    """The `stats` of the algorithm's `MetricsLogger`."""
    buffer: SavedBuffer | None = None


def read_foreign_state(directory: Path, record: CheckpointRecord, config: AlgorithmConfig) -> ForeignState:
    """Return the state in `directory`, whose content is `record`, that an algorithm with `config` can continue."""
    stack_name, has_modules = compat.get_stack_name(config), next(iter(record.policies.values())).dialect == MODULE
    has_metrics = has_modules and stack_name == compat.LEARNER_STACK
    # The columns of a stored batch have been the same since Ray 2.7.
    has_current_columns = Version(record.ray_version or "0").release[:2] >= (2, 7)
    has_buffer = record.has_buffer and has_current_columns and not has_modules and stack_name == compat.POLICY_STACK
    if not (has_metrics or has_buffer):
        return ForeignState()
    try:
        state = unpickle_file(directory / ALGORITHM_FILE, loads_leniently)
        if has_metrics:
            return ForeignState(stats=_convert_metrics(state["metrics_logger"], config))
        buffer_state = state["local_replay_buffer"]
        if find_load_failure(buffer_state) or record.policies.keys() != set(config.policies):
            return ForeignState()
        return ForeignState(buffer=convert_stock_buffer(buffer_state, record.config))
    except (RestoreError, LookupError, TypeError, ValueError, AttributeError):
        return ForeignState()


def _convert_metrics(logger_state: dict[str, Any], config: AlgorithmConfig) -> dict[str, Any] | None:
    from ray.rllib.utils.metrics.metrics_logger import MetricsLogger  # Older Ray does not have it.

    def list_fields(state: dict[str, Any]) -> dict[object, set[str]]:
        return {key: set(fields) for key, fields in state["stats"].items()}

    saved_fields, logger = list_fields(logger_state), MetricsLogger(**compat.get_metrics_logger_options(config, True))
    logger.set_state(logger_state)
    return logger.stats if list_fields(logger.get_state()) == saved_fields else None

"""Reads a stock checkpoint of DreamerV3 before Ray 2.33. Later TensorFlow versions cannot write one."""

from pathlib import Path

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID

from rllib_restore_fix.checkpointing.snapshot import Snapshot
from rllib_restore_fix.checkpointing.stock.policy_stack import build_snapshot, read_algorithm_state
from rllib_restore_fix.errors import CorruptCheckpointError
from rllib_restore_fix.state.core.workers import PRIMARY_LEARNER
from rllib_restore_fix.state.tf_dreamer.networks import STOCK_FILES_KEY
from rllib_restore_fix.storage.location import read_directory
from rllib_restore_fix.storage.rllib_paths import TF_LEARNER_DIRECTORY

_SUBDIRECTORIES_BY_PART = {
    "weights": f"{TF_LEARNER_DIRECTORY}/module_state/{DEFAULT_POLICY_ID}/module_state_dir",
    "optimizers": f"{TF_LEARNER_DIRECTORY}/optimizer_state",
}


def read_stock_snapshot(directory: Path, current_config: AlgorithmConfig) -> Snapshot:
    """Read the checkpoint in `directory`. Raises `CorruptCheckpointError` if the learner's files are missing."""
    learner_states = {}
    for part_name, subdirectory in _SUBDIRECTORIES_BY_PART.items():
        files = read_directory(directory / subdirectory)
        if not files:
            raise CorruptCheckpointError(f"{directory}: {subdirectory} is missing.")
        learner_states[part_name] = {STOCK_FILES_KEY: files}
    return build_snapshot(read_algorithm_state(directory), {PRIMARY_LEARNER: learner_states}, [DEFAULT_POLICY_ID])

"""Converts a stock checkpoint, one that unmodified RLlib of the installed version wrote, to a `Snapshot`."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_restore_fix import compat
from rllib_restore_fix.checkpointing.snapshot import Snapshot, StoredConfig
from rllib_restore_fix.checkpointing.stock.foreign_config import read_foreign_config as read_foreign_config
from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.storage.rllib_paths import CONSTRUCTOR_FILE, MODULES_DIRECTORY, TF_LEARNER_DIRECTORY


class _Reader(NamedTuple):
    read_config: Callable[[Path], StoredConfig]
    read_snapshot: Callable[[Path, AlgorithmConfig], Snapshot]


def read_config(directory: Path) -> StoredConfig:
    """Read the class and config of the stock checkpoint in `directory`."""
    return _import_reader(directory).read_config(directory)


def read_snapshot(directory: Path, current_config: AlgorithmConfig) -> Snapshot:
    """Read the stock checkpoint in `directory`, for an algorithm with `current_config`."""
    return _import_reader(directory).read_snapshot(directory, current_config)


def detect_stack_name(directory: Path) -> str:
    """Return the name of the API stack that wrote the stock checkpoint in `directory`."""
    if (directory / CONSTRUCTOR_FILE).exists():
        module_files = (directory / MODULES_DIRECTORY).glob(f"*/{CONSTRUCTOR_FILE}")
    elif (directory / TF_LEARNER_DIRECTORY).exists():
        module_files = (directory / TF_LEARNER_DIRECTORY).glob("module_state/*/rl_module_metadata.json")
    else:
        return compat.POLICY_STACK
    is_tf_dreamer = any(b"DreamerV3TfRLModule" in file.read_bytes() for file in module_files)
    return compat.TF_DREAMER if is_tf_dreamer else compat.LEARNER_STACK


def _import_reader(directory: Path) -> _Reader:
    # Imported on demand, because each reader uses classes that only some Ray versions have.
    stack_name = detect_stack_name(directory)
    if stack_name == compat.LEARNER_STACK:
        if not compat.HAS_LEARNER_STACK:
            raise RestoreError(
                f"{directory} was written by the Learner stack, which is experimental in Ray {ray.__version__}. "
                "Open it with Ray 2.39 or later."
            )
        from rllib_restore_fix.checkpointing.stock import learner_stack

        return _Reader(learner_stack.read_stock_config, learner_stack.read_stock_snapshot)
    from rllib_restore_fix.checkpointing.stock import policy_stack

    if stack_name == compat.POLICY_STACK:
        return _Reader(policy_stack.read_stock_config, policy_stack.read_stock_snapshot)
    from rllib_restore_fix.checkpointing.stock import tf_dreamer

    return _Reader(policy_stack.read_stock_config, tf_dreamer.read_stock_snapshot)

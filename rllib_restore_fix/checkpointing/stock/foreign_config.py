"""Reads the class and config of a stock checkpoint that another Ray wrote."""

from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_restore_fix.checkpointing.snapshot import StoredConfig
from rllib_restore_fix.compat.config_state import get_config_state
from rllib_restore_fix.serialization.columns import UnavailableValue
from rllib_restore_fix.state.codec.foreign_pickles import find_load_failure, loads_leniently
from rllib_restore_fix.state.codec.portable_class import unwrap_class
from rllib_restore_fix.storage.rllib_paths import ALGORITHM_FILE, CONSTRUCTOR_FILE


def read_foreign_config(directory: Path) -> StoredConfig | None:
    """Return what can be unpickled, with an `UnavailableValue` for each other entry, or None if the config cannot."""
    try:
        if (directory / CONSTRUCTOR_FILE).exists():
            stored = loads_leniently((directory / CONSTRUCTOR_FILE).read_bytes())
            cls, ((config, *arguments), keywords) = stored["class"], stored["ctor_args_and_kwargs"]
        else:
            stored = loads_leniently((directory / ALGORITHM_FILE).read_bytes())
            cls, config, arguments, keywords = stored["algorithm_class"], stored["config"], [], {}
        state = get_config_state(config) if isinstance(config, AlgorithmConfig) else dict(config)
    except Exception:
        # Unpickling another version's objects can raise anything. The caller still has the plain settings.
        return None
    if "framework_str" not in state:  # A result of `to_dict`, or the config of a removed algorithm.
        return None
    algorithm_class = _mark_failures(unwrap_class(cls))
    return StoredConfig(algorithm_class, _mark_failures(state), arguments=tuple(arguments), keywords=keywords)


def _mark_failures(value: Any) -> Any:
    if type(value) is dict:
        return {key: _mark_failures(item) for key, item in value.items()}
    reason = find_load_failure(value)
    return UnavailableValue(reason) if reason else value

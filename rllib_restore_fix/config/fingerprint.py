"""Fingerprints of settings: JSON values that are equal in any two processes that have the same setting.

Fingerprints are stored in checkpoints, so the result for a given value must never change.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import math
import types
from collections import deque
from collections.abc import Mapping
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from rllib_restore_fix import compat
from rllib_restore_fix.compat.config_state import get_config_state
from rllib_restore_fix.redaction import redact

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

_MAX_DEPTH = 16
_MAX_OBJECTS = 2000
_MAX_ITEMS = 64
# Config attributes that are RLlib's caches and bookkeeping, not settings.
_INTERNAL_ATTRIBUTES = {
    "class", "_per_module_overrides", "_prior_exploration_config", "_is_atari", "simple_optimizer", "worker_index",
    "_AlgorithmConfig__prior_exploration_config",
}  # fmt: skip
_PUBLIC_NAMES = {
    "_model_config": "model_config",
    "_train_batch_size_per_learner": "train_batch_size_per_learner",
    **{attribute: name for name, attribute in compat.SETTING_NAMES.items()},
}
_DEPRECATED_VALUE = -1


def fingerprint_settings(config: AlgorithmConfig) -> dict[str, Any]:
    """Return the fingerprint of each setting of `config` by its public name, with secrets redacted.

    The values are for comparison and display only. They must not be assigned to a config, and can be compared with
    a result of `compute_fingerprint` only after that is redacted too.
    """
    state = {key: value for key, value in get_config_state(config).items() if not is_deprecated_value(key, value)}
    if buffer_config := state.get("replay_buffer_config"):
        # RLlib adds this key while it builds the algorithm.
        state["replay_buffer_config"] = {
            key: value for key, value in buffer_config.items() if key != "metrics_num_episodes_for_smoothing"
        }
    if dataclasses.is_dataclass(state.get("_model_config")):
        state["_model_config"] = vars(state["_model_config"])
    return redact(
        {get_public_name(key): compute_fingerprint(state[key]) for key in state if key not in _INTERNAL_ATTRIBUTES}
    )


def is_deprecated_value(attribute: str, value: object) -> bool:
    """Return whether `value` is the -1 with which RLlib marks a removed setting. For a maximum, -1 means no limit."""
    return "max_" not in attribute and type(value) is int and value == _DEPRECATED_VALUE


def get_public_name(attribute: str) -> str:
    """Return the name that the newest Ray documents for the config attribute `attribute`."""
    return _PUBLIC_NAMES.get(attribute, attribute)


def find_differences(old: object, new: object, key: str) -> list[tuple[str, Any, Any]]:
    """Return `(dotted key, old value, new value)` for each difference between two fingerprints of the setting `key`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            difference
            for name in old | new
            for difference in find_differences(old.get(name), new.get(name), f"{key}.{name}")
        ]
    return [] if old == new else [(key, old, new)]


def compute_fingerprint(value: object, with_globals: bool = False) -> Any:
    """Return a JSON-serializable value that identifies `value` across processes. Secrets are not redacted.

    Small plain data is its own fingerprint. Arrays, functions, other objects and long containers become a string
    that contains a hash.

    Args:
        value: Any object.
        with_globals: Whether a function's fingerprint also covers the global data that the function reads.
    """
    return _Fingerprinter(with_globals).fingerprint_value(value, 0)


class _Fingerprinter:
    def __init__(self, with_globals: bool) -> None:
        self.object_count, self.with_globals = 0, with_globals
        # Maps an id to the value and its fingerprint. The reference to the value prevents reuse of the id.
        self.visited: dict[int, tuple[object, object]] = {}

    def fingerprint_value(self, value: object, depth: int) -> object:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, Enum):
            value = value.value
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, type):
            return value.__name__  # A class that was pickled by value no longer has its qualified name.
        if id(value) not in self.visited:
            self.visited[id(value)] = value, type(value).__name__
            if depth < _MAX_DEPTH:
                self.visited[id(value)] = value, self._fingerprint_composite(value, depth + 1)
        return self.visited[id(value)][1]

    def _fingerprint_composite(self, value: object, depth: int) -> object:
        if isinstance(value, Mapping):
            return _abbreviate_container({str(key): self.fingerprint_value(item, depth) for key, item in value.items()})
        if isinstance(value, list | tuple | deque | set | frozenset):
            items = [self.fingerprint_value(item, depth) for item in value]
            return _abbreviate_container(sorted(items, key=repr) if isinstance(value, set | frozenset) else items)
        if hasattr(type(value), "__array__"):
            is_tensor = hasattr(type(value), "detach")
            array = np.asarray(value.detach().cpu().double() if is_tensor else value)  # type: ignore[attr-defined]
            data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            return f"{array.dtype}{list(array.shape)} #{xxhash.xxh3_64_hexdigest(data)}"
        # The object count is limited because a bound method can reference an entire algorithm.
        self.object_count += 1
        content = _get_object_content(value)
        if self.with_globals and isinstance(value, types.FunctionType):
            global_values = [value.__globals__.get(name) for name in value.__code__.co_names]
            content.append([item for item in global_values if not callable(item)])
        # From Python 3.14 on, a partial is a routine, but it has no name.
        name = getattr(value, "__name__", type(value).__name__) if inspect.isroutine(value) else type(value).__name__
        if self.object_count > _MAX_OBJECTS:
            return name
        return f"{name} #{_hash_fingerprint(self.fingerprint_value(content, depth))}"


def _get_object_content(value: object) -> Any:
    """Return the data that distinguishes `value` from other objects of its type."""
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        return [value.__code__, value.__defaults__, cells]
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), value.co_consts, value.co_names]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, PurePath | bytes | range | date | timedelta | Decimal | complex):
        return repr(value)
    if isinstance(value, types.ModuleType):
        return value.__name__
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if name != "_np_random"}


def _abbreviate_container(fingerprint: dict[str, object] | list[object]) -> object:
    if len(fingerprint) <= _MAX_ITEMS:
        return fingerprint
    return f"{len(fingerprint)} items from {list(islice(fingerprint, 2))} #{_hash_fingerprint(fingerprint)}"


def _hash_fingerprint(fingerprint: object) -> str:
    return xxhash.xxh32_hexdigest(json.dumps(fingerprint, sort_keys=True).encode())

"""Finds RLlib's objects in a worker, and those of their attributes that are newer than this package."""

import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from rllib_restore_fix.compat.known_attributes import read_known_attributes
from rllib_restore_fix.state.core.attributes import get_attributes
from rllib_restore_fix.state.user.bytecode import get_stored_attributes
from rllib_restore_fix.state.user.origins import cache_results, get_module_name, iter_methods

# Larger containers contain training data, not components.
_MAX_CONTAINER_SIZE = 64
# Training data, settings, statistics and environments, which are saved with all their attributes.
_DATA_CLASS_NAMES = frozenset({
    "AlgorithmConfig", "Episode", "EpisodeV2", "MultiAgentBatch", "MultiAgentEpisode", "SampleBatch",
    "SingleAgentEpisode", "Stats", "StatsBase", "ViewRequirement", "MultiAgentEnv", "VectorMultiAgentEnv",
})  # fmt: skip
# These lead to other workers, which are searched separately.
_WORKER_CLASS_NAMES = frozenset({"Algorithm", "EnvRunner", "Learner"})


def iter_rllib_objects(worker: object) -> Iterator[tuple[str, object]]:
    """Yield `worker` and the RLlib components that it refers to, each with its attribute path."""
    pending, visited_ids = deque([("", worker)]), {id(worker)}
    while pending:
        path, parent = pending.popleft()
        yield path, parent
        for name, value in get_attributes(parent).items():
            for child_path, child in _iter_items(f"{path}.{name}", value):
                if id(child) not in visited_ids and _is_component(type(child)):
                    visited_ids.add(id(child))
                    pending.append((child_path, child))


@cache_results
def get_unknown_attributes(cls: type) -> frozenset[str]:
    """Return the attributes that RLlib's methods assign on instances of `cls`, and that no tested Ray has."""
    known_by_module = read_known_attributes()
    if known_by_module is None:
        return frozenset()
    methods = [method for base in cls.__mro__ for method in iter_methods(base) if _is_defined_by_rllib(method)]
    # The record is made from source files, so it lacks the methods that `dataclass` generates.
    methods = [method for method in methods if not method.__code__.co_filename.startswith("<")]
    assigned = {name for method in methods for name in get_stored_attributes(method.__code__)}
    return frozenset(assigned.difference(*(known_by_module.get(get_module_name(method), ()) for method in methods)))


def _iter_items(path: str, value: Any) -> Iterator[tuple[str, object]]:
    yield path, value
    # `type`, because Keras wraps containers in proxies that only claim to be instances.
    if issubclass(type(value), dict | list | tuple) and len(value) <= _MAX_CONTAINER_SIZE:
        items = dict.items(value) if issubclass(type(value), dict) else enumerate(value)
        for index, (key, item) in enumerate(list(items)):
            yield f"{path}[{key if isinstance(key, str | int) else index}]", item


def _is_defined_by_rllib(definition: type | types.FunctionType) -> bool:
    module_name = get_module_name(definition)
    return module_name.startswith(("ray.rllib.", "ray.tune.trainable.")) and ".examples." not in module_name


@cache_results
def _is_component(cls: type) -> bool:
    class_names = {base.__name__ for base in cls.__mro__ if _is_defined_by_rllib(base)}
    return bool(class_names) and class_names.isdisjoint(_DATA_CLASS_NAMES | _WORKER_CLASS_NAMES)

"""The codec, and the handlers that store the classes in training state as plain data."""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import ray
import torch
import xxhash
from gymnasium import spaces
from ray.rllib.evaluation.collectors.agent_collector import AgentCollector
from ray.rllib.evaluation.collectors.simple_list_collector import _PolicyCollector, _PolicyCollectorGroup
from ray.rllib.evaluation.episode_v2 import EpisodeV2
from ray.rllib.evaluation.metrics import RolloutMetrics
from ray.rllib.execution.segment_tree import MinSegmentTree, SumSegmentTree
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.metrics.window_stat import WindowStat

from rllib_restore_fix import compat
from rllib_restore_fix.serialization.columns import Codec, ConstantArray, TypeHandler
from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.state.codec.segment_tree import make_tree_handler
from rllib_restore_fix.state.core.attributes import get_attributes, select_attributes

if TYPE_CHECKING:
    from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
    from ray.rllib.utils.metrics.stats.base import StatsBase

_BATCH_ATTRIBUTES = ("count", "time_major", "max_seq_len", "zero_padded", "_is_training", "num_grad_updates")
_get_batch_attributes = attrgetter(*_BATCH_ATTRIBUTES)
_BATCH_CONSTANTS = [
    (name, value)
    for name, value in vars(SampleBatch()).items()
    if name not in _BATCH_ATTRIBUTES and isinstance(value, Hashable)
]
_LOOKBACK_ATTRIBUTES: tuple[str, ...] = ("data", "lookback", "finalized", "space")
if compat.LookbackBuffer is not None and hasattr(compat.LookbackBuffer(), "_final_len"):
    _LOOKBACK_ATTRIBUTES += ("_final_len",)
EXCLUDED_ATTRIBUTES: dict[str, Collection[str]] = {}
"""For each handler that stores instance attributes, by its name, the attributes that it omits."""
# The stored names of the `default_factory` values that are not pickled.
_FACTORIES_BY_NAME: dict[str, type] = {
    "int": int, "float": float, "list": list, "dict": dict, "set": set,
    # Ray 2.9 and later versions have different names for this class.
    "BufferWithInfiniteLookback": compat.LookbackBuffer, "InfiniteLookbackBuffer": compat.LookbackBuffer,
}  # fmt: skip
_FACTORY_NAMES = {int: "int", float: "float", list: "list", dict: "dict", set: "set"} | {
    cls: cls.__name__ for cls in filter(None, [compat.LookbackBuffer])
}


def _make_attribute_handler(
    name: str,
    cls: type,
    excluded: Collection[str] = (),
    factories: Mapping[str, Callable[[], object]] | None = None,
) -> TypeHandler:
    """Return a handler that stores the instance attributes of `cls`.

    Args:
        name: The stored type name.
        cls: The class.
        excluded: Attributes that are not stored, because they are caches or refer to the rest of the algorithm.
        factories: Creates new values for excluded attributes when an instance is unpacked.
    """
    EXCLUDED_ATTRIBUTES[name] = excluded
    factory_items = tuple((factories or {}).items())

    def pack_included(obj: object) -> dict[str, Any]:
        return {key: value for key, value in get_attributes(obj).items() if key not in excluded}

    def unpack_attributes(fields: dict[str, Any]) -> object:
        instance = cls.__new__(cls)  # type: ignore[call-overload]
        for key, value in fields.items():
            setattr(instance, key, value)
        for key, make_value in factory_items:
            setattr(instance, key, make_value())
        return instance

    return TypeHandler(name, cls, pack_included if excluded else get_attributes, unpack_attributes)


def _make_space_handler(
    name: str, cls: type, *parameters: str, build: Callable[..., object] | None = None
) -> TypeHandler:
    """Return a handler that stores a space as the values of `parameters`, which it passes to `build` or `cls`."""

    def pack_space(space: spaces.Space[Any]) -> dict[str, Any]:
        fields = select_attributes(space, parameters)
        if "dtype" in fields:
            fields["dtype"] = fields["dtype"].str
        return fields

    def unpack_space(fields: dict[str, Any]) -> object:
        # `Dict` is given pairs, because it sorts the keys of a mapping.
        return cls(list(fields["spaces"].items())) if cls is spaces.Dict else (build or cls)(**fields)

    return TypeHandler(name, cls, pack_space, unpack_space, _get_space_identity)


def _pack_box(box: spaces.Box) -> dict[str, Any]:
    return {"low": _pack_bound(box.low), "high": _pack_bound(box.high), "dtype": cast(np.dtype, box.dtype).str}


def _pack_bound(values: np.ndarray) -> np.ndarray | ConstantArray:
    """Store a constant bound as one value. The bounds of an image space are as large as two observations."""
    content, item_size = values.tobytes(), values.itemsize
    is_constant = values.size > 1 and content.startswith(memoryview(content)[item_size:])
    return ConstantArray(values.shape, np.array(values.flat[0], values.dtype)) if is_constant else values


def _unpack_box(fields: dict[str, Any]) -> spaces.Box:
    low, high = (np.asarray(fields[bound], fields["dtype"]) for bound in ("low", "high"))
    return copy.deepcopy(_build_box(low.tobytes(), high.tobytes(), low.shape, fields["dtype"]))


@functools.lru_cache(maxsize=4)
def _build_box(low: bytes, high: bytes, shape: tuple[int, ...], dtype: str) -> spaces.Box:
    """Cached, because every chunk has the spaces, and validating an image's bounds takes as long as reading 10 MB."""
    low_array, high_array = np.frombuffer(low, dtype).reshape(shape), np.frombuffer(high, dtype).reshape(shape)
    return spaces.Box(low_array, high_array, dtype=dtype)  # type: ignore[arg-type]


def _get_space_identity(value: object) -> Hashable:
    """Return a key that is equal for equal spaces. A replay buffer has a deep copy of its spaces in every episode."""
    if type(value) is spaces.Box:
        return value.dtype, _get_array_identity(value.low), _get_array_identity(value.high)
    if isinstance(value, np.ndarray):
        return _get_array_identity(value)
    if isinstance(value, dict | tuple):
        return tuple(map(_get_space_identity, value.items() if isinstance(value, dict) else value))
    if isinstance(value, spaces.Space):
        handler = CODEC.by_class.get(type(value))
        return (handler.name, _get_space_identity(handler.pack(value))) if handler else id(value)
    return value if isinstance(value, Hashable) else id(value)


def _get_array_identity(array: np.ndarray) -> Hashable:
    return array.shape, xxhash.xxh3_128_digest(array.tobytes())


def _pack_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    tensor = tensor.detach().cpu()
    is_bfloat16 = tensor.dtype == torch.bfloat16  # NumPy has no such dtype.
    return {"values": (tensor.view(torch.int16) if is_bfloat16 else tensor).numpy(), "bfloat16": is_bfloat16}


def _unpack_tensor(fields: dict[str, Any]) -> torch.Tensor:
    tensor = torch.from_numpy(fields["values"])
    return tensor.view(torch.bfloat16) if fields["bfloat16"] else tensor


def _unpack_generator(state: dict[str, Any]) -> np.random.Generator:
    bit_generator = getattr(np.random, state["bit_generator"])()
    bit_generator.state = state
    return np.random.Generator(bit_generator)


def _pack_defaultdict(mapping: defaultdict[Any, Any]) -> dict[str, Any]:
    factory = mapping.default_factory
    stored_factory = _FACTORY_NAMES.get(factory, factory) if isinstance(factory, type) else factory
    return {"factory": stored_factory, "items": dict(mapping)}


def _unpack_defaultdict(fields: dict[str, Any]) -> defaultdict[Any, Any]:
    factory = fields["factory"]
    factory = _FACTORIES_BY_NAME[factory] if isinstance(factory, str) else factory
    return defaultdict(factory if callable(factory) else None, fields["items"])


def _unpack_lookback_buffer(fields: tuple[Any, ...]) -> object:
    data, lookback, finalized, space, *optional_values = fields
    buffer = compat.LookbackBuffer(data, space=space)
    buffer.lookback, buffer.finalized = lookback, finalized
    for name, value in zip(_LOOKBACK_ATTRIBUTES[4:], optional_values, strict=False):
        setattr(buffer, name, value)
    return buffer


def _pack_batch(batch: SampleBatch) -> dict[str, Any]:
    # `SampleBatch.items` would convert the columns to tensors.
    return {"columns": dict.copy(batch), "attributes": _get_batch_attributes(batch)}


def _unpack_batch(fields: dict[str, Any]) -> SampleBatch:
    # The constructor would take ten times as long, and would count the steps again.
    batch = SampleBatch.__new__(SampleBatch)
    dict.update(batch, fields["columns"])
    # The attributes are set individually, because creating the instance's `__dict__` costs time and memory.
    batch.count, batch.time_major, batch.max_seq_len, batch.zero_padded, batch._is_training, batch.num_grad_updates = (
        fields["attributes"]
    )
    batch.accessed_keys, batch.added_keys, batch.deleted_keys = set(), set(), set()
    batch.intercepted_values, batch._slice_map = {}, []
    for name, value in _BATCH_CONSTANTS:
        setattr(batch, name, value)
    return batch


def _unpack_rollout_metrics(fields: dict[str, Any]) -> object:
    return RolloutMetrics(**fields)


def _make_episode_handlers() -> list[TypeHandler]:
    """Return the handlers for those episode classes that the installed Ray has."""
    handlers = [
        _make_attribute_handler("episode", compat.SingleAgentEpisode),
        _make_attribute_handler("multi_agent_episode", compat.MultiAgentEpisode),
        TypeHandler(
            "lookback_buffer", compat.LookbackBuffer, attrgetter(*_LOOKBACK_ATTRIBUTES), _unpack_lookback_buffer
        ),
    ]
    return [handler for handler in handlers if handler.cls is not None]


def _make_metrics_handlers() -> list[TypeHandler]:
    """Return the handlers for the Learner stack's metrics, which the oldest versions do not have."""
    logger_class = compat.find_symbol("ray.rllib.utils.metrics.metrics_logger:MetricsLogger")
    if logger_class is None:
        return []
    stats_classes: Mapping[str, Any] | None = compat.STATS_CLASSES
    series_class = compat.find_symbol("ray.rllib.utils.metrics.stats.series:SeriesStats")

    def pack_stats(stats: StatsBase) -> dict[str, Any]:
        state = dict(stats.get_state())
        if isinstance(stats, series_class):
            # `get_state` converts tensors to floats, which could not be reduced together with later tensors.
            state["values"] = list(stats.values)
        return state

    def pack_logger(logger: MetricsLogger) -> dict[str, Any]:
        return {"root": getattr(logger, "_is_root_logger", False), "stats": logger.stats}

    def unpack_logger(fields: dict[str, Any]) -> MetricsLogger:
        logger = logger_class(root=True) if fields["root"] else logger_class()
        logger.stats = fields["stats"]
        return logger

    logger_handler = TypeHandler("metrics", logger_class, pack_logger, unpack_logger)
    if stats_classes is None:
        # Before Ray 2.53 there is a single `Stats` class, whose `get_state` is incomplete.
        stats_class = compat.find_symbol("ray.rllib.utils.metrics.stats:Stats")
        timer_factories: dict[str, Callable[[], object]] = {
            "_start_times": lambda: defaultdict(type(None)),
            "_on_exit": type(None),
        }
        factories = {name: timer_factories[name] for name in select_attributes(stats_class(), timer_factories)}
        return [logger_handler, _make_attribute_handler("stats", stats_class, factories.keys(), factories)]
    stats_handlers = [
        TypeHandler(f"stats.{key}", cls, pack_stats, cls.from_state) for key, cls in stats_classes.items()
    ]
    return [logger_handler, *stats_handlers]


# The first argument of each handler is stored in checkpoints.
CODEC = Codec(
    [
        TypeHandler("tensor", torch.Tensor, _pack_tensor, _unpack_tensor),
        TypeHandler("generator", np.random.Generator, lambda rng: rng.bit_generator.state, _unpack_generator),
        TypeHandler("ordered_dict", OrderedDict, dict, OrderedDict),
        TypeHandler("defaultdict", defaultdict, _pack_defaultdict, _unpack_defaultdict),
        TypeHandler("object_ref", ray.ObjectRef, ray.get, ray.put),
        TypeHandler("space.Box", spaces.Box, _pack_box, _unpack_box, _get_space_identity),
        _make_space_handler("space.Discrete", spaces.Discrete, "n", "start", "dtype", build=compat.build_discrete),
        _make_space_handler(
            "space.MultiDiscrete", spaces.MultiDiscrete, "nvec", "start", "dtype", build=compat.build_multi_discrete
        ),
        _make_space_handler("space.MultiBinary", spaces.MultiBinary, "n"),
        _make_space_handler("space.Dict", spaces.Dict, "spaces"),
        _make_space_handler("space.Tuple", spaces.Tuple, "spaces"),
        _make_attribute_handler("running_mean_std", compat.RunningMeanStd),
        *_make_episode_handlers(),
        make_tree_handler("sum_tree", SumSegmentTree),
        make_tree_handler("min_tree", MinSegmentTree),
        *_make_metrics_handlers(),
        TypeHandler("sample_batch", SampleBatch, _pack_batch, _unpack_batch),
        TypeHandler("rollout_metrics", RolloutMetrics, methodcaller("_asdict"), _unpack_rollout_metrics),
        _make_attribute_handler("multi_agent_batch", MultiAgentBatch),
        _make_attribute_handler("window_stat", WindowStat),
        _make_attribute_handler(
            "policy_episode", EpisodeV2, ("worker", "callbacks", "policy_map", "policy_mapping_fn")
        ),
        _make_attribute_handler("agent_collector", AgentCollector, ("view_requirements", "initial_states")),
        _make_attribute_handler("policy_collector", _PolicyCollector, ("policy",)),
        _make_attribute_handler("policy_collectors", _PolicyCollectorGroup),
    ],
    pickling.dumps,
    pickling.loads,
)

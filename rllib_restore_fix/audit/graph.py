"""Captures every object that is reachable from an algorithm's workers, and finds the differences between two captures.

The traversal shares no code with the state parts or the codec, so that it finds the state that they omit.
"""

from __future__ import annotations

import functools
import logging
import random
import re
import threading
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import ray
import torch
import xxhash
from ray.rllib.policy.policy_map import PolicyMap

from rllib_restore_fix import compat
from rllib_restore_fix.audit.ignored import IGNORED_ATTRIBUTES
from rllib_restore_fix.protocol import has_protocol
from rllib_restore_fix.state.core.attributes import get_attributes, get_defining_module
from rllib_restore_fix.state.core.stack import get_stack
from rllib_restore_fix.state.core.workers import ROLES, WorkerId, call_on_workers

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm

Graph = dict[str, Any] | str
"""The description of a leaf value, or a dict from path segments such as ".name" and "[0]" to subgraphs."""
ABSENT = "<absent>"
_TYPE_KEY = ":type"
_MAX_EXPANDED_LENGTH, _MAX_DEPTH, _MAX_PRINTED_ARRAY_SIZE = 256, 100, 4
_SCALAR_TYPES = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    np.generic,
    Enum,
    torch.device,
    torch.dtype,
    np.dtype,
)
_CODE_TYPES = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
_CLASS_STATE_TYPES = (bool, int, float, list, dict, set, deque, np.ndarray)
# The base classes whose subclasses can implement the checkpoint protocol.
_EXTENSIBLE_CLASS_NAMES = {
    "Algorithm", "Connector", "ConnectorV2", "DefaultCallbacks", "Env", "EnvRunner", "Exploration", "InputReader",
    "Learner", "ModelV2", "Policy", "RLlibCallback", "RLModule", "VectorEnv",
}  # fmt: skip
_LIBRARY_MODULE = re.compile(r"(ray|gymnasium|ale_py|torch|rllib_restore_fix|builtins|abc|typing|types)(\.|$)")
_TENSORFLOW_PACKAGES = ("tensorflow", "keras", "tf_keras", "tensorflow_probability")
_IGNORED_ATTRIBUTE = re.compile("|".join(f"(?:{pattern})" for pattern in IGNORED_ATTRIBUTES))


class ParentAttribute(NamedTuple):
    """The attribute that contains a value, on the innermost object that could implement the checkpoint protocol."""

    class_name: str
    has_protocol: bool
    declared_attributes: tuple[str, ...] | None
    """The `checkpoint_attributes` of the class."""
    attribute: str = ""

    def __str__(self) -> str:
        return f"{self.class_name}.{self.attribute}"


class _ExtensibleObject(dict[str, Graph]):
    """The attributes of an object that could implement the checkpoint protocol."""

    parent: ParentAttribute | None = None
    """Without `attribute`. None for a library's class, which users cannot edit."""


@dataclass(frozen=True)
class Difference:
    """A path at which two graphs differ, with a description of each value."""

    path: str
    before: str
    after: str
    parent: ParentAttribute | None

    def __str__(self) -> str:
        return f"{self.path}: {self.before} → {self.after}"


def capture_object_graph(algorithm: Algorithm) -> dict[str, Graph]:
    """Return the graphs of the algorithm and all of its workers by worker id, each from its own process."""
    get_stack(compat.get_config(algorithm)).wait_until_idle(algorithm)
    graphs: dict[WorkerId, Graph] = {}
    for role in ROLES:
        graphs |= call_on_workers(algorithm, role, _capture_worker_graph)
    return {str(worker_id): graph for worker_id, graph in graphs.items()}


def find_differences(before: Graph, after: Graph) -> Iterator[Difference]:
    """Yield each difference between two graphs once, under the shortest path that leads to it."""
    pending: deque[tuple[str, Graph, Graph, ParentAttribute | None]] = deque([("", before, after, None)])
    visited = set()
    while pending:
        path, old, new, parent = pending.popleft()
        if not (isinstance(old, dict) and isinstance(new, dict)):
            if old != new:
                yield Difference(path, _summarize_graph(old), _summarize_graph(new), parent)
        elif (id(old), id(new)) not in visited:
            visited.add((id(old), id(new)))
            for key in old | new:
                child_parent = _get_parent_attribute(old, key) if isinstance(old, _ExtensibleObject) else parent
                pending.append((path + key, old.get(key, ABSENT), new.get(key, ABSENT), child_parent))


def _get_parent_attribute(node: _ExtensibleObject, key: str) -> ParentAttribute | None:
    # The RNG states are saved without the protocol.
    if node.parent is None or key.startswith((".<", "._np_random")):
        return None
    return node.parent._replace(attribute=key[1:])


def _summarize_graph(graph: Graph) -> str:
    return graph if isinstance(graph, str) else f"{graph.get(_TYPE_KEY, 'object')} with {len(graph) - 1} entries"


def _capture_worker_graph(worker: object, worker_id: WorkerId) -> Graph:
    rng_states = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    builder = _GraphBuilder(worker)
    graph = builder.visit_attributes(worker)
    graph[".<rng>"] = builder.visit_value(rng_states)
    return graph


@functools.cache
def _is_ignored(classes: tuple[type, ...], name: str) -> bool:
    return any(_IGNORED_ATTRIBUTE.fullmatch(f"{cls.__name__}.{name}") for cls in classes)


class _GraphBuilder:
    """Converts the objects of one worker into graphs. An object that is reached twice yields the same graph."""

    def __init__(self, worker: object) -> None:
        # The reference to each object prevents the reuse of its id.
        self._visited: dict[int, tuple[object, Graph]] = {id(worker): (worker, "<worker>")}
        self._depth = 0

    def visit_value(self, value: object) -> Graph:
        if isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if isinstance(value, _CODE_TYPES):
            return str(getattr(value, "__name__", ""))
        if id(value) not in self._visited:
            if self._depth == _MAX_DEPTH:
                return "<too deep>"
            self._visited[id(value)] = value, "<cycle>"
            self._depth += 1
            self._visited[id(value)] = value, self._visit_composite(value)
            self._depth -= 1
        return self._visited[id(value)][1]

    def visit_attributes(self, value: object) -> dict[str, Graph]:
        classes, attributes = type(value).__mro__, get_attributes(value)
        node: dict[str, Graph] = {}
        if any(cls.__name__ in _EXTENSIBLE_CLASS_NAMES for cls in classes):
            node = _ExtensibleObject()
            user_classes = [cls for cls in classes if not _LIBRARY_MODULE.match(get_defining_module(cls))]
            if user_classes:
                declared_attributes = getattr(type(value), "checkpoint_attributes", None)
                node.parent = ParentAttribute(user_classes[0].__name__, has_protocol(value), declared_attributes)
            # A counter may be a class attribute, permanently or until its first assignment.
            class_attributes = {
                name: item
                for cls in reversed(user_classes)
                for name, item in vars(cls).items()
                if isinstance(item, _CLASS_STATE_TYPES) and not name.startswith("__")
            }
            attributes = class_attributes | attributes
        node[_TYPE_KEY] = type(value).__name__
        for name, item in attributes.items():
            if not _is_ignored(classes, name):
                node[f".{name}"] = self.visit_value(item)
        return node

    def _visit_composite(self, value: object) -> Graph:
        if isinstance(value, torch.Tensor):
            return f"tensor {value.dtype} {_describe_array(value.detach().cpu().double().numpy())}"
        if isinstance(value, np.ndarray):
            return self.visit_value(value.tolist()) if value.dtype.hasobject else _describe_array(value)
        if isinstance(value, np.random.Generator):
            return repr(value.bit_generator.state)
        if type(value).__module__.partition(".")[0] in _TENSORFLOW_PACKAGES:
            return self.visit_value(_read_tensorflow_variables(value))
        if isinstance(value, PolicyMap):
            # Not read as a mapping, because a lookup would swap a policy out. A cached policy's stored state is stale.
            swapped_out = {name: ref for name, ref in value._policy_state_refs.items() if name not in value.cache}
            return self.visit_attributes(value) | {"._policy_state_refs": self.visit_value(swapped_out)}
        if isinstance(value, ray.ObjectRef):
            return self.visit_value(ray.get(value))
        if isinstance(value, Mapping):
            # Keys such as parameters and optimizers have no name that two processes share, so they are numbered.
            items = enumerate(list(dict.items(value) if isinstance(value, dict) else value.items()))
            return {_TYPE_KEY: "mapping"} | {
                f"[{key!r}]" if isinstance(key, (*_SCALAR_TYPES, tuple)) else f"[#{index}]": self.visit_value(item)
                for index, (key, item) in items
                if not (isinstance(key, str) and _is_ignored((dict,), key))
            }
        if isinstance(value, set | frozenset):
            return repr(sorted(map(str, map(self.visit_value, value))))
        if isinstance(value, list | tuple | deque):
            item_types = set(map(type, value)) if len(value) > _MAX_EXPANDED_LENGTH else None
            if item_types and all(issubclass(cls, _SCALAR_TYPES) for cls in item_types):
                return f"{len(value)} items #{xxhash.xxh3_64_hexdigest(repr(value).encode())}"
            type_name = "list" if isinstance(value, deque) else type(value).__name__
            return {_TYPE_KEY: type_name} | {
                f"[{index}]": self.visit_value(item) for index, item in enumerate(list(value))
            }
        if isinstance(value, ray.actor.ActorHandle | threading.Thread | logging.Logger):
            return type(value).__name__
        return self.visit_attributes(value)


def _read_tensorflow_variables(value: Any) -> object:
    """Return the variables of a TensorFlow object. In graph mode, only the session has their values."""
    if hasattr(value, "graph") and hasattr(value, "partial_run"):
        return value.run(value.graph.get_collection("variables"))
    if hasattr(value, "assign") and getattr(value, "_in_graph_mode", False) is False:
        return np.asarray(value.numpy())
    if isinstance(value, list):
        return list(value)
    if hasattr(value, "get_shape"):
        return "a result of the last update"
    variables = getattr(value, "variables", ())
    return [type(value).__name__, *(variables() if callable(variables) else variables)]


def _describe_array(array: np.ndarray) -> str:
    if array.size <= _MAX_PRINTED_ARRAY_SIZE:
        return f"{array.dtype}{list(array.shape)} {array.tolist()!r}"
    return f"{array.dtype}{list(array.shape)} #{xxhash.xxh3_64_hexdigest(array.tobytes())}"

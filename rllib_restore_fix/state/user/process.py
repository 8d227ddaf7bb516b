"""The user state of one process: its roots, its baseline, and the save or restore in progress."""

import contextlib
import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypedDict

import gymnasium as gym
import numpy as np
import torch

from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.state.codec.pickling import may_contain_code
from rllib_restore_fix.state.environments.async_vector import call_in_subprocesses
from rllib_restore_fix.state.environments.layers import Environment, Layer, list_layers
from rllib_restore_fix.state.environments.simulators import get_simulator_objects
from rllib_restore_fix.state.user.baseline import Baseline
from rllib_restore_fix.state.user.changes import Changes, Finding, find_changes
from rllib_restore_fix.state.user.environment_report import (
    LayerReport,
    find_recorder,
    install_recorders,
    make_layer_reports,
)
from rllib_restore_fix.state.user.kinds import Kind
from rllib_restore_fix.state.user.origins import is_custom
from rllib_restore_fix.state.user.roots import Registry, Root
from rllib_restore_fix.state.user.stored_graph import StoredGraph, store_changes

PROCESS_ATTRIBUTE = "_rllib_restore_fix_process"
"""The attribute of each worker, and of the outermost environment in a subprocess, that holds its `ProcessState`."""
ENV_PART, USER_STATE_PART = "env", "user_state"
GRAPH_KEY = "user_graph"
"""The stored key of a worker's `StoredUserState`, beside its parts."""
SUBPROCESS_ROLE = "subprocess"
# Attributes of Gymnasium's and RLlib's own layers that describe the setup or this machine, not the episode.
_LIBRARY_SETUP_ATTRIBUTES = re.compile(
    r"_?metadata|fullpath|_saved_kwargs|_cached_spec|env_fns|_actions|.*(render|video|record).*"
)


class WorkerObjects(NamedTuple):
    """The objects of one worker that hold or can be part of user state. Names are unique within the worker."""

    roots: Mapping[str, Root] = {}
    handles: Mapping[str, object] = {}
    envs: Sequence[Environment] = ()
    collections: Mapping[str, Sequence[object]] = {}


class StoredUserState(TypedDict):
    """What one worker stores. Every worker of a process stores the same graph, and restores its own roots from it."""

    role: str
    graph: StoredGraph
    layers: dict[str, LayerReport]
    """By root name."""


class _Capture(NamedTuple):
    changes: Changes
    graph: StoredGraph
    reports: dict[str, LayerReport]


def _make_capture(changes: Changes, layers: dict[str, Layer]) -> _Capture:
    graph = store_changes(changes)  # It adds findings, which the reports need.
    return _Capture(changes, graph, make_layer_reports(layers, changes))


@dataclass
class ProcessState:
    """Tracks the user state of the workers in one process, so that references between them survive a restore."""

    workers: dict[str, Callable[[], WorkerObjects]]
    """Lists the current objects of the worker of each role. A process has at most one worker of a role."""
    baseline: Baseline = field(default_factory=Baseline)
    load_failures: dict[str, str | None] = field(default_factory=dict)
    """By graph id: the result of the trial load, which the check passes on to the restore."""
    _capture: _Capture | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # A copy of its worker must not include it.

    def list_objects(self) -> tuple[Registry, dict[str, Layer]]:
        """Return the current roots and handles, and the environment layers among the roots, by name."""
        registry, layers = Registry(), dict[str, Layer]()
        for role, get_objects in self.workers.items():
            objects = get_objects()
            registry.roots |= {f"{role}/{name}": root for name, root in objects.roots.items()}
            registry.handles |= {f"{role}/{name}": value for name, value in objects.handles.items()}
            registry.collections |= {f"{role}/{name}": items for name, items in objects.collections.items()}
            layers |= {
                format_layer_name(role, layer.env_index, layer.path): layer for layer in list_layers(objects.envs)
            }
        for name, layer in layers.items():
            registry.roots[name] = Root(layer.env, is_environment=True, excluded=_get_setup_attributes(layer.env))
            registry.handles |= {f"{name}/{key}": value for key, value in get_simulator_objects(layer.env).items()}
            # A recorder stands where its environment was constructed.
            if recorder := find_recorder(layer):
                registry.handles[f"{name}/recorder"] = recorder
        registry.handles |= {
            "random": random.random.__self__,  # type: ignore[attr-defined]
            "numpy.random": np.random.random.__self__,  # type: ignore[attr-defined]
            "torch.random": torch.default_generator,
        }
        return registry, layers

    def record_baseline(self, role: str | None = None) -> None:
        """Treat the current objects as constructed: all of them, or only the new environment of the worker `role`."""
        registry, layers = self.list_objects()
        if role is None:
            self.baseline = Baseline()
        new_names = {name for name in (layers if role else registry.roots) if not role or name.startswith(f"{role}/")}
        self.baseline.add_objects(registry, lambda owner: owner.root in new_names)
        if layers:
            install_recorders(layers, find_changes(registry, self.baseline))
        for name, layer in layers.items():
            if name in new_names and isinstance(layer.env, gym.vector.AsyncVectorEnv):
                call_in_subprocesses(layer.env, _record_subprocess_baseline)

    def add_constructed_attributes(self, root_name: str, names: Collection[str]) -> None:
        """Treat the attributes `names` of a root as constructed, if the baseline was recorded before they were set."""
        registry = self.list_objects()[0]
        known_names = self.baseline.entries[id(registry.roots[root_name].value)].fields
        if new_names := (set(names) & vars(registry.roots[root_name].value).keys()) - known_names.keys():
            self.baseline.add_objects(registry, lambda owner: owner.root == root_name and owner.label in new_names)

    def has_user_attributes(self, role: str) -> bool:
        """Return whether an object of the worker `role`, other than an environment, has attributes of the user's."""
        return any(
            name.startswith(f"{role}/")
            and not root.is_environment
            and any(map(is_custom, type(root.value).__mro__))
            and any(map(str.isidentifier, entry.fields))
            for name, root in self.list_objects()[0].roots.items()
            if (entry := self.baseline.entries.get(id(root.value)))
        )

    @contextlib.contextmanager
    def share_capture(self) -> Iterator[_Capture]:
        """Capture the process once for all `capture_worker` calls inside the block."""
        if self._capture is not None:
            yield self._capture
            return
        registry, layers = self.list_objects()
        try:
            changes = find_changes(registry, self.baseline)
            if items := registry.find_items(node.value for node in changes.nodes.values()):
                changes = find_changes(replace(registry, handles=registry.handles | items), self.baseline)
            self._capture = _make_capture(changes, layers)
        except Exception as error:
            # The weights are still worth saving.
            finding = Finding(Kind.OPAQUE, "__dict__", describe_error(error), is_replayable=False)
            findings = {name: [finding] for name in registry.roots}
            self._capture = _make_capture(Changes(registry, Baseline(), {}, findings=findings), layers)
        try:
            yield self._capture
        finally:
            self._capture = None

    def capture_worker(self, role: str, record_loss: Callable[[str, str], None]) -> StoredUserState:
        """Return the user state of the worker `role`, and pass each loss that a restore will have to `record_loss`."""
        prefix = f"{role}/"
        with self.share_capture() as (changes, graph, all_reports):
            reports = {name: report for name, report in all_reports.items() if name.startswith(prefix)}
            if reason := get_restart_reason(reports):
                record_loss(ENV_PART, f"new episodes start, because {reason}")
            for part_name in (ENV_PART, USER_STATE_PART):
                names = [name for name in changes.findings if name.startswith(prefix)]
                names = [name for name in names if (name in reports) == (part_name == ENV_PART)]
                if reason := _describe_unsaved_state(changes, names):
                    record_loss(part_name, reason)
        constants = {key: preview for key, preview in graph["constants"].items() if key[0].startswith(prefix)}
        return {"role": role, "graph": {**graph, "constants": constants}, "layers": reports}


def get_subprocess_state(env: Environment) -> ProcessState:
    """Return the `ProcessState` of the `AsyncVectorEnv` subprocess whose outermost layer is `env`."""
    if PROCESS_ATTRIBUTE not in vars(env):
        vars(env)[PROCESS_ATTRIBUTE] = ProcessState({SUBPROCESS_ROLE: lambda: WorkerObjects(envs=[env])})
    process: ProcessState = vars(env)[PROCESS_ATTRIBUTE]
    return process


def _record_subprocess_baseline(env: Environment, index: int, resets_next: bool) -> None:
    get_subprocess_state(env).record_baseline()


def remove_pickled_code(saved: StoredUserState | None) -> StoredUserState | None:
    """Return `saved` for use under another Python: None if it contains bytecode, which would crash this one."""
    return None if saved is None or may_contain_code(saved["graph"]["patches"]) else saved


def format_layer_name(role: str, env_index: int | None, path: str) -> str:
    """Return the stored name of an environment layer."""
    return f"{role}/vector/{path}" if env_index is None else f"{role}/env {env_index}/{path}"


def list_patched_objects(saved: StoredUserState) -> list[str]:
    """Return the names of the worker's roots that have saved state, other than its environments and its config."""
    prefix = f"{saved['role']}/"
    names = [name for name in saved["graph"]["patched_roots"] if name.startswith(prefix)]
    return [name.removeprefix(prefix) for name in names if name not in saved["layers"]]


def get_restart_reason(reports: Mapping[str, LayerReport]) -> str | None:
    """Return why the episodes of a worker's environments cannot continue, or None."""
    return next((report["restart_reason"] for report in reports.values() if report["restart_reason"]), None)


def _get_setup_attributes(env: Environment) -> frozenset[str]:
    names = vars(env).keys()
    if isinstance(env, gym.vector.AsyncVectorEnv):
        return frozenset(names)  # Its state is in its subprocesses.
    is_library_class = not any(map(is_custom, type(env).__mro__))
    return frozenset(
        name
        for name in names
        if name.startswith(("_rllib_restore_fix", "_ezpickle"))
        or (name == "env" and isinstance(env, gym.Wrapper))
        or (is_library_class and _LIBRARY_SETUP_ATTRIBUTES.fullmatch(name))
    )


def _describe_unsaved_state(changes: Changes, root_names: list[str]) -> str:
    undeclared, opaque = dict[str, None](), dict[str, None]()
    for name in root_names:
        root = changes.registry.roots[name]
        for finding in changes.findings[name]:
            attribute = (
                f"{type(root.value).__name__}.{finding.label}" if finding.label.isidentifier() else finding.label
            )
            if finding.kind is None:
                undeclared[attribute] = None
            elif finding.kind is not Kind.RESOURCE and not root.is_environment:
                opaque[f"{attribute} ({finding.description})"] = None
    reasons = []
    if undeclared:
        reasons.append(
            f"{', '.join(undeclared)} changed, but the class does not save it; add it to checkpoint_attributes or "
            "checkpoint_state(), or to checkpoint_exclude if it is not state"
        )
    if opaque:
        reasons.append(
            f"{', '.join(opaque)} cannot be saved; save its state in checkpoint_state(), or list it in "
            "checkpoint_exclude if it has none"
        )
    return "; ".join(reasons)

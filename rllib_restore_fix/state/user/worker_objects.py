"""Helpers with which each API stack lists a worker's roots and handles."""

from collections.abc import Mapping, Sequence

import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.utils import force_list

from rllib_restore_fix import compat
from rllib_restore_fix.compat.known_attributes import read_known_attributes
from rllib_restore_fix.state.core.attributes import get_attributes, index_by_class_name, select_attributes
from rllib_restore_fix.state.core.workers import Worker
from rllib_restore_fix.state.replay.incremental.buffer import BATCHES_ATTRIBUTE, CHILDREN_ATTRIBUTE, EPISODES_ATTRIBUTE
from rllib_restore_fix.state.replay.restore import get_buffers
from rllib_restore_fix.state.user.kinds import Kind, get_type_kind
from rllib_restore_fix.state.user.origins import Origin, get_origin, is_custom
from rllib_restore_fix.state.user.rllib_objects import get_unknown_attributes, iter_rllib_objects
from rllib_restore_fix.state.user.roots import FROZEN_PARAMETERS, Root, get_framework_attributes

WORKER_ROOT = "self"


def get_callbacks(worker: object) -> dict[str, object]:
    """Return the callback objects of `worker`, by class name."""
    callbacks = force_list(getattr(worker, "callbacks", None) or getattr(worker, "_callbacks", ()))
    return index_by_class_name(child for parent in callbacks for child in getattr(parent, "_callback_list", [parent]))


def list_worker_objects(
    worker: Worker, components: Mapping[str, object], networks: Mapping[str, object]
) -> tuple[dict[str, Root], dict[str, object]]:
    """Return the roots and handles of `worker`, other than environments.

    Args:
        worker: The algorithm, a learner or a runner.
        components: Its connectors, policies and other objects that users can subclass, by name.
        networks: Its RLModules or models, whose weights another part saves, by name.
    """
    roots = {WORKER_ROOT: Root(worker, included=_list_function_settings(worker))}
    objects = {**get_callbacks(worker), **components}
    roots |= {name: Root(value) for name, value in objects.items() if value is not None}
    roots |= {name: Root(value, included=(FROZEN_PARAMETERS,)) for name, value in networks.items() if value is not None}
    roots |= _find_components_with_unknown_state(worker, roots)
    handles = {
        name: value
        for name, value in vars(worker).items()
        if name in get_framework_attributes(type(worker)) and (name == "_counters" or _is_framework_object(value))
    }
    if isinstance(worker, Algorithm):
        handles |= get_buffers(worker)
    return roots, handles


def list_stored_items(worker: Worker) -> dict[str, Sequence[object]]:
    """Return the episodes or batches of each replay buffer of `worker`, if it is the algorithm."""
    buffers: dict[str, object] = dict(get_buffers(worker)) if isinstance(worker, Algorithm) else {}
    for name, buffer in list(buffers.items()):
        buffers |= {f"{name}/{key}": child for key, child in getattr(buffer, CHILDREN_ATTRIBUTE, {}).items()}
    return {
        name: items
        for name, buffer in buffers.items()
        for items in select_attributes(buffer, (BATCHES_ATTRIBUTE, EPISODES_ATTRIBUTE)).values()
        if isinstance(items, Sequence)
    }


def add_network_objects(roots: dict[str, Root], handles: dict[str, object], networks: Mapping[str, object]) -> None:
    """Add the layers of `networks` to `roots`, and the tensors in their state dicts to `handles`."""
    for name, network in networks.items():
        if not isinstance(network, torch.nn.Module):
            continue
        for path, module in network.named_modules():
            root_name = f"{name}/{path}" if path else name
            buffers = tuple(f"_buffers.{key}" for key in sorted(module._non_persistent_buffers_set))
            roots[root_name] = Root(module, included=buffers if path else (*buffers, FROZEN_PARAMETERS))
        handles |= {f"{name}/tensor {key}": tensor for key, tensor in network.state_dict(keep_vars=True).items()}


def has_custom_code(roots: Mapping[str, Root]) -> bool:
    """Return whether one of `roots` runs code that this package does not know: the user's, or a newer Ray's."""
    return any(
        any(map(is_custom, type(root.value).__mro__))
        or any(name != FROZEN_PARAMETERS for name in root.included)
        or get_unknown_attributes(type(root.value))
        for root in roots.values()
    )


def _find_components_with_unknown_state(worker: Worker, roots: Mapping[str, Root]) -> dict[str, Root]:
    """Return a root for each of RLlib's objects that is not in `roots`, and to which a newer Ray added attributes."""
    if read_known_attributes() is None:
        return {}
    root_ids = {id(root.value) for root in roots.values()}
    return {
        f"{WORKER_ROOT}{path}": Root(component, excluded=frozenset(get_attributes(component).keys() - unknown_names))
        for path, component in iter_rllib_objects(worker)
        if id(component) not in root_ids and (unknown_names := get_unknown_attributes(type(component)))
    }


def _list_function_settings(worker: Worker) -> tuple[str, ...]:
    """Return the paths of the config's functions. They can have closures and globals, and self-play replaces one."""
    if not hasattr(worker, "config"):  # A Learner before Ray 2.10.
        return ()
    config = compat.get_config(worker)
    paths = [f"config.{key}" for key, value in vars(config).items() if key.startswith("callbacks_on_") and value]
    if compat.is_multi_agent(config):
        paths.append("policy_mapping_fn" if "policy_mapping_fn" in vars(worker) else "config.policy_mapping_fn")
    return tuple(paths)


def _is_framework_object(value: object) -> bool:
    is_data = get_type_kind(type(value)) in (Kind.ATOM, Kind.COMPOSITE, Kind.CONTAINER)
    return not is_data and any(get_origin(base) is Origin.FRAMEWORK for base in type(value).__mro__)

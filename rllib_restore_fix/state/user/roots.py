"""The objects from which a walk starts, and which of an object's fields belong to the user."""

import functools
import itertools
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import gymnasium as gym
import torch

from rllib_restore_fix.protocol import CheckpointAttributes, collect_declared_names, is_protocol_class
from rllib_restore_fix.state.user.bytecode import get_referenced_names, get_stored_attributes, select_reachable
from rllib_restore_fix.state.user.fields import Fields, set_attribute
from rllib_restore_fix.state.user.origins import Origin, cache_results, get_origin, is_custom, iter_methods
from rllib_restore_fix.state.user.rllib_objects import get_unknown_attributes

# A stored field name: the names of a module's parameters that do not require gradients.
FROZEN_PARAMETERS = "<frozen parameters>"
_INDEX_SEPARATOR = " item "
_PROTOCOL_METHODS = ("checkpoint_state", "restore_checkpoint_state")
_RLLIB_STATE_METHODS = ("get_state", "__getstate__", "save_checkpoint", "save_to_path")
_REFLECTIVE_NAMES = frozenset({"__dict__", "vars"})


class Root(NamedTuple):
    """An object that RLlib builds from the user's code: a worker, callback, connector, module or environment layer."""

    value: object
    is_environment: bool = False
    """If false, the attributes that RLlib's own classes assign are left to the other parts."""
    included: tuple[str, ...] = ()
    """Dotted paths of further fields, such as "config.policy_mapping_fn"."""
    excluded: frozenset[str] = frozenset()


@dataclass
class Registry:
    """The objects of one process that a checkpoint refers to by name, and never copies."""

    roots: dict[str, Root] = field(default_factory=dict)
    handles: dict[str, object] = field(default_factory=dict)
    """Objects whose state other parts save, such as weights, optimizers and replay buffers."""
    collections: dict[str, Sequence[object]] = field(default_factory=dict)
    """Episodes and batches that other parts save. Only those that user state refers to become handles."""

    @functools.cached_property
    def names_by_id(self) -> dict[int, str]:
        """The first name of each object. A root's name takes precedence."""
        names = {id(value): name for name, value in reversed(self.handles.items())}
        return names | {id(root.value): name for name, root in reversed(self.roots.items())}

    def find(self, name: str) -> object:
        """Return the root or handle `name`, or None."""
        collection_name, _, index = name.rpartition(_INDEX_SEPARATOR)
        if items := self.collections.get(collection_name):
            return items[int(index)] if int(index) < len(items) else None
        return self.roots[name].value if name in self.roots else self.handles.get(name)

    def find_items(self, objects: Iterable[object]) -> dict[str, object]:
        """Return those of `objects` that are in one of `collections`, by the name under which `find` returns them."""
        item_types = {type(items[0]) for items in self.collections.values() if items}
        ids = {id(each) for each in objects if type(each) in item_types}
        if not ids:
            return {}
        return {
            f"{name}{_INDEX_SEPARATOR}{index}": item
            for name, items in self.collections.items()
            for index, item in enumerate(items)
            if id(item) in ids
        }


def select_root_fields(root: Root, fields: Fields, names_in_user_code: frozenset[str]) -> Fields:
    """Return the user's share of a root's attributes, and the fields that `root.included` names."""
    if not root.is_environment:
        unknown_names = get_unknown_attributes(type(root.value))
        reserved = get_framework_attributes(type(root.value))
        names_in_user_code |= unknown_names
        if _may_sample_spaces(type(root.value)):
            # RLlib assigns the spaces, but only the user's code advances their generators.
            reserved -= {name for name, value in fields.items() if _contains_space(value)}
        # RLlib also assigns attributes from outside a class: its own objects, and tensors of the last update.
        fields = {
            name: value
            for name, value in fields.items()
            if name not in reserved and (name in names_in_user_code or not (reserved and _may_belong_to_rllib(value)))
        }
    fields = {name: value for name, value in fields.items() if name not in root.excluded}
    for path in root.included:
        if path == FROZEN_PARAMETERS:
            fields[path] = tuple(name for name, each in _iter_parameters(root.value) if not each.requires_grad)
        else:
            holder, key = _get_holder(root.value, path)
            fields[path] = holder[key] if isinstance(holder, dict) else getattr(holder, key)
    return fields


def write_root_extras(root: Root, fields: Mapping[str, object]) -> None:
    """Assign those of `fields` that are not plain attributes of the root."""
    for path in fields.keys() & set(root.included):
        value = fields[path]
        if path == FROZEN_PARAMETERS and isinstance(value, tuple):
            for name, parameter in _iter_parameters(root.value):
                parameter.requires_grad_(
                    name not in value and (parameter.is_floating_point() or parameter.is_complex())
                )
            continue
        holder, key = _get_holder(root.value, path)
        if isinstance(holder, dict):
            holder[key] = value
        else:
            set_attribute(holder, key, value)


def _iter_parameters(network: object) -> Iterable[tuple[str, torch.nn.Parameter]]:
    return network.named_parameters() if isinstance(network, torch.nn.Module) else ()


def _get_holder(value: object, path: str) -> tuple[object, str]:
    holder_name, _, key = path.rpartition(".")
    return getattr(value, holder_name) if holder_name else value, key


@cache_results
def _may_sample_spaces(cls: type) -> bool:
    methods = (method for base in filter(is_custom, cls.__mro__) for method in iter_methods(base))
    names = {name for method in methods for name in get_referenced_names(method.__code__)}
    return not names.isdisjoint(("sample", "np_random")) and any("space" in name for name in names)


def _contains_space(value: object) -> bool:
    return isinstance(next(iter(value.values()), None) if isinstance(value, dict) else value, gym.Space)


def _may_belong_to_rllib(value: object) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return any(
        callable(each) or isinstance(each, torch.Tensor) or get_origin(type(each)) is Origin.FRAMEWORK
        for each in (value, *itertools.islice(items, 1))
    )


@cache_results
def get_framework_attributes(cls: type) -> frozenset[str]:
    """Return the attribute names that Ray, this package or `torch.nn.Module` assign on instances of `cls`.

    Those that are newer than this package are omitted, because no part saves them.
    """
    names = set(vars(torch.nn.Module())) if issubclass(cls, torch.nn.Module) else set()
    for base in cls.__mro__:
        functions = [function for function in iter_methods(base) if get_origin(function) is Origin.FRAMEWORK]
        # Policies that RLlib builds from a template get their attributes from module-level functions.
        for function in [*functions, *_find_template_functions(functions)]:
            names |= get_stored_attributes(function.__code__)
    return frozenset(names - get_unknown_attributes(cls))


def _find_template_functions(methods: list[types.FunctionType]) -> list[types.FunctionType]:
    cells = (cell for method in methods for cell in method.__closure__ or () if cell != types.CellType())
    modules = {cell.cell_contents.__module__ for cell in cells if isinstance(cell.cell_contents, types.FunctionType)}
    members = (member for name in modules if name in sys.modules for member in vars(sys.modules[name]).values())
    return [each for each in members if isinstance(each, types.FunctionType) and get_origin(each) is Origin.FRAMEWORK]


class Declaration(NamedTuple):
    """What a class with the state protocol says about its attributes."""

    saved: frozenset[str] | None
    """The names that its protocol methods save. None if they handle every attribute."""
    inherited: frozenset[str]
    """The attributes of its library base classes and of its state overrides, which are saved automatically."""
    has_own_methods: bool
    """Whether the class writes the protocol's methods itself, which makes it responsible for opaque state."""


@cache_results
def get_declaration(cls: type) -> Declaration | None:
    """Return the `Declaration` of `cls`, or None if it does not implement the state protocol."""
    if not is_protocol_class(cls):
        return None
    methods = [method for base in cls.__mro__[:-1] if base is not CheckpointAttributes for method in iter_methods(base)]
    own_methods = select_reachable(filter(is_custom, methods), _PROTOCOL_METHODS)
    saved = {name for method in own_methods for name in get_referenced_names(method.__code__)}
    saved.update(collect_declared_names(cls, "checkpoint_attributes"))
    # A third-party environment is a library to the subclass that declares only its own attributes.
    library_methods = (method for method in methods if get_origin(method) is not Origin.PROJECT)
    inherited = {name for method in library_methods for name in get_stored_attributes(method.__code__)}
    # An override of RLlib's own method declares attributes too, but a restore may not call its counterpart.
    rllib_overrides = select_reachable(filter(is_custom, methods), _RLLIB_STATE_METHODS)
    inherited.update(name for method in rllib_overrides for name in get_referenced_names(method.__code__))
    inherited = (inherited | {"observation_space", "action_space", "observation_spaces", "action_spaces"}) - saved
    return Declaration(None if saved & _REFLECTIVE_NAMES else frozenset(saved), frozenset(inherited), bool(own_methods))


@cache_results
def get_excluded_names(cls: type) -> frozenset[str]:
    """Return the names in `checkpoint_exclude` of `cls` and its bases."""
    return frozenset(collect_declared_names(cls, "checkpoint_exclude"))

"""Reads and writes the state of one object as named fields, without following its references."""

import collections
import contextlib
import functools
import gc
import io
import itertools
import random
import types
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
import xxhash

from rllib_restore_fix.state.environments.simulators import apply_mujoco_data, capture_mujoco_data
from rllib_restore_fix.state.user.kinds import DICT_VIEW_METHODS, Kind, get_type_kind
from rllib_restore_fix.state.user.origins import cache_results
from rllib_restore_fix.state.user.set_layout import SetLayout, fill_set, read_set_layout

Fields = dict[str, object]
# Stored field names. They cannot collide with attribute names.
ITEMS, KEYS, DATA, STATE, LAYOUT = "<items>", "<keys>", "<data>", "<state>", "<layout>"
# A larger dict is one field. In a smaller one each item is a field, so that an edited constant among them takes effect.
_MAX_SEPARATE_ITEMS = 64


@dataclass(frozen=True, eq=False)
class ArrayContent:
    """The field value that stands for the bytes of an array."""

    array: np.ndarray | None
    """None in a baseline, if the array was too large to copy."""
    digest: bytes

    @property
    def nbytes(self) -> int:
        """The size of the array."""
        return 0 if self.array is None else self.array.nbytes

    @classmethod
    def from_array(cls, array: np.ndarray) -> "ArrayContent":
        """Return the content of `array`, without copying it."""
        content = array.T if array.flags.f_contiguous else array
        digest = xxhash.xxh3_128(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(content).reshape(-1).view(np.uint8).data)
        return cls(array, digest.digest())


def iter_references(value: object) -> Iterator[object]:
    """Yield the objects with an identity that `value` is or contains, looking through tuples and bound methods."""
    pending = [value]
    while pending:
        value = pending.pop()
        kind = get_type_kind(type(value))
        if kind is Kind.COMPOSITE:
            components = get_components(value)
            # Flattening in C keeps a million coordinate pairs from being visited one by one.
            while (classes := set(map(type, components))) == {tuple}:
                components = tuple(itertools.chain.from_iterable(cast("tuple[tuple[object], ...]", components)))
            if any(get_type_kind(cls) is not Kind.ATOM for cls in classes):
                pending += reversed(components)
        elif kind is not Kind.ATOM and type(value) is not ArrayContent:
            yield value


def get_components(value: object) -> tuple[object, ...]:
    """Return the objects that a `COMPOSITE` refers to."""
    if type(value) in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError):
            return (cast(Any, value).__repr__.__self__,)
        return (None,)
    if type(value) in DICT_VIEW_METHODS:
        return tuple(gc.get_referents(value))
    if isinstance(value, tuple | frozenset):
        return tuple(value)
    if isinstance(value, functools.partial):
        return (value.func, *value.args, *value.keywords.values())
    if isinstance(value, weakref.ref):
        return (value(),)
    return getattr(value, "__self__", None), getattr(value, "__func__", None)


def is_same_value(first: object, second: object) -> bool:
    """Return whether two field values are equal atoms, or consist of the same objects."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(is_same_value, first, second))
    if isinstance(first, ArrayContent) and isinstance(second, ArrayContent):
        return first.digest == second.digest
    return get_type_kind(type(first)) is Kind.ATOM and bool(first == second)


def read_fields(value: object, kind: Kind) -> Fields:
    """Return the fields of an `OBJECT` or a `CONTAINER`."""
    if type(value) is np.random.Generator:
        return {"bit_generator": value.bit_generator}
    fields = _read_attributes(value)
    if isinstance(value, torch.optim.Optimizer):
        fields.pop("step", None)  # A scheduler puts a wrapper of the method there.
    if kind is Kind.OBJECT:
        return fields
    if isinstance(value, dict):
        keys = tuple(_get_builtin_base(value).keys(value))
        values = tuple(_get_builtin_base(value).values(value))
        if len(keys) <= _MAX_SEPARATE_ITEMS and all(type(key) is str for key in keys):
            return fields | {KEYS: keys} | {f"[{key}]": item for key, item in zip(keys, values, strict=True)}
        return fields | {ITEMS: (keys, values)}
    if isinstance(value, np.memmap):
        # A read-only file is a dataset, which may be larger than the memory.
        return {} if value.mode == "r" else {DATA: ArrayContent.from_array(np.asarray(value))}
    if isinstance(value, np.ndarray):
        array = np.asarray(value)
        if array.dtype.hasobject:
            return fields | {ITEMS: tuple(array.reshape(-1).tolist())}
        return fields | {DATA: ArrayContent.from_array(array)}
    if isinstance(value, bytearray):
        return {ITEMS: bytes(value)}
    if isinstance(value, set):
        fields[LAYOUT] = read_set_layout(value)
    if isinstance(value, list | set | collections.deque):
        return fields | {ITEMS: tuple(_get_builtin_base(value).__iter__(value))}
    return {name: _wrap_array(getattr(holder, member)) for name, (holder, member) in _get_model_members(value).items()}


def _read_attributes(value: object) -> Fields:
    """Return the instance attributes of `value`, without running its `__getattr__`."""
    fields: Fields = {}
    for name, slot in _get_slots(type(value)).items():
        with contextlib.suppress(AttributeError):
            fields[name] = slot.__get__(value)
    return fields | vars(value) if type(value).__dictoffset__ else fields


@cache_results
def _get_slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    """Return the slots of `cls` by their mangled names. `defaultdict.default_factory` is one too."""
    bases = (base for base in reversed(cls.__mro__) if "__slots__" in vars(base) or base is collections.defaultdict)
    members = (member for base in bases for member in vars(base).items())
    return {name: slot for name, slot in members if type(slot) is types.MemberDescriptorType and name[:2] != "__"}


def _get_builtin_base(container: object) -> Any:
    """Return the class whose methods access `container` without running the overrides of a subclass."""
    bases = (collections.OrderedDict, dict, list, set, collections.deque, bytearray)
    return next(base for base in bases if isinstance(container, base))


def write_fields(target: object, fields: Mapping[str, object], current: Mapping[str, object]) -> None:
    """Change `target`, whose fields are `current`, so that its fields are `fields`."""
    changed = {name: value for name, value in fields.items() if name not in current or value is not current[name]}
    if type(target) is np.random.Generator:
        return
    if type(target).__name__ == "MjModel":
        members = _get_model_members(target)
        for name, value in changed.items():
            _write_member(*members[name], value)
        return
    for name in current.keys() - fields.keys():
        if name[0] not in "<[":
            delete_attribute(target, name)
    for name, value in changed.items():
        if name[0] not in "<[":
            set_attribute(target, name, value)
    if changed or current.keys() != fields.keys():
        _write_items(target, fields)


def set_attribute(target: object, name: str, value: object) -> None:
    """Set an instance attribute without running properties or `__setattr__`, as unpickling does."""
    if slot := _get_slots(type(target)).get(name):
        slot.__set__(target, value)
    else:
        vars(target)[name] = value


def delete_attribute(target: object, name: str) -> None:
    """Delete an instance attribute without running `__delattr__`."""
    if slot := _get_slots(type(target)).get(name):
        slot.__delete__(target)
    else:
        vars(target).pop(name, None)


def _write_items(target: object, fields: Mapping[str, object]) -> None:
    items = cast("tuple[Any, ...]", fields.get(ITEMS))
    if isinstance(target, dict):
        if items is None:
            # Keys that edited code has added come after the saved ones.
            keys = [f"[{key}]" for key in cast("tuple[str, ...]", fields.get(KEYS, ()))]
            names = [name for name in dict.fromkeys([*keys, *fields]) if name[0] == "[" and name in fields]
            items = [name[1:-1] for name in names], [fields[name] for name in names]
        base = _get_builtin_base(target)
        base.clear(target)
        for key, value in zip(*items, strict=True):
            base.__setitem__(target, key, value)
    elif isinstance(target, np.ndarray):
        if items is not None:
            np.asarray(target)[...] = np.fromiter(items, object, len(items)).reshape(target.shape)
        elif DATA in fields:
            _write_array(np.asarray(target), fields[DATA])
    elif isinstance(target, set):
        fill_set(target, items, cast("SetLayout | None", fields.get(LAYOUT)))
    elif isinstance(target, list | bytearray | collections.deque):
        _get_builtin_base(target).clear(target)
        _get_builtin_base(target).extend(target, items)


def _write_array(target: np.ndarray, content: object) -> None:
    source = content.array if isinstance(content, ArrayContent) else cast(np.ndarray, content)
    if source is None:
        raise ValueError("it has changed since the save, and its initial content was too large to keep")
    if (source.shape, source.dtype) != (target.shape, target.dtype):
        raise ValueError(f"it was saved as {source.dtype}{source.shape}, and is {target.dtype}{target.shape} now")
    if target.flags.writeable:
        target[...] = source
    elif ArrayContent.from_array(source).digest != ArrayContent.from_array(target).digest:
        target.setflags(write=True)
        target[...] = source
        target.setflags(write=False)


def _wrap_array(value: object) -> object:
    return ArrayContent.from_array(value) if isinstance(value, np.ndarray) else value


def _get_model_members(model: object) -> dict[str, tuple[object, str]]:
    """Return the arrays and options of a MuJoCo model, which domain randomization changes."""
    options = cast(Any, model).opt
    members = {name: (model, name) for name in _get_member_names(type(model))}
    members = {name: member for name, member in members.items() if isinstance(getattr(model, name), np.ndarray)}
    return members | {f"opt.{name}": (options, name) for name in _get_member_names(type(options))}


@cache_results
def _get_member_names(cls: type) -> list[str]:
    return [name for name, member in vars(cls).items() if isinstance(member, property) and name[0] != "_"]


def _write_member(holder: object, name: str, value: object) -> None:
    current = getattr(holder, name)
    if isinstance(current, np.ndarray):
        _write_array(current, value)
    elif current != value:
        setattr(holder, name, value)


def read_state(value: Any) -> object:
    """Return the state of a `STATEFUL` object."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu(), value.grad.cpu() if value.is_leaf and value.grad is not None else None
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.BitGenerator):
        # The seed sequence counts the generators that `spawn` has created.
        seed_sequence = value._seed_seq  # type: ignore[attr-defined]
        return value.state, seed_sequence.state if isinstance(seed_sequence, np.random.SeedSequence) else None
    if isinstance(value, np.random.SeedSequence):
        return value.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, io.IOBase):
        return value.tell()
    if type(value).__name__ == "MjData":
        return capture_mujoco_data(value.model, value)
    # In graph mode a TensorFlow variable's value is in the policy's session, and is saved with its weights.
    return None if value._in_graph_mode else value.numpy()


def write_state(target: Any, state: Any) -> None:
    """Set a `STATEFUL` object to a result of `read_state`."""
    if isinstance(target, torch.Tensor):
        _write_tensor(target, *state)
    elif isinstance(target, random.Random):
        target.setstate(state)
    elif isinstance(target, np.random.BitGenerator):
        if state[1] is not None:
            target.__init__(np.random.SeedSequence(**state[1]))  # type: ignore[misc]
        target.state = state[0]
    elif isinstance(target, np.random.SeedSequence):
        target.__init__(**state)  # type: ignore[misc]
    elif isinstance(target, np.random.RandomState | torch.Generator):
        target.set_state(state)
    elif isinstance(target, io.IOBase):
        target.seek(state)
    elif type(target).__name__ == "MjData":
        apply_mujoco_data(target.model, target, state)
    elif state is not None:
        target.assign(state)


def _write_tensor(target: torch.Tensor, values: torch.Tensor, gradient: torch.Tensor | None) -> None:
    if (values.shape, values.dtype) == (target.shape, target.dtype):
        with contextlib.suppress(RuntimeError):  # Raised for an expanded tensor, whose elements share memory.
            target.data.copy_(values)
            values = target.data
    target.data = values.to(target.device)
    if target.is_leaf:
        target.grad = None if gradient is None else gradient.to(target.device)

"""Reads and writes the attributes of objects that have no complete API for their state."""

import functools
import types
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from rllib_restore_fix.serialization.columns import UnavailableValue

_MISSING = object()
# Stored: the key of the second and later objects of one class.
_NUMBERED_KEY = "{class_name} #{count}"

ObjectT = TypeVar("ObjectT")


@functools.cache
def _get_slot_names(cls: type) -> tuple[str, ...]:
    declarations = (vars(base).get("__slots__", ()) for base in reversed(cls.__mro__))
    names = (name for slots in declarations for name in ([slots] if isinstance(slots, str) else slots))
    return tuple(name for name in dict.fromkeys(names) if not name.startswith("__"))


def get_attributes(obj: object) -> dict[str, Any]:
    """Return the instance attributes of `obj`, like `vars`, including those in `__slots__`."""
    cls: type = obj.__class__
    return select_attributes(obj, _get_slot_names(cls)) | getattr(obj, "__dict__", {})


def select_attributes(obj: object, names: Iterable[str]) -> dict[str, Any]:
    """Return the values of those attributes in `names` that `obj` has."""
    return {name: value for name in names if (value := getattr(obj, name, _MISSING)) is not _MISSING}


def set_attributes(obj: object, values: Mapping[str, Any]) -> None:
    """Set each attribute in `values` on `obj`, unless its value is an `UnavailableValue`."""
    for name, value in values.items():
        current = getattr(obj, name, None)
        if isinstance(current, defaultdict) and type(value) is dict:
            # Updated in place to keep the current `default_factory`, which is code and not state.
            current.clear()
            current.update(value)
        elif not isinstance(value, UnavailableValue):
            setattr(obj, name, value)


def index_by_class_name(objects: Iterable[ObjectT]) -> dict[str, ObjectT]:
    """Key `objects` by class name, so that each matches its saved state after others were added or removed."""
    objects_by_key: dict[str, ObjectT] = {}
    for obj in objects:
        key, count = type(obj).__name__, 1
        while key in objects_by_key:
            count += 1
            key = _NUMBERED_KEY.format(class_name=type(obj).__name__, count=count)
        objects_by_key[key] = obj
    return objects_by_key


def get_defining_module(cls: type) -> str:
    """Return the name of the module that defined `cls`.

    A class that was pickled by value may report "types" as its module, while its methods keep the original name.
    """
    if cls.__module__ != "types":
        return cls.__module__
    methods = (value for value in vars(cls).values() if isinstance(value, types.FunctionType))
    return next((method.__module__ for method in methods), "types")

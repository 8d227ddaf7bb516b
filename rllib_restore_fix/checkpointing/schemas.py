"""Decodes objects that another Ray saved, and rejects those whose attributes differ from the installed classes'."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from rllib_restore_fix.serialization.columns import Codec, SchemaError, TypeHandler, UnavailableValue
from rllib_restore_fix.serialization.nested import iter_leaves
from rllib_restore_fix.state.codec.type_handlers import CODEC, EXCLUDED_ATTRIBUTES
from rllib_restore_fix.state.core.attributes import get_attributes
from rllib_restore_fix.state.user.bytecode import get_stored_attributes
from rllib_restore_fix.state.user.roots import get_framework_attributes

# An episode's private attributes are caches, so one that only the installed Ray has starts with its initial value.
_EPISODE_HANDLER_NAMES = ("episode", "multi_agent_episode")


def make_checking_codec() -> Codec:
    """Return a codec whose handlers raise `SchemaError` for data that does not fit the installed Ray's classes."""
    handlers = [dataclasses.replace(handler, unpack=_select_unpacker(handler)) for handler in CODEC.by_name.values()]
    return Codec(handlers, CODEC.dumps, CODEC.loads, unpack_unknown=_reject_unknown_class)


def _select_unpacker(handler: TypeHandler) -> Callable[[Any], Any]:
    if handler.name in _EPISODE_HANDLER_NAMES:
        return functools.partial(_unpack_episode, handler)
    if handler.name in EXCLUDED_ATTRIBUTES and handler.cls.__module__.startswith("ray."):
        return functools.partial(_unpack_attributes, handler)
    if handler.name.startswith("stats."):
        return functools.partial(_unpack_stats, handler)
    return functools.partial(_unpack_logger, handler) if handler.name == "metrics" else handler.unpack


def _unpack_episode(handler: TypeHandler, fields: dict[str, Any]) -> object:
    missing_names = _get_constructed_attributes(handler.cls) - fields.keys()
    _require_no_difference(handler.cls, {name for name in missing_names if not name.startswith("_")})
    defaults = get_attributes(handler.cls()) if missing_names else {}
    assignable_names = _get_assignable_attributes(handler.cls)
    return handler.unpack({name: value for name, value in (defaults | fields).items() if name in assignable_names})


def _unpack_attributes(handler: TypeHandler, fields: dict[str, Any]) -> object:
    missing_names = _get_constructed_attributes(handler.cls).difference(fields, EXCLUDED_ATTRIBUTES[handler.name])
    _require_no_difference(handler.cls, missing_names | (fields.keys() - _get_assignable_attributes(handler.cls)))
    return handler.unpack(fields)


def _unpack_stats(handler: TypeHandler, state: dict[str, Any]) -> object:
    try:
        return handler.unpack(state)
    except (KeyError, TypeError) as error:
        raise SchemaError(f"the installed Ray's {handler.cls.__name__} has another state ({error})") from error


def _unpack_logger(handler: TypeHandler, fields: dict[str, Any]) -> object:
    """Return the logger, or else the first of its statistics that could not be decoded."""
    failures = (leaf for _, leaf in iter_leaves(fields["stats"]) if isinstance(leaf, UnavailableValue))
    return next(failures, None) or handler.unpack(fields)


def _reject_unknown_class(fields: object) -> NoReturn:
    raise SchemaError("the installed Ray no longer has the class of the saved objects")


def _require_no_difference(cls: type, names: set[str] | frozenset[str]) -> None:
    if names:
        raise SchemaError(f"the attributes of the installed Ray's {cls.__name__} differ in {', '.join(sorted(names))}")


@functools.cache
def _get_constructed_attributes(cls: Any) -> frozenset[str]:
    try:
        return frozenset(get_attributes(cls()))
    except TypeError:  # The constructor has required parameters.
        return frozenset(get_stored_attributes(cls.__init__.__code__))


@functools.cache
def _get_assignable_attributes(cls: Any) -> frozenset[str]:
    names = frozenset(getattr(cls, "__slots__", ())) or get_framework_attributes(cls)
    return names | _get_constructed_attributes(cls)

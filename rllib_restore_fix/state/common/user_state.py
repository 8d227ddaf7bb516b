"""State that users' objects provide through `checkpoint_state` and `restore_checkpoint_state`."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, cast

from rllib_restore_fix.config.fingerprint import compute_fingerprint
from rllib_restore_fix.console import log_safely
from rllib_restore_fix.errors import RestoreError, describe_error, format_suggestion
from rllib_restore_fix.protocol import StateProtocol, collect_declared_names, has_protocol
from rllib_restore_fix.serialization.columns import PickledValue, UnavailableValue
from rllib_restore_fix.state.core.attributes import get_attributes
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.user.bytecode import get_stored_attributes
from rllib_restore_fix.state.user.origins import cache_results, iter_methods
from rllib_restore_fix.state.user.worker_objects import get_callbacks

# Stored keys of `UserState["states"]`.
WORKER_KEY = "self"
MODULE_KEY_PREFIX = "module "


class UserState(TypedDict):
    """The stored state of a part from `make_user_state_part`."""

    states: dict[str, object]
    """The result of each object's `checkpoint_state`, or an `UnavailableValue`."""
    unsaved: dict[str, object]
    """In format 1: the fingerprint of each attribute of the callbacks that do not implement the protocol."""


def capture_protocol_state(obj: object, part_name: str, context: SaveContext) -> PickledValue | UnavailableValue:
    """Return `obj.checkpoint_state()`. If that raises, record a loss for `part_name` instead of failing the save."""
    label = f"the state of {type(obj).__name__}"
    for name in collect_declared_names(type(obj), "checkpoint_attributes"):
        if not hasattr(obj, name):
            _warn_about_missing_attribute(type(obj), name, frozenset(each for each in dir(obj) if each[0] != "_"))
    try:
        if not hasattr(obj, "restore_checkpoint_state"):
            raise TypeError("it has no restore_checkpoint_state()")
        return PickledValue(label, cast(StateProtocol, obj).checkpoint_state())
    except Exception as error:
        reason = f"{label} could not be read: {describe_error(error)}"
        context.record_loss(part_name, reason)
        return UnavailableValue(reason)


@cache_results
def _warn_about_missing_attribute(cls: type, name: str, existing_names: frozenset[str]) -> None:
    methods = (method for base in cls.__mro__ for method in iter_methods(base))
    assigned_names = {each for method in methods for each in get_stored_attributes(method.__code__)}
    # An environment that has not been reset yet lacks the attributes that `reset` assigns.
    if name not in assigned_names:
        suggestion = format_suggestion(name, existing_names | assigned_names)
        log_safely(
            logging.WARNING, f"{cls.__name__}.checkpoint_attributes lists {name!r}, which it does not have.{suggestion}"
        )


def apply_protocol_state(obj: object, state: object, part_name: str) -> None:
    """Call `obj.restore_checkpoint_state(state)`, unless `state` is an `UnavailableValue`.

    Raises:
        RestoreError: The method raised.
    """
    if isinstance(state, UnavailableValue):
        return
    try:
        cast(StateProtocol, obj).restore_checkpoint_state(state)
    except Exception as error:
        raise RestoreError(
            f"{type(obj).__name__}.restore_checkpoint_state() raised {describe_error(error)}. "
            f"Fix that method, or restore with skip=[{part_name!r}]."
        ) from error


def _fingerprint_unsaved_attributes(worker: object) -> dict[str, object]:
    """Fingerprint the attributes of callbacks without the protocol, so that a restore can report changed ones."""
    return {
        f"{name}.{attribute}": compute_fingerprint(value)
        for name, callback in get_callbacks(worker).items()
        if not has_protocol(callback)
        for attribute, value in get_attributes(callback).items()
    }


def make_user_state_part(
    get_candidates: Callable[[Any], Mapping[str, object]] = lambda worker: {}, part_name: str = "user_state"
) -> Part[Any, UserState]:
    """Return a part that saves the objects that implement the state protocol.

    Args:
        get_candidates: Takes the worker (or policy) and returns, by stored key, the objects that may implement the
            protocol in addition to the worker itself and its callbacks.
        part_name: The name of the part.
    """

    def find_stateful_objects(worker: object) -> dict[str, object]:
        objects = {**get_candidates(worker), **get_callbacks(worker), WORKER_KEY: worker}
        return {key: obj for key, obj in objects.items() if has_protocol(obj)}

    def capture_state(worker: object, context: SaveContext) -> UserState | None:
        objects = find_stateful_objects(worker)
        saved: UserState = {
            "states": {key: capture_protocol_state(obj, part_name, context) for key, obj in objects.items()},
            "unsaved": {},
        }
        return saved if saved["states"] else None

    def check_state(worker: object, saved: UserState, context: RestoreContext) -> None:
        # Modules are exempt, because those that self-play added have not been rebuilt yet.
        unmatched_keys = saved["states"].keys() ^ find_stateful_objects(worker).keys()
        unmatched_keys = {key for key in unmatched_keys if not key.startswith(MODULE_KEY_PREFIX)}
        if unmatched_keys:
            names = sorted(type(worker).__name__ if key == WORKER_KEY else key for key in unmatched_keys)
            context.record_loss(part_name, f"{', '.join(names)}: saves state in only one of checkpoint and config")
        current = _fingerprint_unsaved_attributes(worker) if saved["unsaved"] else {}
        changed_names = [name for name, fingerprint in saved["unsaved"].items() if current.get(name) != fingerprint]
        if changed_names:
            reason = f"{', '.join(changed_names)} had another value, which format 1 did not store"
            context.record_loss("callback_attributes", reason)

    def apply_state(worker: object, saved: UserState, context: RestoreContext) -> None:
        for key, obj in find_stateful_objects(worker).items():
            if key in saved["states"]:
                apply_protocol_state(obj, saved["states"][key], part_name)

    return Part(part_name, capture_state, apply_state, check_state)

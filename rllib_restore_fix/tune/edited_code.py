"""Gives the objects that Tune has unpickled the code of the current script."""

import logging
from typing import Any, TypeVar

from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.state.codec.code_resolution import CodeSession, list_stored_code

logger = logging.getLogger("rllib_restore_fix")
ValueT = TypeVar("ValueT")


def update_value_code(value: ValueT, description: str) -> ValueT:
    """Return `value` with the current script's code. If that fails, log a warning and return `value` unchanged."""
    try:
        return pickling.update_code(value)
    except Exception as error:
        logger.warning("%s keeps its stored code: %s", description, sanitize_text(describe_error(error)))
        return value


def update_config_code(config: dict[str, Any], param_space: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return a trial's `config` with the current script's code, including the local classes in `param_space`."""
    with CodeSession().activate([param_space]):
        return {key: update_value_code(value, f"The setting {key!r}") for key, value in config.items()}


def update_instance_class(instance: object) -> None:
    """Make `instance`, to which Tune already holds references, an instance of the current script's class."""
    cls = update_value_code(type(instance), type(instance).__name__)
    if cls is not type(instance):
        instance.__class__ = cls


def log_stored_code(*values: object) -> None:
    """Log the functions and classes in `values` that the current script does not define."""
    if names := list_stored_code(*values):
        logger.warning("Running stored code, which this script does not define: %s.", sanitize_text(", ".join(names)))

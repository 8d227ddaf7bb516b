"""Unpickles what another Ray and an unknown Python wrote, so that each unloadable object affects only itself."""

import contextlib
import io
import pickle
from typing import Any

from rllib_restore_fix.state.codec.code_resolution import RejectedCodeError, is_unloadable
from rllib_restore_fix.state.codec.definitions import REBUILT_DEFINITIONS, iter_definitions
from rllib_restore_fix.state.codec.pickling import CheckpointUnpickler, reject_pickled_code


class _MissingClass:
    """Replaces a class or function that cannot be imported, and accepts any constructor arguments and state."""

    reason: str

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _LenientUnpickler(CheckpointUnpickler):
    def load(self) -> Any:
        value = pickle.Unpickler.load(self)
        with contextlib.suppress(RejectedCodeError):
            self._code_resolver.finish_load(value)
        return value

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except ImportError as error:
            return type(name, (_MissingClass,), {"reason": str(error)})


def loads_leniently(pickled: bytes) -> Any:
    """Unpickle `pickled` without using stored bytecode. Check each part of the result with `find_load_failure`."""
    with reject_pickled_code("the Python version is unknown"):
        return _LenientUnpickler(io.BytesIO(pickled)).load()


def find_load_failure(value: object) -> str | None:
    """Return why `value`, a part of a result of `loads_leniently`, cannot be used, or None if it can."""
    for definition in iter_definitions([value], REBUILT_DEFINITIONS.__contains__):
        if isinstance(definition, type):
            if issubclass(definition, _MissingClass):
                return definition.reason
        elif is_unloadable(definition):
            return f"{definition.__qualname__} is stored as bytecode of an unknown Python, and is not defined here"
    return None

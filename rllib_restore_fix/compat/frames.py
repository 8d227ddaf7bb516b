"""All inspection of stack frames, for values that Ray and Gymnasium keep only in local variables."""

import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

from rllib_restore_fix.errors import FrameInspectionError


def find_frame(predicate: Callable[[FrameType], bool], thread_id: int | None = None) -> FrameType | None:
    """Return the innermost frame that satisfies `predicate`, in the calling thread or the thread `thread_id`."""
    frame = sys._getframe(1) if thread_id is None else sys._current_frames().get(thread_id)
    while frame is not None and not predicate(frame):
        frame = frame.f_back
    return frame


def read_locals(frame: FrameType, *names: str) -> tuple[Any, ...]:
    """Return the values of the local variables `names` of `frame`.

    Raises:
        FrameInspectionError: One of the variables is not bound.
    """
    variables = frame.f_locals
    missing = [name for name in names if name not in variables]
    if missing:
        raise _make_missing_variable_error(frame, missing)
    return tuple(variables[name] for name in names)


def is_any_local_bound(frame: FrameType, names: Collection[str]) -> bool:
    """Return whether one of the local variables `names` currently has a value in `frame`.

    Raises:
        FrameInspectionError: The function declares none of them, so the result would always be False.
    """
    if not any(name in frame.f_code.co_varnames for name in names):
        raise _make_missing_variable_error(frame, names)
    return any(name in frame.f_locals for name in names)


def _make_missing_variable_error(frame: FrameType, names: Collection[str]) -> FrameInspectionError:
    function_name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
    return FrameInspectionError(
        f"{function_name} has no local variable {', '.join(map(repr, names))}. "
        "Upgrade rllib_restore_fix, or install a supported release of that library."
    )

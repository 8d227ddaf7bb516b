"""Calls functions on the environments that an `AsyncVectorEnv` runs in subprocesses."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from rllib_restore_fix.compat.frames import find_frame, read_locals
from rllib_restore_fix.errors import FrameInspectionError, RestoreError, describe_error

if TYPE_CHECKING:
    from types import FrameType

    import gymnasium as gym

_HOOK_ATTRIBUTE = "_rllib_restore_fix_hook"

ResultT = TypeVar("ResultT")
_Env: TypeAlias = "gym.Env[Any, Any]"


def call_in_subprocesses(
    vector_env: gym.vector.AsyncVectorEnv, function: Callable[[_Env, int, bool], ResultT]
) -> list[ResultT]:
    """Return `function(env, index, resets_next)` from each subprocess of `vector_env`.

    `resets_next` is whether the subprocess will answer its next step with an automatic reset.

    Raises:
        RestoreError: `function` raised in a subprocess.
        FrameInspectionError: Gymnasium's worker loop lacks a local variable that is needed.
    """
    vector_env.set_attr(_HOOK_ATTRIBUTE, [_call_with_worker_locals] * vector_env.num_envs)
    replies = vector_env.call(_HOOK_ATTRIBUTE, function)
    for _, error in replies:
        if error:
            raise error
    return [result for result, _ in replies]


def set_pending_resets(vector_env: gym.vector.AsyncVectorEnv, resets_next: list[bool]) -> None:
    """Set whether each subprocess answers its next step with a reset. Only a step's result can set that flag."""
    call_in_subprocesses(vector_env, _InterceptNextStep(resets_next))
    vector_env.step(vector_env.action_space.sample())


def _call_with_worker_locals(
    function: Callable[[_Env, int, bool], ResultT],
) -> tuple[ResultT | None, RestoreError | None]:
    # Gymnasium calls an attribute of the env without passing the env, which is a local of the caller's loop.
    # Errors are returned, because an exception would terminate that loop.
    try:
        own_code = _call_with_worker_locals.__code__
        caller = find_frame(lambda frame: frame.f_code is not own_code)
        env, index, autoreset = read_locals(cast("FrameType", caller), "env", "index", "autoreset")
        return function(env, index, bool(autoreset)), None
    except FrameInspectionError as error:
        return None, error
    except Exception as error:
        return None, RestoreError(describe_error(error))


class _InterceptNextStep:
    """Replaces `env.step` for one call with a function that only reports `resets_next[index]` as `terminated`."""

    def __init__(self, resets_next: list[bool]) -> None:
        self.resets_next = resets_next

    def __call__(self, env: _Env, index: int, resets_next: bool) -> None:
        def step(action: object) -> tuple[Any, ...]:
            del env.step
            return env.observation_space.sample(), 0.0, self.resets_next[index], False, {}

        env.step = step  # type: ignore[method-assign]

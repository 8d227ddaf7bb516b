"""Captures the structure of an environment, and the state that is not in its layers' attributes.

The attributes are saved with the rest of the process's user state. An `AsyncVectorEnv` has a process for each
sub-environment, so each of its children carries that process's user state and RNG state.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict, TypeVar, cast

import gymnasium as gym
import numpy as np

from rllib_restore_fix.compat import RunningMeanStd
from rllib_restore_fix.protocol import has_protocol
from rllib_restore_fix.serialization.bundle import Bundle, read_bundle
from rllib_restore_fix.serialization.columns import UnavailableValue
from rllib_restore_fix.serialization.nested import get_container_items, iter_leaves
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.state.common.rng import RngState, apply_rng_state, capture_rng_state
from rllib_restore_fix.state.common.user_state import apply_protocol_state, capture_protocol_state
from rllib_restore_fix.state.core.attributes import set_attributes
from rllib_restore_fix.state.core.part import SaveContext
from rllib_restore_fix.state.environments.async_vector import call_in_subprocesses, set_pending_resets
from rllib_restore_fix.state.environments.layers import Environment, get_children
from rllib_restore_fix.state.environments.rng import GeneratorStates, apply_generators, get_generators
from rllib_restore_fix.state.environments.simulators import SimulatorState, apply_simulator, capture_simulator
from rllib_restore_fix.state.user.process import (
    ENV_PART,
    SUBPROCESS_ROLE,
    StoredUserState,
    get_subprocess_state,
    remove_pickled_code,
)
from rllib_restore_fix.state.user.restore import EnvScope, WorkerRestore, apply_user_state

ResultT = TypeVar("ResultT")


class _OptionalSnapshotKeys(TypedDict, total=False):
    simulator: SimulatorState | None
    user: object
    """The result of the layer's `checkpoint_state`, or an `UnavailableValue`."""
    needs_user_state: bool
    """Whether the layer's attributes are in the process's user state. Format 1 has them in `attributes`."""
    unknown: bool
    """In format 1: the layer's attributes were not saved."""
    resets_next: tuple[bool, ...]
    """For an `AsyncVectorEnv`, whether the next step of each subprocess is an automatic reset."""
    subprocess: tuple[StoredUserState | None, RngState]
    """For the outermost layer in a subprocess."""


class EnvSnapshot(_OptionalSnapshotKeys):
    """The stored state of one layer of an environment."""

    kind: str
    """The name of the layer's class."""
    attributes: dict[str, Any]
    """Its normalization statistics, which are restored even into an environment with another config."""
    rng: GeneratorStates
    children: list[EnvSnapshot | bytes]
    """The layers that this one wraps. Those from a subprocess are encoded."""


class EnvFailure(NamedTuple):
    """A loss that shows only while a snapshot is applied."""

    reason: str
    requires_restart: bool


def capture_env(env: Environment, context: SaveContext) -> EnvSnapshot:
    """Return a snapshot of `env` and of every layer that it wraps."""
    snapshot: EnvSnapshot = {
        "kind": type(env).__name__,
        "attributes": {name: value for name, value in vars(env).items() if type(value) is RunningMeanStd},
        "rng": get_generators(env),
        "simulator": capture_simulator(env),
        "needs_user_state": True,
        "children": [capture_env(child, context) for child in get_children(env)],
    }
    if has_protocol(env):
        snapshot["user"] = capture_protocol_state(env, ENV_PART, context)
    if isinstance(env, gym.vector.AsyncVectorEnv):
        results = call_in_subprocesses(env, _capture_in_subprocess)
        encoded_children, snapshot["resets_next"], loss_reasons = zip(*results, strict=True)
        snapshot["children"] = list(encoded_children)
        for reason in filter(None, loss_reasons):
            context.record_loss(ENV_PART, reason)
    return snapshot


def get_unresumable_reason(env: Environment, snapshot: EnvSnapshot) -> str | None:
    """Return why the episodes in `snapshot` cannot be resumed in `env`, or None if they can."""
    if snapshot["kind"] != type(env).__name__:
        return f"{snapshot['kind']} was saved, but the current environment has {type(env).__name__} instead"
    if snapshot.get("unknown"):
        return f"the state of {snapshot['kind']} is not in this checkpoint, which has format 1"
    if "user" in snapshot and not has_protocol(env):
        return f"{snapshot['kind']} saves state in only one of checkpoint and config"
    user_state = snapshot.get("user")
    if isinstance(user_state, UnavailableValue):
        return str(user_state.reason)
    if "subprocess" in snapshot:
        restore = _prepare_subprocess_restore(env, snapshot)
        if reason := restore.get_restart_reason() if restore else "its attributes could not be loaded":
            return reason
    if not isinstance(env, gym.vector.AsyncVectorEnv):
        saved_count, current_count = len(snapshot["children"]), len(get_children(env))
        if saved_count != current_count:
            return f"{snapshot['kind']} has {current_count} environments, but was saved with {saved_count}"
    return next(filter(None, _call_on_children(env, snapshot, get_unresumable_reason)), None)


def apply_env(env: Environment, snapshot: EnvSnapshot, resumes_episodes: bool) -> list[EnvFailure]:
    """Apply all of `snapshot` to `env`, and return the losses."""
    if snapshot["kind"] != type(env).__name__:
        return []
    if "resets_next" in snapshot:
        vector_env = cast("gym.vector.AsyncVectorEnv", env)
        vector_env.reset()
        set_pending_resets(vector_env, list(snapshot["resets_next"]))
    apply_child = functools.partial(apply_env, resumes_episodes=resumes_episodes)
    failures = [failure for each in _call_on_children(env, snapshot, apply_child) for failure in each]
    if not snapshot.get("needs_user_state"):
        set_attributes(env, snapshot["attributes"])
    simulator_state = snapshot.get("simulator")
    if simulator_state and not apply_simulator(env, simulator_state):
        failures.append(
            EnvFailure("the previous action, which Atari's sticky actions repeat, could not be recovered", False)
        )
    _apply_protocol_state(env, snapshot)
    apply_generators(env, snapshot["rng"])
    if "subprocess" in snapshot:
        failures += _restore_subprocess(env, snapshot, EnvScope.ALL, resumes_episodes)
        apply_rng_state(snapshot["subprocess"][1])
    return failures


def apply_protocol_states(env: Environment, snapshot: EnvSnapshot) -> None:
    """Apply the state from the state protocol to each layer in this process."""
    if snapshot["kind"] == type(env).__name__ and not isinstance(env, gym.vector.AsyncVectorEnv):
        _call_on_children(env, snapshot, apply_protocol_states)
        _apply_protocol_state(env, snapshot)


def transfer_persistent_state(env: Environment, snapshot: EnvSnapshot, user_state: bool) -> None:
    """Apply only the state that persists across episodes, for an environment that starts new ones.

    That is normalization statistics and, if `user_state` is true, the user's own data.
    """
    if snapshot["kind"] == type(env).__name__:
        for name, value in snapshot["attributes"].items():
            current = vars(env).get(name, env)
            if type(value) is type(current) is RunningMeanStd and np.shape(value.mean) == np.shape(
                vars(current)["mean"]
            ):
                vars(current).update(vars(value))
        if user_state:
            _apply_protocol_state(env, snapshot)
        if user_state and "subprocess" in snapshot:
            _restore_subprocess(env, snapshot, EnvScope.PERSISTENT, resumes_episodes=False)
    _call_on_children(env, snapshot, functools.partial(transfer_persistent_state, user_state=user_state))


def decode_subprocess_snapshots(state: object, has_other_python: bool) -> str | None:
    """Decode, in place, the encoded children of every `AsyncVectorEnv` snapshot inside `state`.

    They are otherwise decoded only when they are applied. Returns the reason for the first loss, if there is one.
    """

    def is_async_snapshot(value: object) -> bool:
        return isinstance(value, dict) and "resets_next" in value and "children" in value

    reasons: list[str] = []
    for _, leaf in iter_leaves(state, lambda value: None if is_async_snapshot(value) else get_container_items(value)):
        if is_async_snapshot(leaf):
            decoded_children = [read_bundle(child, CODEC) for child in leaf["children"]]
            leaf["children"] = [values[ENV_PART] for values, _ in decoded_children]
            reasons += [reason for _, losses in decoded_children for reason in losses.values()]
            for child in leaf["children"]:
                if has_other_python and "subprocess" in child:
                    child["subprocess"] = remove_pickled_code(child["subprocess"][0]), child["subprocess"][1]
    return next(iter(reasons), None)


def _call_on_children(
    env: Environment, snapshot: EnvSnapshot, function: Callable[[Environment, EnvSnapshot], ResultT]
) -> list[ResultT]:
    """Call `function(child, child_snapshot)` for each child of `env`, cycling through the snapshots if they are few."""
    saved_children = snapshot["children"]
    if not saved_children:
        return []
    if isinstance(env, gym.vector.AsyncVectorEnv):
        encoded = [
            child if isinstance(child, bytes) else _encode_snapshot(child).to_bytes() for child in saved_children
        ]
        return call_in_subprocesses(env, functools.partial(_call_with_snapshot, function, encoded))
    results = []
    for index, child in enumerate(get_children(env)):
        child_snapshot = _decode_snapshot(saved_children[index % len(saved_children)])
        if index >= len(saved_children):
            # Two environments must not share the mutable objects of one snapshot.
            child_snapshot = copy.deepcopy(child_snapshot)
        results.append(function(child, child_snapshot))
    return results


def _encode_snapshot(snapshot: EnvSnapshot) -> Bundle:
    return Bundle.encode({ENV_PART: snapshot}, CODEC)


def _decode_snapshot(snapshot: EnvSnapshot | bytes) -> EnvSnapshot:
    return read_bundle(snapshot, CODEC)[0][ENV_PART] if isinstance(snapshot, bytes) else snapshot


def _capture_in_subprocess(env: Environment, index: int, resets_next: bool) -> tuple[bytes, bool, str | None]:
    context, rng_state = SaveContext(), capture_rng_state()
    snapshot = capture_env(env, context)
    snapshot["subprocess"] = get_subprocess_state(env).capture_worker(SUBPROCESS_ROLE, context.record_loss), rng_state
    bundle = _encode_snapshot(snapshot)
    apply_rng_state(rng_state)
    return bundle.to_bytes(), resets_next, (context.lost | bundle.lost).get(ENV_PART)


def _prepare_subprocess_restore(env: Environment, snapshot: EnvSnapshot) -> WorkerRestore | None:
    saved = snapshot["subprocess"][0]
    return saved and WorkerRestore(get_subprocess_state(env), SUBPROCESS_ROLE, saved)


def _restore_subprocess(
    env: Environment, snapshot: EnvSnapshot, scope: EnvScope, resumes_episodes: bool
) -> list[EnvFailure]:
    restore, failures = _prepare_subprocess_restore(env, snapshot), list[EnvFailure]()

    def record_loss(name: str, reason: str) -> None:
        failures.append(EnvFailure(reason, requires_restart=True))

    if restore:
        restore.env_scope, restore.resumes_episodes = scope, resumes_episodes
        restore.after_replay.append(functools.partial(apply_protocol_states, env, snapshot))
        apply_user_state(restore.process, [restore], record_loss, is_rollback=scope is EnvScope.ALL)
        if resumes_episodes:
            changes = restore.find_new_constants(includes_envs=True)
            failures += (EnvFailure(f"a constant differs from the saved one: {change}", False) for change in changes)
    return failures


def _call_with_snapshot(
    function: Callable[[Environment, EnvSnapshot], ResultT],
    encoded_snapshots: list[bytes],
    env: Environment,
    index: int,
    resets_next: bool,
) -> ResultT:
    return function(env, _decode_snapshot(encoded_snapshots[index % len(encoded_snapshots)]))


def _apply_protocol_state(env: Environment, snapshot: EnvSnapshot) -> None:
    if "user" in snapshot and has_protocol(env):
        # A copy, because the state is applied a second time after a replay.
        apply_protocol_state(env, copy.deepcopy(snapshot["user"]), ENV_PART)

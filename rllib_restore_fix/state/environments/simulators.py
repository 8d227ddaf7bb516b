"""The internal state of the MuJoCo and Atari simulators. Neither is imported unless an environment uses it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeAlias, TypedDict, cast

import numpy as np
import xxhash

if TYPE_CHECKING:
    from ale_py import ALEInterface, ALEState
    from ale_py.env import AtariEnv
    from gymnasium.envs.mujoco.mujoco_env import MujocoEnv
    from mujoco import MjData, MjModel

# After a step these fields lag one substep behind the positions, and Ant and Humanoid read them without an update.
_MUJOCO_DERIVED_FIELDS = (
    "xpos", "xquat", "xmat", "xipos", "ximat", "geom_xpos", "geom_xmat", "site_xpos", "site_xmat",
    "subtree_com", "cinert", "cvel", "cfrc_ext", "qfrc_actuator", "qfrc_constraint", "qacc", "sensordata",
)  # fmt: skip
# The serialized emulator ends with its generator's state, as decimal numbers, and then a fixed number of bytes.
_GENERATOR_NUMBER_COUNT, _BYTES_AFTER_GENERATOR = 625, 8
# At the usual `repeat_action_probability`, an action repeats for this many frames with odds of 1 in 17 million.
_STICKY_FRAME_COUNT = 12
_FRAMES_TO_REPLACE_STICKY_ACTION = 64


class MujocoState(TypedDict):
    """The stored state of a MuJoCo simulation."""

    integration: np.ndarray
    derived: dict[str, np.ndarray]


class AtariState(TypedDict):
    """The stored state of an Atari emulator."""

    emulator: bytes
    held_action: str | None
    """The fingerprint of the action that sticky actions would repeat."""


SimulatorState: TypeAlias = MujocoState | AtariState


def capture_simulator(env: object) -> SimulatorState | None:
    """Return the simulator state of `env`, or None if it is not a MuJoCo or Atari environment."""
    if _is_instance_of(env, "gymnasium.envs.mujoco.mujoco_env", "MujocoEnv"):
        mujoco_env = cast("MujocoEnv", env)
        return capture_mujoco_data(mujoco_env.model, mujoco_env.data)
    if _is_instance_of(env, "ale_py.env", "AtariEnv"):
        return _capture_atari(cast("AtariEnv", env).ale)
    return None


def apply_simulator(env: object, saved: SimulatorState) -> bool:
    """Apply a result of `capture_simulator` to `env`. Return whether the state was restored completely."""
    if "emulator" in saved:
        return _apply_atari(cast("AtariEnv", env).ale, cast(AtariState, saved))
    mujoco_env = cast("MujocoEnv", env)
    apply_mujoco_data(mujoco_env.model, mujoco_env.data, saved)
    return True


def get_simulator_objects(env: object) -> dict[str, object]:
    """Return the attributes of `env` whose state `capture_simulator` saves."""
    if _is_instance_of(env, "gymnasium.envs.mujoco.mujoco_env", "MujocoEnv"):
        return {"data": cast("MujocoEnv", env).data}
    return {"ale": cast("AtariEnv", env).ale} if _is_instance_of(env, "ale_py.env", "AtariEnv") else {}


def _is_instance_of(env: object, module_name: str, class_name: str) -> bool:
    return module_name in sys.modules and isinstance(env, getattr(sys.modules[module_name], class_name))


def capture_mujoco_data(model: MjModel, data: MjData) -> MujocoState:
    """Return the state of a MuJoCo simulation."""
    import mujoco

    integration = np.empty(mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_INTEGRATION))
    mujoco.mj_getState(model, data, integration, mujoco.mjtState.mjSTATE_INTEGRATION)
    return {"integration": integration, "derived": {name: getattr(data, name) for name in _MUJOCO_DERIVED_FIELDS}}


def apply_mujoco_data(model: MjModel, data: MjData, saved: MujocoState) -> None:
    """Apply a result of `capture_mujoco_data`."""
    import mujoco

    mujoco.mj_setState(model, data, saved["integration"], mujoco.mjtState.mjSTATE_INTEGRATION)
    for name, values in saved["derived"].items():
        getattr(data, name)[...] = values


def _capture_atari(ale: ALEInterface) -> AtariState:
    emulator = _serialize_emulator(ale.cloneState(include_rng=True))
    return {"emulator": emulator, "held_action": _fingerprint_sticky_action(ale, emulator)}


def _serialize_emulator(state: ALEState) -> bytes:
    # Before ale-py 0.11, `ALEState.serialize` fails because it decodes the bytes as text.
    pickled = state.__getstate__()
    return bytes(pickled[0] if isinstance(pickled, tuple) else pickled)


def _load_emulator(ale: ALEInterface, emulator: bytes) -> None:
    import ale_py

    ale.restoreState(ale_py.ALEState(emulator))


def _fingerprint_sticky_action(ale: ALEInterface, emulator: bytes) -> str | None:
    """Identify the action that sticky actions would repeat, which ALE neither saves nor exposes.

    With a generator state of all zeros every frame repeats that action, so a hash of the following frames identifies
    it without replacing it. The state `emulator` is loaded again afterwards.
    """
    if not ale.getFloat("repeat_action_probability"):
        return None
    end = len(emulator) - _BYTES_AFTER_GENERATOR
    start = len(emulator[:end].rstrip(b"0123456789 "))
    if len(emulator[start:end].split()) != _GENERATOR_NUMBER_COUNT:
        return None
    zero_generator = (b"0 " * _GENERATOR_NUMBER_COUNT).rjust(end - start, b"0")
    _load_emulator(ale, emulator[:start] + zero_generator + emulator[end:])
    hasher = xxhash.xxh3_64()
    for _ in range(_STICKY_FRAME_COUNT):
        if ale.game_over():
            ale.reset_game()
        ale.act(ale.getLegalActionSet()[0])
        hasher.update(ale.getRAM().tobytes() + _serialize_emulator(ale.cloneState()))
    _load_emulator(ale, emulator)
    return hasher.hexdigest()


def _apply_atari(ale: ALEInterface, saved: AtariState) -> bool:
    # Searches for the sticky action. The game's minimal action set comes first, because it is the most likely.
    for action in dict.fromkeys([*ale.getMinimalActionSet(), *ale.getLegalActionSet()]):
        if ale.game_over():
            ale.reset_game()
        if saved["held_action"]:
            for _ in range(_FRAMES_TO_REPLACE_STICKY_ACTION):
                ale.act(action)
        _load_emulator(ale, saved["emulator"])
        if _fingerprint_sticky_action(ale, saved["emulator"]) == saved["held_action"]:
            return bool(saved["held_action"]) or not ale.getFloat("repeat_action_probability")
    return False

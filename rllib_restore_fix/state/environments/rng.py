"""The random number generators that Gymnasium keeps in environments and action spaces."""

from typing import TypeAlias

import gymnasium as gym
import numpy as np

from rllib_restore_fix.compat import VectorWrapper
from rllib_restore_fix.serialization.columns import UnavailableValue

GeneratorStates: TypeAlias = dict[str, np.random.Generator | np.random.RandomState | UnavailableValue | None]
"""The generator of the environment, under "env", and of each action space and subspace, under its path."""


def get_generators(env: object) -> GeneratorStates:
    """Return the generators of an environment, or of any other object that has an `action_space`."""
    # The `np_random` property would create a generator where there is none.
    return {key: vars(parent).get("_np_random") for key, parent in _find_generator_parents(env).items()}


def apply_generators(env: object, saved: GeneratorStates) -> None:
    """Set the generators of `env` to `saved`, a result of `get_generators`."""
    for key, parent in _find_generator_parents(env).items():
        _set_generator(parent, saved.get(key))


def _find_generator_parents(env: object) -> dict[str, object]:
    """Return the environment, unless it is a wrapper, and the spaces from which random actions are sampled."""
    parents: dict[str, object] = {} if isinstance(env, gym.Wrapper | VectorWrapper) else {"env": env}
    spaces = vars(env).get("action_spaces") or {"": vars(env).get("action_space")}
    pending = [(f"action_space/{name}", space) for name, space in spaces.items()] if isinstance(spaces, dict) else []
    for key, space in pending:
        if isinstance(space, gym.Space):
            parents[key] = space
            subspaces = getattr(space, "spaces", ())
            if isinstance(subspaces, dict):
                subspaces = subspaces.values()
            pending += [(f"{key}/{index}", subspace) for index, subspace in enumerate(subspaces)]
    return parents


def _set_generator(parent: object, saved: object) -> None:
    current = vars(parent).get("_np_random")
    if (
        isinstance(current, np.random.Generator)
        and isinstance(saved, np.random.Generator)
        and type(saved.bit_generator) is type(current.bit_generator)
    ):
        # In place, because the environment may have a second reference to the generator.
        current.bit_generator.state = saved.bit_generator.state
    elif saved is not None and not isinstance(saved, UnavailableValue):
        parent._np_random = saved  # type: ignore[attr-defined]

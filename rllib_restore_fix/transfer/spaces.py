"""Builds Gymnasium spaces from their description in a record."""

from __future__ import annotations

from typing import Any, overload

import gymnasium as gym
import numpy as np

from rllib_restore_fix import compat
from rllib_restore_fix.formats.records import Space


@overload
def build_space(space: Space) -> gym.Space[Any]: ...
@overload
def build_space(space: None) -> None: ...
def build_space(space: Space | None) -> gym.Space[Any] | None:
    """Return the Gymnasium space that `space` describes, or None if `space` is None."""
    if space is None:
        return None
    match space["kind"]:
        case "Box":
            return gym.spaces.Box(space["low"], space["high"], dtype=space["low"].dtype)
        case "Discrete":
            return compat.build_discrete(int(space["n"]), int(space.get("start", 0)), np.asarray(space["n"]).dtype)
        case "MultiDiscrete":
            return compat.build_multi_discrete(space["nvec"], space.get("start", 0), space["nvec"].dtype)
        case "MultiBinary":
            return gym.spaces.MultiBinary(space["n"].tolist())
        case "Tuple":
            return gym.spaces.Tuple([build_space(subspace) for subspace in space["spaces"].values()])
    # `Dict` preserves the order of a list of pairs, but sorts the keys of a mapping.
    return gym.spaces.Dict([(key, build_space(subspace)) for key, subspace in space["spaces"].items()])

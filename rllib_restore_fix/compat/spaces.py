"""The parameters of discrete spaces that older Gymnasium versions, and RLlib's serialization, do not have."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from rllib_restore_fix.errors import ConfigError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

_DISCRETE_HAS_DTYPE = "dtype" in inspect.signature(gym.spaces.Discrete.__init__).parameters
_MULTI_DISCRETE_HAS_START = "start" in inspect.signature(gym.spaces.MultiDiscrete.__init__).parameters


def build_discrete(n: int, start: int = 0, dtype: DTypeLike = np.int64) -> gym.spaces.Discrete[Any]:
    """Return a `Discrete` space, also in Gymnasium versions whose constructor has no `dtype`."""
    if _DISCRETE_HAS_DTYPE:
        return gym.spaces.Discrete(n, start=start, dtype=np.dtype(dtype).str)
    space: gym.spaces.Discrete[Any] = gym.spaces.Discrete(n, start=start)
    space.dtype = np.dtype(dtype)
    return space


def build_multi_discrete(
    nvec: np.ndarray, start: ArrayLike = 0, dtype: DTypeLike = np.int64
) -> gym.spaces.MultiDiscrete:
    """Return a `MultiDiscrete` space.

    Raises:
        ConfigError: `start` is not zero, and the installed Gymnasium has no such parameter.
    """
    options: dict[str, Any] = {"start": np.asarray(start)} if np.any(start) else {}
    if options and not _MULTI_DISCRETE_HAS_START:
        raise ConfigError(
            f"The saved MultiDiscrete space has start={options['start'].tolist()}, which Gymnasium {gym.__version__} "
            "does not support. Load it with Gymnasium 0.29 or later."
        )
    return gym.spaces.MultiDiscrete(nvec, dtype=np.dtype(dtype).str, **options)


def complete_serialized_space(serialized: dict[str, Any], space: gym.Space[Any]) -> None:
    """Add to `serialized`, a result of RLlib's `space_to_dict(space)`, the non-default parameters that it omits.

    RLlib passes every entry to the space's constructor, so it also loads the added ones.
    """
    if "original_space" in serialized and "original_space" in vars(space):
        complete_serialized_space(serialized["original_space"], vars(space)["original_space"])
    if isinstance(serialized["space"], dict):
        complete_serialized_space(serialized["space"], space)
    elif isinstance(space, gym.spaces.Dict):
        for key, subspace in space.spaces.items():
            complete_serialized_space(serialized["spaces"][key], subspace)
    elif isinstance(space, gym.spaces.Tuple):
        for entry, subspace in zip(serialized["spaces"], space.spaces, strict=True):
            complete_serialized_space(entry, subspace)
    elif isinstance(space, gym.spaces.MultiDiscrete) and np.any(getattr(space, "start", 0)):
        serialized["start"] = space.start.tolist()
    elif isinstance(space, gym.spaces.Discrete) and _DISCRETE_HAS_DTYPE and space.dtype != np.int64:
        serialized["dtype"] = np.dtype(space.dtype).str

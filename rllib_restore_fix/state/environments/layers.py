"""The layers of an environment: its vector, its wrappers and the environments inside them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import gymnasium as gym

from rllib_restore_fix.compat import VectorWrapper
from rllib_restore_fix.state.core.attributes import get_defining_module
from rllib_restore_fix.state.environments.recorder import EpisodeRecorder

if TYPE_CHECKING:
    from ray.rllib.env.base_env import BaseEnv
    from ray.rllib.env.vector.vector_multi_agent_env import VectorMultiAgentEnv

Environment: TypeAlias = "gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any] | VectorMultiAgentEnv | BaseEnv"
"""One layer of an environment: an environment, a wrapper, or a vector of environments."""

# Classes whose `env` or `envs` attribute holds further layers.
_CONTAINER_CLASSES = re.compile(
    r"gymnasium\.(wrappers|vector\.sync_vector_env)\.|ray\.rllib\.env\.(vector\.|multi_agent_env\.MultiEnv$)"
)


class Layer(NamedTuple):
    """A layer and its position."""

    env: Environment
    env_index: int | None
    """The index of the sub-environment that it belongs to. None for a vector and the wrappers around one."""
    path: str
    """The child indices that lead to it from the outermost layer of its sub-environment or vector."""
    parent: Environment | None


def get_children(env: Environment) -> list[Environment]:
    """Return the layers directly inside `env`. An `EpisodeRecorder` is not a layer."""
    is_container = any(_CONTAINER_CLASSES.match(f"{get_defining_module(c)}.{c.__name__}") for c in type(env).__mro__)
    # Gymnasium's adapter for legacy environments wraps an environment without being a Wrapper.
    if isinstance(env, gym.Wrapper | VectorWrapper) or (is_container and "env" in vars(env)):
        child = cast("gym.Wrapper[Any, Any, Any, Any]", env).env
        return [child.env if isinstance(child, EpisodeRecorder) else child]
    return list(getattr(env, "envs", ())) if is_container else []


def list_layers(envs: Sequence[Environment]) -> list[Layer]:
    """Return the layers of a runner's environments in this process, each after the layers inside it."""
    return [
        layer for index, env in enumerate(envs) for layer in _iter_layers(env, None if _is_vector(env) else index, "0")
    ]


def _iter_layers(
    env: Environment, env_index: int | None, path: str, parent: Environment | None = None
) -> Iterator[Layer]:
    for index, child in enumerate(get_children(env)):
        if env_index is None and not _is_vector(child):
            yield from _iter_layers(child, index, "0", env)
        else:
            yield from _iter_layers(child, env_index, f"{path}.{index}", env)
    yield Layer(env, env_index, path, parent)


def _is_vector(env: Environment) -> bool:
    return any(base.__name__ in ("VectorEnv", "VectorMultiAgentEnv") for base in type(env).__mro__)

"""The runner's environments, open episodes and recurrent states. Episodes resume only with their environments."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import tree

from rllib_restore_fix.state.core.attributes import select_attributes, set_attributes
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.environments.continuation import Continuation, check_envs, restore_envs
from rllib_restore_fix.state.environments.episode_history import HISTORY_ATTRIBUTE, capture_sampling_state
from rllib_restore_fix.state.environments.snapshot import EnvSnapshot, capture_env
from rllib_restore_fix.state.policy_stack.values import tf

if TYPE_CHECKING:
    import gymnasium as gym
    from ray.rllib.env.env_runner import EnvRunner
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    class DreamerV3EnvRunner(EnvRunner):
        """Declares the attributes of RLlib's class, which the Ray version used for type checking does not have."""

        env: gym.vector.VectorEnv[Any, Any, Any]  # type: ignore[assignment]
        _cached_to_module: dict[str, Any] | None
        _needs_initial_reset: bool
        _done_episodes_for_metrics: list[SingleAgentEpisode]


_SAMPLING_ATTRIBUTES = (
    "_needs_initial_reset", "_episodes", "_done_episodes_for_metrics", HISTORY_ATTRIBUTE, "_ts_since_last_metrics",
)  # fmt: skip
_TENSOR_ATTRIBUTES = ("_states", "_cached_to_module")


class EnvState(TypedDict):
    """The stored environment and episodes of one runner."""

    env: EnvSnapshot
    sampling: dict[str, Any]
    """The runner's `_SAMPLING_ATTRIBUTES` and `_TENSOR_ATTRIBUTES`."""


def _capture_env(runner: DreamerV3EnvRunner, context: SaveContext) -> EnvState:
    sampling = capture_sampling_state(runner, _SAMPLING_ATTRIBUTES, context)
    for name, value in select_attributes(runner, _TENSOR_ATTRIBUTES).items():
        sampling[name] = tree.map_structure(lambda leaf: None if leaf is None else np.asarray(leaf), value)
    return {"env": capture_env(runner.env, context), "sampling": sampling}


def _check_env(runner: DreamerV3EnvRunner, saved: EnvState, context: RestoreContext) -> None:
    check_envs(runner, [runner.env], [saved["env"]], context)


def _apply_env(runner: DreamerV3EnvRunner, saved: EnvState, context: RestoreContext) -> None:
    restart_episodes = functools.partial(_restart_episodes, runner, context)
    restart_episodes()
    continuation = restore_envs(runner, [runner.env], [saved["env"]], context, restart_episodes)
    if continuation is Continuation.RESUME:
        set_attributes(runner, saved["sampling"])
        if module_input := saved["sampling"].get("_cached_to_module"):
            runner._cached_to_module = tree.map_structure(tf.convert_to_tensor, module_input)


def _restart_episodes(runner: DreamerV3EnvRunner, context: RestoreContext) -> None:
    runner._needs_initial_reset = True
    runner._done_episodes_for_metrics.clear()


ENV: Part[DreamerV3EnvRunner, EnvState] = Part(
    "env",
    _capture_env,
    _apply_env,
    _check_env,
    fallback=_restart_episodes,
    list_attributes=lambda state: state["sampling"],
)

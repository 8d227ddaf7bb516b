"""`load_policy`, and the `LoadedPolicy` that it returns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

import gymnasium as gym
import numpy as np
import ray
import tree
from ray.rllib.utils.spaces.space_utils import unbatch

from rllib_restore_fix import compat
from rllib_restore_fix.console import suppress_log_warnings
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.formats.records import MODULE
from rllib_restore_fix.inference.source import PolicySource, open_policy_source

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem
    from numpy.typing import ArrayLike
    from pyarrow.fs import FileSystem

    from rllib_restore_fix.checkpointing.open import CheckpointPath


class InferenceBackend(Protocol):
    """Computes actions for several concurrent episodes, each identified by its row index in the batch."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    outputs: dict[int, dict[str, Any]]
    """The network's outputs in the last step of each episode, such as the action distribution's inputs."""

    def step(self, observations: list[Any], rewards: list[float], explore: bool) -> list[Any]:
        """Advance episode `i` with `observations[i]` and `rewards[i]`, and return each episode's next action."""

    def reset(self, index: int) -> None:
        """Discard the state of the episode `index`."""


class LoadedPolicy:
    """A trained policy that maps an environment's observations to its actions. Created by `load_policy`.

    It applies the preprocessing, observation filter and action scaling that were used in training. It keeps the
    state of each episode, such as a recurrent network's, so call `reset` when an episode ends.

    Attributes:
        policy_id: The id of the policy or module in its checkpoint.
        observation_space: The space of the observations that `act` accepts.
        action_space: The space of the actions that `act` returns.
    """

    def __init__(self, policy_id: str, backend: InferenceBackend) -> None:
        self.policy_id: str = policy_id
        self.backend: InferenceBackend = backend
        self.observation_space: gym.Space[Any] = backend.observation_space
        self.action_space: gym.Space[Any] = backend.action_space
        self._episode_count = 0

    def act(self, observation: object, reward: SupportsFloat | ArrayLike = 0.0, *, explore: bool = False) -> Any:
        """Compute the action for one observation, or the actions for a batch.

        Args:
            observation: One observation, or a batch: a list, or the format that a vector environment returns. Row `i`
                continues episode `i`. A batch of a different size than the previous one starts new episodes.
            reward: The reward of the previous action, for networks that take it as an input. For a batch, either one
                value or one for each row.
            explore: Whether to sample the action, as training does, instead of taking the greedy one.

        Returns:
            An element of `action_space`. For a batch, the actions stacked along a new first axis.

        Raises:
            ConfigError: `observation` lacks the structure or shape of `observation_space`, or the number of rewards
                differs from the number of observations.
        """
        observations, is_batch = self._split_batch(observation)
        if len(observations) != self._episode_count:
            self.reset()
            self._episode_count = len(observations)
        rewards = np.asarray(reward).ravel()
        if rewards.size not in (1, len(observations)):
            raise ConfigError(f"Expected one reward for each of {len(observations)} observations, not {rewards.size}.")
        rewards = np.broadcast_to(rewards, len(observations)).astype(float)
        actions = self.backend.step(observations, rewards.tolist(), explore)
        return tree.map_structure(lambda *leaves: np.stack(leaves), *actions) if is_batch else actions[0]

    def reset(self, index: int | None = None) -> None:
        """Start a new episode.

        Args:
            index: The row of the batch whose episode has ended. By default, all rows are reset.
        """
        if index is not None:
            self.backend.reset(index)
            return
        for episode_index in range(self._episode_count):
            self.backend.reset(episode_index)

    def _split_batch(self, observation: object) -> tuple[list[Any], bool]:
        """Return the individual observations in `observation`, and whether it is a batch."""
        space = self.observation_space
        if (single := _convert_observation(space, observation, 0)) is not None:
            return [single], False
        batch = _convert_observation(space, observation, 1)
        if batch is not None and len(sizes := set(map(len, tree.flatten(batch)))) == 1 and 0 not in sizes:
            return list(unbatch(batch)), True
        if isinstance(observation, list):
            rows = [_convert_observation(space, row, 0) for row in observation]
            if rows and all(row is not None for row in rows):
                return rows, True
        shapes = tree.map_structure(np.shape, observation) if isinstance(observation, dict | tuple) else None
        raise ConfigError(
            f"Expected an observation from {space}, or a batch of them, but got a {type(observation).__name__} of "
            f"shape {shapes or np.shape(np.array(observation, object))}. "
            "Apply the environment wrappers that the policy was trained with."
        )


def load_policy(
    path: CheckpointPath,
    policy_id: str | None = None,
    *,
    agent_id: Hashable | None = None,
    overrides: Mapping[str, Any] | None = None,
    filesystem: FileSystem | AbstractFileSystem | None = None,
) -> LoadedPolicy:
    """Load one policy of a checkpoint or export for inference, without starting a cluster, environment or server.

    Like RLlib's restore, this may unpickle the checkpoint's files, so load only checkpoints that you trust.

    Args:
        path: A checkpoint or export, or a directory of checkpoints, in which case the newest valid one is used.
        policy_id: The policy or module to load. Required if the checkpoint has several.
        agent_id: On the Learner stack, the agent whose observations the policy receives. Required if the policy's
            agents have different filters or spaces.
        overrides: Settings that the checkpoint lacks or that cannot be loaded from it, such as the
            `observation_space` and `action_space` of an export.
        filesystem: The pyarrow or fsspec filesystem of `path`. By default it is inferred from `path`.

    Returns:
        The policy, on the CPU, with its observation filter frozen.

    Raises:
        ConfigError: An id or a space is missing or unknown, an override is invalid, or the installed Ray cannot build
            the policy.
        NoCheckpointError: There is no checkpoint at `path`.
        CorruptCheckpointError: The checkpoint fails verification.
        RestoreError: A class that the policy needs cannot be imported.
    """
    with open_policy_source(path, filesystem, overrides) as source:
        return build_policy(source, source.record.resolve_policy_id(policy_id, "policy_id"), agent_id)


def build_policy(source: PolicySource, policy_id: str, agent_id: Hashable | None = None) -> LoadedPolicy:
    """Build the policy `policy_id` of an open `source`. See `load_policy` for `agent_id` and the errors."""
    backend_class = _import_backend_class(source, policy_id)
    with suppress_log_warnings():
        return LoadedPolicy(policy_id, backend_class(source, policy_id, agent_id))


def _import_backend_class(
    source: PolicySource, policy_id: str
) -> Callable[[PolicySource, str, Hashable | None], InferenceBackend]:
    # Each backend imports classes that only some Ray versions have.
    if source.stack == compat.TF_DREAMER:
        from rllib_restore_fix.inference.dreamer_backend import DreamerBackend

        return DreamerBackend
    if source.record.policies[policy_id].dialect == MODULE:
        if not compat.HAS_LEARNER_STACK:
            raise ConfigError(f"{source.record.path} needs the Learner stack of a newer Ray than {ray.__version__}.")
        from rllib_restore_fix.inference.module_backend import ModuleBackend

        return ModuleBackend
    from rllib_restore_fix.inference.policy_backend import PolicyBackend

    return PolicyBackend


def _convert_observation(space: gym.Space[Any], value: object, batch_axis_count: int) -> Any:
    """Return a copy of `value` in the dtypes of `space`, or None if its structure or shape does not match."""
    if isinstance(space, gym.spaces.Dict):
        if not (isinstance(value, Mapping) and value.keys() >= space.spaces.keys()):
            return None
        entries = {
            key: _convert_observation(subspace, value[key], batch_axis_count) for key, subspace in space.spaces.items()
        }
        return None if any(entry is None for entry in entries.values()) else entries
    if isinstance(space, gym.spaces.Tuple):
        if not (isinstance(value, tuple) and len(value) == len(space.spaces)):
            return None
        items = tuple(
            _convert_observation(subspace, item, batch_axis_count)
            for subspace, item in zip(space.spaces, value, strict=True)
        )
        return None if any(item is None for item in items) else items
    if space.shape is None:
        return None if batch_axis_count else value
    try:
        array = np.array(value, space.dtype)
    except (TypeError, ValueError):
        return None
    if value is None or array.ndim < batch_axis_count or array.shape[batch_axis_count:] != space.shape:
        return None
    return array[()]

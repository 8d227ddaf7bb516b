"""Inference with an RLModule and its two connector pipelines."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils.spaces.space_utils import unbatch

from rllib_restore_fix import compat
from rllib_restore_fix.checkpointing import stock
from rllib_restore_fix.checkpointing.stock.files import load_state, unpickle_file
from rllib_restore_fix.compat.config_state import build_config_from_state
from rllib_restore_fix.errors import ConfigError, RestoreError
from rllib_restore_fix.formats import layouts
from rllib_restore_fix.inference.source import PolicySource
from rllib_restore_fix.serialization.columns import UnavailableValue
from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.storage.rllib_paths import CONSTRUCTOR_FILE, MODULES_DIRECTORY
from rllib_restore_fix.transfer import filters
from rllib_restore_fix.transfer.networks import wrap_module
from rllib_restore_fix.transfer.spaces import build_space

if TYPE_CHECKING:
    import gymnasium as gym
    from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
    from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec

_MIN_LOOKBACK_STEPS = 64
"""The minimum number of steps that connectors can look back. Older ones are discarded to bound memory use."""


class ModuleBackend:
    """An `InferenceBackend` that calls the module and its connectors in the same sequence as an `EnvRunner` does."""

    def __init__(self, source: PolicySource, policy_id: str, agent_id: Hashable | None) -> None:
        self.policy_id, self.is_multi_agent = policy_id, bool(source.record.agent_spaces)
        self.config = _load_config(source) if source.directory else source.translate_config(policy_id).config
        module = _load_module(source.directory, policy_id) if source.directory else None
        self.agent_id: Hashable | None = None
        self.observation_space: gym.Space[Any]
        self.action_space: gym.Space[Any]
        spaces: Sequence[Any]
        if self.is_multi_agent:
            spaces = tuple(build_space(space) for space in source.record.agent_spaces.values())
            self.agent_id = _select_agent(source, policy_id, agent_id, self.config, spaces)
            self.observation_space, self.action_space = (space[self.agent_id] for space in spaces)
        else:
            self.observation_space, self.action_space = spaces = source.get_spaces(policy_id)
        # Read first, because building the pipelines removes the spec from the config.
        spec = None if module else self._get_module_spec()
        self.env_to_module, self.module_to_env = self._build_pipelines(source, spaces)
        self.module = module or self._build_module_from_record(source, cast("RLModuleSpec", spec))
        self._load_frozen_filter(source)
        self._root_module = self.module
        if self.is_multi_agent:
            self._root_module = MultiRLModule(rl_module_specs={})
            self._root_module.add_module(policy_id, self.module)
        # Each is a `MultiAgentEpisode` if `is_multi_agent`, and a `SingleAgentEpisode` otherwise.
        self._episodes: dict[int, Any] = {}
        self.outputs: dict[int, dict[str, Any]] = {}

    def reset(self, index: int) -> None:
        """Discard the state of the episode `index`."""
        self._episodes.pop(index, None)

    def step(self, observations: list[Any], rewards: list[float], explore: bool) -> list[Any]:
        """Advance each episode by one step, and return its next action."""
        episodes = [
            self._advance_episode(index, observation, reward)
            for index, (observation, reward) in enumerate(zip(observations, rewards, strict=True))
        ]
        arguments: dict[str, Any] = {
            "rl_module": self._root_module,
            "episodes": episodes,
            "explore": explore,
            "shared_data": {},
        }
        with torch.no_grad():
            batch = self.env_to_module(batch={}, **arguments)
            if explore:
                # The maximum timestep selects the final value of schedules, such as DQN's epsilon.
                batch = self._root_module.forward_exploration(batch, t=np.iinfo(np.int32).max)
            else:
                batch = self._root_module.forward_inference(batch)
            batch = self.module_to_env(batch=batch, **arguments)
        rows = [{key: self._get_row(column, index) for key, column in batch.items()} for index in range(len(episodes))]
        actions = [row.pop(Columns.ACTIONS_FOR_ENV, row[Columns.ACTIONS]) for row in rows]
        self.outputs = dict(enumerate(rows))
        return actions

    def _get_module_spec(self) -> RLModuleSpec:
        spec = self.config.rl_module_spec
        return spec.rl_module_specs[self.policy_id] if hasattr(spec, "rl_module_specs") else spec

    def _build_pipelines(self, source: PolicySource, spaces: Sequence[gym.Space[Any]]) -> list[ConnectorPipelineV2]:
        """Return the env-to-module and module-to-env pipelines. Reduces `self.config` to this one policy."""
        config, policy_id = self.config, self.policy_id
        config.policies = {policy_id if self.is_multi_agent else "default_policy": PolicySpec()}
        config.policy_mapping_fn, config._rl_module_spec = lambda *args, **kwargs: policy_id, None
        pipelines = []
        for name in layouts.PIPELINES:
            directory = _find_pipeline_directory(source.directory, name)
            try:
                pipeline = compat.build_pipeline(config, name, spaces)
            except Exception:
                # The function that creates the connectors cannot be imported, or it needs an environment.
                if directory is None:
                    raise
                pipeline = _construct_component(directory)
            if directory:
                _load_connector_states(pipeline, directory)
            pipelines.append(pipeline)
        return pipelines

    def _build_module_from_record(self, source: PolicySource, spec: RLModuleSpec) -> RLModule:
        space: Any = self.env_to_module.observation_space
        spec.observation_space = space[self.policy_id] if self.is_multi_agent else space
        spec.action_space = self.action_space
        spec.model_config = self.config.model_config | (spec._get_model_config() if spec.model_config else {})
        spec.inference_only = bool(source.record.policies[self.policy_id].config.get("inference_only"))
        module = spec.build()
        source.load_weights(wrap_module(module), self.policy_id, {"_model_config": spec.model_config})
        return module

    def _load_frozen_filter(self, source: PolicySource) -> None:
        """Load the saved filter statistics, and stop the connectors from updating them."""
        saved = source.record.policies[self.policy_id].filters.get(self.agent_id)
        current = filters.get_pipeline_filters(self.env_to_module).get(self.agent_id)
        if saved:
            label = source.describe_policy(self.policy_id)
            if not current:
                raise ConfigError(f"{label} needs a MeanStdFilter in env_to_module_connector.")
            filters.set_statistics(current, filters.reshape_statistics(current, saved, label))
        for connector in self.env_to_module.connectors:
            if hasattr(connector, "_update_stats"):
                connector._update_stats = False

    def _get_row(self, column: Any, index: int) -> Any:
        if not self.is_multi_agent:
            # Batched actions have the action space's structure outermost.
            return column[index] if isinstance(column, list) else unbatch(column)[index]
        if isinstance(column, list):
            return column[index][self.agent_id]
        return column[self._episodes[index].id_, self.agent_id, self.policy_id][0]

    def _advance_episode(
        self, index: int, observation: object, reward: float
    ) -> SingleAgentEpisode | MultiAgentEpisode:
        def wrap_for_agent(value: object) -> object:
            return {self.agent_id: value} if self.is_multi_agent else value

        if index not in self._episodes:
            self._episodes[index] = self._create_episode()
            keyword = "observations" if self.is_multi_agent else "observation"
            self._episodes[index].add_env_reset(**{keyword: wrap_for_agent(observation)})
            return self._episodes[index]
        episode = self._episodes[index]
        extra_outputs = dict(self.outputs[index])
        action = extra_outputs.pop(Columns.ACTIONS)
        lookback = max(_MIN_LOOKBACK_STEPS, self.config.episode_lookback_horizon)
        if len(episode) > 2 * lookback:
            self._episodes[index] = episode = episode.cut(len_lookback_buffer=lookback)
        episode.add_env_step(
            *map(wrap_for_agent, (observation, action, reward)), extra_model_outputs=wrap_for_agent(extra_outputs)
        )
        return episode

    def _create_episode(self) -> SingleAgentEpisode | MultiAgentEpisode:
        if not self.is_multi_agent:
            return SingleAgentEpisode(observation_space=self.observation_space, action_space=self.action_space)
        # Ray's annotations of these three parameters are too narrow.
        return MultiAgentEpisode(
            observation_space={self.agent_id: self.observation_space},  # type: ignore[arg-type]
            action_space={self.agent_id: self.action_space},  # type: ignore[arg-type]
            agent_to_module_mapping_fn=self.config.policy_mapping_fn,  # type: ignore[arg-type]
        )


def _load_config(source: PolicySource) -> AlgorithmConfig:
    if source.stack is None or source.directory is None:
        return AlgorithmConfig()  # The checkpoint of a single module has no config.
    state = stock.read_config(source.directory).state
    if isinstance(state["class"], UnavailableValue):
        state = state | {"class": AlgorithmConfig}
    return build_config_from_state(state)


def _construct_component(directory: Path, **overrides: object) -> Any:
    """Construct the module or pipeline saved in `directory`. `overrides` replace the saved arguments that exist."""
    stored = unpickle_file(directory / CONSTRUCTOR_FILE, pickling.loads_with_placeholders)
    arguments, keywords = stored["ctor_args_and_kwargs"]
    connector_classes = [entry[0] for entry in keywords.get("connectors", ())]
    for cls in (stored["class"], keywords.get("catalog_class"), *connector_classes):
        if isinstance(cls, UnavailableValue):
            raise RestoreError(f"{directory}: {cls.reason}. Make it importable again.")
    return stored["class"](*arguments, **keywords | {key: overrides[key] for key in overrides.keys() & keywords.keys()})


def _load_module(checkpoint_directory: Path, module_id: str) -> RLModule:
    candidates = (
        checkpoint_directory / MODULES_DIRECTORY / module_id,
        checkpoint_directory / module_id,
        checkpoint_directory,
    )
    directory = next(candidate for candidate in candidates if candidate.is_dir())
    module = _construct_component(directory, inference_only=True)
    module.set_state(load_state(directory, "module_state"))
    return module


def _load_connector_states(pipeline: ConnectorPipelineV2, directory: Path) -> None:
    for connector in pipeline.connectors:
        connector_directory = directory / type(connector).__name__
        if connector_directory.is_dir() and (state := load_state(connector_directory)):
            connector.set_state(state)


def _find_pipeline_directory(checkpoint_directory: Path | None, name: str) -> Path | None:
    if checkpoint_directory is None:
        return None
    candidates = (checkpoint_directory / runner / f"{name}_connector" for runner in layouts.RUNNER_DIRECTORIES)
    return next((candidate for candidate in candidates if candidate.is_dir()), None)


def _select_agent(
    source: PolicySource,
    policy_id: str,
    agent_id: Hashable | None,
    config: AlgorithmConfig,
    spaces: Sequence[gym.spaces.Dict],
) -> Hashable:
    """Return `agent_id` if it is valid. If it is None, return an agent of `policy_id` if the choice has no effect."""
    if not all(hasattr(space, "spaces") for space in spaces):
        raise ConfigError(f"{source.record.path} does not contain the spaces of its agents.")
    policy, observation_spaces, action_spaces = source.record.policies[policy_id], spaces[0], spaces[1]
    agent_ids = list(observation_spaces.spaces)
    if agent_id is None:
        candidates = [agent for agent in agent_ids if action_spaces[agent] == build_space(policy.action_space)]
        candidates = [
            agent for agent in candidates if observation_spaces[agent] == build_space(policy.observation_space)
        ] or candidates
        # The mapping function may be unavailable or need a real episode, and may map no agent to a frozen opponent.
        with contextlib.suppress(Exception):
            map_agent: Callable[..., str] = config.policy_mapping_fn
            candidates = [
                agent for agent in candidates if map_agent(agent, MultiAgentEpisode()) == policy_id
            ] or candidates
        if len(candidates) == 1 or (
            candidates
            and not policy.filters
            and all(observation_spaces[agent] == observation_spaces[candidates[0]] for agent in candidates)
        ):
            return candidates[0]
    if agent_id not in agent_ids:
        problem = "has agents with different filters or spaces" if agent_id is None else f"has no agent {agent_id!r}"
        raise ConfigError(f"{source.describe_policy(policy_id)} {problem}. Set agent_id to one of: {agent_ids}.")
    return agent_id

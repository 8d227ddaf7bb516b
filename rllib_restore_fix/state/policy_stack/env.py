"""A worker's environments, open episodes and partial batches. The episodes resume only with their environments."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, TypedDict, cast

from ray.rllib.env.multi_agent_env import MultiAgentEnvWrapper
from ray.rllib.env.vector_env import VectorEnvWrapper, _VectorizedGymEnv

from rllib_restore_fix.state.core.attributes import select_attributes, set_attributes
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.environments.continuation import Continuation, check_envs, restore_envs
from rllib_restore_fix.state.environments.restore import has_env_changed
from rllib_restore_fix.state.environments.snapshot import EnvSnapshot, capture_env
from rllib_restore_fix.state.policy_stack.connectors import get_connectors
from rllib_restore_fix.state.policy_stack.inputs import get_readers
from rllib_restore_fix.state.policy_stack.modules import SWAPPED_OUT
from rllib_restore_fix.state.policy_stack.per_policy import get_cached_policies, get_policy_map

if TYPE_CHECKING:
    from collections import deque
    from collections.abc import Iterator

    from ray.rllib.evaluation.collectors.agent_collector import AgentCollector
    from ray.rllib.evaluation.collectors.simple_list_collector import _PolicyCollectorGroup
    from ray.rllib.evaluation.env_runner_v2 import EnvRunnerV2
    from ray.rllib.evaluation.episode_v2 import EpisodeV2
    from ray.rllib.evaluation.sampler import SyncSampler
    from ray.rllib.policy.policy import Policy

    from rllib_restore_fix.state.policy_stack.worker import FullStateWorker, SamplerOutputIterator

# The results of the last environment step, which the sampler has not polled yet.
_UNPOLLED_ATTRIBUTES = (
    "new_obs", "cur_rewards", "cur_terminateds", "cur_truncateds", "cur_infos", "first_reset_done", "terminateds",
    "truncateds", "initialized", "last_obs", "last_rewards", "last_terminateds", "last_truncateds", "last_infos",
)  # fmt: skip
# Connector attributes that are nested dicts, by environment id and agent id.
_COLLECTORS_ATTRIBUTE = "agent_collectors"
_CONNECTOR_TABLE_ATTRIBUTES = ("_states", _COLLECTORS_ATTRIBUTE)


class SamplingState(TypedDict):
    """The stored state of a worker's sampler."""

    unpolled: list[dict[str, Any]]
    """The `_UNPOLLED_ATTRIBUTES` of each result of `_get_poll_buffers`."""
    episodes: dict[Any, EpisodeV2]
    builders: dict[Any, _PolicyCollectorGroup]
    outputs: list[object]
    """The batches and `RolloutMetrics` of the last step that the sampler has not consumed."""
    metrics: list[object]
    tables: dict[str, dict[Any, dict[Any, Any]]]
    """The connectors' tables, by "policy id/attribute name"."""


class EnvState(TypedDict):
    """The stored environments and episodes of one worker."""

    envs: list[EnvSnapshot]
    tasks: list[object]
    """The task of each `TaskSettableEnv`."""
    sampling: SamplingState | None
    """None for a sampler without connectors."""


def _samples_from_env(worker: FullStateWorker) -> bool:
    return worker.sampler is not None and worker.sampler in get_readers(worker)


def _get_envs(worker: FullStateWorker) -> list[Any]:
    base_env = worker.async_env
    if type(base_env) is VectorEnvWrapper:
        vector_env = base_env.vector_env
        return list(cast("list[Any]", vector_env.envs)) if type(vector_env) is _VectorizedGymEnv else [vector_env]
    return list(base_env.envs) if type(base_env) is MultiAgentEnvWrapper else [base_env]


def list_envs(worker: FullStateWorker) -> list[Any]:
    """Return the environments from which `worker` samples."""
    return _get_envs(worker) if _samples_from_env(worker) else []


def list_open_episodes(worker: FullStateWorker) -> list[object]:
    """Return the episodes that the sampler of `worker` is in the middle of."""
    return list(worker.episode_runner._active_episodes.values()) if worker.episode_runner else []


def _get_poll_buffers(worker: FullStateWorker) -> list[Any]:
    """Return the `BaseEnv` and its per-environment states, which buffer step results. Empty for a custom `BaseEnv`."""
    base_env = worker.async_env
    if type(base_env) not in (VectorEnvWrapper, MultiAgentEnvWrapper):
        return []
    return [base_env, *getattr(base_env, "env_states", ())]


def _get_pending_outputs(worker: FullStateWorker) -> deque[Any]:
    return cast("SamplerOutputIterator", cast("SyncSampler", worker.sampler)._env_runner).pending


def _get_pending_metrics(worker: FullStateWorker) -> deque[Any]:
    return cast("SyncSampler", worker.sampler).metrics_queue.queue


def _iter_connector_tables(worker: FullStateWorker) -> Iterator[tuple[str, dict[Any, dict[Any, Any]], Policy]]:
    """Yield the stored key, the table and the policy of each connector table."""
    for policy_id, policy in get_cached_policies(worker).items():
        for connector in get_connectors(policy).values():
            for attribute, table in select_attributes(connector, _CONNECTOR_TABLE_ATTRIBUTES).items():
                yield f"{policy_id}/{attribute}", table, policy


def _capture_env(worker: FullStateWorker, context: SaveContext) -> EnvState | None:
    if not _samples_from_env(worker):
        return None
    envs = _get_envs(worker)
    saved: EnvState = {
        "envs": [capture_env(env, context) for env in envs],
        "tasks": [env.get_task() for env in envs if hasattr(type(env), "get_task") and hasattr(type(env), "set_task")],
        "sampling": None,
    }
    if runner := worker.episode_runner:
        sampling: SamplingState = {
            "unpolled": [select_attributes(buffer, _UNPOLLED_ATTRIBUTES) for buffer in _get_poll_buffers(worker)],
            "episodes": runner._active_episodes,
            "builders": dict(runner._batch_builders),
            "outputs": list(_get_pending_outputs(worker)),
            "metrics": list(_get_pending_metrics(worker)),
            "tables": {
                key: {env_id: dict(row) for env_id, row in table.items()}
                for key, table, _ in _iter_connector_tables(worker)
            },
        }
        saved["sampling"] = sampling
    return saved


def _get_sampler_reason(worker: FullStateWorker, saved: EnvState, context: RestoreContext) -> str | None:
    """Return why the sampler cannot resume the saved episodes, or None if it can."""
    if SWAPPED_OUT.name in context.lost:  # A swapped-out policy's state has the last action of its open episodes.
        return "a swapped-out policy could not be loaded"
    return None if saved["sampling"] and worker.episode_runner else "the sampler has enable_connectors=False"


def _check_env(worker: FullStateWorker, saved: EnvState, context: RestoreContext) -> None:
    if _samples_from_env(worker):
        check_envs(worker, _get_envs(worker), saved["envs"], context, _get_sampler_reason(worker, saved, context))


def _apply_env(worker: FullStateWorker, saved: EnvState, context: RestoreContext) -> None:
    if not _samples_from_env(worker):
        return
    envs, tasks = _get_envs(worker), saved["tasks"]
    if tasks and not has_env_changed(worker, context):
        for index, env in enumerate(envs):
            env.set_task(tasks[index % len(tasks)])
    discard_episodes = functools.partial(_discard_episodes, worker)
    continuation = restore_envs(
        worker, envs, saved["envs"], context, discard_episodes, _get_sampler_reason(worker, saved, context)
    )
    if continuation is Continuation.RESTART_WITH_NEW_SEED:
        _restart_with_new_seed(worker, context)
        return
    _discard_episodes(worker)
    if continuation is Continuation.RESUME:
        _resume_episodes(worker, cast(SamplingState, saved["sampling"]))
        if context.user_state:
            context.user_state.after_patching.append(functools.partial(_link_mapping_function, worker))


def _link_mapping_function(worker: FullStateWorker) -> None:
    for episode in cast("EnvRunnerV2", worker.episode_runner)._active_episodes.values():
        episode.policy_mapping_fn = worker.policy_mapping_fn


def _resume_episodes(worker: FullStateWorker, sampling: SamplingState) -> None:
    runner = cast("EnvRunnerV2", worker.episode_runner)
    for buffer, unpolled in zip(_get_poll_buffers(worker), sampling["unpolled"], strict=True):
        set_attributes(buffer, unpolled)
    for episode in sampling["episodes"].values():
        episode.worker, episode.callbacks = worker, runner._callbacks
        episode.policy_map, episode.policy_mapping_fn = get_policy_map(worker), worker.policy_mapping_fn
        for agent_id, agent_collector in episode._agent_collectors.items():
            _link_collector(agent_collector, _get_equivalent_policy(worker, episode._agent_to_policy[agent_id]))
    for builder in sampling["builders"].values():
        for policy_id, policy_collector in builder.policy_collectors.items():
            policy_collector.policy = _get_equivalent_policy(worker, policy_id)
    runner._active_episodes.update(sampling["episodes"])
    runner._batch_builders.update(sampling["builders"])
    _get_pending_outputs(worker).extend(sampling["outputs"])
    _get_pending_metrics(worker).extend(sampling["metrics"])
    for key, table, policy in _iter_connector_tables(worker):
        for env_id, row in sampling["tables"].get(key, {}).items():
            table[env_id].update(row)
            if key.endswith(_COLLECTORS_ATTRIBUTE):
                for agent_collector in row.values():
                    _link_collector(agent_collector, policy)


def _get_equivalent_policy(worker: FullStateWorker, policy_id: str) -> Policy:
    """Return the policy `policy_id` or, if it is swapped out, any other: swappable policies have the same structure."""
    cache = get_policy_map(worker).cache
    return cache.get(policy_id) or next(iter(cache.values()))


def _link_collector(collector: AgentCollector, policy: Policy) -> None:
    collector.view_requirements, collector.initial_states = policy.view_requirements, policy.get_initial_state()


def _discard_episodes(worker: FullStateWorker) -> None:
    """Return the sampler to its initial state, in which its next poll resets the environments without a seed."""
    runner, poll_buffers = worker.episode_runner, _get_poll_buffers(worker)
    if runner is None or not poll_buffers:
        return
    runner._active_episodes.clear()
    runner._batch_builders.clear()
    _get_pending_outputs(worker).clear()
    _get_pending_metrics(worker).clear()
    for _, table, _ in _iter_connector_tables(worker):
        table.clear()
    base_env = poll_buffers[0]
    base_env._init_env_state(idx=None)
    if type(base_env) is VectorEnvWrapper:
        base_env.first_reset_done = False
    else:
        base_env.terminateds, base_env.truncateds = set(), set()


def _restart_with_new_seed(worker: FullStateWorker, context: RestoreContext) -> None:
    if not _samples_from_env(worker):
        return
    _discard_episodes(worker)
    # An evaluation worker keeps its own seed, so that its returns stay comparable.
    if worker.seed is not None and not worker.config.in_evaluation:
        for index, env in enumerate(_get_envs(worker)):
            if hasattr(env, "np_random"):
                env.reset(seed=context.seed + index)


ENV: Part[FullStateWorker, EnvState] = Part(
    "env", _capture_env, _apply_env, _check_env, fallback=_restart_with_new_seed
)

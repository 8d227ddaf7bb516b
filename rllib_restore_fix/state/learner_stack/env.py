"""A runner's environments and open episodes. The episodes resume only if the environments are fully restored."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, TypedDict, cast

import torch
import tree
from ray.rllib.utils import force_list

from rllib_restore_fix.config.fingerprint import compute_fingerprint
from rllib_restore_fix.redaction import redact
from rllib_restore_fix.serialization.columns import PickledValue, UnavailableValue
from rllib_restore_fix.state.core.attributes import select_attributes, set_attributes
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.environments.continuation import Continuation, check_envs, restore_envs
from rllib_restore_fix.state.environments.episode_history import HISTORY_ATTRIBUTE, capture_sampling_state
from rllib_restore_fix.state.environments.restore import has_env_changed
from rllib_restore_fix.state.environments.snapshot import EnvSnapshot, capture_env
from rllib_restore_fix.state.learner_stack.weights import get_device

if TYPE_CHECKING:
    from typing import TypeAlias

    import gymnasium as gym
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    from rllib_restore_fix.state.core.workers import WorkerId

    Runner: TypeAlias = SingleAgentEnvRunner | MultiAgentEnvRunner

# The first of these that a runner has contains its open episodes.
_EPISODE_ATTRIBUTES = ("_ongoing_episodes", "_episodes", "_episode")
_SAMPLING_ATTRIBUTES = (
    *_EPISODE_ATTRIBUTES, HISTORY_ATTRIBUTE, "_done_episodes_for_metrics", "_cached_to_module", "_shared_data",
    "_needs_initial_reset", "_seed",
)  # fmt: skip
# A vector environment seeds its sub-environments consecutively, so the runners' seeds must be far apart.
_SEED_STRIDE = 1000


class EnvState(TypedDict):
    """The stored environment and episodes of one runner."""

    env: EnvSnapshot
    sampling: dict[str, Any]
    """The runner's `_SAMPLING_ATTRIBUTES`."""
    config_summary: object
    """The unredacted fingerprint of the runner's `env_config`."""
    config: object
    """The runner's `env_config`, or None if it equals the one that the algorithm was built with."""


def get_open_episodes(worker: object) -> dict[str, list[object]]:
    """Return the open episodes of `worker`, if it is a runner, by the name of their attribute."""
    attributes = select_attributes(worker, _EPISODE_ATTRIBUTES)
    return {
        name: value if isinstance(value, list) else [value] for name, value in attributes.items() if value is not None
    }


def _is_supported(runner: Runner) -> bool:
    return hasattr(runner, "_cached_to_module") and bool(select_attributes(runner, _EPISODE_ATTRIBUTES))


def _has_env(runner: Runner) -> bool:
    return getattr(runner, "env", None) is not None


def _get_env(runner: Runner) -> gym.vector.VectorEnv[Any, Any, Any]:
    return cast("gym.vector.VectorEnv[Any, Any, Any]", runner.env)


def list_envs(runner: object) -> list[gym.vector.VectorEnv[Any, Any, Any]]:
    """Return the environment of `runner` in a list, which is empty if its state is not saved."""
    typed_runner = cast("Runner", runner)
    return [_get_env(typed_runner)] if _has_env(typed_runner) and _is_supported(typed_runner) else []


def _capture_env(runner: Runner, context: SaveContext) -> EnvState | None:
    if not _has_env(runner):
        return None
    if not _is_supported(runner):
        context.record_loss("env", f"{type(runner).__name__} stores its open episodes in unsupported attributes")
        return None
    # A curriculum may have changed this runner's `env_config` and recreated its environment.
    fingerprint = compute_fingerprint(runner.config.env_config)
    # The context's fingerprint comes from `fingerprint_settings`, which redacts it.
    is_built_config = redact(fingerprint) == context.built_env_config_fingerprint
    return {
        "env": capture_env(_get_env(runner), context),
        "sampling": capture_sampling_state(runner, _SAMPLING_ATTRIBUTES, context),
        "config_summary": fingerprint,
        "config": None if is_built_config else PickledValue("env_config", runner.config.env_config),
    }


def _check_env(runner: Runner, saved: EnvState, context: RestoreContext) -> None:
    if runner.env is not None:
        check_envs(runner, [_get_env(runner)], [saved["env"]], context)


def _apply_env(runner: Runner, saved: EnvState, context: RestoreContext) -> None:
    if runner.env is None:
        return
    has_other_config = compute_fingerprint(runner.config.env_config) != saved["config_summary"]
    if has_other_config and not has_env_changed(runner, context) and not isinstance(saved["config"], UnavailableValue):
        runner.config["env_config"] = context.built_env_config if saved["config"] is None else saved["config"]
        runner.make_env()
        if context.user_state:
            context.user_state.process.record_baseline(context.user_state.role)
    restart_episodes, sampling = functools.partial(_restart_episodes, runner, None), saved["sampling"]
    continuation = restore_envs(runner, [_get_env(runner)], [saved["env"]], context, restart_episodes)
    if continuation is Continuation.RESUME:
        _resume_episodes(runner, sampling)
        _link_mapping_function(runner)
        if context.user_state:
            context.user_state.after_patching.append(functools.partial(_link_mapping_function, runner))
    elif continuation is Continuation.RESTART:
        # A runner that was saved before its first reset has yet to use its seed.
        _restart_episodes(runner, sampling.get("_seed") if sampling["_needs_initial_reset"] else None)
    else:
        _restart_with_new_seed(runner, context)


def _resume_episodes(runner: Runner, sampling: dict[str, Any]) -> None:
    # Ray 2.54 renamed the list of open episodes.
    current_name = "_ongoing_episodes" if hasattr(runner, "_ongoing_episodes") else "_episodes"
    new_names = dict.fromkeys(("_ongoing_episodes", "_episodes"), current_name)
    values = {new_names.get(name, name): value for name, value in sampling.items()}
    # Another Ray may have saved attributes that this one lacks, and whose presence selects a behaviour here.
    set_attributes(runner, {name: values[name] for name in values if name == current_name or hasattr(runner, name)})
    runner._cached_to_module = tree.map_structure(
        lambda value: value.to(get_device(runner)) if torch.is_tensor(value) else value, runner._cached_to_module
    )


def _link_mapping_function(runner: Runner) -> None:
    """Replace each open episode's copy of the mapping function, whose closure refers to copies as well."""
    current = runner.config.policy_mapping_fn
    for episode in force_list(next(iter(select_attributes(runner, _EPISODE_ATTRIBUTES).values()))):
        saved = getattr(episode, "agent_to_module_mapping_fn", None)
        is_copy = getattr(saved, "__code__", type(saved)) == getattr(current, "__code__", type(current))
        # It is an `UnavailableValue` if it could not be pickled or unpickled.
        if saved is not None and (is_copy or not callable(saved)):
            episode.agent_to_module_mapping_fn = current


def _restart_with_new_seed(runner: Runner, context: RestoreContext) -> None:
    if _has_env(runner) and _is_supported(runner):
        # An evaluation runner always resets with its own seed, so that its returns stay comparable.
        _restart_episodes(runner, getattr(runner, "_seed", None) if runner.config.in_evaluation else context.seed)


def _restart_episodes(runner: Runner, seed: int | None) -> None:
    runner._needs_initial_reset = True
    if hasattr(runner, "_seed"):
        runner._seed = seed
    elif seed is not None:
        _get_env(runner).reset(seed=seed)  # In this Ray version, the runner never seeds its environment.
    runner._done_episodes_for_metrics.clear()


def seed_env(runner: Runner, worker_id: WorkerId) -> None:
    """Reset the environment of `runner` with a seed derived from `config.seed`, which must not be None."""
    if _has_env(runner) and _is_supported(runner):
        seed_index = 2 * worker_id.index + runner.config.in_evaluation
        _get_env(runner).reset(seed=abs(cast(int, runner.config.seed)) + _SEED_STRIDE * seed_index)


ENV: Part[Runner, EnvState] = Part("env", _capture_env, _apply_env, _check_env, fallback=_restart_with_new_seed)

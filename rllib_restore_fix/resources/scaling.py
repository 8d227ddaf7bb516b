"""Scales a config down to the available resources, and adjusts its other settings so that it trains the same way."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from rllib_restore_fix import compat
from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.config.fingerprint import get_public_name
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.resources.requests import (
    AvailableResources,
    Resources,
    describe_resource_shortfall,
    is_schedulable,
)

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

# Among counts that have the same fraction of their requested value, the first in this order is increased next.
ACTOR_COUNT_SETTINGS = (
    "num_learners", "num_env_runners", "evaluation_num_env_runners", "num_offline_eval_runners",
    "num_aggregator_actors_per_learner",
)  # fmt: skip
_COUNT_SETTING_BY_ACTOR_TYPE = {
    "learner": "num_learners",
    "env_runner": "num_env_runners",
    "offline_eval_runner": "num_offline_eval_runners",
}
_DEFAULT_EVALUATION_EPISODES = 10
# One runner can safely have more copies of these environments. Any other may wrap a simulator that needs a port or a
# licence for each copy.
_SELF_CONTAINED_ENV_MODULES = ("gymnasium.envs.", "ale_py.")


def compute_scaled_settings(
    config: AlgorithmConfig | ConfigView, available: AvailableResources, fixed_settings: Collection[str] = ()
) -> dict[str, Any]:
    """Return the attribute values that make `config` schedulable on `available`. Does not modify `config`.

    Args:
        config: The config with the requested values.
        available: The resources to scale down to.
        fixed_settings: The public names of the settings that must keep their values.

    Raises:
        ConfigError: Even the smallest config with the fixed settings cannot be scheduled.
    """
    if is_schedulable(config, available):
        return {}
    view = ConfigView(config)
    fixed_settings = set(fixed_settings)
    if "num_gpus" in fixed_settings:
        fixed_settings.add("num_gpus_per_learner")
    resource_settings = {
        key: value
        for key, value in _limit_actor_resources(view, available).items()
        if get_public_name(key) not in fixed_settings
    }
    requested_counts = {key: view.get(key) for key in ACTOR_COUNT_SETTINGS if key not in fixed_settings}
    counts = dict.fromkeys(requested_counts, 0)
    if (
        view.is_offline
        and "map_batches_kwargs" not in fixed_settings
        and not is_schedulable(view.copy_with_changes(resource_settings), available)
    ):
        resource_settings["map_batches_kwargs"] = view.map_batches_kwargs | {"concurrency": 1, "num_cpus": 0}

    def get_changes(candidate: dict[str, int]) -> dict[str, Any]:
        changes = resource_settings | candidate
        has_local_learner = not changes.get("num_learners", view.num_learners)
        if has_local_learner and available.local_gpus is not None and "num_gpus_per_learner" not in fixed_settings:
            changes["num_gpus_per_learner"] = min(view.num_gpus_per_learner, available.local_gpus)
        return changes

    def can_schedule(candidate: dict[str, int]) -> bool:
        return is_schedulable(view.copy_with_changes(get_changes(candidate)), available)

    def can_compensate(candidate: dict[str, int]) -> bool:
        return compute_compensation(view, candidate, fixed_settings) is not None

    if not can_schedule(counts) and requested_counts.get("num_learners"):
        # A GPU that the fixed settings require may be on another node, where only a remote learner can use it.
        counts["num_learners"] = 1
    if not can_schedule(counts):
        raise make_insufficient_resources_error(
            view.copy_with_changes(get_changes(counts)), available, "Lower the overrides, or free cluster resources."
        )
    growing_keys = [key for key in requested_counts if requested_counts[key]]
    while growing_keys:
        key = min(growing_keys, key=lambda key: counts[key] / requested_counts[key])
        candidates = (counts | {key: count} for count in range(counts[key] + 1, requested_counts[key] + 1))
        candidate = next(filter(can_compensate, candidates), None)
        if candidate and can_schedule(candidate):
            counts = candidate
        else:
            growing_keys.remove(key)
    changes = get_changes(counts) | (compute_compensation(view, counts, fixed_settings) or {})
    if _has_rejected_learner(view.copy_with_changes(changes)):
        changes["_validate_config"] = False  # RLlib then only logs that this learner is slow.
    return view.translate_changes(changes)


def make_insufficient_resources_error(
    config: AlgorithmConfig | ConfigView, available: AvailableResources, hint: str
) -> ConfigError:
    """Return an error that compares the requests of `config` with `available`, and ends with the remedy `hint`."""
    return ConfigError(f"This config {describe_resource_shortfall(config, available)}. {hint}")


def compute_compensation(
    view: ConfigView, counts: Mapping[str, int], fixed_settings: Collection[str]
) -> dict[str, Any] | None:
    """Return the other settings to change so that the actor counts in `counts` train as those of `view` do.

    Returns None if no such settings exist, for example when the batch size is not divisible by the learner count.
    """
    sampling_changes = _preserve_sampling(view, counts.get("num_env_runners", view.num_env_runners), fixed_settings)
    batch_changes = _preserve_batch_sizes(view, counts.get("num_learners", view.num_learners), fixed_settings)
    if sampling_changes is None or batch_changes is None:
        return None
    changes = sampling_changes | batch_changes
    if not counts.get("evaluation_num_env_runners", 1) and not counts.get("num_offline_eval_runners"):
        # Parallel evaluation and the "auto" duration both need a remote runner that evaluates during training.
        changes["evaluation_parallel_to_training"] = False
        if view.evaluation_duration == "auto":
            changes |= {"evaluation_duration": _DEFAULT_EVALUATION_EPISODES, "evaluation_duration_unit": "episodes"}
    return {key: value for key, value in changes.items() if key not in fixed_settings}


def _has_rejected_learner(view: ConfigView) -> bool:
    is_restricted = compat.RESTRICTS_IMPALA_LEARNER and hasattr(view, "vtrace") and not view.is_policy_stack
    return is_restricted and view.num_learners == (1 if view.num_gpus_per_learner else 0)


def _preserve_batch_sizes(
    view: ConfigView, learner_count: int, fixed_settings: Collection[str]
) -> dict[str, Any] | None:
    """Return the sizes per learner that keep the total batch and minibatch sizes, or None if they are fractional."""
    old_count, new_count = view.num_learners or 1, learner_count or 1
    if old_count == new_count:
        return {}
    if getattr(view, "batch_size_B", new_count) % new_count:
        return None
    sizes = {
        "_train_batch_size_per_learner": view.train_batch_size_per_learner,
        "minibatch_size": view.minibatch_size,
    }
    totals = {
        key: size * old_count
        for key, size in sizes.items()
        if isinstance(size, int) and key.lstrip("_") not in fixed_settings
    }
    if "train_batch_size" in fixed_settings:
        totals["_train_batch_size_per_learner"] = view.total_train_batch_size
    if any(total % new_count for total in totals.values()):
        return None
    return {key: total // new_count for key, total in totals.items()}


def _preserve_sampling(view: ConfigView, runner_count: int, fixed_settings: Collection[str]) -> dict[str, Any] | None:
    """Return the settings that keep the steps and updates per sampling round, or None if no settings do."""
    if runner_count == view.num_env_runners or not view.is_online:
        return {}
    old_count, new_count = view.num_env_runners or 1, runner_count or 1
    uses_replay = hasattr(view, "training_intensity")
    if view.rollout_fragment_length == "auto" and not uses_replay:
        return {}  # RLlib divides the train batch among the existing runners.
    changes: dict[str, Any] = {}
    if uses_replay and view.training_intensity:
        # RLlib derives the updates per round from the number of runners plus one.
        changes["training_intensity"] = (
            view.training_intensity * (view.num_env_runners + 1) * new_count / ((runner_count + 1) * old_count)
        )
    env_count, step_count = old_count * view.num_envs_per_env_runner, old_count * view.get_rollout_fragment_length()
    if _is_self_contained(view.env) and "num_envs_per_env_runner" not in fixed_settings and env_count % new_count == 0:
        return changes | {"num_envs_per_env_runner": env_count // new_count}
    if hasattr(view, "vtrace"):
        return {}  # The fragment length is V-trace's horizon, and fragments are collected into the same batch size.
    if old_count == new_count or "rollout_fragment_length" in fixed_settings:
        return changes
    return None if step_count % new_count else changes | {"rollout_fragment_length": step_count // new_count}


def _is_self_contained(env: object) -> bool:
    if not isinstance(env, str):
        return False
    spec = gym.registry.get(env)
    return env.startswith("ale_py:") or (
        spec is not None and str(spec.entry_point).startswith(_SELF_CONTAINED_ENV_MODULES)
    )


def _limit_actor_resources(view: ConfigView, available: AvailableResources) -> dict[str, Any]:
    """Return the settings for the resources per actor, each limited to the largest amount that one node has."""

    def limit_amount(name: str, amount: float) -> float:
        maximum = max((node.get(name, 0) for node in available.nodes), default=0)
        # `num_cpus_per_learner` may be "auto".
        if amount == "auto" or amount <= maximum:
            return amount
        return math.floor(maximum) if maximum >= 1 else maximum

    def limit_custom_resources(resources: Resources) -> Resources:
        return {name: limit_amount(name, amount) for name, amount in resources.items() if limit_amount(name, amount)}

    def limit_settings(get_setting: Callable[[str], Any], actor_type: str) -> dict[str, Any]:
        custom_resources = get_setting(f"custom_resources_per_{actor_type}")
        cpus = get_setting(f"num_cpus_per_{actor_type}")
        return {
            # If no CPU is free, the actor must be removed instead of running with 0 CPUs.
            f"num_cpus_per_{actor_type}": limit_amount("CPU", cpus) or cpus,
            f"num_gpus_per_{actor_type}": limit_amount("GPU", get_setting(f"num_gpus_per_{actor_type}")),
            f"custom_resources_per_{actor_type}": custom_resources and limit_custom_resources(custom_resources),
        }

    settings: dict[str, Any] = {}
    for actor_type, count_setting in _COUNT_SETTING_BY_ACTOR_TYPE.items():
        is_used_for_evaluation = actor_type == "env_runner" and view.evaluation_num_env_runners
        if view.get(count_setting) or actor_type == "learner" or is_used_for_evaluation:
            settings |= limit_settings(view.get, actor_type)
    if view.evaluation_num_env_runners and (evaluation_config := view.evaluation_config):
        limits = limit_settings(view.get_evaluation_value, "env_runner")
        limits = {view.get_attribute_name(key): value for key, value in limits.items()}
        changes = {key: value for key, value in limits.items() if evaluation_config.get(key, value) != value}
        if changes and isinstance(evaluation_config, dict):
            settings["evaluation_config"] = evaluation_config | changes
        elif changes:
            settings["evaluation_config"] = ConfigView(evaluation_config).copy_with_changes(changes).config
    if available.local_gpus is None:
        settings["num_cpus_for_main_process"] = limit_amount("CPU", view.num_cpus_for_main_process) or 1
        settings["custom_resources_for_main_process"] = limit_custom_resources(view.custom_resources_for_main_process)
    return settings

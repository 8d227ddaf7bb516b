"""Config attributes and methods that differ between Ray versions."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_restore_fix.compat.features import has_parameter

if TYPE_CHECKING:
    import gymnasium as gym
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
    from ray.rllib.core.learner.learner import Learner
    from ray.rllib.env.env_runner import EnvRunner

OLD_SETTING_NAMES = {
    "num_env_runners": "num_rollout_workers",
    "num_envs_per_env_runner": "num_envs_per_worker",
    "num_cpus_per_env_runner": "num_cpus_per_worker",
    "num_gpus_per_env_runner": "num_gpus_per_worker",
    "custom_resources_per_env_runner": "custom_resources_per_worker",
    "evaluation_num_env_runners": "evaluation_num_workers",
    "num_learners": "num_learner_workers",
    "num_gpus_per_learner": "num_gpus_per_learner_worker",
    "num_cpus_per_learner": "num_cpus_per_learner_worker",
    "num_cpus_for_main_process": "num_cpus_for_local_worker",
    "ignore_env_runner_failures": "ignore_worker_failures",
    "restart_failed_env_runners": "recreate_failed_workers",
    "max_num_env_runner_restarts": "max_num_worker_restarts",
    "delay_between_env_runner_restarts_s": "delay_between_worker_restarts_s",
    "num_consecutive_env_runner_failures_tolerance": "num_consecutive_worker_failures_tolerance",
    "env_runner_health_probe_timeout_s": "worker_health_probe_timeout_s",
    "env_runner_restore_timeout_s": "worker_restore_timeout_s",
    "validate_env_runners_after_construction": "validate_workers_after_construction",
    "max_requests_in_flight_per_env_runner": "max_requests_in_flight_per_sampler_worker",
    "num_aggregator_actors_per_learner": "num_aggregation_workers",
    "minibatch_size": "sgd_minibatch_size",
    "num_epochs": "num_sgd_iter",
}
"""Maps the newest name of each renamed setting to its oldest."""
_INTERMEDIATE_SETTING_NAMES = {"restart_failed_env_runners": "recreate_failed_env_runners"}
_DEFAULT_SETTINGS = vars(AlgorithmConfig())
SETTING_NAMES = {
    name: intermediate if (intermediate := _INTERMEDIATE_SETTING_NAMES.get(name, "")) in _DEFAULT_SETTINGS else oldest
    for name, oldest in OLD_SETTING_NAMES.items()
    if name not in _DEFAULT_SETTINGS
}
"""Maps the newest name of a setting to its name in the installed Ray, where the two differ."""


def get_config(worker: Algorithm | Learner | EnvRunner) -> AlgorithmConfig:
    """Return `worker.config` with the type that it has after construction. Ray annotates it as optional."""
    return cast("AlgorithmConfig", worker.config)


def get_config_attribute(key: str) -> str:
    """Return the name of the attribute that RLlib sets for `key` of a config dict."""
    return str(AlgorithmConfig._translate_special_keys(key, warn_deprecated=False))


def format_vectorize_mode(name: str) -> str:
    """Return the `gym_env_vectorize_mode` value `name` in the letter case that the installed Ray accepts."""
    return name.upper() if _DEFAULT_SETTINGS.get("gym_env_vectorize_mode") == "SYNC" else name.lower()


def is_multi_agent(config: AlgorithmConfig) -> bool:
    """Return whether `config` is multi-agent. This is a method in older versions, and a property in newer ones."""
    value: Any = config.is_multi_agent
    return bool(value() if callable(value) else value)


def build_pipeline(config: AlgorithmConfig, name: str, spaces: Sequence[gym.Space[Any] | None]) -> ConnectorPipelineV2:
    """Build one of the connector pipelines of `config` without creating an environment.

    Args:
        config: A config that selects the Learner stack.
        name: "env_to_module" or "module_to_env".
        spaces: The environment's observation space and action space.
    """
    build = getattr(config, f"build_{name}_connector")
    if not has_parameter(build, "spaces"):
        return build(types.SimpleNamespace(observation_space=spaces[0], action_space=spaces[1]))
    spaces_by_id = dict.fromkeys(("__env__", "__env_single__"), spaces)
    if name == "env_to_module":
        import torch

        return build(None, spaces_by_id, torch.device("cpu"))
    return build(None, spaces_by_id)


def get_save_options(config: AlgorithmConfig, options: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments for RLlib's `save_to_path`: the caller's `options`, over those `config` implies."""
    if hasattr(config, "_use_msgpack_checkpoints"):
        return {"use_msgpack": config._use_msgpack_checkpoints} | options
    return options

"""The API stack that a config selects, and the settings that select it in each Ray version."""

from __future__ import annotations

import functools
import logging
from typing import TYPE_CHECKING, Any, TypeVar

import ray

from rllib_restore_fix.compat.features import HAS_LEARNER_STACK
from rllib_restore_fix.console import log_safely, suppress_log_warnings
from rllib_restore_fix.errors import ConfigError

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

ConfigT = TypeVar("ConfigT", bound="AlgorithmConfig")

# These three names are stored in manifests.
LEARNER_STACK, POLICY_STACK, TF_DREAMER = "learner_stack", "policy_stack", "tf_dreamer"
# Each generation of the settings that enable Learners, newest first, with the builder method of each setting.
_SWITCH_GENERATIONS = (
    {"enable_rl_module_and_learner": "api_stack", "enable_env_runner_and_connector_v2": "api_stack"},
    {"_enable_new_api_stack": "experimental"},
    {"_enable_rl_module_api": "rl_module", "_enable_learner_api": "training"},
)
STACK_SWITCHES = tuple(name for switches in _SWITCH_GENERATIONS for name in switches)
# Settings that only an experimental Learner stack reads, under their names in all versions that have one.
_LEARNER_SETTINGS = (
    "rl_module_spec", "_rl_module_spec", "_learner_class", "num_learners", "num_learner_workers", "_model_config",
    "_model_config_dict", "_env_to_module_connector", "_module_to_env_connector", "_learner_connector",
)  # fmt: skip


def get_stack_name(config: AlgorithmConfig) -> str:
    """Return the API stack on which `config` runs: `LEARNER_STACK`, `POLICY_STACK` or `TF_DREAMER`.

    Raises:
        ConfigError: The stack is not supported with this framework or algorithm on the installed Ray.
    """
    if not _enables_learners(config) or _has_experimental_default(config):
        return POLICY_STACK
    if _is_tensorflow_dreamer(config):
        return TF_DREAMER
    if not HAS_LEARNER_STACK:
        calls = ".".join(f"{method}({name}=False)" for name, method in _get_switches(config).items())
        raise ConfigError(
            f"The experimental Learner stack of Ray {ray.__version__} is not supported, except for DreamerV3. "
            f"Select the Policy stack with config.{calls}, or install Ray 2.39 or later."
        )
    if config.framework_str != "torch":
        raise ConfigError(
            f"The Learner stack of Ray {ray.__version__} is supported on torch only, except for DreamerV3. "
            "For TensorFlow, use the Policy stack."
        )
    return LEARNER_STACK


def switch_stack(config: AlgorithmConfig, learner_stack: bool) -> None:
    """Modify `config` to select the Learner stack if `learner_stack` is true, and the Policy stack otherwise."""
    switches = _get_switches(config)
    if any(vars(config)[name] != learner_stack for name in switches):
        with suppress_log_warnings():
            for name, method in switches.items():
                getattr(config, method)(**{name: learner_stack})
    buffer_config: dict[str, Any] = vars(config).get("replay_buffer_config") or {}
    if not learner_stack and "Episode" in (buffer_type := str(buffer_config.get("type"))):
        # The Policy stack samples batches, which an episode buffer does not accept.
        config["replay_buffer_config"] = _convert_episode_buffer_config(buffer_config, "Prioritized" in buffer_type)


def resolve_experimental_default(config: ConfigT) -> ConfigT:
    """Return `config`, or a copy on the Policy stack if only its defaults select an experimental Learner stack."""
    if not _has_experimental_default(config):
        return config
    _log_stack_change(type(config).__name__)
    config = config.copy(copy_frozen=False)
    switch_stack(config, learner_stack=False)
    return config


def _get_switches(config: AlgorithmConfig) -> dict[str, str]:
    return next(switches for switches in _SWITCH_GENERATIONS if switches.keys() <= vars(config).keys())


def _enables_learners(config: AlgorithmConfig) -> bool:
    return bool(vars(config)[next(iter(_get_switches(config)))])


def _is_tensorflow_dreamer(config: AlgorithmConfig) -> bool:
    return hasattr(config, "batch_length_T") and config.framework_str != "torch"


def _has_experimental_default(config: AlgorithmConfig) -> bool:
    """Return whether `config` is on an experimental Learner stack by default, and uses none of its features."""
    if HAS_LEARNER_STACK or not _enables_learners(config) or hasattr(config, "batch_length_T"):
        return False
    default = _get_rllib_defaults(next(cls for cls in type(config).__mro__ if cls.__module__.startswith("ray.")))
    settings, default_settings = vars(config), vars(default)
    has_default_switches = all(settings[name] == default_settings[name] for name in _get_switches(config))
    return has_default_switches and not any(settings.get(name) for name in _LEARNER_SETTINGS)


@functools.cache
def _get_rllib_defaults(config_class: Any) -> AlgorithmConfig:
    with suppress_log_warnings():
        return config_class()


@functools.cache
def _log_stack_change(config_class_name: str) -> None:
    log_safely(
        logging.WARNING,
        f"{config_class_name} defaults to the experimental Learner stack of Ray {ray.__version__}, whose state cannot "
        "be saved in full. The Policy stack is used instead.",
    )


def _convert_episode_buffer_config(buffer_config: dict[str, Any], is_prioritized: bool) -> dict[str, Any]:
    options = {key: value for key, value in buffer_config.items() if key not in ("alpha", "beta")}
    if not is_prioritized:
        return options | {"type": "MultiAgentReplayBuffer"}
    exponents = {f"prioritized_replay_{key}": buffer_config[key] for key in buffer_config.keys() & {"alpha", "beta"}}
    return exponents | options | {"type": "MultiAgentPrioritizedReplayBuffer"}

"""Checks that a config's environment can be created from its name."""

from __future__ import annotations

import importlib
import re
from typing import TYPE_CHECKING

import gymnasium as gym
import ray
from ray.tune.registry import ENV_CREATOR, _global_registry, register_env

from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.config.overrides import import_setting_value
from rllib_restore_fix.errors import ConfigError, format_suggestion

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig


def is_registered_in_gym(name: str) -> bool:
    """Return whether `gym.make` accepts `name`, which is `[module:]id` with or without a version suffix."""
    module, _, env_id = name.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
    except ImportError:
        return False
    return any(env_id in (registered_id, registered_id.rpartition("-v")[0]) for registered_id in gym.registry)


def require_env(config: AlgorithmConfig, hint: str) -> None:
    """Check that `config.env` can be created, and register it if it has the form `package.module:name`.

    Without this check, remote runners that cannot create their environment restart indefinitely.

    Args:
        config: The config whose `env` is checked.
        hint: The remedy to append to the error message.

    Raises:
        ConfigError: `config.env` is a name that is neither registered nor importable.
    """
    name = config.env
    if not isinstance(name, str) or _global_registry.contains(ENV_CREATOR, name) or is_registered_in_gym(name):
        return
    if re.fullmatch(r"[\w.]+:[A-Za-z_][\w.]*", name):
        register_env(name, import_setting_value(name, "env"))
        return
    if "." in name and ":" not in name:
        import_setting_value(name, "env")
        return
    # A runtime environment may register it only in the worker processes.
    if (
        ConfigView(config).num_env_runners
        and ray.is_initialized()
        and ray.get(ray.remote(num_cpus=0)(is_registered_in_gym).remote(name))
    ):
        return
    raise ConfigError(f"The environment {name!r} is not registered here.{format_suggestion(name, gym.registry)} {hint}")

"""Builds an experiment from a file's settings and those of --set. Import it after `require_supported_ray`."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_restore_fix import compat
from rllib_restore_fix.algorithms import FullStateAlgorithm
from rllib_restore_fix.cli.experiment_file import (
    RunOptions,
)
from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.config import search_space, stack_selection
from rllib_restore_fix.config.environment import require_env
from rllib_restore_fix.config.legacy_environment import find_current_env_name
from rllib_restore_fix.config.legacy_settings import translate_settings
from rllib_restore_fix.config.overrides import apply_overrides, validate_config
from rllib_restore_fix.errors import ConfigError


@dataclass
class Experiment:
    """An algorithm class and its validated config."""

    algorithm_class: type[FullStateAlgorithm]
    config: AlgorithmConfig
    """For a search, that of its first trial."""
    overrides: dict[str, Any]
    fixed_settings: set[str]
    """The settings provided with --set, which are exempt from scaling down."""
    options: RunOptions
    notes: list[str]
    """A sentence for each way in which the config differs from the file."""
    param_space: dict[str, Any] | None = None
    """For Tune, if the file searches over settings."""

    @property
    def is_search(self) -> bool:
        """Whether the experiment has several trials."""
        return self.param_space is not None or self.options.sample_count > 1


@dataclass
class ConfigBuilder:
    """Applies the settings of `file`, and then those of --set, to a default config."""

    file: Path
    base_config: AlgorithmConfig
    is_named: bool = False
    """Whether the file has RLlib's layout, in which each experiment has a name."""
    accepts_old_settings: bool = True
    """Whether to translate the settings that the installed Ray lacks."""
    allows_torch: bool = False
    """Whether torch may replace a TensorFlow that RLlib cannot use here."""
    notes: list[str] = field(default_factory=list)

    def add_note(self, note: str) -> None:
        """Add `note`, unless another trial's config has added it."""
        if note not in self.notes:
            self.notes.append(note)

    def build_config(self, layers: list[dict[str, Any]], overrides: dict[str, Any]) -> tuple[AlgorithmConfig, set[str]]:
        """Return the validated config, and the names of the settings in `overrides`."""
        config = self.base_config
        env = next((each["env"] for each in (overrides, *reversed(layers)) if "env" in each), None)
        if self.is_named and isinstance(env, str) and "env" not in overrides:
            if not (current_name := find_current_env_name(env)).endswith(env):
                self.add_note(f"The environment {env} is now {current_name}.")
            env, layers = current_name, [*layers, {"env": current_name}]
        with prefix_errors(self.file):
            for layer in layers:
                config = self._apply_layer(config, layer, env, overrides)
        if _has_file_input(config) and not overrides.keys() & {"input", "input_", "offline_data.input"}:
            paths = _resolve_input_paths(self.file, config.input_)
            # The Policy stack accepts a directory only as a string.
            accepts_list = isinstance(config.input_, list) or ConfigView(config).is_offline
            config = config.copy(copy_frozen=False)
            config.input_ = paths if accepts_list else paths[0]  # type: ignore[assignment]
        config, fixed_settings = apply_overrides(config, overrides)
        if config.env is None and not (ConfigView(config).is_policy_stack and config.observation_space):
            raise ConfigError(
                f"{self.file} names no environment. Add a line such as `env: Pendulum-v1`, or --set env=..."
            )
        require_env(config, "Set env to a Gymnasium id, or to your own class as package.module:Name.")
        _reject_unusable_class_path(config)
        if ConfigView(config).is_offline and config.observation_space is None:
            instance = Algorithm._get_env_id_and_creator(config.env, config)[1](config.env_config)
            config.environment(observation_space=instance.observation_space, action_space=instance.action_space)
            instance.close()
        validate_config(config)
        return config, fixed_settings

    def _apply_layer(
        self, config: AlgorithmConfig, layer: dict[str, Any], env: object, overrides: dict[str, Any]
    ) -> AlgorithmConfig:
        if not self.accepts_old_settings:
            return apply_overrides(config, layer)[0]
        layer, is_replaced = stack_selection.translate_framework(layer, self.allows_torch)
        if is_replaced and "framework" not in overrides:
            self.add_note("Using torch, because RLlib cannot use TensorFlow here. For that, install the extra [tf].")
        # RLlib marks this setting as removed, but its Policy stack still reads it.
        simple_optimizer = layer.pop("simple_optimizer", None) if ConfigView(config).is_policy_stack else None
        translated = translate_settings(config, layer, env)
        if translated.dropped_keys:
            self.add_note(f"Dropped settings that no longer have any effect: {', '.join(translated.dropped_keys)}.")
        for note in translated.notes:
            self.add_note(note)
        config = apply_overrides(config, translated.settings)[0]
        if simple_optimizer is not None:
            config.simple_optimizer = simple_optimizer
        return config


def build_experiment(
    algorithm_class: type[FullStateAlgorithm],
    builder: ConfigBuilder,
    layers: list[dict[str, Any]],
    overrides: dict[str, Any],
    options: RunOptions,
) -> Experiment:
    """Apply each of `layers` in order and then `overrides`. Any value in them may be a `grid_search`."""
    settings = {"layers": layers, "overrides": overrides}
    with prefix_errors(builder.file):
        axes = search_space.find_grid_axes(settings)

    def build_point(point: search_space.Point) -> tuple[AlgorithmConfig, set[str]]:
        return builder.build_config(**search_space.replace_values(settings, point))

    config, fixed_settings = build_point({path: values[0] for path, values in axes.items()})
    param_space = search_space.build_param_space(axes, lambda point: build_point(point)[0]) if axes else None
    constants = {key: value for key, value in overrides.items() if not search_space.find_grid_axes({key: value})}
    notes = [*builder.notes, *options.notes]
    return Experiment(algorithm_class, config, constants, fixed_settings, options, notes, param_space)


@contextlib.contextmanager
def prefix_errors(file: Path) -> Iterator[None]:
    """Start the message of a `ConfigError` with `file`."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from error


def _reject_unusable_class_path(config: AlgorithmConfig) -> None:
    """The Learner stack's runners pass `package.module.Class` to Gymnasium, as an id."""
    env, view = config.env, ConfigView(config)
    if view.is_policy_stack or view.is_offline or config.env_runner_cls or not isinstance(env, str):
        return
    if ":" not in env and "." in env and compat.find_symbol(env):
        raise ConfigError(f"On the Learner stack, write the environment as {':'.join(env.rsplit('.', 1))}.")


def _has_file_input(config: AlgorithmConfig) -> bool:
    if ConfigView(config).is_policy_stack:
        # Any other string is the name of an input type or class.
        is_path = isinstance(config.input_, str) and ("/" in config.input_ or config.input_.endswith((".json", ".zip")))
        return is_path or isinstance(config.input_, list)
    return bool(ConfigView(config).is_offline)


def _resolve_input_paths(config_file: Path, inputs: str | list[str]) -> list[str]:
    """Resolve `inputs` relative to the directory of `config_file`, because Ray's workers need absolute paths."""
    paths = []
    for path in inputs if isinstance(inputs, list) else [inputs]:
        if "://" in str(path):
            paths.append(path)
            continue
        absolute_path = str((config_file.parent / os.path.expanduser(path)).resolve())
        if not (os.path.exists(absolute_path) or glob.glob(absolute_path)):
            raise ConfigError(
                f"The input {absolute_path} does not exist. Relative paths start at the config file. Correct it there, "
                "or pass --set input=PATH."
            )
        paths.append(absolute_path)
    return paths

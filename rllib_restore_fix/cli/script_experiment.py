"""Builds the experiment of a Python file. Import it after `require_supported_ray`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, cast

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune.search.sample import Domain

from rllib_restore_fix.algorithms import FullStateAlgorithm, restorable
from rllib_restore_fix.cli.experiment import ConfigBuilder, Experiment, build_experiment, prefix_errors
from rllib_restore_fix.cli.experiment_file import parse_run_options
from rllib_restore_fix.cli.output import register_secrets
from rllib_restore_fix.cli.user_code import run_config_script
from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.config import search_space
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.manager.stop_conditions import ITERATION, MEAN_RETURN, STEPS
from rllib_restore_fix.serialization.nested import KeyPath, iter_leaves

# The options that RLlib's example scripts pass to their runner, and not to their config.
_EXAMPLE_STOP_OPTIONS = {"stop_iters": ITERATION, "stop_timesteps": STEPS, "stop_reward": MEAN_RETURN}
_EXAMPLE_SETTINGS = ("num_env_runners", "num_envs_per_env_runner", "num_learners", "num_gpus_per_learner")


def build_script_experiment(file: Path, overrides: dict[str, Any]) -> Experiment:
    """Build the experiment that the globals `config` and `stop` of the Python file `file` describe."""
    namespace = run_config_script(file)
    config, stop = namespace.get("config"), namespace.get("stop")
    if not isinstance(config, AlgorithmConfig) or config.algo_class is None:
        actual = "does not" if config is None else f"it is a {type(config).__name__}"
        raise ConfigError(f"{file} must define a global such as `config = PPOConfig()`, but {actual}.")
    register_secrets(vars(config))
    algorithm_class = cast("type[FullStateAlgorithm]", restorable(config.algo_class))
    config, arguments = config.copy(copy_frozen=False), _get_example_arguments(namespace)
    if stop is None:
        stop = {metric: arguments[key] for key, metric in _EXAMPLE_STOP_OPTIONS.items() if key in arguments}
    with prefix_errors(file):
        options = parse_run_options({"stop": stop})
        searched, first_values = _find_searched_values(config)
    vars(config).update(search_space.replace_values(vars(config), first_values))
    builder, example_settings = ConfigBuilder(file, config), _select_example_settings(arguments, config)
    if example_settings:
        builder.add_note(f"Using the defaults of the script's options {', '.join(example_settings)}.")
    experiment = build_experiment(algorithm_class, builder, [example_settings], overrides, options)
    overridden = {name.strip("_") for name in experiment.fixed_settings}
    if searched := {path: value for path, value in searched.items() if str(path[0]).strip("_") not in overridden}:
        if experiment.param_space:
            raise ConfigError(f"{file} has a search space, so --set cannot add a grid_search. Add it to the file.")
        searching_config = experiment.config.copy(copy_frozen=False)
        vars(searching_config).update(search_space.replace_values(vars(searching_config), searched))
        experiment.param_space = searching_config.to_dict()
    return experiment


def _get_example_arguments(namespace: dict[str, Any]) -> dict[str, Any]:
    """Return the options that have a value, if the script has the argument parser of RLlib's examples."""
    arguments = namespace.get("args")
    if not (isinstance(arguments, argparse.Namespace) and "stop_timesteps" in arguments):
        return {}
    return {key: value for key, value in vars(arguments).items() if value is not None}


def _select_example_settings(arguments: dict[str, Any], config: AlgorithmConfig) -> dict[str, Any]:
    names = [name for name in _EXAMPLE_SETTINGS if "learner" not in name or not ConfigView(config).is_policy_stack]
    return {name: arguments[name] for name in (*names, *([] if config.env else ["env"])) if name in arguments}


def _find_searched_values(config: AlgorithmConfig) -> tuple[dict[KeyPath, object], dict[KeyPath, object]]:
    """Return each grid and distribution in `config`, and one value of each."""
    axes = search_space.find_grid_axes(vars(config))
    leaves = iter_leaves(vars(config), lambda value: value.items() if isinstance(value, dict) else None)
    distributions = {path: value for path, value in leaves if isinstance(value, Domain)}
    grids = {path: {search_space.GRID_KEY: values} for path, values in axes.items()}
    first_values = {path: values[0] for path, values in axes.items()}
    return {**grids, **distributions}, first_values | {path: value.sample() for path, value in distributions.items()}

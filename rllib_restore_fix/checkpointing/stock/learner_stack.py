"""Reads a stock checkpoint of the Learner stack."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_restore_fix import compat
from rllib_restore_fix.checkpointing.snapshot import Snapshot, StoredConfig
from rllib_restore_fix.checkpointing.stock.files import load_state, unpickle_file
from rllib_restore_fix.compat.config_state import build_config_from_state, get_config_state
from rllib_restore_fix.config.fingerprint import fingerprint_settings
from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.serialization.bundle import Bundle
from rllib_restore_fix.serialization.columns import UnavailableValue
from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.state.codec.portable_class import unwrap_class
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.state.common import torch_optimizer
from rllib_restore_fix.state.common.modules import MUTABLE_SETTING_KEYS, capture_policy_mapping
from rllib_restore_fix.state.core.workers import DRIVER, LOCAL_RUNNER, PRIMARY_LEARNER, RUNNER_ROLES, WorkerId
from rllib_restore_fix.storage.rllib_paths import CONSTRUCTOR_FILE, LEARNER_DIRECTORY, MODULES_DIRECTORY

_LIFETIME_STEPS_KEY = "num_env_steps_sampled_lifetime"


def read_stock_config(directory: Path) -> StoredConfig:
    """Read the class, config and constructor arguments of the checkpoint in `directory`."""
    stored = unpickle_file(directory / CONSTRUCTOR_FILE, pickling.loads_with_placeholders)
    (config, *arguments), keywords = stored["ctor_args_and_kwargs"]
    cls = stored["class"] if isinstance(stored["class"], UnavailableValue) else unwrap_class(stored["class"])
    state = get_config_state(config) if isinstance(config, AlgorithmConfig) else config
    return StoredConfig(cls, state, arguments=tuple(arguments), keywords=keywords)


def read_stock_snapshot(directory: Path, current_config: AlgorithmConfig) -> Snapshot:
    """Read the checkpoint in `directory` into the parts that a full-state save would have written."""
    algorithm_state = load_state(directory, "algorithm_state")
    learner_state = load_state(directory / LEARNER_DIRECTORY)
    metrics = _build_metrics(algorithm_state.pop("metrics_logger", None), current_config)
    stats, env_steps = metrics.stats, compat.get_lifetime_steps(metrics)
    weights_attributes = {"_weights_seq_no": learner_state.pop("weights_seq_no", 0)}
    weights = {
        module_directory.name: {"state": load_state(module_directory, "module_state")}
        for module_directory in _list_subdirectories(directory / MODULES_DIRECTORY)
    }
    optimizers = {
        name: torch_optimizer.convert_stock_state(entry["state"] if "module_id" in entry else entry)
        for name, entry in learner_state.pop("optimizer").items()
    }
    learner_state.pop("should_module_be_updated", None)
    worker_states: dict[WorkerId, dict[str, Any]] = {
        DRIVER: {"metrics": stats, "counters": {"state": algorithm_state, "attributes": {}}},
        PRIMARY_LEARNER: {
            "weights": weights,
            "optimizers": optimizers,
            "metrics": _build_metrics(learner_state.pop("metrics_logger", None), current_config).stats,
            "counters": {"state": learner_state, "attributes": weights_attributes},
        },
    }
    for role in RUNNER_ROLES:
        # Without a local runner, the connectors are saved in the algorithm's own directory.
        has_runner = (directory / role).is_dir()
        runner_directory = directory / role if has_runner else directory
        runner_state = (load_state(runner_directory) if has_runner else {}) | {_LIFETIME_STEPS_KEY: env_steps}
        worker_states[WorkerId(role, 0)] = {
            "counters": {"state": runner_state, "attributes": weights_attributes},
            "metrics": None,
            "connectors": _read_connector_states(runner_directory),
        }
    worker_states[DRIVER]["connectors"] = worker_states[LOCAL_RUNNER]["connectors"]

    saved_config = _try_read_config(directory)
    settings = fingerprint_settings(saved_config) if saved_config else {}
    built_modules = list(weights)
    if compat.is_multi_agent(current_config):
        configured_modules = cast("Collection[str]", current_config.policies)
        built_modules = [module_id for module_id in weights if module_id in configured_modules]
        has_added_modules = len(built_modules) < len(weights)
        for states in worker_states.values():
            states["modules"] = _make_modules_state(saved_config or current_config, list(weights), has_added_modules)
        if has_added_modules:
            # Self-play modified these settings in the stored config, so a difference is not a change by the user.
            settings = {key: value for key, value in settings.items() if key not in MUTABLE_SETTING_KEYS}
    return Snapshot(
        iteration=algorithm_state.get("training_iteration", 0),
        env_steps=env_steps,
        worker_states={
            worker_id: Bundle.encode(states, CODEC).to_bytes() for worker_id, states in worker_states.items()
        },
        envs_per_runner={},
        settings=settings,
        built_settings=settings,
        built_modules=built_modules,
        lost={"counters": "a stock checkpoint contains neither the total time nor the step of the last target update"},
        is_stock=True,
    )


def _list_subdirectories(parent: Path) -> list[Path]:
    return sorted(child for child in parent.glob("*") if child.is_dir())


def _build_metrics(logger_state: dict[str, Any] | None, config: AlgorithmConfig) -> MetricsLogger:
    metrics = MetricsLogger(**compat.get_metrics_logger_options(config, root=False))
    metrics.set_state(logger_state or {"stats": {}})
    return metrics


def _read_connector_states(worker_directory: Path) -> dict[str, Any]:
    return {
        f"{pipeline}/{connector_directory.name}": state
        for pipeline in ("env_to_module", "module_to_env")
        for connector_directory in _list_subdirectories(worker_directory / f"{pipeline}_connector")
        if (state := load_state(connector_directory))
    }


def _try_read_config(directory: Path) -> AlgorithmConfig | None:
    # A restore into a built algorithm needs the stored config only to report the changes.
    try:
        return build_config_from_state(read_stock_config(directory).state)
    except (RestoreError, TypeError):
        return None


def _make_modules_state(config: AlgorithmConfig, module_ids: list[str], with_policy_mapping: bool) -> dict[str, Any]:
    specs = getattr(config._rl_module_spec, "rl_module_specs", None)
    specs = specs if isinstance(specs, dict) else {}
    missing_spec = UnavailableValue("the checkpoint has no spec for it")
    return {
        "names": module_ids,
        "spec": config._rl_module_spec,
        "specs": {module_id: specs.get(module_id, missing_spec) for module_id in module_ids},
        "overrides": config.algorithm_config_overrides_per_module,
        "routing": capture_policy_mapping(config) if with_policy_mapping else {},
    }

"""Migrates a recorded config's settings to a config of the installed Ray."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rllib_restore_fix import compat
from rllib_restore_fix.config.aliases import SCHEDULE_SETTINGS, resolve_attribute_path
from rllib_restore_fix.config.fingerprint import compute_fingerprint, is_deprecated_value
from rllib_restore_fix.config.overrides import apply_overrides, is_code_setting
from rllib_restore_fix.config.secrets import redact_setting
from rllib_restore_fix.console import log_safely
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.report import Change, RestoreReport

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

# RLlib's bookkeeping attributes, and the settings that are derived from other parts of the record.
_EXCLUDED_SETTINGS = {
    *compat.STACK_SWITCHES, "class",
    "algo_class", "policies", "worker_index", "simple_optimizer", "_is_atari", "_is_frozen", "__policy_id",
    "_per_module_overrides", "_prior_exploration_config", "_AlgorithmConfig__prior_exploration_config",
    "_model_config", "_model_config_dict", "inference_only", "observation_space", "action_space", "sample_collector",
    "in_evaluation", "enable_connectors", "_disable_execution_plan_api", "torch_compile_learner_what_to_compile",
}  # fmt: skip
_RENAMED_SETTINGS = {"Q_model": "q_model_config", "policy_model": "policy_model_config"}
# The Learner stack expresses these with other settings.
_POLICY_NETWORK_SETTINGS = (
    "model", "q_model_config", "policy_model_config", "observation_filter", "exploration_config", "hiddens",
)  # fmt: skip
# These dicts are not merged with the defaults, because the absence of an entry is significant.
_UNMERGED_SETTINGS = {"exploration_config", "q_model_config", "policy_model_config"}
# On a move to the Learner stack, these take precedence over the saved value of the setting that they map to.
_SUPERSEDING_SETTINGS = (*SCHEDULE_SETTINGS.values(), "num_gpus")


def is_excluded_setting(key: str) -> bool:
    """Return whether the dotted `key` is neither migrated as a setting nor reported as dropped."""
    return key.partition(".")[0] in _EXCLUDED_SETTINGS


def migrate_settings(
    config: AlgorithmConfig, saved: dict[str, Any], changes_stack: bool
) -> tuple[AlgorithmConfig, dict[str, str]]:
    """Apply each saved setting that `config` accepts.

    Args:
        config: A default config of the installed Ray. It may be modified.
        saved: The recorded settings, by the names that their Ray version used.
        changes_stack: Whether the settings move from the Policy stack to the Learner stack.

    Returns:
        The new config, and the redacted value of each dropped setting as text, by dotted key.
    """
    saved = _normalize_settings(saved)
    if compat.get_stack_name(config) != compat.POLICY_STACK:
        saved = {key: value for key, value in saved.items() if key not in _POLICY_NETWORK_SETTINGS}
    for key in saved.keys() & vars(config).keys() & _UNMERGED_SETTINGS:
        if isinstance(saved[key], dict) and saved[key]:
            setattr(config, key, saved.pop(key))
    if changes_stack:
        buffer_config = saved.get("replay_buffer_config") or {}
        saved["replay_buffer_config"] = {key: buffer_config[key] for key in buffer_config.keys() & {"capacity"}}
        if not config.lr:
            saved["lr"] = None
    accepted: dict[tuple[str, ...], tuple[str, object]] = {}
    dropped: dict[str, str] = {}
    for key, value in _iter_individual_settings(config, saved):
        try:
            path = tuple(resolve_attribute_path(config, key))
            is_alias = path[0].strip("_") != key.partition(".")[0].strip("_")
            is_superseded = path[0] in saved and not (changes_stack and key in _SUPERSEDING_SETTINGS)
            # Newer Ray versions keep a setting's old name too, with a value that is never read.
            if is_alias and (value is None or is_superseded):
                continue
            if is_code_setting(path[0]) and value is not None:
                # A msgpack checkpoint stores an import path here. Importing it would run code that the file chooses.
                if not str(value).startswith("ray."):
                    dropped[key] = _format_dropped_value(key, value)
                continue
            if len(path) > 1 or compute_fingerprint(value) != compute_fingerprint(getattr(config, path[0])):
                apply_overrides(config, {key: value})  # Raises if the config rejects the value.
            accepted[path] = key, value
        except ConfigError:
            if fingerprint := compute_fingerprint(value):
                dropped[key] = _format_dropped_value(key, fingerprint)
    return apply_overrides(config, dict(accepted.values()))[0], dropped


def record_dropped_settings(report: RestoreReport, dropped: Mapping[str, str]) -> None:
    """Add to `report`, and log, the settings that the installed Ray does not accept, with their redacted values."""
    changes = [
        Change(key.lstrip("_"), value, None, "the installed Ray does not accept it") for key, value in dropped.items()
    ]
    report.changes += changes
    if changes:
        log_safely(logging.WARNING, f"Dropped settings: {', '.join(f'{each.key}={each.old}' for each in changes)}.")


def _format_dropped_value(key: str, value: object) -> str:
    return repr(redact_setting(value, key.split(".")))


def _normalize_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """Return `saved` with old keys renamed or moved to the top level, and without excluded or deprecated settings."""
    saved = {_RENAMED_SETTINGS.get(key, key): value for key, value in saved.items() if isinstance(key, str)}
    saved |= saved.pop("multiagent", None) or {}
    if isinstance(mode := saved.get("gym_env_vectorize_mode"), str):
        saved["gym_env_vectorize_mode"] = compat.format_vectorize_mode(mode)
    buffer_config = dict(saved.get("replay_buffer_config") or {})
    if buffer_config.get("learning_starts", -1) >= 0:
        saved["learning_starts"] = buffer_config.pop("learning_starts")
        saved["replay_buffer_config"] = buffer_config
    return {
        key: value for key, value in saved.items() if not (is_excluded_setting(key) or is_deprecated_value(key, value))
    }


def _iter_individual_settings(config: AlgorithmConfig, saved: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Yield the saved settings, with some dicts split into dotted keys so that one rejected key drops only itself."""
    for key, value in sorted(saved.items(), key=lambda item: item[0] in _SUPERSEDING_SETTINGS):
        if key in ("model", "replay_buffer_config", "optimization") and isinstance(value, dict):
            default = getattr(config, key, None) or {}
            for name, item in value.items():
                is_default = name in default and compute_fingerprint(item) == compute_fingerprint(default[name])
                if not (is_deprecated_value(name, item) or (is_default and key != "optimization")):
                    yield f"{key}.{name}", item
        else:
            yield key, value

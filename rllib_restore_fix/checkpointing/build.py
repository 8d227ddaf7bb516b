"""Determines the class and config that `from_checkpoint` builds: the stored ones, with overrides and scaling."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_restore_fix.checkpointing.config_changes import OVERRIDDEN
from rllib_restore_fix.checkpointing.open import OpenCheckpoint
from rllib_restore_fix.checkpointing.snapshot import StoredConfig
from rllib_restore_fix.compat.config_state import build_config_from_state
from rllib_restore_fix.config.environment import require_env
from rllib_restore_fix.config.fingerprint import compute_fingerprint, fingerprint_settings, get_public_name
from rllib_restore_fix.config.overrides import Overrides, apply_overrides, validate_config
from rllib_restore_fix.errors import ConfigError, RestoreError
from rllib_restore_fix.resources.cluster import scale_to_cluster
from rllib_restore_fix.serialization.columns import UnavailableValue
from rllib_restore_fix.serialization.nested import Children, get_container_items, iter_leaves
from rllib_restore_fix.state.codec.portable_class import unwrap_class
from rllib_restore_fix.state.core.stack import require_same_stack

# The keywords of RLlib's `from_checkpoint` that override a setting, and that setting.
_SETTINGS_BY_KEYWORD = {
    "env": "env",
    "policy_mapping_fn": "policy_mapping_fn",
    "policies_to_train": "policies_to_train",
    "policy_ids": "policies",
}
# A dict with these keys is taken for the result of `AlgorithmConfig.to_dict`.
_COMPLETE_CONFIG_KEYS = {"_fake_gpus", "model"}


@dataclass
class BuildPlan:
    """The validated arguments with which to construct the algorithm."""

    algorithm_class: type[Algorithm]
    config: AlgorithmConfig
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    requested: dict[str, Any]
    """The values that `config` had before it was scaled down to this cluster."""
    change_reasons: dict[str, str]
    """Why each setting differs from the checkpoint's."""


def prepare_build(
    checkpoint: OpenCheckpoint,
    stored: StoredConfig,
    requested_class: type[Algorithm] | None,
    overrides: Overrides,
    fit: bool,
    keywords: Mapping[str, Any],
) -> BuildPlan:
    """Return the plan to build the algorithm of `checkpoint`.

    Args:
        checkpoint: The checkpoint to be restored.
        stored: Its class and config, for the installed Ray.
        requested_class: The class on which `from_checkpoint` was called, or None to use the stored class.
        overrides: New settings.
        fit: Whether to scale the config down to this cluster.
        keywords: The other keyword arguments of `from_checkpoint`.

    Raises:
        ConfigError: The class or the resulting config is invalid, or needs more resources than the cluster has.
        RestoreError: The stored class or a stored setting cannot be loaded.
    """
    keywords = dict(keywords)
    algorithm_class = _choose_class(stored, requested_class, checkpoint.path)
    config, fixed_settings = _build_base_config(stored, algorithm_class, keywords.pop("config", None))
    keyword_settings = {setting: keywords.pop(keyword, None) for keyword, setting in _SETTINGS_BY_KEYWORD.items()}
    keyword_overrides = {setting: value for setting, value in keyword_settings.items() if value is not None}
    for layer in (keyword_overrides, overrides):
        config, overridden_settings = apply_overrides(config, layer)
        fixed_settings |= overridden_settings
    require_same_stack(checkpoint.path, checkpoint.stack, config)
    _require_available_settings(config, checkpoint.path)
    validate_config(config)
    require_env(config, 'Register or install it, or pass overrides={"env": ...}.')
    reasons = {get_public_name(key): "back to the original request" for key in stored.requested}
    reasons |= dict.fromkeys(fixed_settings, OVERRIDDEN)
    requested, scaling_reasons = scale_to_cluster(config, fit, fixed_settings)
    return BuildPlan(
        algorithm_class=algorithm_class,
        config=config,
        arguments=stored.arguments,
        keywords=stored.keywords | keywords,
        requested=requested,
        change_reasons=reasons | scaling_reasons,
    )


def _choose_class(stored: StoredConfig, requested_class: type[Algorithm] | None, path: str) -> type[Algorithm]:
    saved_class = stored.algorithm_class
    if isinstance(saved_class, UnavailableValue):
        if requested_class is None:
            raise RestoreError(f"{path}: {saved_class.reason}. Make it importable, or call YourClass.from_checkpoint.")
        return requested_class
    if requested_class is None or issubclass(saved_class, unwrap_class(requested_class)):
        return saved_class
    if _get_rllib_base(saved_class) is not _get_rllib_base(requested_class):
        raise ConfigError(
            f"{path} contains a {saved_class.__name__}, which {requested_class.__name__} cannot continue. "
            "Use rllib_restore_fix.from_checkpoint, which takes the class from the checkpoint."
        )
    return requested_class


def _get_rllib_base(cls: type) -> type:
    return next(base for base in cls.__mro__ if base.__module__.startswith("ray.rllib."))


def _build_base_config(
    stored: StoredConfig, algorithm_class: type[Algorithm], provided: AlgorithmConfig | Mapping[str, Any] | None
) -> tuple[AlgorithmConfig, set[str]]:
    """Build the stored config as it was before any scaling, and apply RLlib's keyword `config=provided` to it.

    Returns:
        The config, and the names of the settings that `provided` changed.
    """
    state = stored.state | stored.requested
    if isinstance(state["class"], UnavailableValue):
        state["class"] = type(algorithm_class.get_default_config())
    config = build_config_from_state(state)
    if isinstance(provided, Mapping) and "class" in provided:
        provided = build_config_from_state(provided)
    if isinstance(provided, AlgorithmConfig):
        saved_settings = fingerprint_settings(config)
        changed = {key for key, value in fingerprint_settings(provided).items() if saved_settings.get(key) != value}
        return provided, changed - {"seed"}
    if not provided:
        return apply_overrides(config, provided)
    # A complete dict also repeats settings that only the other API stack reads, so unchanged values are dropped.
    is_complete = isinstance(provided, Mapping) and provided.keys() >= _COMPLETE_CONFIG_KEYS
    saved_values = config.to_dict() if is_complete else {}
    changed_values = {
        key: value
        for key, value in provided.items()
        if key not in saved_values or compute_fingerprint(value) != compute_fingerprint(saved_values[key])
    }
    return apply_overrides(config, changed_values)


def _require_available_settings(config: AlgorithmConfig, path: str) -> None:
    for attribute, value in vars(config).items():
        leaves = (leaf for _, leaf in iter_leaves(value, _get_setting_children))
        unavailable = next((leaf for leaf in leaves if isinstance(leaf, UnavailableValue)), None)
        if unavailable is not None:
            setting = attribute.lstrip("_")
            raise RestoreError(
                f"{path}: the setting {setting!r} cannot be loaded: {unavailable.reason}. "
                f"Make that importable again, or pass overrides={{{setting!r}: ...}}."
            )


def _get_setting_children(value: object) -> Children | None:
    # Settings such as RLModule specs are dataclasses.
    if dataclasses.is_dataclass(value) and not isinstance(value, type | UnavailableValue):
        return vars(value).items()
    return get_container_items(value)

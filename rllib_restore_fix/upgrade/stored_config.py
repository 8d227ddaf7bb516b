"""Translates the config of another Ray's checkpoint for `from_checkpoint`, with all code that can still be loaded."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rllib_restore_fix import compat
from rllib_restore_fix.checkpointing.snapshot import StoredConfig
from rllib_restore_fix.compat.config_state import get_config_state
from rllib_restore_fix.config.aliases import resolve_attribute_path
from rllib_restore_fix.config.overrides import is_code_setting
from rllib_restore_fix.errors import ConfigError, RestoreError
from rllib_restore_fix.formats import layouts
from rllib_restore_fix.serialization.columns import UnavailableValue
from rllib_restore_fix.serialization.nested import iter_leaves
from rllib_restore_fix.state.codec.portable_class import unwrap_class
from rllib_restore_fix.transfer.spaces import build_space
from rllib_restore_fix.upgrade.settings import is_excluded_setting
from rllib_restore_fix.upgrade.translation import SUCCESSORS, find_unportable_pipelines, translate_config

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    from rllib_restore_fix.checkpointing.open import OpenCheckpoint
    from rllib_restore_fix.formats.records import CheckpointRecord

_ALGORITHM_LAYOUTS = (layouts.LEARNER_ALGORITHM, layouts.POLICY_ALGORITHM, layouts.SINGLE_FILE)
# `translate_config` derives these from the weights. The stored values take precedence, if they can be loaded.
_DERIVED_SETTINGS = ("policies", "observation_space", "action_space")
_DERIVED_MODULE_SETTINGS = ("_model_config", "_rl_module_spec")
_PLAIN_TYPES = (type(None), bool, int, float, str, bytes, np.generic, np.ndarray)


def read_installed_config(checkpoint: OpenCheckpoint, requested_class: type[Algorithm] | None) -> StoredConfig:
    """Return the class and config of `checkpoint` for the installed Ray, translated if another Ray wrote them.

    A setting whose code cannot be loaded is an `UnavailableValue`, which an override can replace.

    Args:
        checkpoint: The checkpoint to read.
        requested_class: The class on which `from_checkpoint` was called. It replaces one that cannot be loaded.

    Raises:
        ConfigError: The installed Ray lacks the algorithm or its API stack.
        RestoreError: The checkpoint is an export, or its class cannot be loaded and `requested_class` is None.
    """
    if not (checkpoint.origin.has_other_ray or checkpoint.record):
        return checkpoint.read_config()
    record = checkpoint.stored.record
    if record.layout not in _ALGORITHM_LAYOUTS or not record.config:
        return checkpoint.read_config()  # Raises an error that names the alternatives.
    stored = checkpoint.read_foreign_config() or StoredConfig(UnavailableValue(""), _import_named_code(record))
    state = stored.state | stored.requested
    if checkpoint.info:
        # RLlib's files have the modules that training added, and the settings after scaling to a cluster.
        policies = {name: policy for name, policy in record.policies.items() if name in state["policies"]}
        record = dataclasses.replace(record, config=_select_plain_data(state), policies=policies or record.policies)
    overrides = {"algorithm": _choose_algorithm_class(stored, requested_class, record)}
    overrides |= _select_connector_settings(record, state)
    translation = translate_config(record, overrides, checkpoint.stack, _get_custom_config_class(state))
    config, dropped = translation.config, translation.dropped
    _restore_derived_settings(config, state, record)
    for path, value in _iter_code_settings(state, ()):
        if _set_code_setting(config, path, value, record):
            dropped.pop(".".join(map(str, path)), None)
    return StoredConfig(
        translation.algorithm_class,
        get_config_state(config),
        arguments=stored.arguments,
        keywords=stored.keywords,
        dropped=dropped,
    )


def _choose_algorithm_class(
    stored: StoredConfig, requested_class: type[Algorithm] | None, record: CheckpointRecord
) -> type[Algorithm] | None:
    """Return the class to translate for, or None for the RLlib algorithm that `record` names."""
    if not isinstance(stored.algorithm_class, UnavailableValue):
        return stored.algorithm_class
    reason = stored.algorithm_class.reason
    # For an algorithm that Ray has removed, `translate_config` raises an error that names its successor.
    if requested_class is None and reason and record.algorithm not in SUCCESSORS:
        raise RestoreError(f"{record.path}: {reason}. Make it importable, or call YourClass.from_checkpoint.")
    return requested_class and unwrap_class(requested_class)


def _get_custom_config_class(state: Mapping[str, Any]) -> type[AlgorithmConfig] | None:
    cls = state.get("class")
    return cls if isinstance(cls, type) and not cls.__module__.startswith("ray.") else None


def _import_named_code(record: CheckpointRecord) -> dict[str, Any]:
    """Return the classes and functions that `record` names, for a checkpoint whose config cannot be unpickled."""
    state = {}
    for key, name in record.code.items():
        setting = key.removeprefix("multiagent.")
        attribute = compat.get_config_attribute(setting)
        is_importable = (attribute == "env" or is_code_setting(attribute)) and attribute != "_rl_module_spec"
        value = compat.find_symbol(name) if is_importable and name.replace(".", "_").isidentifier() else None
        if "." not in setting and (attribute == "env" or not name.startswith("ray.")):
            state[attribute] = value or UnavailableValue(f"{name} cannot be imported")
    return state


def _select_connector_settings(record: CheckpointRecord, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored connector factories, except unloadable ones whose connectors can be rebuilt without them."""
    settings, unportable_pipelines = {}, find_unportable_pipelines(record)
    for pipeline in record.connectors.keys() & set(layouts.PIPELINES):
        factory = state.get(f"_{pipeline}_connector", UnavailableValue("it is not stored"))
        if not _find_unavailable(factory) or pipeline in unportable_pipelines:
            settings[f"{pipeline}_connector"] = factory
    return settings


def _restore_derived_settings(config: AlgorithmConfig, state: Mapping[str, Any], record: CheckpointRecord) -> None:
    names = list(_DERIVED_SETTINGS)
    if state.keys() & vars(config).keys() >= set(_DERIVED_MODULE_SETTINGS):
        names.append("_model_config")
        # A spec from `translate_config` may select the catalog of a network that is no longer RLlib's default.
        if state["_rl_module_spec"] is not None or not _has_replaced_catalog(config):
            names.append("_rl_module_spec")
    vars(config).update({name: state[name] for name in names if name in state and not _find_unavailable(state[name])})
    if config.env is None and config.observation_space is None and "env" not in record.code:
        policy = next(iter(record.policies.values()))
        config["observation_space"] = build_space(policy.observation_space)
        config["action_space"] = build_space(policy.action_space)


def _has_replaced_catalog(config: AlgorithmConfig) -> bool:
    spec = config._rl_module_spec
    specs = getattr(spec, "rl_module_specs", {"": spec}).values()
    catalog_classes = filter(None, (getattr(each, "catalog_class", None) for each in specs))
    return any(not cls.__module__.startswith("ray.") for cls in catalog_classes)


def _iter_code_settings(values: Mapping[Any, Any], path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], object]]:
    for key, value in values.items():
        if not path and is_excluded_setting(key):
            continue
        if isinstance(value, dict):
            yield from _iter_code_settings(value, (*path, key))
        elif not _is_plain_data(value):
            yield (*path, key), value


def _set_code_setting(config: AlgorithmConfig, path: tuple[Any, ...], value: object, record: CheckpointRecord) -> bool:
    """Set the entry at `path` to `value`, unless the translated config needs none. Return whether it is handled."""
    try:
        attribute, *keys = resolve_attribute_path(config, path[0])
    except ConfigError:
        return False
    if _find_unavailable(value):
        saved_name = record.code.get(".".join(map(str, path)), "")
        is_rllib_default = saved_name.startswith("ray.rllib.") and attribute != "env"
        is_unused = attribute == "policy_mapping_fn" and not compat.is_multi_agent(config)
        if is_rllib_default or is_unused or attribute.strip("_").removesuffix("_connector") in record.connectors:
            return True
    elif attribute == "_rl_module_spec":
        return True
    parent, key = vars(config), attribute
    for next_key in (*keys, *path[1:]):
        parent[key] = dict(parent.get(key) or {})
        parent, key = parent[key], next_key
    parent[key] = value
    return True


def _select_plain_data(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        key: _select_plain_data(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if isinstance(value, dict) or _is_plain_data(value)
    }


def _is_plain_data(value: object) -> bool:
    return all(
        all(map(_is_plain_data, leaf)) if isinstance(leaf, set | frozenset) else isinstance(leaf, _PLAIN_TYPES)
        for _, leaf in iter_leaves(value)
    )


def _find_unavailable(value: object) -> UnavailableValue | None:
    return next((leaf for _, leaf in iter_leaves(value) if isinstance(leaf, UnavailableValue)), None)

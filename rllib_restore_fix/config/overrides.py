"""Applies overrides to a config strictly: each setting either takes effect or raises an error."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import pkgutil
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils import replay_buffers

from rllib_restore_fix import compat
from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.config.aliases import (
    POLICY_STACK_ONLY_SETTINGS,
    SCHEDULE_SETTINGS,
    SECTION_NAMES,
    get_aliases,
    resolve_attribute_path,
)
from rllib_restore_fix.config.fingerprint import compute_fingerprint, get_public_name
from rllib_restore_fix.config.override_function import ConfigT, call_override_function
from rllib_restore_fix.config.secrets import redact_config_values, redact_setting
from rllib_restore_fix.config.tensorflow import require_usable_tensorflow
from rllib_restore_fix.console import suppress_log_warnings
from rllib_restore_fix.constants import ALGORITHM_NAMES
from rllib_restore_fix.errors import ConfigError, describe_error, format_suggestion
from rllib_restore_fix.redaction import redact_text

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec

# The function's parameter is `Any` so that a user can annotate it with a subclass, such as `PPOConfig`.
Overrides = Mapping[str, Any] | Callable[[Any], AlgorithmConfig | None] | None
"""New values by nested or dotted key, or a function that modifies a config or returns a new one."""


_DefaultModelConfig = compat.find_symbol("ray.rllib.core.rl_module.default_model_config:DefaultModelConfig")
# Settings whose values are classes or functions. In YAML or on a command line, they have the form
# `package.module:name`.
_CODE_SETTINGS = (
    "callbacks_class", "policy_mapping_fn", "custom_evaluation_function", "env_runner_cls", "_learner_class",
    "_env_to_module_connector", "_module_to_env_connector", "_learner_connector", "_rl_module_spec",
)  # fmt: skip
_INTEGER_SETTINGS = (
    "num_env_runners", "num_envs_per_env_runner", "num_learners", "evaluation_num_env_runners", "num_epochs",
    "num_aggregator_actors_per_learner", "train_batch_size", "train_batch_size_per_learner", "minibatch_size",
    "rollout_fragment_length", "capacity", "seed",
)  # fmt: skip
_OPTIONAL_NUMERIC_SETTINGS = ("lr", "actor_lr", "critic_lr", "alpha_lr", "grad_clip", *_INTEGER_SETTINGS)
# Settings that take numbers, although their default may be none, and dicts whose entries do unless they are names.
_OTHER_NUMERIC_SETTINGS = re.compile(
    r"(num|min|max)_\w+|\w+_(schedule|interval|hiddens|size|coef|coeff|s|per_learner|per_file)|"
    r"clip_rewards|training_intensity|target_entropy|epsilon|n_step|hiddens|conv_filters"
)
_NUMERIC_DICTS = (
    "_model_config", "model", "q_model_config", "policy_model_config", "replay_buffer_config", "exploration_config",
)  # fmt: skip
_NUMBER = re.compile(r"\s*[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_LEARNER_STACK_ONLY_SETTINGS = (
    "num_learners", "learner_class", "rl_module_spec", "env_to_module_connector", "module_to_env_connector",
    "learner_connector",
)  # fmt: skip
# These dicts are replaced instead of merged, so that an override can remove an entry.
_UNMERGED_SETTINGS = ("policies", "custom_resources_per_env_runner", "custom_resources_per_learner")


def apply_overrides(config: ConfigT, overrides: Overrides) -> tuple[ConfigT, set[str]]:
    """Apply `overrides` to a copy of `config`.

    Returns:
        The new config, and the public names of the settings that `overrides` sets.

    Raises:
        ConfigError: A key is unknown or ignored by the config's API stack, a value has the wrong type, or two keys
            conflict.
    """
    original, config = config, compat.resolve_experimental_default(config).copy(copy_frozen=False)
    if callable(overrides):
        config, names, aliased_values = call_override_function(config, overrides)
        config, translated_names = apply_overrides(config, aliased_values)
        return config, names | translated_names
    if not isinstance(overrides, Mapping | None):
        # Only the type is shown, because secrets can be recognized only by their keys in a mapping.
        raise ConfigError(
            f"overrides must be a dict or a function of the config, but has type {type(overrides).__name__}."
        )
    items_by_path: dict[tuple[str, ...], tuple[str, object]] = {}
    for key, value in _translate_for_stack(config, _apply_stack_switches(config, overrides or {})):
        path = tuple(resolve_attribute_path(config, key))
        if path in items_by_path:
            previous_key, previous_value = items_by_path[path]
            if compute_fingerprint(previous_value) != compute_fingerprint(value):
                raise ConfigError(
                    f"{previous_key!r} and {key!r} are the same setting, with different values. Remove one."
                )
        items_by_path[path] = key, value
    for (attribute, *nested_keys), (_, value) in items_by_path.items():
        for nested_key in reversed(nested_keys):
            value = {nested_key: value}
        _set_attribute(config, attribute, value)
    attributes = {path[0] for path in items_by_path}
    per_learner_attribute = ConfigView(config).get_attribute_name("_train_batch_size_per_learner")
    if "train_batch_size" in attributes and per_learner_attribute in vars(config).keys() - attributes:
        # The size per learner would take precedence over the new total.
        setattr(config, per_learner_attribute, None)
        attributes.add(per_learner_attribute)
    _reject_ignored_settings(config, original, attributes)
    vars(config).get("_per_module_overrides", {}).clear()  # A cache of copies of the previous config.
    return config, set(map(get_public_name, attributes))


def validate_config(config: AlgorithmConfig) -> None:
    """Run RLlib's validation on a copy of `config`, and raise `ConfigError` if it fails."""
    require_usable_tensorflow(config)
    # The algorithm validates again when it is built, and logs the same warnings then.
    try:
        with suppress_log_warnings():
            compat.resolve_experimental_default(config).copy(copy_frozen=False).validate()
    except (ValueError, TypeError, AssertionError) as error:
        message = redact_config_values(str(error), config)
        # A traceback would print the secrets in the cause's message.
        cause = error if message == str(error) else None
        raise ConfigError(f"RLlib rejects this config: {message}") from cause


def import_setting_value(name: str, setting: str) -> Any:
    """Return the object that `name`, written as `package.module:name`, refers to.

    Raises:
        ConfigError: The import fails. The message starts with `setting`, the key that `name` is the value of.
    """
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        # A traceback would print the credentials in the cause's message.
        cause = error if redact_text(name) == name else None
        raise ConfigError(
            f"{setting}: cannot import {name!r} ({describe_error(error)}). Write it as package.module:name."
        ) from cause


def resolve_algorithm_class(name: object) -> type[Algorithm]:
    """Return the algorithm class for `name`: a class, an RLlib algorithm's name, or `package.module:Class`.

    Raises:
        ConfigError: `name` is none of these.
    """
    if isinstance(name, type):
        return name
    if isinstance(name, str) and (":" in name or "." in name):
        return import_setting_value(name, "algorithm")
    for supported_name in ALGORITHM_NAMES:
        if str(name).lower().removeprefix("restorable") == supported_name.lower():
            return compat.get_algorithm_class(supported_name)
    raise ConfigError(
        f"There is no algorithm {redact_setting(name, ())!r}.{format_suggestion(name, ALGORITHM_NAMES)} "
        f"Use one of {', '.join(ALGORITHM_NAMES)}, or a custom class as package.module:Class."
    )


def parse_numbers(value: object) -> Any:
    """Return `value` with each string that spells a number, also inside lists, converted to that number."""
    if type(value) is list:
        return list(map(parse_numbers, value))
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return float(value) if set(value) & set(".eE") else int(value)
    return value


def is_code_setting(attribute: str) -> bool:
    """Return whether the value of the config attribute `attribute` is a class or a function."""
    return attribute in _CODE_SETTINGS or attribute.startswith("callbacks_on_")


def _apply_stack_switches(config: AlgorithmConfig, overrides: Mapping[str, object]) -> list[tuple[str, object]]:
    """Switch `config` to the API stack that `overrides` selects, and return the other overrides.

    This happens first because the stack determines what the other keys mean.
    """
    items, switches = [], {}
    for key, value in flatten_sections(overrides, ()):
        if key.removeprefix("api_stack.") in compat.STACK_SWITCHES:
            switches[key] = _coerce_value(True, value, (key,))
        else:
            items.append((key, value))
    selections = set(switches.values())
    if len(selections) > 1:
        raise ConfigError(f"{' and '.join(switches)} select different API stacks. Set them to the same value.")
    if selections:
        compat.switch_stack(config, bool(selections.pop()))
    return items


def _translate_for_stack(config: AlgorithmConfig, items: list[tuple[str, object]]) -> list[tuple[str, object]]:
    """Return `items` with nested aliases as dotted keys, and schedules under the keys that the API stack reads."""
    items = [item for key, value in items for item in flatten_sections({key: value}, get_aliases(config))]
    if compat.get_stack_name(config) != compat.POLICY_STACK:
        # Old configs list the schedule settings even when they are unset.
        return [(key, value) for key, value in items if not (key.endswith("_schedule") and value is None)]
    items = [(SCHEDULE_SETTINGS.get(key, key) if isinstance(value, list) else key, value) for key, value in items]
    keys = dict(items).keys()
    # An existing schedule would take precedence over a new constant value.
    for key in keys & SCHEDULE_SETTINGS:
        if SCHEDULE_SETTINGS[key] in vars(config).keys() - keys:
            items.append((SCHEDULE_SETTINGS[key], None))
    return items


def flatten_sections(overrides: Mapping[str, object], aliases: Collection[str]) -> Iterator[tuple[str, object]]:
    """Yield the items of `overrides` without section names. A dict that contains a dotted alias is expanded."""
    for key, value in overrides.items():
        if key in SECTION_NAMES and isinstance(value, Mapping):
            yield from flatten_sections(value, aliases)
        elif isinstance(value, Mapping) and any(f"{key}.{name}" in aliases for name in value):
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        else:
            yield str(key), value


def _set_attribute(config: AlgorithmConfig, attribute: str, value: Any) -> None:
    current = getattr(config, attribute)
    if is_code_setting(attribute):
        value = _import_named_values(value, attribute.lstrip("_"))
    elif attribute == "policies" and not isinstance(value, Mapping):
        policy_ids = [value] if isinstance(value, str) else sorted(value) if isinstance(value, set) else value
        value = {policy_id: current[policy_id] if policy_id in current else PolicySpec() for policy_id in policy_ids}
    elif attribute == "n_step" and isinstance(value, list):
        value = tuple(parse_numbers(value))
    elif attribute == "evaluation_config" and isinstance(value, Mapping):
        value = _merge_evaluation_config(config, value)
    elif get_public_name(attribute) not in _UNMERGED_SETTINGS:
        if attribute == "exploration_config" and _has_other_type(current, value):
            current = {}  # The other entries are arguments of the previous type.
        if attribute == "_model_config":
            _update_spec_model_configs(config._rl_module_spec, _convert_model_config(value))
        value = _merge_value(_convert_model_config(current), _convert_model_config(value), (attribute,))
    setattr(config, attribute, value)


def _has_other_type(current: Mapping[str, object] | None, value: object) -> bool:
    return isinstance(value, Mapping) and "type" in value and value["type"] != (current or {}).get("type")


def _update_spec_model_configs(spec: RLModuleSpec | MultiRLModuleSpec | None, model_config: object) -> None:
    """Merge `model_config` into each module spec that has one, because it takes precedence over the algorithm's."""
    children = getattr(spec, "rl_module_specs", None)
    module_specs: list[Any] = list(children.values()) if isinstance(children, dict) else [children or spec]
    for module_spec in module_specs:
        if getattr(module_spec, "model_config", None):
            current = _convert_model_config(module_spec.model_config)
            module_spec.model_config = _merge_value(current, model_config, ("model_config",))


def _import_named_values(value: object, setting: str) -> object:
    if isinstance(value, list):
        return [_import_named_values(item, setting) for item in value]
    return import_setting_value(value, setting) if isinstance(value, str) else value


def _merge_evaluation_config(
    config: AlgorithmConfig, overrides: Mapping[str, object]
) -> AlgorithmConfig | dict[str, object]:
    current: AlgorithmConfig | dict[str, object] | None = config.evaluation_config
    if isinstance(current, AlgorithmConfig):
        return apply_overrides(current, overrides)[0]
    evaluation_config = config.copy(copy_frozen=False).update_from_dict(dict(current or {}))
    evaluation_config, names = apply_overrides(evaluation_config, overrides)
    attributes = [attribute for attribute in vars(evaluation_config) if get_public_name(attribute) in names]
    return dict(current or {}) | {attribute: getattr(evaluation_config, attribute) for attribute in attributes}


def _convert_model_config(value: object) -> Any:
    """Return a `DefaultModelConfig` as a dict, and any other value unchanged."""
    return dataclasses.asdict(value) if type(value) is _DefaultModelConfig else value  # type: ignore[call-overload]


def _merge_value(current: object, value: object, key_path: tuple[Hashable, ...], check_types: bool = True) -> object:
    """Return `value`, merged recursively into `current` where both are mappings."""
    if isinstance(current, dict) and isinstance(value, Mapping):
        # An environment's options can have any type.
        check_types &= key_path[-1] != "env_config"
        return current | {
            key: _merge_value(current.get(key), item, (*key_path, key), check_types) for key, item in value.items()
        }
    return _coerce_value(current, value, key_path) if check_types else value


def _coerce_value(current: object, value: Any, key_path: tuple[Hashable, ...]) -> object:
    """Return `value` converted to the type of the setting at `key_path`, whose present value is `current`.

    Raises:
        ConfigError: `value` cannot be converted.
    """
    name = get_public_name(str(key_path[-1]))
    is_count = name.startswith("num_")

    def make_type_error(expected: str) -> ConfigError:
        return ConfigError(f"{name} must be {expected}, but is {redact_setting(value, key_path)!r}.")

    if value is None and not is_count:
        return value
    if isinstance(current, dict):
        raise make_type_error("a mapping")
    if isinstance(current, bool) and not isinstance(value, Real) and name != "clip_rewards":
        raise make_type_error("true or false")
    is_number = name in _OPTIONAL_NUMERIC_SETTINGS or (isinstance(current, Real) and not isinstance(current, bool))
    is_numeric_entry = len(key_path) == 2 and key_path[0] in _NUMERIC_DICTS
    is_text = isinstance(current, str) and current != "auto"
    is_rllib_number = len(key_path) == 1 and _OTHER_NUMERIC_SETTINGS.fullmatch(name.lstrip("_"))
    if is_number or ((is_numeric_entry or is_rllib_number) and not is_text):
        value = parse_numbers(value)
    if not is_number or (isinstance(value, str) and value == "auto"):
        return value
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = int(value) if value.isdecimal() else float(value)
    if name in _INTEGER_SETTINGS:
        if not isinstance(value, Real) or isinstance(value, bool) or value % 1 or value < 0:
            raise make_type_error("a non-negative integer")
        return int(float(value)) if isinstance(value, float) else value
    if isinstance(value, str | Mapping) or (is_count and (value is None or value < 0)):
        raise make_type_error("a number, 0 or more" if is_count else "a number")
    return int(value) if type(current) is int and isinstance(value, float) and value.is_integer() else value


def _reject_ignored_settings(config: AlgorithmConfig, original: AlgorithmConfig, attributes: set[str]) -> None:
    """Raise `ConfigError` if one of the overridden `attributes` has a value that RLlib accepts but never reads."""
    if compat.get_stack_name(config) == compat.POLICY_STACK:
        _reject_settings_ignored_by_policy_stack(config, original, attributes)
    else:
        for name in attributes & POLICY_STACK_ONLY_SETTINGS.keys():
            if getattr(config, name) != getattr(type(config)(), name):
                raise ConfigError(
                    f"Only RLlib's Policy stack reads {name}. Use {POLICY_STACK_ONLY_SETTINGS[name]} instead."
                )
    if "algorithm_config_overrides_per_module" in attributes:
        per_module = config.algorithm_config_overrides_per_module
        _reject_unknown_keys("algorithm_config_overrides_per_module", per_module, set(config.policies))
    if "_model_config" in attributes and config._rl_module_spec is None:
        valid_keys = {field.name for field in dataclasses.fields(_DefaultModelConfig)}
        valid_keys |= {*config._model_config_auto_includes, *_convert_model_config(original._model_config)}
        _reject_unknown_keys("model_config", config._model_config, valid_keys)
    if "replay_buffer_config" in attributes:
        # Only the configs of off-policy algorithms declare this attribute.
        buffer_config = config["replay_buffer_config"]
        buffer_type = buffer_config.get("type")
        if isinstance(buffer_type, str) and hasattr(replay_buffers, buffer_type):
            valid_keys = {*inspect.signature(getattr(replay_buffers, buffer_type)).parameters, "alpha", "beta"}
            valid_keys |= {*original["replay_buffer_config"], *type(config)()["replay_buffer_config"]}
            if compat.get_stack_name(config) == compat.POLICY_STACK:
                valid_keys.add("worker_side_prioritization")  # The policy reads it.
            _reject_unknown_keys("replay_buffer_config", buffer_config, valid_keys)


def _reject_settings_ignored_by_policy_stack(
    config: AlgorithmConfig, original: AlgorithmConfig, attributes: set[str]
) -> None:
    for name in attributes:
        if get_public_name(name).lstrip("_") in _LEARNER_STACK_ONLY_SETTINGS and getattr(config, name):
            raise ConfigError(f"RLlib's Policy stack, which this config selects, never reads {name}. Remove it.")
    if "model" in attributes:
        _reject_unknown_keys("model", config.model, set(original.model))


def _reject_unknown_keys(setting: str, values: Mapping[str, object], valid_keys: set[str]) -> None:
    if unknown_keys := values.keys() - valid_keys:
        key = unknown_keys.pop()
        raise ConfigError(f"{setting} has no key {key!r}.{format_suggestion(key, valid_keys)}")

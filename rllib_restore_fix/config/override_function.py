"""Calls a user's override function on a config, and determines which settings the function set."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_restore_fix import compat
from rllib_restore_fix.config.aliases import SCHEDULE_SETTINGS, get_aliases
from rllib_restore_fix.config.fingerprint import fingerprint_settings, get_public_name
from rllib_restore_fix.errors import ConfigError

ConfigT = TypeVar("ConfigT", bound=AlgorithmConfig)


class _MarkedInt(int):
    pass


class _MarkedFloat(float):
    pass


_MARKED_TYPES: dict[type, type] = {int: _MarkedInt, float: _MarkedFloat}


def call_override_function(
    config: ConfigT, function: Callable[[ConfigT], AlgorithmConfig | None]
) -> tuple[ConfigT, set[str], dict[str, Any]]:
    """Call `function` with `config`, which it may modify.

    Returns:
        The new config, the names of the settings that the function set, and the values that it assigned to
        attributes which RLlib does not read. Those assignments are undone: apply them as dict overrides, which
        resolves aliases and rejects unknown names.

    Raises:
        ConfigError: The function returns something other than a config or None.
    """
    original_fingerprints, original_settings = fingerprint_settings(config), dict(vars(config))
    marked_keys = _mark_counts(config)
    result = function(config)
    if result is None:
        result = config
    if not isinstance(result, AlgorithmConfig):
        # Only the type is shown, because the value may be a secret taken from the config.
        raise ConfigError(
            f"The overrides function must return the config, but returned a value of type {type(result).__name__}."
        )
    names = {get_public_name(key) for key in marked_keys if getattr(vars(result).get(key), "mark", None) != key}
    result = result.copy(copy_frozen=False)
    settings = vars(result)
    settings.update({key: value.real for key, value in settings.items() if type(value) in _MARKED_TYPES.values()})
    names |= {key for key, value in fingerprint_settings(result).items() if original_fingerprints.get(key) != value}

    # A config accepts assignment to any attribute name.
    added_keys = settings.keys() - original_settings.keys() if type(result) is type(config) else set()
    ignored_values = {key: settings.pop(key) for key in added_keys}
    # Builder arguments such as `resources(num_gpus=)` set attributes that the Learner never reads.
    aliased_names = get_aliases(config).keys() - {"model"}
    if "train_batch_size_per_learner" not in names:
        aliased_names.add("train_batch_size")
    if compat.get_stack_name(config) == compat.POLICY_STACK:
        aliased_names |= {name for name, schedule in SCHEDULE_SETTINGS.items() if schedule not in names}
    for key in names & aliased_names & original_settings.keys():
        ignored_values[key], settings[key] = settings[key], original_settings[key]
    return cast(ConfigT, result), names - ignored_values.keys(), ignored_values


def _mark_counts(config: AlgorithmConfig) -> list[str]:
    """Replace each `num_*` value of `config` by an equal number with a `mark` attribute, and return their keys.

    A missing mark later shows that the function assigned the setting, even if it assigned the same value. Such a
    setting must not be scaled down to the cluster.
    """
    settings = vars(config)
    keys = [
        key for key in settings if key.startswith(("num_", "evaluation_num_")) and type(settings[key]) in _MARKED_TYPES
    ]
    for key in keys:
        settings[key] = _MARKED_TYPES[type(settings[key])](settings[key])
        settings[key].mark = key
    return keys

"""The set of modules or policies, the mapping of agents to them, and which are trained. Self-play changes all three."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from rllib_restore_fix.config.fingerprint import compute_fingerprint
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.serialization.columns import UnavailableValue
from rllib_restore_fix.state.codec.code_resolution import discard_stored_code

if TYPE_CHECKING:
    import gymnasium as gym
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.rllib.core.rl_module.rl_module import RLModule
    from ray.rllib.policy.policy import Policy

    from rllib_restore_fix.state.core.part import RestoreContext

POLICY_MAPPING_KEYS = ("policy_mapping_fn", "policies_to_train")
MUTABLE_SETTING_KEYS = (*POLICY_MAPPING_KEYS, "policies", "_rl_module_spec", "algorithm_config_overrides_per_module")
"""The attributes of a config that training may change."""
_MAX_REPORTED_MISMATCHES = 4


class FingerprintedValue(TypedDict):
    """A stored value and its fingerprint, which can be compared even if the value cannot be unpickled."""

    value: Any
    summary: object


def attach_fingerprint(value: object) -> FingerprintedValue:
    """Return `value` together with its fingerprint."""
    return {"value": value, "summary": compute_fingerprint(value)}


def choose_mapping_value(saved: FingerprintedValue, current: object, is_changed: bool) -> Any:
    """Return the saved value if training replaced `current` with it, and otherwise `current`.

    Args:
        saved: The stored value of a setting in `POLICY_MAPPING_KEYS`.
        current: The value that the worker was built with.
        is_changed: Whether the user has overridden the setting or edited its function.
    """
    # An equal function is not replaced, because the current one may share objects with the user's script.
    if is_changed or isinstance(saved["value"], UnavailableValue) or compute_fingerprint(current) == saved["summary"]:
        discard_stored_code(saved["value"])
        return current
    return saved["value"]


def capture_policy_mapping(config: AlgorithmConfig) -> dict[str, FingerprintedValue]:
    """Return the settings in `POLICY_MAPPING_KEYS`."""
    return {key: attach_fingerprint(config[key]) for key in POLICY_MAPPING_KEYS}


def apply_policy_mapping(
    config: AlgorithmConfig, policy_mapping: Mapping[str, FingerprintedValue], context: RestoreContext
) -> None:
    """Write a result of `capture_policy_mapping` to `config`, except for the settings that the user changed."""
    for key, saved in policy_mapping.items():
        value = choose_mapping_value(saved, config[key], key in context.changed_settings)
        if value is not config[key]:
            config[key] = value


def diff_module_ids(
    current_ids: Collection[str], saved_ids: Collection[str], context: RestoreContext
) -> tuple[list[str], list[str]]:
    """Return the module ids that the saved run added, and those that it removed, during training."""
    added_ids = [name for name in saved_ids if name not in current_ids and name not in context.dropped_modules]
    removed_ids = [name for name in current_ids if name not in saved_ids and name not in context.new_modules]
    return added_ids, removed_ids


def check_module_ids(current_ids: Collection[str], saved_ids: Collection[str], context: RestoreContext) -> None:
    """Record a loss for modules that only one of checkpoint and config has. Raise `ConfigError` if none matches."""
    if current_ids and set(saved_ids) <= context.dropped_modules:
        raise ConfigError(
            f"The checkpoint has the modules {sorted(saved_ids)}, but this config has {sorted(current_ids)}."
        )
    if unmatched_ids := (context.dropped_modules & set(saved_ids)) | (context.new_modules - set(saved_ids)):
        context.record_loss("modules", f"{', '.join(sorted(unmatched_ids))}: in only one of checkpoint and config")


def get_space_shapes(model: RLModule | Policy) -> dict[str, str]:
    """Describe the observation and action spaces of `model`. The keys and the descriptions are stored."""
    return {
        "observation space": _describe_space(model.observation_space),
        "action space": _describe_space(model.action_space),
    }


def require_same_shapes(
    module_id: str, saved_shapes: Mapping[str, object], current_shapes: Mapping[str, object]
) -> None:
    """Raise `ConfigError` unless the tensors and spaces of the module `module_id` have their saved shapes."""
    mismatches = [
        f"{name} is {saved_shapes.get(name, 'absent')} in the checkpoint and {current_shapes.get(name, 'absent')} here"
        for name in {**saved_shapes, **current_shapes}
        if saved_shapes.get(name) != current_shapes.get(name)
    ]
    if mismatches:
        raise ConfigError(
            f"The weights of {module_id!r} are incompatible with this config: "
            f"{'; '.join(mismatches[:_MAX_REPORTED_MISMATCHES])}. Keep the model and spaces that it was trained with."
        )


def _describe_space(space: gym.Space[Any] | None) -> str:
    subspaces = getattr(space, "spaces", None)
    if subspaces is None:
        return f"{type(space).__name__}({getattr(space, 'n', getattr(space, 'shape', ''))})"
    if isinstance(subspaces, dict):
        subspaces = subspaces.values()
    return f"({', '.join(map(_describe_space, subspaces))})"

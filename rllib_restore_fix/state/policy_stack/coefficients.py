"""The values that a policy adapts or schedules during training, and the config entries that callbacks changed."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.policy_stack import values
from rllib_restore_fix.state.policy_stack.per_policy import fingerprint_policy_settings, get_built_config

if TYPE_CHECKING:
    from ray.rllib.policy.policy import Policy

# Maps each policy attribute to the settings that control it. The first setting is its initial value.
ADAPTIVE_COEFFICIENTS = {
    "kl_coeff": ("kl_coeff",),
    "kl_coeff_val": ("kl_coeff",),
    "cur_lr": ("lr", "lr_schedule"),
    "entropy_coeff": ("entropy_coeff", "entropy_coeff_schedule"),
    "_moving_average_sqd_adv_norm": ("moving_average_sqd_adv_norm_start",),
}
_SCALAR_TYPES = (bool, int, float, str)


class Coefficient(TypedDict):
    """The stored value of one coefficient."""

    setting: list[object]
    """The fingerprints of its settings. If they have changed, the coefficient is reinitialized."""
    value: object


class ConfigEdit(TypedDict):
    """A scalar entry of a policy's config that was modified after the policy was built."""

    built: object
    value: object


class CoefficientsState(TypedDict, total=False):
    """The stored coefficients of one policy. A stock checkpoint has no `edits`."""

    adapted: dict[str, Coefficient]
    edits: dict[str, ConfigEdit]


def _get_coefficient_names(policy: Policy) -> list[str]:
    return [name for name in ADAPTIVE_COEFFICIENTS if getattr(policy, name, None) is not None]


def _find_config_edits(policy: Policy) -> dict[str, ConfigEdit]:
    built_config = get_built_config(policy)
    return {
        key: {"built": built_config.get(key), "value": value}
        for key, value in policy.config.items()
        if isinstance(value, _SCALAR_TYPES)
        and value is not built_config.get(key)
        and isinstance(built_config.get(key, 0), _SCALAR_TYPES)
    }


def _capture_coefficients(policy: Policy, context: SaveContext) -> CoefficientsState | None:
    built_config = get_built_config(policy)
    coefficients: dict[str, Coefficient] = {
        name: {
            "setting": fingerprint_policy_settings(built_config, *ADAPTIVE_COEFFICIENTS[name]),
            "value": values.get_value(policy, policy, name),
        }
        for name in _get_coefficient_names(policy)
    }
    edits = _find_config_edits(policy)
    return {"adapted": coefficients, "edits": edits} if coefficients or edits else None


def _apply_coefficients(policy: Policy, saved: CoefficientsState, context: RestoreContext) -> None:
    built_config, coefficients = get_built_config(policy), saved.get("adapted", {})
    for key, edit in _find_config_edits(policy).items():
        policy.config[key] = edit["built"]
    for key, edit in saved.get("edits", {}).items():
        if built_config.get(key) == edit["built"]:
            policy.config[key] = edit["value"]

    names = _get_coefficient_names(policy)
    resumed_names = [
        name
        for name in names
        if name in coefficients
        and coefficients[name]["setting"] == fingerprint_policy_settings(built_config, *ADAPTIVE_COEFFICIENTS[name])
    ]
    for name in set(names) - set(resumed_names):
        values.set_value(policy, policy, name, built_config[ADAPTIVE_COEFFICIENTS[name][0]])
    if resumed_names != names:
        # Advances every schedule, and with it the optimizers' learning rates, to the restored timestep.
        policy.on_global_var_update({"timestep": int(values.get_value(policy, policy, "global_timestep"))})
    for name in resumed_names:
        values.set_value(policy, policy, name, coefficients[name]["value"])


def _reinitialize_coefficients(policy: Policy, context: RestoreContext) -> None:
    _apply_coefficients(policy, {}, context)


COEFFICIENTS: Part[Policy, CoefficientsState] = Part(
    "coefficients", _capture_coefficients, _apply_coefficients, fallback=_reinitialize_coefficients
)

"""Per-module values that a Learner adapts during training, such as SAC's alpha and PPO's KL coefficient."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

from ray.rllib.utils.schedules.scheduler import Scheduler

from rllib_restore_fix.config.fingerprint import compute_fingerprint
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.learner_stack.weights import get_modules

if TYPE_CHECKING:
    from ray.rllib.core.learner.learner import Learner

# Maps each Learner attribute to the setting that provides its initial value.
ADAPTIVE_COEFFICIENTS = {
    "curr_log_alpha": "initial_alpha",
    "target_entropy": "target_entropy",
    "curr_kl_coeffs_per_module": "kl_coeff",
    "entropy_coeff_schedulers_per_module": "entropy_coeff",
    "moving_avg_sqd_adv_norms_per_module": "moving_average_sqd_adv_norm_start",
    "expectile": "expectile",
    "temperature": "beta",
}


class Coefficient(TypedDict):
    """The stored value of one coefficient of one module."""

    setting: object
    """The fingerprint of the setting. If it has changed, the coefficient is reinitialized."""
    value: Any
    """A tensor, or a float for a `Scheduler` without a schedule."""


CoefficientsState = dict[str, dict[str, Coefficient]]
"""By Learner attribute and module id."""


def get_coefficient_tables(learner: Learner) -> dict[str, Any]:
    """Return, by attribute name, the defaultdicts of `learner` that map module ids to a tensor or a `Scheduler`."""
    tables = {name: getattr(learner, name, None) for name in ADAPTIVE_COEFFICIENTS}
    return {name: table for name, table in tables.items() if hasattr(table, "default_factory")}


def set_scheduler_value(scheduler: Scheduler, value: object) -> None:
    """Set the current value of `scheduler` in place, unless it is a constant from the config."""
    if scheduler.use_schedule:
        current: Any = scheduler.get_current_value()
        current.data = value


def _fingerprint_setting(learner: Learner, attribute: str, module_id: str) -> object:
    module_config = learner.config.get_config_for_module(module_id)
    return compute_fingerprint(getattr(module_config, ADAPTIVE_COEFFICIENTS[attribute], None))


def _capture_coefficients(learner: Learner, context: SaveContext) -> CoefficientsState | None:
    state: CoefficientsState = {
        attribute: {
            module_id: {
                "setting": _fingerprint_setting(learner, attribute, module_id),
                "value": current.get_current_value() if isinstance(current, Scheduler) else current.detach(),
            }
            for module_id, current in table.items()
        }
        for attribute, table in get_coefficient_tables(learner).items()
    }
    return state or None


def _apply_coefficients(learner: Learner, saved: CoefficientsState, context: RestoreContext) -> None:
    for attribute, table in get_coefficient_tables(learner).items():
        entries = saved.get(attribute, {})
        for module_id in get_modules(learner).keys() & {*entries, *table}:
            current, entry = table[module_id], entries.get(module_id)
            if entry and entry["setting"] != _fingerprint_setting(learner, attribute, module_id):
                entry = None
            if not isinstance(current, Scheduler):
                # In place, because an optimizer may reference this tensor.
                current.data = (entry["value"] if entry else table.default_factory(module_id).data).to(current.device)
            elif entry:
                set_scheduler_value(current, entry["value"])
            else:
                current.update(context.env_steps)


def _update_schedules(learner: Learner, context: RestoreContext) -> None:
    if hasattr(learner, "entropy_coeff_schedulers_per_module"):
        for module_id in get_modules(learner):
            learner.entropy_coeff_schedulers_per_module[module_id].update(context.env_steps)


COEFFICIENTS: Part[Learner, CoefficientsState] = Part(
    "coefficients", _capture_coefficients, _apply_coefficients, fallback=_update_schedules
)

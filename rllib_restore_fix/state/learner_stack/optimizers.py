"""A Learner's optimizers, with their learning rate schedules and gradient scalers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

from rllib_restore_fix.config.fingerprint import compute_fingerprint
from rllib_restore_fix.state.common.torch_optimizer import apply_changed_options, get_parameters, is_compatible
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.learner_stack.coefficients import get_coefficient_tables, set_scheduler_value
from rllib_restore_fix.state.learner_stack.weights import get_modules

if TYPE_CHECKING:
    import torch
    from ray.rllib.core.learner.torch.torch_learner import TorchLearner
    from torch.optim.lr_scheduler import LRScheduler
    from typing_extensions import NotRequired


class OptimizerState(TypedDict):
    """The stored state of one optimizer. A stock checkpoint has only `state_dict`."""

    state_dict: dict[str, Any]
    settings: NotRequired[dict[str, Any]]
    """The fingerprint of each option as configured."""
    scheduled_lr: NotRequired[object]
    """The current value of RLlib's learning rate `Scheduler`: a tensor, a float or None."""
    schedulers: NotRequired[list[dict[str, Any]] | None]
    """The state of each of torch's learning rate schedulers."""
    scaler: NotRequired[dict[str, Any] | None]
    loose_parameters: NotRequired[dict[int, torch.Tensor]]
    """The parameters that no module or coefficient contains, by their index in the optimizer."""
    gradients: NotRequired[dict[int, torch.Tensor]]


def _fingerprint_options(learner: TorchLearner, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the fingerprint of each option of `optimizer` as configured, regardless of changes during training."""
    options = dict(optimizer.defaults)
    if schedule := learner._optimizer_lr_schedules.get(optimizer):
        options["lr"] = schedule._schedule.endpoints if schedule.use_schedule else schedule.get_current_value()
    return {key: compute_fingerprint(value) for key, value in options.items()}


def _find_module_id(learner: TorchLearner, optimizer_name: str) -> str:
    return str(next(module_id for module_id, names in learner._module_optimizers.items() if optimizer_name in names))


def _capture_optimizers(learner: TorchLearner, context: SaveContext) -> dict[str, OptimizerState]:
    modules = get_modules(learner).values()
    ids_in_other_parts = {
        id(parameter) for module in modules if hasattr(module, "parameters") for parameter in module.parameters()
    }
    ids_in_other_parts |= {id(value) for table in get_coefficient_tables(learner).values() for value in table.values()}
    # SAC and its subclasses step a module that has no data in a batch with its previous gradients.
    needs_gradients = len(modules) > 1 and hasattr(learner, "_temp_losses")
    saved: dict[str, OptimizerState] = {}
    for name, optimizer in learner._named_optimizers.items():
        module_id, parameters = _find_module_id(learner, name), get_parameters(optimizer)
        schedule = learner._optimizer_lr_schedules.get(optimizer)
        schedulers = learner._lr_schedulers.get(module_id, {}).get(name)
        scaler = (learner._grad_scalers or {}).get(module_id)
        saved[name] = {
            "state_dict": optimizer.state_dict(),
            "settings": _fingerprint_options(learner, optimizer),
            "scheduled_lr": schedule.get_current_value() if schedule else None,
            "schedulers": schedulers and [scheduler.state_dict() for scheduler in schedulers],
            "scaler": scaler and scaler.state_dict(),
            "loose_parameters": {
                index: parameter.detach()
                for index, parameter in enumerate(parameters)
                if id(parameter) not in ids_in_other_parts
            },
            "gradients": {
                index: parameter.grad
                for index, parameter in enumerate(parameters)
                if needs_gradients and parameter.grad is not None
            },
        }
    return saved


def _check_optimizers(learner: TorchLearner, saved: dict[str, OptimizerState], context: RestoreContext) -> None:
    for name, optimizer in learner._named_optimizers.items():
        if name in saved and not is_compatible(optimizer, saved[name]):
            context.record_loss(
                "optimizers",
                f"{name} is reinitialized, because its type or parameter groups differ from the saved ones",
            )


def _apply_optimizers(learner: TorchLearner, saved: dict[str, OptimizerState], context: RestoreContext) -> None:
    learner._lr_schedulers.clear()
    for name, optimizer in learner._named_optimizers.items():
        if is_compatible(optimizer, saved.get(name)):
            _apply_optimizer(learner, name, saved[name], context)


def _apply_optimizer(learner: TorchLearner, name: str, saved: OptimizerState, context: RestoreContext) -> None:
    optimizer, module_id = learner._named_optimizers[name], _find_module_id(learner, name)
    schedule = learner._optimizer_lr_schedules.get(optimizer)
    has_new_rate = apply_changed_options(optimizer, saved, _fingerprint_options(learner, optimizer))
    schedulers = _rebuild_schedulers(learner, name, saved.get("schedulers"), context)
    if has_new_rate:
        rate = schedule.update(context.env_steps) if schedule else optimizer.defaults["lr"]
        _set_learning_rate(saved["state_dict"]["param_groups"], schedulers, rate)
    elif schedule:
        set_scheduler_value(schedule, saved["scheduled_lr"])
    optimizer.load_state_dict(saved["state_dict"])

    if saved.get("scaler") and learner._grad_scalers is not None:
        learner._grad_scalers[module_id].load_state_dict(saved["scaler"])
    for index, parameter in enumerate(get_parameters(optimizer)):
        if index in saved.get("loose_parameters", {}):
            parameter.data = saved["loose_parameters"][index].to(parameter.device)
        gradient = saved.get("gradients", {}).get(index)
        parameter.grad = None if gradient is None else gradient.to(parameter.device)


def _rebuild_schedulers(
    learner: TorchLearner, optimizer_name: str, states: list[dict[str, Any]] | None, context: RestoreContext
) -> list[LRScheduler]:
    """Create torch's schedulers from `states`. The Learner would create them at its next update, from step 0."""
    classes, module_id = learner._lr_scheduler_classes, _find_module_id(learner, optimizer_name)
    if not states or not classes or "_torch_lr_scheduler_classes" in context.changed_settings:
        return []
    classes = classes[module_id] if isinstance(classes, dict) else classes
    schedulers = [cls(learner._named_optimizers[optimizer_name]) for cls in classes]
    for scheduler, state in zip(schedulers, states, strict=True):
        scheduler.load_state_dict(state)
    learner._lr_schedulers.setdefault(module_id, {})[optimizer_name] = schedulers
    return schedulers


def _set_learning_rate(param_groups: list[dict[str, Any]], schedulers: list[LRScheduler], rate: float) -> None:
    for group in param_groups:
        # The decay factor that torch's schedulers have reached is applied to the new rate.
        initial_rate = group.pop("initial_lr", None)
        group["lr"] = rate * float(group["lr"]) / float(initial_rate) if schedulers and initial_rate else rate
        if schedulers:
            group["initial_lr"] = rate
    for scheduler in schedulers:
        scheduler.base_lrs = [rate] * len(param_groups)


OPTIMIZERS: Part[TorchLearner, dict[str, OptimizerState]] = Part(
    "optimizers", _capture_optimizers, _apply_optimizers, _check_optimizers, replicated=True
)

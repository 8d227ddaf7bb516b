"""Every optimizer of a policy, with its slots."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict, cast

import torch

from rllib_restore_fix.config.fingerprint import compute_fingerprint
from rllib_restore_fix.state.common import torch_optimizer
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.policy_stack import tf_optimizers, values
from rllib_restore_fix.state.policy_stack.exploration import get_explorations
from rllib_restore_fix.state.policy_stack.per_policy import fingerprint_policy_settings, get_built_config, get_policy_id

if TYPE_CHECKING:
    from ray.rllib.policy.policy import Policy
    from typing_extensions import NotRequired

# The start of the stored key of an optimizer in an attribute of the policy.
_POLICY_PATH = "policy"


class TorchOptimizerState(TypedDict):
    """The stored state of one torch optimizer."""

    state_dict: dict[str, Any]
    settings: NotRequired[dict[str, Any]]
    """The fingerprint of each option as configured. A stock checkpoint lacks it."""


OptimizersState = dict[str, TorchOptimizerState] | tf_optimizers.OptimizersState


def get_optimizers(policy: Policy) -> dict[str, Any]:
    """Return the torch or TensorFlow optimizers of `policy`, by index in `_optimizers` or else by attribute path.

    `_optimizers` lacks those of TensorFlow's SAC and those that users store in attributes.
    """
    candidates = {str(index): optimizer for index, optimizer in enumerate(getattr(policy, "_optimizers", ()))}
    for path, parent in {_POLICY_PATH: policy, **get_explorations(policy)}.items():
        for attribute, value in vars(parent).items():
            if isinstance(value, list | tuple):
                candidates |= {f"{path}.{attribute}{index}": item for index, item in enumerate(value)}
            else:
                candidates[f"{path}.{attribute}"] = value
    entries_by_id: dict[int, tuple[str, Any]] = {}
    for name, value in candidates.items():
        if isinstance(value, torch.optim.Optimizer) or tf_optimizers.is_optimizer(value):
            entries_by_id.setdefault(id(value), (name, value))
    return dict(entries_by_id.values())


def _fingerprint_options(policy: Policy, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the fingerprint of each option of `optimizer` as configured, regardless of changes during training."""
    options = {key: compute_fingerprint(value) for key, value in optimizer.defaults.items()}
    return options | {"lr": [options.get("lr"), *fingerprint_policy_settings(get_built_config(policy), "lr_schedule")]}


def _capture_optimizers(policy: Policy, context: SaveContext) -> OptimizersState | None:
    optimizers = get_optimizers(policy)
    if isinstance(policy, values.TF_POLICIES):
        return tf_optimizers.capture_optimizers(policy, optimizers)
    states: dict[str, TorchOptimizerState] = {
        name: {"state_dict": optimizer.state_dict(), "settings": _fingerprint_options(policy, optimizer)}
        for name, optimizer in optimizers.items()
    }
    return states or None


def _check_optimizers(policy: Policy, saved: OptimizersState, context: RestoreContext) -> None:
    optimizers = get_optimizers(policy)
    if isinstance(policy, values.TF_POLICIES):
        names = tf_optimizers.find_incompatible_optimizers(
            policy, optimizers, cast(tf_optimizers.OptimizersState, saved)
        )
    else:
        states = cast("dict[str, TorchOptimizerState]", saved)
        names = [name for name in optimizers if not torch_optimizer.is_compatible(optimizers[name], states.get(name))]
    # An evaluation policy builds no loss, so its optimizers were never used.
    if names and not policy.config.get("in_evaluation"):
        listed_names = ", ".join(name.removeprefix(f"{_POLICY_PATH}.") for name in names)
        context.record_loss(
            "optimizers",
            f"{listed_names} of policy {get_policy_id(policy)}: reinitialized, because the saved state is missing or "
            "is that of another optimizer type",
        )


def _apply_optimizers(policy: Policy, saved: OptimizersState, context: RestoreContext) -> None:
    optimizers = get_optimizers(policy)
    if isinstance(policy, values.TF_POLICIES):
        tf_optimizers.apply_optimizers(policy, optimizers, cast(tf_optimizers.OptimizersState, saved))
        return
    states = cast("dict[str, TorchOptimizerState]", saved)
    for name, optimizer in optimizers.items():
        if torch_optimizer.is_compatible(optimizer, states.get(name)):
            if torch_optimizer.apply_changed_options(optimizer, states[name], _fingerprint_options(policy, optimizer)):
                for group in states[name]["state_dict"]["param_groups"]:
                    group["lr"] = optimizer.defaults["lr"]
            optimizer.load_state_dict(states[name]["state_dict"])


OPTIMIZERS: Part[Policy, OptimizersState] = Part(
    "optimizers", _capture_optimizers, _apply_optimizers, _check_optimizers
)

"""A policy's online network and its target networks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch

from rllib_restore_fix.state.common.modules import get_space_shapes, require_same_shapes
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.policy_stack import values
from rllib_restore_fix.state.policy_stack.per_policy import get_policy_id

if TYPE_CHECKING:
    from ray.rllib.policy.policy import Policy
    from tensorflow import Variable
    from typing_extensions import NotRequired

# Maps each SAC weight that a setting initializes to that setting.
_SETTINGS_BY_WEIGHT_NAME = {"log_alpha": "initial_alpha", "target_entropy": "target_entropy"}


class PolicyWeights(TypedDict):
    """The stored online network of one policy. A stock checkpoint has only `state`."""

    state: Any
    """For TensorFlow, the variables by position. Otherwise the result of `get_weights`, which can have any type."""
    spaces: NotRequired[dict[str, str]]
    training: NotRequired[bool | None]
    """Whether a torch model is in training mode."""


TargetWeights = dict[str, Any]
"""A torch `state_dict`, or TensorFlow variables by position."""


def _get_model(policy: Policy) -> Any:
    """Return the `ModelV2` of a torch or TensorFlow policy. The `Policy` base class does not declare it."""
    return policy.model  # type: ignore[attr-defined]


def _read_weights(policy: Policy) -> Any:
    if isinstance(policy, values.TF_POLICIES):
        return values.index_by_position(values.read_variables(policy.get_session(), values.get_variables(policy)))
    weights = policy.get_weights()
    return dict(weights) if isinstance(weights, dict) else weights


def _get_array_shapes(weights: object) -> dict[str, Any]:
    if not isinstance(weights, dict):
        return {}
    return {name: value.shape for name, value in weights.items() if isinstance(value, np.ndarray)}


def _capture_weights(policy: Policy, context: SaveContext) -> PolicyWeights:
    is_training = getattr(getattr(policy, "model", None), "training", None)
    return {"state": _read_weights(policy), "spaces": get_space_shapes(policy), "training": is_training}


def _check_weights(policy: Policy, saved: PolicyWeights, context: RestoreContext) -> None:
    spaces = get_space_shapes(policy)
    saved_shapes = saved.get("spaces", spaces) | _get_array_shapes(saved["state"])
    require_same_shapes(get_policy_id(policy), saved_shapes, spaces | _get_array_shapes(_read_weights(policy)))


def _apply_weights(policy: Policy, saved: PolicyWeights, context: RestoreContext) -> None:
    weights = saved["state"]
    overridden = [name for name, setting in _SETTINGS_BY_WEIGHT_NAME.items() if setting in context.changed_settings]
    if isinstance(policy, values.TF_POLICIES):
        assignments = [
            (variable, weights[key])
            for key, variable in values.index_by_position(values.get_variables(policy)).items()
            if not any(name in variable.name for name in overridden)
        ]
        values.write_variables(policy.get_session(), assignments)
        return
    if overridden and isinstance(weights, dict):
        weights = weights | {name: value.copy() for name, value in _read_weights(policy).items() if name in overridden}
    policy.set_weights(weights)
    if saved.get("training") is not None:
        _get_model(policy).train(saved["training"])


def _get_torch_targets(policy: Policy) -> list[torch.nn.Module]:
    # On a GPU, each tower has a copy in `target_models`, and `target_model` remains on the CPU.
    targets = [*getattr(policy, "target_models", {}).values(), getattr(policy, "target_model", None)]
    return list({id(target): target for target in targets if isinstance(target, torch.nn.Module)}.values())


def get_target_variables(policy: Policy) -> list[Variable]:
    """Return the variables of a TensorFlow policy's target network. The list is empty for any other policy."""
    target = getattr(policy, "target_model", None)
    return list(target.variables()) if target is not None and isinstance(policy, values.TF_POLICIES) else []


def _capture_targets(policy: Policy, context: SaveContext) -> TargetWeights | None:
    if targets := _get_torch_targets(policy):
        return {name: tensor.detach() for name, tensor in targets[0].state_dict().items()}
    return values.index_by_position(values.read_variables(policy.get_session(), get_target_variables(policy))) or None


def _apply_targets(policy: Policy, saved: TargetWeights, context: RestoreContext) -> None:
    for target in _get_torch_targets(policy):
        target.load_state_dict(saved)
    if variables := get_target_variables(policy):
        values.write_variables(policy.get_session(), zip(variables, saved.values(), strict=True))


def copy_online_to_target_networks(policy: Policy, context: RestoreContext) -> None:
    """Set the target networks of `policy`, if it has any, to the weights of its online network."""
    # TensorFlow's `update_target` cannot be used, because it copies only trainable variables.
    for target in _get_torch_targets(policy):
        # Not strict, because Curiosity adds networks only to the online model.
        target.load_state_dict(_get_model(policy).state_dict(), strict=False)
    if variables := get_target_variables(policy):
        session = policy.get_session()
        online_values = values.read_variables(session, _get_model(policy).variables())
        values.write_variables(session, zip(variables, online_values, strict=False))


WEIGHTS: Part[Policy, PolicyWeights] = Part("weights", _capture_weights, _apply_weights, _check_weights)
TARGET_NETWORKS: Part[Policy, TargetWeights] = Part(
    "target_networks",
    _capture_targets,
    _apply_targets,
    fallback=copy_online_to_target_networks,
    fallback_description="they are set from the online networks",
)

"""TensorFlow's optimizers. Their slots exist from the start in graph mode, and after the first update in eager mode."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict, cast

import numpy as np

from rllib_restore_fix.state.policy_stack import values
from rllib_restore_fix.state.policy_stack.per_policy import fingerprint_policy_settings, get_built_config
from rllib_restore_fix.state.policy_stack.values import TensorFlowPolicy, tf, tf1
from rllib_restore_fix.state.policy_stack.weights import get_target_variables

if TYPE_CHECKING:
    from tensorflow import Variable
    from tensorflow.keras.optimizers import Optimizer
    from typing_extensions import NotRequired

GRAPH_KEY = "graph"
"""The only key of the state in graph mode."""
_LEARNING_RATE_SETTINGS = ("lr", "lr_schedule", "_lr_vf", "optimization")
_UNKNOWN_PARAMETER = -1


class EagerOptimizerState(TypedDict):
    """The stored state of one optimizer in eager mode. A stock checkpoint has only `slots`."""

    kind: NotRequired[str]
    """The name of its class."""
    parameters: NotRequired[list[int]]
    """The result of `get_slotted_parameter_indices`."""
    slots: dict[str, np.ndarray]
    rate: NotRequired[np.ndarray | None]
    settings: NotRequired[list[object]]
    """The fingerprints of `_LEARNING_RATE_SETTINGS`."""


EagerState = dict[str, EagerOptimizerState]
"""By optimizer name."""
GraphState = dict[str, dict[str, np.ndarray]]
"""Maps `GRAPH` to the values of the variables by unscoped name."""
OptimizersState = EagerState | GraphState


def is_optimizer(value: object) -> bool:
    """Return whether `value` is a TensorFlow v1, Keras or legacy Keras optimizer."""
    if tf1 is None:
        return False
    return isinstance(value, tf1.train.Optimizer | tf.keras.optimizers.Optimizer | tf.keras.optimizers.legacy.Optimizer)


def capture_optimizers(policy: TensorFlowPolicy, optimizers: dict[str, Optimizer]) -> OptimizersState:
    """Return the state of `optimizers`. In graph mode, it includes every variable that is not in a network."""
    if session := policy.get_session():
        variables = _get_non_network_variables(policy)
        return {GRAPH_KEY: dict(zip(variables, values.read_variables(session, variables.values()), strict=True))}
    parameters = _get_trainable_variables(policy)
    state: EagerState = {
        name: {
            "kind": type(optimizer).__name__,
            "parameters": get_slotted_parameter_indices(optimizer, parameters),
            "slots": values.index_by_position(values.read_variables(None, optimizer.variables())),
            "rate": values.get_value(policy, optimizer, "learning_rate") if _has_rate_variable(optimizer) else None,
            "settings": _fingerprint_rate_settings(policy),
        }
        for name, optimizer in optimizers.items()
    }
    return state


def find_incompatible_optimizers(
    policy: TensorFlowPolicy, optimizers: dict[str, Optimizer], saved: OptimizersState
) -> list[str]:
    """Return the names of the `optimizers` for which `saved` has no usable state."""
    if not policy.get_session():
        states = cast(EagerState, saved)
        return [name for name in optimizers if not _is_compatible(policy, optimizers[name], states.get(name))]
    with values.enter_policy_graph(policy):
        slots = {name: _index_by_unscoped_name(policy, optimizer.variables()) for name, optimizer in optimizers.items()}
    return [name for name in optimizers if slots[name].keys() - cast(GraphState, saved).get(GRAPH_KEY, {}).keys()]


def apply_optimizers(policy: TensorFlowPolicy, optimizers: dict[str, Optimizer], saved: OptimizersState) -> None:
    """Apply the compatible entries of `saved`, a result of `capture_optimizers`."""
    if session := policy.get_session():
        variables, arrays = _get_non_network_variables(policy), cast(GraphState, saved).get(GRAPH_KEY, {})
        values.write_variables(session, [(variables[name], arrays[name]) for name in variables.keys() & arrays.keys()])
        return
    states = cast(EagerState, saved)
    for name, optimizer in optimizers.items():
        if _is_compatible(policy, optimizer, states.get(name)):
            apply_eager_state(policy, optimizer, states[name])


def apply_eager_state(policy: TensorFlowPolicy, optimizer: Optimizer, saved: EagerOptimizerState) -> None:
    """Apply `saved` to an eager-mode `optimizer` of `policy`, creating its slots if necessary."""
    parameters, slots = _get_trainable_variables(policy), list(saved["slots"].values())
    if len(optimizer.variables()) < len(slots):
        slotted_parameters = [parameters[index] for index in saved.get("parameters", range(len(parameters)))]
        original_values = values.read_variables(None, slotted_parameters)
        # An update is the only way to create slots that all of TensorFlow's optimizer classes support.
        optimizer.apply_gradients([(tf.zeros_like(variable), variable) for variable in slotted_parameters])
        values.write_variables(None, zip(slotted_parameters, original_values, strict=True))
    variables = optimizer.variables()
    slots += [np.zeros(())] * (len(variables) - len(slots))  # For a rollback to before the first update.
    values.write_variables(None, zip(variables, slots, strict=True))
    if saved.get("rate") is not None and saved["settings"] == _fingerprint_rate_settings(policy):
        optimizer.learning_rate.assign(saved["rate"])


def strip_scope(name: str, scope: str) -> str:
    """Return the variable `name` without the path components that equal `scope`."""
    return "/".join(component for component in name.split("/") if component != scope)


def get_slotted_parameter_indices(optimizer: Optimizer, parameters: list[Variable]) -> list[int]:
    """Return the index in `parameters`, or -1 if absent, of each variable that has slots, in slot order."""
    if hasattr(optimizer, "_var_key"):
        indices = {optimizer._var_key(variable): index for index, variable in enumerate(parameters)}
        return [indices.get(key, _UNKNOWN_PARAMETER) for key in getattr(optimizer, "_index_dict", ())]
    slot_names = optimizer.get_slot_names()
    if not slot_names:
        return []
    return [index for index, variable in enumerate(parameters) if _has_slot(optimizer, variable, slot_names[0])]


def _index_by_unscoped_name(policy: TensorFlowPolicy, variables: list[Variable]) -> dict[str, Variable]:
    scope = next(iter(values.get_variables(policy))).op.name.partition("/")[0]
    return {strip_scope(variable.op.name, scope): variable for variable in variables}


def _get_non_network_variables(policy: TensorFlowPolicy) -> dict[str, Variable]:
    """Return the graph's slots, its `global_step` and any variables that a subclass added."""
    network_ids = {id(variable) for variable in [*values.get_variables(policy), *get_target_variables(policy)]}
    with values.enter_policy_graph(policy):
        variables = [variable for variable in tf1.global_variables() if id(variable) not in network_ids]
        return _index_by_unscoped_name(policy, variables)


def _get_trainable_variables(policy: TensorFlowPolicy) -> list[Variable]:
    return [variable for variable in values.get_variables(policy) if variable.trainable]


def _fingerprint_rate_settings(policy: TensorFlowPolicy) -> list[object]:
    return fingerprint_policy_settings(get_built_config(policy), *_LEARNING_RATE_SETTINGS)


def _has_rate_variable(optimizer: Optimizer) -> bool:
    return values.is_variable(getattr(optimizer, "learning_rate", None))


def _has_slot(optimizer: Optimizer, variable: Variable, slot_name: str) -> bool:
    try:
        return optimizer.get_slot(variable, slot_name) is not None
    except KeyError:
        return False


def _is_compatible(policy: TensorFlowPolicy, optimizer: Optimizer, saved: EagerOptimizerState | None) -> bool:
    if saved is None or saved.get("kind", type(optimizer).__name__) != type(optimizer).__name__:
        return False
    if "parameters" not in saved:
        # A stock checkpoint does not identify the slots. Adam has a step count, and two slots for each parameter.
        return len(saved["slots"]) in (1, 1 + 2 * len(_get_trainable_variables(policy)))
    return _UNKNOWN_PARAMETER not in saved["parameters"]

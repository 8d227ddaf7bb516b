"""Reads and writes a policy's attributes: Python values, torch tensors, and TensorFlow graph or eager variables."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from ray.rllib.policy.eager_tf_policy import EagerTFPolicy
from ray.rllib.policy.eager_tf_policy_v2 import EagerTFPolicyV2
from ray.rllib.policy.tf_policy import TFPolicy
from ray.rllib.utils.framework import try_import_tf

if TYPE_CHECKING:
    from collections.abc import Iterable

    from ray.rllib.policy.policy import Policy
    from tensorflow import Variable
    from tensorflow.compat.v1 import Session

tf1, tf, _ = try_import_tf()  # Without TensorFlow, `tf1` is None and `tf` is a stub.
TF_POLICIES = (TFPolicy, EagerTFPolicy, EagerTFPolicyV2)
TensorFlowPolicy = TFPolicy | EagerTFPolicy | EagerTFPolicyV2

# Stored, followed by the variable's index.
_VARIABLE_KEY_PREFIX = "variable "

ValueT = TypeVar("ValueT")


def is_variable(value: object) -> bool:
    """Return whether `value` is a TensorFlow variable."""
    return tf1 is not None and isinstance(value, tf.Variable)


def enter_policy_graph(policy: Policy) -> contextlib.AbstractContextManager[object]:
    """Return a context manager that makes the graph of `policy` the default. It has no effect in eager mode."""
    session = policy.get_session()
    return session.graph.as_default() if session else contextlib.nullcontext()


def get_variables(policy: TensorFlowPolicy) -> list[Variable]:
    """Return the variables of the online network of `policy`."""
    return policy.variables()  # type: ignore[union-attr]  # `EagerTFPolicy` lacks it, but all its subclasses have it.


def read_variables(session: Session | None, variables: Iterable[Variable]) -> list[np.ndarray]:
    """Return the values of `variables`. `session` is None in eager mode."""
    values = session.run(list(variables)) if session else [variable.numpy() for variable in variables]
    return list(map(np.asarray, values))


def write_variables(session: Session | None, assignments: Iterable[tuple[Variable, Any]]) -> None:
    """Set each variable to its value, broadcast to its shape and dtype. `session` is None in eager mode."""
    arrays_by_initializer = {}
    for variable, value in assignments:
        array = np.broadcast_to(value, tuple(variable.shape)).astype(variable.dtype.as_numpy_dtype)
        if session:
            # Creating an assign op instead would grow the graph at every restore.
            arrays_by_initializer[variable.initializer] = array
        else:
            variable.assign(array)
    if session and arrays_by_initializer:
        feed_dict = {initializer.inputs[1]: array for initializer, array in arrays_by_initializer.items()}
        session.run(list(arrays_by_initializer), feed_dict)


def index_by_position(values: Iterable[ValueT]) -> dict[str, ValueT]:
    """Return `values` under keys made from their indices. Variable names differ between workers."""
    return {f"{_VARIABLE_KEY_PREFIX}{index}": value for index, value in enumerate(values)}


def get_value(policy: Policy, parent: object, name: str) -> Any:
    """Return the attribute `name` of `parent`, which belongs to `policy`, with TensorFlow values converted to NumPy."""
    value = getattr(parent, name)
    if is_variable(value):
        return read_variables(policy.get_session(), [value])[0]
    if isinstance(value, list) and value and is_variable(value[0]):
        return read_variables(policy.get_session(), value)
    if tf1 is not None and tf.is_tensor(value):
        return value.numpy()
    return value.detach() if torch.is_tensor(value) else value


def set_value(policy: Policy, parent: object, name: str, value: Any) -> None:
    """Set the attribute `name` of `parent` to a result of `get_value`, preserving its framework type and device."""
    current = getattr(parent, name)
    if is_variable(current):
        write_variables(policy.get_session(), [(current, value)])
    elif isinstance(current, list) and current and is_variable(current[0]):
        write_variables(policy.get_session(), zip(current, value, strict=True))
    elif torch.is_tensor(current):
        setattr(parent, name, value.to(current.device) if torch.is_tensor(value) else torch.full_like(current, value))
    elif isinstance(current, list) and current and torch.is_tensor(current[0]):
        setattr(parent, name, [tensor.to(current[0].device) for tensor in value])
    else:
        setattr(parent, name, value)

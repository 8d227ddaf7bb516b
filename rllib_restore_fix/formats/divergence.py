"""Finds the evidence, in a checkpoint's record, that training had diverged."""

import numpy as np

from rllib_restore_fix.formats.records import CheckpointRecord
from rllib_restore_fix.serialization.nested import iter_leaves


def find_non_finite_tensors(record: CheckpointRecord) -> tuple[list[str], list[str]]:
    """Return the names of the optimizer states that are not finite, and of the weights that contain NaN."""
    policies = record.policies
    optimizer_names = [
        f"the state of the optimizer {policy_id}/{name}"
        for policy_id, policy in policies.items()
        for name, optimizer in policy.optimizers.items()
        if any(_is_float_array(slot) and not np.isfinite(slot).all() for _, slot in iter_leaves(optimizer.slots))
    ]
    weight_names = [
        f"{policy_id}/{name}"
        for policy_id, policy in policies.items()
        for name, weight in policy.weights.items()
        if _is_float_array(weight) and np.isnan(weight).any()
    ]
    return optimizer_names, weight_names


def _is_float_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"

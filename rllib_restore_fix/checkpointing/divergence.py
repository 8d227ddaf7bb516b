"""Detects that trained weights or optimizer state have become non-finite, so that they are never saved."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from ray.rllib.algorithms.algorithm import Algorithm

from rllib_restore_fix.errors import SaveError
from rllib_restore_fix.serialization.nested import KeyPath, iter_leaves
from rllib_restore_fix.state.common.rng import preserve_rng_state
from rllib_restore_fix.state.core.part import SaveContext
from rllib_restore_fix.state.core.stack import Stack, get_stack
from rllib_restore_fix.state.core.workers import Worker, WorkerId, call_on_workers

_WEIGHTS_PART, _OPTIMIZERS_PART = "weights", "optimizers"
# Keys in an optimizer's state below which an infinity is normal, as with loss scaling or a scheduler's best value.
_UNCHECKED_KEYS = {"gradients", "scaler", "schedulers", "settings", "param_groups"}
_STRUCTURAL_KEYS = {"state", "state_dict", "wide", "slots"}


def count_constant_non_finite_values(algorithm: Algorithm) -> dict[str, int]:
    """Return, by tensor name, the number of non-finite weights that a newly built `algorithm` has, such as a mask's."""
    stack = get_stack(algorithm.config)
    primary_id = stack.primary_worker
    counts = call_on_workers(algorithm, primary_id.role, functools.partial(_count_weights, stack), only=[primary_id])
    return counts.get(primary_id, {})


def find_diverged_tensor(
    stack: Stack, worker: Worker, states: Mapping[str, object], constant_counts: Mapping[str, int]
) -> str | None:
    """Return a description of the first trained tensor in the captured `states` that has become non-finite, or None."""
    for part_name in (_WEIGHTS_PART, _OPTIMIZERS_PART):
        for path, count in _iter_non_finite_tensors(states.get(part_name)):
            name = str(path[-1])
            if part_name == _WEIGHTS_PART:
                is_constant = count <= constant_counts.get(name, 0) or name in _list_untrained_names(stack, worker)
            else:
                is_constant = not _UNCHECKED_KEYS.isdisjoint(path)
            if not is_constant:
                label = "/".join(str(key) for key in path if key not in _STRUCTURAL_KEYS)
                kind = "weight" if part_name == _WEIGHTS_PART else "optimizer state"
                return f"the {kind} {label} has {count:,} NaN or infinite {'value' if count == 1 else 'values'}"
    return None


def make_divergence_error(description: str, iteration: int) -> SaveError:
    """Return the error for the result of `find_diverged_tensor` at the training iteration `iteration`."""
    return SaveError(
        f"Did not save iteration {iteration}, because training has diverged: {description}. Earlier checkpoints are "
        "unchanged. An exact resume repeats the same steps, so fix the cause, such as a NaN reward or too large a "
        'learning rate, or resume with another seed: overrides={"seed": N}, or --set seed=N.'
    )


def _count_weights(stack: Stack, worker: Worker, worker_id: WorkerId) -> dict[str, int]:
    part = next(part for part in stack.parts[worker_id.role] if part.name == _WEIGHTS_PART)
    with preserve_rng_state():
        tensors = list(_iter_non_finite_tensors(part.capture(worker, SaveContext())))
    # By name alone, because a module that is added later has the same constants.
    return {str(path[-1]): count for path, count in sorted(tensors, key=lambda tensor: tensor[1])}


def _list_untrained_names(stack: Stack, worker: Worker) -> set[str]:
    """Return the names of the buffers and frozen parameters of the worker's torch networks."""
    networks = [network for network in stack.list_networks(worker) if isinstance(network, torch.nn.Module)]
    tensors = [item for network in networks for item in network.state_dict(keep_vars=True).items()]
    return {name for name, _ in tensors} - {name for name, tensor in tensors if getattr(tensor, "requires_grad", False)}


def _iter_non_finite_tensors(state: object) -> Iterator[tuple[KeyPath, int]]:
    # A finite sum proves that all values are finite, without a temporary array.
    for path, value in iter_leaves(state):
        count = 0
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            count = 0 if value.sum().isfinite() else int((~value.to_dense().isfinite()).sum())
        elif isinstance(value, np.ndarray | np.floating) and value.dtype.kind == "f":
            with np.errstate(all="ignore"):
                count = 0 if np.isfinite(value.sum()) else int((~np.isfinite(value)).sum())
        if count:
            yield path, count

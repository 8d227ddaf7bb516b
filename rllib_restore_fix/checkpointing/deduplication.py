"""Replaces the arrays that a worker has in common with the primary worker by a marker, so they are stored once."""

import copy
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import xxhash

# Stored in place of an array.
_SAME_AS_PRIMARY = "=lead"


def compute_digests(state: object) -> object:
    """Return the nested dicts of `state`, with a digest for each array and None for any other value."""
    if type(state) is dict:
        return {key: compute_digests(value) for key, value in state.items()}
    return _compute_array_digest(state)


def remove_duplicates(state: object, primary_digests: object) -> object:
    """Return `state` with a marker for each array that matches the digest at the same path in `primary_digests`."""
    if type(state) is dict and type(primary_digests) is dict:
        return {key: remove_duplicates(value, primary_digests.get(key)) for key, value in state.items()}
    is_duplicate = primary_digests is not None and _compute_array_digest(state) == primary_digests
    return _SAME_AS_PRIMARY if is_duplicate else state


def resolve_duplicates(state: object, primary_state: object, copies_arrays: bool) -> Any:
    """Return `state` with each marker replaced by the array at the same path in `primary_state`, or by a copy of it."""
    if type(state) is dict and type(primary_state) is dict:
        return {key: resolve_duplicates(value, primary_state.get(key), copies_arrays) for key, value in state.items()}
    if isinstance(state, str) and state == _SAME_AS_PRIMARY:
        return copy.deepcopy(primary_state) if copies_arrays else primary_state
    return state


def _compute_array_digest(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    else:
        return None
    return value.dtype, tuple(value.shape), xxhash.xxh3_128_digest(content.data)

"""Prepares a torch optimizer's saved state for loading, so that changed settings take precedence."""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
import torch

# These options identify the optimizer's algorithm. Another algorithm cannot use the same per-parameter state.
_ALGORITHM_OPTIONS = {"betas", "momentum", "alpha", "rho"}
_MISSING = object()


class StockOptimizerState(TypedDict):
    """The state of an optimizer from a stock checkpoint, which has no "settings"."""

    state_dict: dict[str, Any]


def get_parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Return the parameters of all of the optimizer's groups, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_compatible(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any] | None) -> bool:
    """Return whether `saved["state_dict"]` is from an optimizer of the same algorithm and group sizes."""
    if saved is None:
        return False
    saved_groups = saved["state_dict"]["param_groups"]
    if _count_parameters(saved_groups) != _count_parameters(optimizer.param_groups):
        return False
    return not _ALGORITHM_OPTIONS & (optimizer.defaults.keys() ^ saved_groups[0].keys())


def apply_changed_options(
    optimizer: torch.optim.Optimizer, saved: Mapping[str, Any], settings: Mapping[str, object]
) -> bool:
    """Copy each option whose fingerprint in `settings` has changed from `optimizer` into `saved["state_dict"]`.

    The learning rate is not copied, because it may follow a schedule. Returns whether its setting has changed.
    """
    # A stock checkpoint has no "settings", so every option counts as changed.
    saved_settings = saved.get("settings", {})
    changed_keys = [key for key, value in settings.items() if saved_settings.get(key, _MISSING) != value]
    for saved_group, current_group in zip(saved["state_dict"]["param_groups"], optimizer.param_groups, strict=True):
        saved_group.update({key: current_group[key] for key in changed_keys if key != "lr"})
    return "lr" in changed_keys


def convert_stock_state(state_dict: Mapping[str, Any]) -> StockOptimizerState:
    """Convert a `state_dict` that RLlib stored as NumPy. Options such as `betas` must not become tensors."""
    parameter_states = {
        index: {
            name: torch.tensor(value) if isinstance(value, np.ndarray | float) else value
            for name, value in parameter_state.items()
        }
        for index, parameter_state in state_dict["state"].items()
    }
    return {"state_dict": {"state": parameter_states, "param_groups": list(state_dict["param_groups"])}}


def _count_parameters(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]

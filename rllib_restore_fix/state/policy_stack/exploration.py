"""The noise, counters, networks and adapted values of a policy's exploration."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import torch
from ray.rllib.utils.exploration.exploration import Exploration

from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.environments.rng import GeneratorStates, apply_generators, get_generators
from rllib_restore_fix.state.policy_stack import values

if TYPE_CHECKING:
    from ray.rllib.policy.policy import Policy

_STATE_ATTRIBUTES = (
    "last_timestep", "ou_state", "stddev_val", "noise", "weights_are_currently_noisy", "episode_started",
)  # fmt: skip


class ExplorationEntry(TypedDict):
    """The stored state of one `Exploration` object."""

    kind: str
    """The name of its class."""
    values: dict[str, Any]
    networks: dict[str, dict[str, torch.Tensor]]


class ExplorationState(TypedDict):
    """The stored exploration state of one policy."""

    explorations: dict[str, ExplorationEntry]
    generators: GeneratorStates
    """Those of the action space, from which random actions are sampled."""


def get_explorations(policy: Policy) -> dict[str, Exploration]:
    """Return the exploration of `policy` and those nested in it, by dotted attribute path."""
    entries = [("exploration", getattr(policy, "exploration", None))]
    for path, parent in entries:  # Breadth first: the loop also visits the entries that it appends.
        children = getattr(parent, "__dict__", {}).items()
        entries += [(f"{path}.{name}", child) for name, child in children if isinstance(child, Exploration)]
    return {path: exploration for path, exploration in entries if exploration is not None}


def _get_state_attribute_names(exploration: Exploration) -> list[str]:
    # ParameterNoise adapts `stddev`. In other classes it is a setting.
    adaptive_names = ["stddev"] if hasattr(exploration, "stddev_val") else []
    return [name for name in (*_STATE_ATTRIBUTES, *adaptive_names) if hasattr(exploration, name)]


def _get_auxiliary_networks(exploration: Exploration) -> dict[str, torch.nn.Module]:
    attributes = vars(exploration).items()
    return {name: value for name, value in attributes if isinstance(value, torch.nn.Module) and name != "model"}


def _capture_entry(policy: Policy, exploration: Exploration) -> ExplorationEntry:
    networks = _get_auxiliary_networks(exploration)
    return {
        "kind": type(exploration).__name__,
        "values": {
            name: values.get_value(policy, exploration, name) for name in _get_state_attribute_names(exploration)
        },
        "networks": {name: dict(network.state_dict()) for name, network in networks.items()},
    }


def _capture_exploration(policy: Policy, context: SaveContext) -> ExplorationState:
    entries = {path: _capture_entry(policy, exploration) for path, exploration in get_explorations(policy).items()}
    return {"explorations": entries, "generators": get_generators(policy)}


def _apply_exploration(policy: Policy, saved: ExplorationState, context: RestoreContext) -> None:
    for path, exploration in get_explorations(policy).items():
        entry = saved["explorations"].get(path)
        if entry and entry["kind"] == type(exploration).__name__:
            for name, value in entry["values"].items():
                values.set_value(policy, exploration, name, value)
            for name, network in _get_auxiliary_networks(exploration).items():
                network.load_state_dict(entry["networks"][name])
    if context.is_same_worker:
        apply_generators(policy, saved["generators"])


EXPLORATION: Part[Policy, ExplorationState] = Part("exploration", _capture_exploration, _apply_exploration)

"""Converts a config to a dict of its attributes and back. Before Ray 2.38, RLlib has no methods for this."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ray.rllib.policy.policy import PolicySpec

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig


def get_config_state(config: AlgorithmConfig) -> dict[str, Any]:
    """Return the attributes of `config`, with its class under "class" and each `PolicySpec` as a tuple."""
    state = {key: value for key, value in vars(config).items() if key not in ("algo_class", "_is_frozen")}
    if isinstance(state["policies"], dict):
        state["policies"] = {policy_id: get_spec_fields(spec) for policy_id, spec in state["policies"].items()}
    return state | {"class": type(config)}


def build_config_from_state(state: Mapping[str, Any]) -> AlgorithmConfig:
    """Return a new config with the attributes in `state`, a result of `get_config_state`."""
    config = state["class"]()
    vars(config).update({key: value for key, value in state.items() if key != "class"})
    if isinstance(config.policies, dict):
        config.policies = {
            policy_id: PolicySpec(*spec) if isinstance(spec, tuple) else spec
            for policy_id, spec in config.policies.items()
        }
    return config


def get_spec_fields(spec: PolicySpec | tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the policy class, observation space, action space and config of `spec`. A tuple is returned as it is."""
    if isinstance(spec, PolicySpec):
        return spec.policy_class, spec.observation_space, spec.action_space, spec.config
    return spec

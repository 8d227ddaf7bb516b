"""The policies that were added, removed or swapped out during training, and the mapping of agents to policies."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_restore_fix import compat
from rllib_restore_fix.compat.config_state import get_spec_fields
from rllib_restore_fix.config.fingerprint import compute_fingerprint
from rllib_restore_fix.errors import ConfigError, RestoreError
from rllib_restore_fix.serialization.columns import PickledValue, UnavailableValue
from rllib_restore_fix.state.common.modules import (
    FingerprintedValue,
    apply_policy_mapping,
    attach_fingerprint,
    capture_policy_mapping,
    check_module_ids,
    choose_mapping_value,
    diff_module_ids,
)
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.policy_stack.per_policy import get_policy_map

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.evaluation.rollout_worker import RolloutWorker
    from ray.rllib.policy.policy_map import PolicyMap
    from typing_extensions import NotRequired

    from rllib_restore_fix.state.policy_stack.worker import FullStateWorker

# Maps each worker attribute to the setting that provides its initial value.
POLICY_MAPPING = {"policy_mapping_fn": "policy_mapping_fn", "is_policy_to_train": "policies_to_train"}
# The worker writes these into each policy's config.
_WORKER_SPECIFIC_KEYS = ("worker_index", "__policy_id", "tf_session_args", "simple_optimizer", "_is_atari")


class PoliciesState(TypedDict):
    """The stored set of policies of one worker."""

    names: list[str]
    order: NotRequired[list[str]]
    """The ids of the cached policies, least recently used first. A stock checkpoint lacks it."""
    added: dict[str, Any]
    """The entries of `FullStateWorker.added_policy_specs`, each of which may load as an `UnavailableValue`."""
    routing: dict[str, FingerprintedValue]
    """The result of `attach_fingerprint` for each attribute in `POLICY_MAPPING`."""


class SwappedOutState(TypedDict):
    """The stored policies that one worker has swapped out to the object store."""

    states: dict[str, Any]
    """The result of each policy's `get_state`, which may load as an `UnavailableValue`."""
    order: list[str]


def get_policy_overrides(
    policy_config: AlgorithmConfig | dict[str, Any] | None, algorithm_config: AlgorithmConfig
) -> dict[str, Any]:
    """Return the entries of `policy_config` that differ from `algorithm_config`.

    Only these are stored, so that config overrides at a restore apply to all other entries.
    """
    shared = algorithm_config.to_dict()
    entries = policy_config.to_dict() if isinstance(policy_config, AlgorithmConfig) else policy_config or {}
    return {
        key: value
        for key, value in entries.items()
        if key not in _WORKER_SPECIFIC_KEYS
        and (key not in shared or compute_fingerprint(value) != compute_fingerprint(shared[key]))
    }


def _capture_policies(worker: FullStateWorker, context: SaveContext) -> PoliciesState:
    policy_ids = sorted(get_policy_map(worker).keys())
    return {
        "names": policy_ids,
        "order": list(get_policy_map(worker)._deque),
        "added": {
            policy_id: PickledValue(f"the spec of policy {policy_id!r}", spec)
            for policy_id, spec in worker.added_policy_specs.items()
            if policy_id in policy_ids
        },
        "routing": {attribute: attach_fingerprint(getattr(worker, attribute)) for attribute in POLICY_MAPPING},
    }


def _check_policies(worker: FullStateWorker, saved: PoliciesState, context: RestoreContext) -> None:
    current_ids = list(get_policy_map(worker).keys())
    check_module_ids(current_ids, saved["names"], context)
    added_ids, _ = diff_module_ids(current_ids, saved["names"], context)
    for policy_id in added_ids:
        if isinstance(spec := saved["added"].get(policy_id), UnavailableValue):
            raise RestoreError(f"Cannot rebuild policy {policy_id!r}: {spec.reason}.")


def _apply_policies(worker: FullStateWorker, saved: PoliciesState, context: RestoreContext) -> None:
    added_ids, removed_ids = diff_module_ids(list(get_policy_map(worker).keys()), saved["names"], context)
    for policy_id in removed_ids:
        worker.remove_policy(policy_id=policy_id)
        worker.filters.pop(policy_id, None)
        worker.added_policy_specs.pop(policy_id, None)
    for policy_id in added_ids:
        spec: Any = saved["added"].get(policy_id) or get_spec_fields(worker.policy_dict[policy_id])
        cls, observation_space, action_space, config = spec
        worker.add_policy(policy_id, cls, observation_space=observation_space, action_space=action_space, config=config)
    _restore_lru_order(get_policy_map(worker), saved.get("order", []))
    for attribute, entry in saved["routing"].items():
        is_overridden = POLICY_MAPPING[attribute] in context.changed_settings
        setattr(worker, attribute, choose_mapping_value(entry, getattr(worker, attribute), is_overridden))


def _restore_lru_order(policy_map: PolicyMap, policy_ids: list[str]) -> None:
    """Access `policy_ids` in order, which determines the policy that `policy_map` swaps out next."""
    for policy_id in policy_ids:
        policy_map.get(policy_id)


def fetch_swapped_out_states(worker: RolloutWorker) -> dict[str, dict[str, Any]]:
    """Return the state of each swapped-out policy from the object store, without swapping it in."""
    policy_map = get_policy_map(worker)
    references = policy_map._policy_state_refs.items()
    return {policy_id: ray.get(reference) for policy_id, reference in references if policy_id not in policy_map.cache}


def _capture_swapped_out(worker: RolloutWorker, context: SaveContext) -> SwappedOutState | None:
    states: dict[str, Any] = {
        policy_id: PickledValue(f"the state of policy {policy_id!r}", state)
        for policy_id, state in fetch_swapped_out_states(worker).items()
    }
    return {"states": states, "order": list(get_policy_map(worker)._deque)} if states else None


def _check_swapped_out(worker: RolloutWorker, saved: SwappedOutState, context: RestoreContext) -> None:
    capacity, saved_count = get_policy_map(worker).capacity, len(saved["order"])
    if capacity < saved_count:
        raise ConfigError(
            f"policy_map_capacity is {capacity}, but the checkpoint has {saved_count} policies that are not swapped "
            f"out. Set it to at least {saved_count}."
        )


def _apply_swapped_out(worker: RolloutWorker, saved: SwappedOutState, context: RestoreContext) -> None:
    policy_map = get_policy_map(worker)
    for policy_id, state in saved["states"].items():
        if isinstance(state, UnavailableValue):
            context.record_loss(SWAPPED_OUT.name, state.reason)
        elif policy_id in policy_map:
            policy = policy_map[policy_id]
            # The current config replaces the saved one, so that overrides apply.
            config = policy.config | {"__policy_id": state["policy_spec"]["config"]["__policy_id"]}
            policy.set_state(state | {"policy_spec": state["policy_spec"] | {"config": config}})
    _restore_lru_order(policy_map, saved["order"])


def _capture_config_mapping(algorithm: Algorithm, context: SaveContext) -> dict[str, FingerprintedValue] | None:
    config = compat.get_config(algorithm)
    return capture_policy_mapping(config) if compat.is_multi_agent(config) else None


def _apply_config_mapping(algorithm: Algorithm, saved: dict[str, FingerprintedValue], context: RestoreContext) -> None:
    apply_policy_mapping(compat.get_config(algorithm), saved, context)


WORKER_MODULES: Part[FullStateWorker, PoliciesState] = Part(
    "modules", _capture_policies, _apply_policies, _check_policies
)
SWAPPED_OUT: Part[RolloutWorker, SwappedOutState] = Part(
    "swapped_out_policies", _capture_swapped_out, _apply_swapped_out, _check_swapped_out, replicated=True
)
ALGORITHM_MODULES: Part[Algorithm, dict[str, FingerprintedValue]] = Part(
    "modules", _capture_config_mapping, _apply_config_mapping
)

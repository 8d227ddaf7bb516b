"""Access to a worker's policies, and the conversion of a part of one policy into a part of a worker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from rllib_restore_fix.config.fingerprint import compute_fingerprint
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext, StateT

if TYPE_CHECKING:
    from collections.abc import Mapping

    from ray.rllib.evaluation.rollout_worker import RolloutWorker
    from ray.rllib.policy.policy import Policy
    from ray.rllib.policy.policy_map import PolicyMap


def get_policy_map(worker: RolloutWorker) -> PolicyMap:
    """Return `worker.policy_map` with the type that it has after construction. Ray annotates it as optional."""
    return cast("PolicyMap", worker.policy_map)


def get_cached_policies(worker: RolloutWorker) -> dict[str, Policy]:
    """Return the policies that are not swapped out, sorted by id. A `policy_map` lookup would swap policies."""
    return dict(sorted(get_policy_map(worker).cache.items()))


def get_policy_id(policy: Policy) -> str:
    """Return the id under which `policy` was built."""
    return str(policy.config.get("__policy_id"))


def get_built_config(policy: Policy) -> dict[str, Any]:
    """Return a copy of the config of `policy` as it was before any callback modified it."""
    return dict(getattr(policy, "_built_config", policy.config))


def fingerprint_policy_settings(config: Mapping[str, object], *settings: str) -> list[object]:
    """Return the unredacted fingerprint of each of `settings` in a policy's `config`."""
    return [compute_fingerprint(config.get(setting)) for setting in settings]


def make_worker_part(part: Part[Policy, StateT]) -> Part[RolloutWorker, dict[str, StateT]]:
    """Return a part that runs `part` on each cached policy of a worker, and stores the states by policy id."""

    def capture_policies(worker: RolloutWorker, context: SaveContext) -> dict[str, StateT] | None:
        states = {policy_id: part.capture(policy, context) for policy_id, policy in get_cached_policies(worker).items()}
        return {policy_id: state for policy_id, state in states.items() if state is not None} or None

    def check_policies(worker: RolloutWorker, saved: dict[str, StateT], context: RestoreContext) -> None:
        for policy_id, policy in get_cached_policies(worker).items():
            if part.check and policy_id in saved:
                part.check(policy, saved[policy_id], context)

    def apply_policies(worker: RolloutWorker, saved: dict[str, StateT], context: RestoreContext) -> None:
        for policy_id, policy in get_cached_policies(worker).items():
            if policy_id in saved:
                part.apply(policy, saved[policy_id], context)
            elif part.fallback:
                part.fallback(policy, context)

    def apply_fallbacks(worker: RolloutWorker, context: RestoreContext) -> None:
        apply_policies(worker, {}, context)

    return Part(
        part.name,
        capture_policies,
        apply_policies,
        check_policies,
        apply_fallbacks,
        # Runner 0 trains the policies, so after a topology change every runner receives its state.
        replicated=True,
        fallback_description=part.fallback_description,
    )

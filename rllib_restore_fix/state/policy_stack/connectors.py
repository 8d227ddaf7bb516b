"""A worker's observation filters and custom connectors. Filters are modified in place, so that they stay synced."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, TypedDict

import tree
from ray.rllib.connectors.connector import Connector, ConnectorContext

from rllib_restore_fix.protocol import has_protocol
from rllib_restore_fix.serialization.columns import PickledValue, UnavailableValue
from rllib_restore_fix.state.core.attributes import index_by_class_name
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.policy_stack.per_policy import get_cached_policies

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ray.rllib.evaluation.rollout_worker import RolloutWorker
    from ray.rllib.policy.policy import Policy
    from ray.rllib.utils.filter import MeanStdFilter

_STATISTICS_ATTRIBUTES = ("running_stats", "buffer")

FilterState = dict[str, list[dict[str, Any]]]
"""For each of `_STATISTICS_ATTRIBUTES`, the fields of the `RunningStat` of each observation component."""


class ConnectorsState(TypedDict):
    """The stored filters and custom connectors of one worker, both by policy id."""

    filters: dict[str, FilterState]
    users: dict[str, dict[str, object]]
    """The parameters that each custom connector's `to_state` returns."""


def get_connectors(policy: Policy) -> dict[str, Connector]:
    """Return the agent connectors and action connectors of `policy` by class name."""
    pipelines: list[Any] = [policy.agent_connectors, policy.action_connectors]
    return index_by_class_name(connector for pipeline in pipelines if pipeline for connector in pipeline.connectors)


def get_filter_connector(policy: Policy) -> Any:
    """Return the first connector of `policy` that has a `filter` attribute, or None."""
    return next((connector for connector in get_connectors(policy).values() if hasattr(connector, "filter")), None)


def get_filter_state(observation_filter: MeanStdFilter) -> FilterState:
    """Return a shallow copy of the statistics of `observation_filter`."""
    return {
        attribute: [dict(vars(stats)) for stats in tree.flatten(getattr(observation_filter, attribute))]
        for attribute in _STATISTICS_ATTRIBUTES
    }


def _get_stateful_filters(worker: RolloutWorker) -> dict[str, Any]:
    return {
        policy_id: observation_filter
        for policy_id, observation_filter in worker.filters.items()
        if hasattr(observation_filter, "running_stats")
    }


@contextlib.contextmanager
def preserve_filter_buffers(worker: RolloutWorker) -> Iterator[None]:
    """Restore the filters' unsynced statistics after the block. `RolloutWorker.get_state` discards them."""
    filters = list(_get_stateful_filters(worker).values())
    buffers = [observation_filter.buffer for observation_filter in filters]
    try:
        yield
    finally:
        for observation_filter, buffer in zip(filters, buffers, strict=True):
            observation_filter.buffer = buffer


def _capture_custom_connectors(policy: Policy) -> dict[str, object]:
    states: dict[str, object] = {}
    for name, connector in get_connectors(policy).items():
        if not type(connector).__module__.startswith("ray.") and not has_protocol(connector):
            with contextlib.suppress(NotImplementedError, TypeError):
                states[name] = PickledValue(f"the state of {name}", connector.to_state()[1])
    return states


def _apply_custom_connectors(policy: Policy, states: dict[str, object]) -> None:
    for name, connector in get_connectors(policy).items():
        if name in states and not isinstance(states[name], UnavailableValue):
            rebuilt = type(connector).from_state(ConnectorContext.from_policy(policy), states[name])
            vars(connector).update(vars(rebuilt))


def _capture_connectors(worker: RolloutWorker, context: SaveContext) -> ConnectorsState | None:
    custom_states = {
        policy_id: states
        for policy_id, policy in get_cached_policies(worker).items()
        if (states := _capture_custom_connectors(policy))
    }
    filter_states = {
        policy_id: get_filter_state(observation_filter)
        for policy_id, observation_filter in _get_stateful_filters(worker).items()
    }
    return {"filters": filter_states, "users": custom_states} if filter_states or custom_states else None


def _check_connectors(worker: RolloutWorker, saved: ConnectorsState, context: RestoreContext) -> None:
    unmatched = (saved["filters"].keys() ^ _get_stateful_filters(worker).keys()) & get_cached_policies(worker).keys()
    if unmatched:
        context.record_loss(
            "connectors", f"the filter of {', '.join(sorted(unmatched))}: in only one of checkpoint and config"
        )


def _apply_connectors(worker: RolloutWorker, saved: ConnectorsState, context: RestoreContext) -> None:
    for policy_id, policy in get_cached_policies(worker).items():
        _apply_custom_connectors(policy, saved["users"].get(policy_id, {}))
        if connector := get_filter_connector(policy):
            worker.filters[policy_id] = connector.filter
    for policy_id, observation_filter in _get_stateful_filters(worker).items():
        for attribute, states in saved["filters"].get(policy_id, {}).items():
            for stats, state in zip(tree.flatten(getattr(observation_filter, attribute)), states, strict=True):
                vars(stats).update(state)
        if not context.is_same_worker:
            # The total already includes another worker's unsynced statistics.
            observation_filter.reset_buffer()


CONNECTORS: Part[RolloutWorker, ConnectorsState] = Part(
    "connectors", _capture_connectors, _apply_connectors, _check_connectors, replicated=True
)

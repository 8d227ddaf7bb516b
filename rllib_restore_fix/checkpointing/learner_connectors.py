"""Moves the state of the learner connector, which runs in the aggregators if there are any, or else in the learners."""

from collections.abc import Collection, Mapping
from typing import Any

from rllib_restore_fix.state.core.part import RestoreContext
from rllib_restore_fix.state.core.workers import AGGREGATOR, LEARNER, PRIMARY_LEARNER, Worker, WorkerId
from rllib_restore_fix.state.user.process import GRAPH_KEY, USER_STATE_PART, list_patched_objects

# The stored name of each connector in the learner pipeline starts with this.
_NAME_PREFIX = "learner/"


def find_connector_source(role: str, saved_ids: Collection[WorkerId], has_aggregators: bool) -> WorkerId | None:
    """Return the saved worker with the connector state for `role`, or None if the connector has not moved."""
    saved_aggregators = [saved_id for saved_id in saved_ids if saved_id.role == AGGREGATOR]
    if role not in (LEARNER, AGGREGATOR) or bool(saved_aggregators) == has_aggregators:
        return None
    return min(saved_aggregators, default=PRIMARY_LEARNER)


def replace_connector_states(
    worker: Worker, states: Mapping[str, Any], source_states: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the part states `states` of `worker`, with the state of connectors taken from `source_states`."""
    if getattr(worker, "_learner_connector", None) is None:
        source_states = {}
    user_state = states.get(USER_STATE_PART, {"states": {}, "unsaved": {}})
    source_objects = source_states.get(USER_STATE_PART, {}).get("states", {})
    objects = {name: state for name, state in user_state["states"].items() if not name.startswith(_NAME_PREFIX)}
    objects |= {name: state for name, state in source_objects.items() if name.startswith(_NAME_PREFIX)}
    # Empty states are included, so that each part's check reports the connectors that have no saved state.
    return {
        **states,
        "connectors": source_states.get("connectors", {}),
        USER_STATE_PART: user_state | {"states": objects},
    }


def check_connector_attributes(source_states: Mapping[str, Any], context: RestoreContext) -> None:
    """Record a loss for the automatically saved attributes of connectors, which are bound to their worker's role."""
    names = list_patched_objects(source_states[GRAPH_KEY]) if GRAPH_KEY in source_states else []
    if names := [name for name in names if name.startswith(_NAME_PREFIX)]:
        context.record_loss(
            USER_STATE_PART,
            f"the attributes of {', '.join(names)} cannot move between a learner and an aggregator; keep "
            "num_aggregator_actors_per_learner zero or nonzero, or list them in checkpoint_attributes",
        )

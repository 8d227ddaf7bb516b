"""Counters, and any entries that a subclass adds to RLlib's `get_state`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict, cast

from rllib_restore_fix.state.core.attributes import select_attributes, set_attributes
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext

if TYPE_CHECKING:
    from ray.rllib.utils.checkpoints import Checkpointable

    from rllib_restore_fix.state.core.workers import Worker

# The keys of each role's `get_state` that other parts save.
_CONNECTOR_COMPONENTS = ("env_to_module_connector", "module_to_env_connector")
ALGORITHM_COMPONENTS = ("learner_group", "env_runner", "eval_env_runner", "metrics_logger", *_CONNECTOR_COMPONENTS)
_LEARNER_COMPONENTS = ("rl_module", "optimizer", "metrics_logger", "should_module_be_updated")
_RUNNER_COMPONENTS = ("rl_module", "agent_to_module_mapping_fn", *_CONNECTOR_COMPONENTS)


class CountersState(TypedDict):
    """The stored counters of one worker."""

    state: dict[str, Any]
    """The result of `get_state`, without the components that other parts save."""
    attributes: dict[str, Any]


def _make_counters_part(
    excluded_components: tuple[str, ...], attribute_names: tuple[str, ...]
) -> Part[Worker, CountersState]:
    def capture_counters(worker: Worker, context: SaveContext) -> CountersState:
        state = worker.get_state(not_components=list(excluded_components)) if hasattr(worker, "get_state") else {}
        return {
            "state": {key: state[key] for key in state if key not in excluded_components},
            "attributes": select_attributes(worker, attribute_names),
        }

    def apply_counters(worker: Worker, saved: CountersState, context: RestoreContext) -> None:
        if state := {key: value for key, value in saved["state"].items() if key not in excluded_components}:
            cast("Checkpointable", worker).set_state(state)
        # Set directly, because `set_state` never decreases `_weights_seq_no`.
        set_attributes(worker, saved["attributes"])

    return Part("counters", capture_counters, apply_counters)


ALGORITHM_COUNTERS = _make_counters_part(
    ALGORITHM_COMPONENTS, ("_time_total", "_timesteps_total", "_episodes_total", "_counters")
)
LEARNER_COUNTERS = _make_counters_part(
    _LEARNER_COMPONENTS, ("_weights_seq_no", "last_update_ts_by_mid", "_last_update_ts_by_mid")
)
RUNNER_COUNTERS = _make_counters_part(_RUNNER_COMPONENTS, ("_weights_seq_no",))

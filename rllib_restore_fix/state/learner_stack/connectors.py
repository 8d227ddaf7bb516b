"""The state of connectors, mainly the statistics of observation filters."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import tree
from ray.rllib.connectors.env_to_module import MeanStdFilter

from rllib_restore_fix.state.core.attributes import index_by_class_name
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.connectors.connector_v2 import ConnectorV2

    from rllib_restore_fix.state.core.workers import Worker

# Maps each stored pipeline name to its attributes on a runner, an algorithm without a local runner, or a learner.
_PIPELINE_ATTRIBUTES = {
    "env_to_module": ("_env_to_module", "env_to_module_connector"),
    "module_to_env": ("_module_to_env", "module_to_env_connector"),
    "learner": ("_learner_connector",),
}
# Added to each agent's entry in the state of a MeanStdFilter.
_BUFFER_KEY = "buffer"

ConnectorsState = dict[str, dict[Any, Any]]
"""The result of each connector's own `get_state`, under the keys of `get_connectors`."""


def get_connectors(worker: Worker) -> dict[str, ConnectorV2]:
    """Return the connectors of all pipelines of `worker`, by "pipeline name/class name"."""
    connectors = {}
    for pipeline_name, attributes in _PIPELINE_ATTRIBUTES.items():
        for attribute in attributes:
            pipeline = getattr(worker, attribute, None)
            for name, connector in index_by_class_name(getattr(pipeline, "connectors", ())).items():
                connectors[f"{pipeline_name}/{name}"] = connector
    return connectors


def _get_connector_state(connector: ConnectorV2) -> dict[Any, Any]:
    state: dict[Any, Any] = connector.get_state()
    if isinstance(connector, MeanStdFilter):
        for agent_id in state:
            # In older versions, a filter also accumulates statistics in a buffer that `get_state` omits.
            buffer = getattr(_get_filters(connector)[agent_id], "buffer", ())
            if buffered := [vars(stats) for stats in tree.flatten(buffer) if stats.num_pushes]:
                state[agent_id][_BUFFER_KEY] = buffered
    return state


def _get_filters(connector: MeanStdFilter) -> dict[Any, Any]:
    """Return the filters by agent id. They exist once `get_state` or `set_state` has run."""
    return connector._filters  # type: ignore[return-value]


def _capture_connectors(worker: Worker, context: SaveContext) -> ConnectorsState | None:
    states = {name: _get_connector_state(connector) for name, connector in get_connectors(worker).items()}
    return {name: state for name, state in states.items() if state} or None


def _check_connectors(worker: Worker, saved: ConnectorsState, context: RestoreContext) -> None:
    current = _capture_connectors(worker, SaveContext()) or {}
    if unmatched := (saved.keys() - get_connectors(worker).keys()) | (current.keys() - saved.keys()):
        context.record_loss("connectors", f"{', '.join(sorted(unmatched))}: in only one of checkpoint and config")


def _apply_connectors(worker: Worker, saved: ConnectorsState, context: RestoreContext) -> None:
    for name, connector in get_connectors(worker).items():
        if name in saved:
            connector.set_state(saved[name])
            if isinstance(connector, MeanStdFilter):
                _fix_filters(connector, saved[name], context.is_same_worker)


def _fix_filters(connector: MeanStdFilter, saved: dict[Any, Any], is_same_worker: bool) -> None:
    """Correct what `connector.set_state(saved)` omits or overwrites."""
    for agent_id, agent_filter in _get_filters(connector).items():
        if (
            is_same_worker
            and hasattr(agent_filter, "buffer")
            and (buffered := saved.get(agent_id, {}).get(_BUFFER_KEY))
        ):
            for stats, fields in zip(tree.flatten(agent_filter.buffer), buffered, strict=True):
                vars(stats).update(fields)
        # The saved state includes these options, but the current config takes precedence.
        agent_filter.demean, agent_filter.destd = connector.de_mean_to_zero, connector.de_std_to_one
        agent_filter.clip = connector.clip_by_value
        if not is_same_worker:
            # Each runner adds its delta to the total at the next sync. Another runner's delta would count twice.
            for stats in tree.flatten(agent_filter.running_stats):
                vars(stats).update({name: value * 0 for name, value in vars(stats).items() if "delta" in name})


def _get_connector_owner(algorithm: Algorithm) -> Worker:
    # An offline algorithm has no runner group, for which older Ray's `env_runner` property raises.
    return getattr(algorithm, "env_runner", None) or algorithm


def _capture_merged_connectors(algorithm: Algorithm, context: SaveContext) -> ConnectorsState | None:
    return _capture_connectors(_get_connector_owner(algorithm), context)


def _apply_merged_connectors(algorithm: Algorithm, saved: ConnectorsState, context: RestoreContext) -> None:
    _apply_connectors(algorithm, saved, RestoreContext(is_same_worker=False))


CONNECTORS: Part[Worker, ConnectorsState] = Part(
    "connectors", _capture_connectors, _apply_connectors, _check_connectors
)
MERGED_CONNECTORS: Part[Algorithm, ConnectorsState] = Part(
    "connectors", _capture_merged_connectors, _apply_merged_connectors
)

"""The metrics of DreamerV3's workers. From Ray 2.24 on, they contain the step counts that determine when it trains."""

from typing import Any

from rllib_restore_fix.serialization.columns import UnavailableValue
from rllib_restore_fix.state.core.attributes import select_attributes, set_attributes
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.policy_stack.counters import ALGORITHM_METRICS

_LOGGER_KEY = "metrics"


def _capture_metrics(worker: Any, context: SaveContext) -> dict[str, Any] | None:
    state = ALGORITHM_METRICS.capture(worker, context) or {}
    if hasattr(worker, "metrics"):
        state[_LOGGER_KEY] = worker.metrics
    return state or None


def _apply_metrics(worker: Any, saved: dict[str, Any], context: RestoreContext) -> None:
    ALGORITHM_METRICS.apply(worker, {key: value for key, value in saved.items() if key != _LOGGER_KEY}, context)
    logger = saved.get(_LOGGER_KEY)
    if logger is not None and not isinstance(logger, UnavailableValue) and hasattr(worker, "metrics"):
        # In place, because a traced update function refers to the logger.
        worker.metrics.stats = logger.stats


def _capture_counters(worker: object, context: SaveContext) -> dict[str, Any] | None:
    return select_attributes(worker, ["_weights_seq_no"]) or None


def _apply_counters(worker: object, saved: dict[str, Any], context: RestoreContext) -> None:
    set_attributes(worker, saved)


COUNTERS: Part[object, dict[str, Any]] = Part("counters", _capture_counters, _apply_counters)
METRICS: Part[Any, dict[str, Any]] = Part("metrics", _capture_metrics, _apply_metrics)

"""The `MetricsLogger` API and the result keys, which differ between Ray versions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rllib_restore_fix.compat.features import find_symbol, has_parameter
from rllib_restore_fix.compat.version import RAY_VERSION

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

LIFETIME_STEPS = "num_env_steps_sampled_lifetime"
# Before Ray 2.40, the count that RLlib uses is at the top level, and the one in this section is too large.
_LIFETIME_SECTION: Any = "env_runners" if RAY_VERSION >= (2, 40) else None
_LOGGER_CLASS = find_symbol("ray.rllib.utils.metrics.metrics_logger:MetricsLogger")
STATS_CLASSES: dict[str, type] | None = find_symbol("ray.rllib.utils.metrics.metrics_logger:DEFAULT_STATS_CLS_LOOKUP")
"""The class for each `reduce` method, or None in versions that have a single `Stats` class."""
RUNNERS_REPORT_SYNCED_STEPS = STATS_CLASSES is None
"""Whether a runner's metrics contain the lifetime step count that the algorithm sends to it."""
_STATS_CLASS = find_symbol("ray.rllib.utils.metrics.stats:Stats")
METRICS_TRACK_REPORTERS = STATS_CLASSES is None and _STATS_CLASS is not None and hasattr(_STATS_CLASS(), "id_")
"""Whether the algorithm subtracts each runner's previous lifetime count by its id, so that a new id counts in full."""


def get_lifetime_steps(metrics: MetricsLogger) -> int:
    """Return the lifetime count of sampled steps in an algorithm's `metrics`, or 0 if it has none."""
    sections = [metrics.stats.get(_LIFETIME_SECTION, {}), metrics.stats] if _LIFETIME_SECTION else [metrics.stats]
    return next(filter(None, (int(stats[LIFETIME_STEPS].peek()) for stats in sections if LIFETIME_STEPS in stats)), 0)


def get_lifetime_agent_steps(metrics: MetricsLogger) -> int:
    """Return the lifetime count of sampled agent steps in an algorithm's `metrics`, summed over the agents."""
    entries = metrics.stats.get(_LIFETIME_SECTION, metrics.stats).get("num_agent_steps_sampled_lifetime", {})
    return int(sum(entry.peek() for entry in entries.values()))


def add_lifetime_steps(metrics: MetricsLogger, steps: int) -> None:
    """Add `steps` to the lifetime count of sampled steps in `metrics`, as if a runner had reported them."""
    runner_metrics = _LOGGER_CLASS()
    options = {"reduce": "lifetime_sum" if STATS_CLASSES else "sum"} | (
        {"with_throughput": True} if has_parameter(runner_metrics.log_value, "with_throughput") else {}
    )
    runner_metrics.log_value(LIFETIME_STEPS, steps, **options)
    aggregate = getattr(metrics, "aggregate", None) or metrics.merge_and_log_n_dicts
    aggregate([runner_metrics.reduce()], key=_LIFETIME_SECTION)


def get_metrics_logger_options(config: AlgorithmConfig, root: bool) -> dict[str, Any]:
    """Return the constructor arguments of a `MetricsLogger`. `root` is true for the algorithm's own logger."""
    options = {"root": root, "stats_cls_lookup": getattr(config, "stats_cls_lookup", None)}
    return {name: value for name, value in options.items() if has_parameter(_LOGGER_CLASS, name)}


def get_mean_return(result: Mapping[str, Any]) -> float | None:
    """Return the mean episode return in an iteration's `result`, or None if no episode has finished.

    Offline algorithms have no training episodes, so the evaluation episodes are the fallback.
    """
    for section in (result, result.get("evaluation", {})):
        mean = section.get("env_runners", {}).get("episode_return_mean", section.get("episode_reward_mean"))
        if mean is not None and not math.isnan(mean):
            return float(mean)
    return None

"""Metrics, including the lifetime counts that drive schedules, warm-up and target network updates."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Any, cast

import torch
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_restore_fix import compat
from rllib_restore_fix.serialization.nested import iter_leaves
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.core.workers import RUNNER, WorkerId, call_on_workers
from rllib_restore_fix.state.learner_stack.weights import get_device

if TYPE_CHECKING:
    from collections.abc import Callable

    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.env.env_runner import EnvRunner
    from ray.rllib.utils.checkpoints import Checkpointable

    from rllib_restore_fix.state.core.workers import Worker

_LIFETIME_STEPS = "num_env_steps_sampled_lifetime"
_RESET_ID_PREFIX = "reset-"

MetricsState = dict[Any, Any]
"""`MetricsLogger.stats`: nested dicts whose keys are metric names, agent ids or module ids."""


class SavableMetricsLogger(MetricsLogger):
    """A logger whose `get_state` works with integer agent ids. RLlib's fails, because it joins keys into strings."""

    def get_state(self) -> dict[str, Any]:
        """Return RLlib's state without the entries under non-string keys, which it would restore under other keys."""
        logger = MetricsLogger()
        logger.stats = _filter_stats(self.stats, lambda key, entry: isinstance(key, str))
        return dict(logger.get_state())


def get_metrics_logger(worker: Worker) -> MetricsLogger:
    """Return `worker.metrics` with the type that it has after construction. Ray annotates it as optional."""
    return cast(MetricsLogger, worker.metrics)


def _filter_stats(stats: MetricsState, predicate: Callable[[object, object], bool]) -> MetricsState:
    """Return a copy of nested dicts with only the entries, at any depth, for which `predicate(key, entry)` is true."""
    return {
        key: _filter_stats(entry, predicate) if isinstance(entry, dict) else entry
        for key, entry in stats.items()
        if predicate(key, entry)
    }


def get_lifetime_steps(algorithm: Algorithm, unit: str = "env_steps") -> int:
    """Return the number of steps sampled so far. `unit` is "env_steps" or "agent_steps"."""
    get_steps = compat.get_lifetime_agent_steps if unit == "agent_steps" else compat.get_lifetime_steps
    return get_steps(get_metrics_logger(algorithm))


def reset_step_baseline(runner: EnvRunner, lifetime_steps: int) -> None:
    """Set the runner's lifetime step count to its share of `lifetime_steps` and flush its metrics.

    Before Ray 2.53, it would otherwise report the restored count as newly sampled steps.
    """
    if compat.RUNNERS_REPORT_SYNCED_STEPS:
        runner_steps = lifetime_steps // (runner.config.num_env_runners or 1)
        cast("Checkpointable", runner).set_state({_LIFETIME_STEPS: runner_steps})
        runner.metrics.reduce()
        if compat.METRICS_TRACK_REPORTERS:
            runner.metrics.stats[_LIFETIME_STEPS].id_ = f"{_RESET_ID_PREFIX}{uuid.uuid4()}"


def register_step_baselines(algorithm: Algorithm) -> None:
    """Tell the algorithm's metrics the counts that `reset_step_baseline` has set, so that they are not added again."""
    if not compat.METRICS_TRACK_REPORTERS:
        return
    total = get_metrics_logger(algorithm).stats.get("env_runners", {}).get(_LIFETIME_STEPS)
    if total is None:
        return
    for baselines in call_on_workers(algorithm, RUNNER, _get_reset_baseline).values():
        for reporter_id, steps in baselines.items():
            total._prev_merge_values.setdefault(reporter_id, steps)


def _get_reset_baseline(runner: EnvRunner, worker_id: WorkerId) -> dict[str, int]:
    entry = runner.metrics.stats.get(_LIFETIME_STEPS)
    return {entry.id_: entry.peek()} if entry is not None and entry.id_.startswith(_RESET_ID_PREFIX) else {}


def _capture_metrics(worker: Worker, context: SaveContext) -> MetricsState:
    return get_metrics_logger(worker).stats


def _capture_aggregator_metrics(worker: Worker, context: SaveContext) -> MetricsState | None:
    # Ray 2.40's aggregators have no metrics.
    return _capture_metrics(worker, context) if hasattr(worker, "metrics") else None


def _apply_metrics(worker: Worker, stats: MetricsState, context: RestoreContext) -> None:
    if not context.is_same_worker:
        return
    if "metrics_num_episodes_for_smoothing" in context.changed_settings:
        # RLlib recreates the dropped entries with the new window.
        stats = _filter_stats(stats, lambda key, entry: (getattr(entry, "_window", None) or 1) == 1)
    if context.dropped_modules:
        stats = _filter_stats(stats, lambda key, entry: key not in context.dropped_modules)
    get_metrics_logger(worker).stats = stats
    for _, entry in iter_leaves(stats):
        # Unreduced tensors must be on the same device as those that are logged next.
        for index, value in enumerate(list(getattr(entry, "values", ()))):
            if torch.is_tensor(value):
                entry.values[index] = value.to(get_device(worker))


def _apply_runner_metrics(runner: EnvRunner, stats: MetricsState | None, context: RestoreContext) -> None:
    """`stats` is None in a stock checkpoint."""
    _apply_metrics(runner, stats or {}, context)
    if stats is None or not context.is_same_worker:
        reset_step_baseline(runner, context.env_steps)


METRICS: Part[Worker, MetricsState] = Part("metrics", _capture_metrics, _apply_metrics)
AGGREGATOR_METRICS: Part[Worker, MetricsState] = Part("metrics", _capture_aggregator_metrics, _apply_metrics)
RUNNER_METRICS: Part[EnvRunner, MetricsState] = Part("metrics", _capture_metrics, _apply_runner_metrics)

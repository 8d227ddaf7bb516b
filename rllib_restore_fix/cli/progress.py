"""Shows the progress of training: a bar in a terminal, and a line for each iteration elsewhere."""

import time
from collections.abc import Sequence
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from rllib_restore_fix.manager.stop_conditions import (
    ITERATION,
    STEPS,
    TIME,
    Metrics,
    StopCondition,
    normalize_metric_name,
)

_MAX_DISPLAYED_S = 1e9


class TrainingProgress:
    """Estimates the progress towards the first of `conditions` on a counter or on time, from `initial` metrics."""

    def __init__(self, console: Console, conditions: Sequence[StopCondition], initial: Metrics) -> None:
        self._console, self._initial, self._start_time = console, initial, time.monotonic()
        self._targets = {
            name: condition.threshold
            for condition in conditions
            if (name := normalize_metric_name(condition.metric)) in (ITERATION, STEPS, TIME)
            and condition.threshold > 0
            and not condition.is_upper_bound
        }
        self._mean_return = initial.get_mean_return()
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal)
        self._task_id = self._bar.add_task(
            self._format_status(initial), total=1 if self._targets else None, completed=0
        )
        self._bar.update(self._task_id, completed=self._compute_fraction(initial))

    def __enter__(self) -> "TrainingProgress":
        self._bar.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def show_iteration(self, metrics: Metrics) -> None:
        """Display the iteration that has just finished with `metrics`."""
        if (mean_return := metrics.get_mean_return()) is not None:
            self._mean_return = mean_return
        status = self._format_status(metrics)
        self._bar.update(self._task_id, completed=self._compute_fraction(metrics), description=status)
        if not self._console.is_terminal:
            self._console.print(status)

    def _compute_fraction(self, metrics: Metrics) -> float:
        fractions = [(metrics.get_value(name) or 0) / target for name, target in self._targets.items()]
        return min(max(fractions, default=0), 1)

    def _estimate_remaining_s(self, metrics: Metrics) -> float | None:
        estimates = []
        for name, target in self._targets.items():
            value = metrics.get_value(name) or 0
            if (increase := value - (self._initial.get_value(name) or 0)) > 0:
                estimates.append(max(target - value, 0) / increase * (time.monotonic() - self._start_time))
        return min(*estimates, _MAX_DISPLAYED_S) if estimates else None

    def _format_status(self, metrics: Metrics) -> str:
        total = f"/{self._targets[ITERATION]:.0f}" if ITERATION in self._targets else ""
        clauses = [
            f"iteration {metrics.get_value(ITERATION) or 0:.0f}{total}: {metrics.get_value(STEPS) or 0:,.0f} steps"
        ]
        if self._mean_return is not None:
            clauses.append(f"return {self._mean_return:.2f}")
        if (remaining_s := self._estimate_remaining_s(metrics)) is not None:
            clauses.append(f"{timedelta(seconds=round(remaining_s))} left")
        return ", ".join(clauses)

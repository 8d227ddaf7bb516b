"""Decides after which iterations to save."""

import time
from datetime import timedelta

from rllib_restore_fix.errors import ConfigError

WALL_TIME_BUDGET = 0.01
MAX_INTERVAL_S = 600.0
DEFAULT_KEEP_LAST = 3


class SavePolicy:
    """When a save is due, for one run in one process.

    Args:
        every: A number of iterations, or a time. By default a save is due after the first iteration, and then as
            often as `WALL_TIME_BUDGET` allows, but at least every `MAX_INTERVAL_S`.

    Raises:
        ConfigError: `every` is neither a positive integer nor a positive `timedelta`.
    """

    def __init__(self, every: int | timedelta | None = None) -> None:
        is_valid = every > timedelta() if isinstance(every, timedelta) else every is None or is_count(every)
        if not is_valid:
            raise ConfigError(f"every must be a positive number of iterations or a timedelta, but is {every!r}.")
        self._every, self._start_time = every, time.monotonic()
        self._duration_s: float | None = 0.0

    def is_due(self, iteration: int) -> bool:
        """Return whether to save `iteration`, which has just finished."""
        if isinstance(self._every, int):
            return iteration % self._every == 0
        elapsed_s = time.monotonic() - self._start_time
        if self._every:
            return elapsed_s >= self._every.total_seconds()
        return self._duration_s is not None and elapsed_s >= min(self._duration_s / WALL_TIME_BUDGET, MAX_INTERVAL_S)

    def record_start(self) -> None:
        """Record that a save begins now."""
        self._start_time, self._duration_s = time.monotonic(), None

    def record_end(self) -> None:
        """Record that the save has ended. Its time in the background counts too, because it competes with training."""
        self._duration_s = time.monotonic() - self._start_time


def is_count(value: object, minimum: int = 1) -> bool:
    """Return whether `value` is an integer, other than a bool, of at least `minimum`."""
    return isinstance(value, int) and not isinstance(value, bool) and value >= minimum

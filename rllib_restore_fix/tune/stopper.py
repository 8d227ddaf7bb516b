"""The stopper of the searches that `rllib-restore run` starts.

Tune pickles it into `tuner.pkl`, so its name, its attribute and this module's path must not change.
"""

from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

from ray.tune import Stopper

from rllib_restore_fix.manager.stop_conditions import Metrics, StopCondition


class MetricStopper(Stopper):
    """Ends a trial once it meets any of `conditions`."""

    def __init__(self, conditions: Iterable[StopCondition]) -> None:
        self.conditions = sorted(map(astuple, conditions))

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        metrics = Metrics(result)
        return any(StopCondition(*fields).is_met(metrics) for fields in self.conditions)

    def stop_all(self) -> bool:
        """Return False, because each trial has to meet a condition itself."""
        return False

"""Saves and restores the results that `MedianStoppingRule` accumulates, each of them once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ray.tune.schedulers import MedianStoppingRule

from rllib_restore_fix.tune.internals.trials import get_checkpoint_result

if TYPE_CHECKING:
    from ray.tune.experiment import Trial

Result = dict[str, Any]
ResultChange = tuple[str, int, list[Result]]
"""A trial's id, an index, and the results that replace those of the trial from that index on."""


class ResultTracker:
    """Finds the results that a `MedianStoppingRule` has received since the previous call."""

    def __init__(self) -> None:
        self._count_and_last_result: dict[str, tuple[int, Result | None]] = {}

    def collect_changes(self, scheduler: MedianStoppingRule) -> list[ResultChange]:
        """Return the changes since the previous call. The first call returns all results."""
        results_by_id = {trial.trial_id: results for trial, results in scheduler._results.items()}
        changes: list[ResultChange] = []
        for trial_id in self._count_and_last_result | results_by_id:
            results = results_by_id.get(trial_id, [])
            count, last_result = self._count_and_last_result.get(trial_id, (0, None))
            start = count if 0 < count <= len(results) and results[count - 1] is last_result else 0
            if start != count or start < len(results):
                changes.append((trial_id, start, [_select_metrics(scheduler, result) for result in results[start:]]))
                self._count_and_last_result[trial_id] = len(results), results[-1] if results else None
        return changes


def apply_result_changes(
    changes: Iterable[ResultChange], get_trial: Callable[[str], Trial]
) -> defaultdict[Trial, list[Result]]:
    """Return the scheduler's results after all `changes`, starting from none."""
    results_by_id: dict[str, list[Result]] = defaultdict(list)
    for trial_id, start, results in changes:
        results_by_id[trial_id][start:] = results
    return defaultdict(list, {get_trial(trial_id): results for trial_id, results in results_by_id.items() if results})


def add_logged_results(scheduler: MedianStoppingRule, results_by_trial: dict[Trial, list[Result]]) -> None:
    """Give `scheduler` the flattened results from the trials' logs, without making it decide on them."""
    for trial, results in results_by_trial.items():
        if usable := [result for result in results if scheduler._time_attr in result and scheduler.metric in result]:
            scheduler._results[trial] = usable


def discard_repeated_results(scheduler: MedianStoppingRule, trials: Iterable[Trial]) -> None:
    """Drop the results after the checkpoint of each unfinished trial, which would otherwise count twice in its mean."""
    for trial in trials:
        if trial.is_finished():
            continue
        iteration = get_checkpoint_result(trial).get("training_iteration", 0)
        results = scheduler._results.get(trial, [])
        results[:] = [result for result in results if result.get("training_iteration", 0) <= iteration]
        if not results:
            scheduler._results.pop(trial, None)  # The scheduler reads the last element of every list.
        if scheduler._hard_stop:
            # The scheduler asserts that a stopped trial reports no result. A stop criterion now ends this one.
            scheduler._stopped_trials.discard(trial)


def _select_metrics(scheduler: MedianStoppingRule, result: Result) -> Result:
    if type(scheduler) is not MedianStoppingRule:
        return result  # A subclass may read any metric.
    keys = ("training_iteration", scheduler._time_attr, scheduler.metric)
    return {key: result[key] for key in keys if key in result}

"""A searcher wrapper that hides the trials that the searcher does not expect to hear from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ray.tune.search import Searcher


class TrialFilter(Searcher):
    """Forwards only the events of open trials, which `searcher` has suggested and has not seen complete.

    A restore can run a completed or failed trial again, or replace it with one that has a new id. Most searchers raise
    `KeyError` for such a trial. Tune stores `get_state` with the searcher's own state, under this class's name, which
    therefore must not change.

    Args:
        searcher: The searcher, or its outermost wrapper. Tune finds it by this attribute name.
        can_suggest: Returns whether the concurrency limit allows a new trial. `searcher` counts only the open ones.

    Attributes:
        open_trial_ids: The ids of the open trials.
        is_restored: Whether `set_state` was called. Stock Tune and journal version 1 store no state for this class.
    """

    def __init__(self, searcher: Searcher, can_suggest: Callable[[], bool]) -> None:
        # `Searcher.__init__` would only copy the metric and the mode, which the properties read from `searcher`.
        self.searcher = searcher
        self._can_suggest = can_suggest
        self.open_trial_ids: set[str] = set()
        self.is_restored = False

    def __getattr__(self, name: str) -> Any:
        if name == "searcher":  # Not set yet while the object is being copied.
            raise AttributeError(name)
        return getattr(self.searcher, name)

    @property
    def metric(self) -> str:
        """The metric of `searcher`."""
        return self.searcher.metric

    @property
    def mode(self) -> str:
        """The mode of `searcher`."""
        return self.searcher.mode

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        """Return the suggestion of `searcher`, and open the trial if there is one."""
        suggestion = self.searcher.suggest(trial_id) if self._can_suggest() else None
        if suggestion is not None and suggestion != Searcher.FINISHED:
            self.open_trial_ids.add(trial_id)
        return suggestion

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Forward `result` if the trial is open."""
        if trial_id in self.open_trial_ids:
            self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Close the trial and forward its completion, if it is open."""
        if trial_id in self.open_trial_ids:
            self.open_trial_ids.remove(trial_id)
            self.searcher.on_trial_complete(trial_id=trial_id, result=result, error=error)

    def on_pause(self, trial_id: str) -> None:
        """Forward this call of `HyperBandForBOHB` if the trial is open."""
        if trial_id in self.open_trial_ids:
            self.searcher.on_pause(trial_id)  # type: ignore[attr-defined]

    def on_unpause(self, trial_id: str) -> None:
        """Forward this call of `HyperBandForBOHB` if the trial is open."""
        if trial_id in self.open_trial_ids:
            self.searcher.on_unpause(trial_id)  # type: ignore[attr-defined]

    def add_evaluated_point(self, *args: Any, **kwargs: Any) -> None:
        """Add a point to `searcher`."""
        self.searcher.add_evaluated_point(*args, **kwargs)

    def get_state(self) -> dict[str, Any]:
        """Return the ids of the open trials."""
        return {"open_trial_ids": sorted(self.open_trial_ids)}

    def set_state(self, state: dict[str, Any]) -> None:
        """Apply a result of `get_state`."""
        self.open_trial_ids, self.is_restored = set(state["open_trial_ids"]), True

"""Adapts the resources that `ResourceChangingScheduler` has recorded to the current cluster."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ray.tune.execution.placement_groups import resource_dict_to_pg_factory
from ray.tune.schedulers import ResourceChangingScheduler, TrialScheduler

if TYPE_CHECKING:
    from ray.tune import PlacementGroupFactory
    from ray.tune.experiment import Trial


@contextlib.contextmanager
def suspend_resource_check(scheduler: TrialScheduler) -> Iterator[None]:
    """Let `scheduler` accept a trial whose resources differ from its base resources, as they do until it is scaled."""
    if not isinstance(scheduler, ResourceChangingScheduler):
        yield
        return
    base_resources, scheduler._base_trial_resources = scheduler._base_trial_resources, None
    try:
        yield
    finally:
        scheduler._base_trial_resources = base_resources or scheduler._base_trial_resources


def set_base_resources(scheduler: TrialScheduler, resources: PlacementGroupFactory) -> None:
    """Set the resources that a `ResourceChangingScheduler` gives each trial at least. Other schedulers are ignored."""
    if isinstance(scheduler, ResourceChangingScheduler):
        scheduler._base_trial_resources = resources


def resume_reallocations(
    scheduler: TrialScheduler,
    saved_resources: dict[Trial, PlacementGroupFactory],
    can_schedule: Callable[[PlacementGroupFactory], bool],
) -> dict[Trial, PlacementGroupFactory]:
    """Return the reallocated resources that trials keep, and cancel the pending reallocations that no longer apply.

    A reallocation applies if this cluster can schedule it, and if the trial's own request is unchanged.

    Args:
        scheduler: The restored scheduler. The result is empty unless it is a `ResourceChangingScheduler`.
        saved_resources: The stored resources of each resumed trial, which now has those that its config requests.
        can_schedule: Returns whether this cluster can schedule the resources.
    """
    if not isinstance(scheduler, ResourceChangingScheduler):
        return {}
    saved_base_resources, kept_resources = scheduler.base_trial_resources, {}
    for trial, resources in saved_resources.items():
        has_same_request = trial.placement_group_factory == saved_base_resources
        if has_same_request and trial.trial_id in scheduler._reallocated_trial_ids and can_schedule(resources):
            kept_resources[trial] = resources
        pending = scheduler._trials_to_reallocate.pop(trial, None)
        if isinstance(pending, dict):
            pending = resource_dict_to_pg_factory(pending)
        if pending and has_same_request and can_schedule(pending):
            scheduler._trials_to_reallocate[trial] = pending
        scheduler._base_trial_resources = trial.placement_group_factory
    return kept_resources

"""Decides which worker's saved state each current worker receives, since the topology may have changed."""

from collections.abc import Collection
from typing import NamedTuple

from rllib_restore_fix.state.core.workers import AGGREGATOR, ALGORITHM, LEARNER, RUNNER, WorkerId


class StateAssignment(NamedTuple):
    """The saved state that one worker receives."""

    saved_worker_id: WorkerId
    is_same_worker: bool
    """Whether it is the worker's own state, in an unchanged topology."""


def assign_saved_state(
    worker_id: WorkerId, saved_ids: Collection[WorkerId], primary_id: WorkerId, is_same_topology: bool
) -> StateAssignment:
    """Choose among `saved_ids` for `worker_id`. `is_same_topology` refers to the workers of its role."""
    if worker_id in saved_ids and (is_same_topology or worker_id.role == ALGORITHM):
        return StateAssignment(worker_id, True)
    if worker_id.role == LEARNER:
        # Data-parallel learners must start with equal state, so all receive the primary's.
        return StateAssignment(primary_id, False)
    if worker_id.role == AGGREGATOR:
        aggregators = sorted(saved_id for saved_id in saved_ids if saved_id.role == AGGREGATOR) or [primary_id]
        return StateAssignment(aggregators[worker_id.index % len(aggregators)], False)
    for role in (worker_id.role, RUNNER):
        saved_runners = sorted(saved_id for saved_id in saved_ids if saved_id.role == role)
        # If there are remote runners, the local runner has no environment.
        sampling_runners = [saved_id for saved_id in saved_runners if saved_id.index] or saved_runners
        if sampling_runners:
            return StateAssignment(sampling_runners[max(worker_id.index - 1, 0) % len(sampling_runners)], False)
    return StateAssignment(primary_id, False)

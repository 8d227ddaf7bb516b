"""Finds out whether a signal has also ended runners. The previous checkpoint resumes exactly; a new one would not."""

import warnings
from collections.abc import Collection

import ray
from ray.rllib.algorithms.algorithm import Algorithm

from rllib_restore_fix.state.core.run_context import get_run_metadata, get_save_cache
from rllib_restore_fix.state.core.workers import (
    RUNNER_ROLES,
    WorkerId,
    call_on_workers,
    count_runner_restarts,
    get_worker_ids,
)


def has_lost_runners(algorithm: Algorithm) -> bool:
    """Return whether a runner has died since the latest save, or was restarted in or after the latest iteration."""
    saved_losses = get_save_cache(algorithm).logged_losses
    restarted_count = 0
    for role in RUNNER_ROLES:
        remote_ids = [worker_id for worker_id in get_worker_ids(algorithm, role) if worker_id.index]
        replies = call_on_workers(algorithm, role, _was_restarted, only=remote_ids)
        if any(worker_id not in replies and str(worker_id) not in saved_losses for worker_id in remote_ids):
            return True
        restarted_count += sum(replies.values())
    # RLlib counts a restart only after a call has failed, so the runners' own replies can show more.
    return max(restarted_count, count_runner_restarts(algorithm)) > get_run_metadata(algorithm).runner_restart_count


def has_omitted_runners(algorithm: Algorithm, earlier_losses: Collection[str]) -> bool:
    """Return whether the latest capture lacks a runner that is not among `earlier_losses`."""
    new_losses = get_save_cache(algorithm).logged_losses.keys() - earlier_losses
    return any(str(worker_id) in new_losses for role in RUNNER_ROLES for worker_id in get_worker_ids(algorithm, role))


def _was_restarted(runner: object, worker_id: WorkerId) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The property uses a deprecated one of Ray's own.
        return bool(ray.get_runtime_context().was_current_actor_reconstructed)

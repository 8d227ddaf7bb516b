"""Checks, when an algorithm is built, that RLlib's objects have every attribute that the state parts read."""

import ray
from ray.rllib.algorithms.algorithm import Algorithm

from rllib_restore_fix.compat.requirements import iter_missing_attributes
from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.state.core.workers import ROLES, Worker, WorkerId, call_on_workers, get_worker_ids
from rllib_restore_fix.state.user.rllib_objects import iter_rllib_objects


def require_ray_attributes(algorithm: Algorithm) -> None:
    """Raise `RestoreError` if the first worker of a role, or one of its components, lacks a required attribute."""
    missing_names: set[str] = set()
    for role in ROLES:
        results = call_on_workers(algorithm, role, _find_missing_attributes, only=get_worker_ids(algorithm, role)[:1])
        missing_names.update(*results.values())
    if missing_names:
        raise RestoreError(
            f"Ray {ray.__version__} no longer has {', '.join(sorted(missing_names))}, so its checkpoints would lack "
            "state. Upgrade rllib_restore_fix, or install an earlier Ray."
        )


def _find_missing_attributes(worker: Worker, worker_id: WorkerId) -> set[str]:
    return set(iter_missing_attributes(component for _, component in iter_rllib_objects(worker)))

"""Attaches a `ProcessState` to the workers of each of an algorithm's processes."""

import functools

from ray.rllib.algorithms.algorithm import Algorithm

from rllib_restore_fix.state.core.run_context import RunMetadata
from rllib_restore_fix.state.core.stack import Stack, get_stack
from rllib_restore_fix.state.core.workers import (
    ALGORITHM,
    ROLES,
    Worker,
    WorkerId,
    call_on_workers,
    get_local_worker,
    get_worker_ids,
    has_own_process,
)
from rllib_restore_fix.state.user.bytecode import get_stored_attributes, select_reachable
from rllib_restore_fix.state.user.origins import is_custom, iter_methods
from rllib_restore_fix.state.user.process import PROCESS_ATTRIBUTE, ProcessState
from rllib_restore_fix.state.user.worker_objects import WORKER_ROOT


def record_baselines(algorithm: Algorithm) -> None:
    """Record the user's objects as constructed, in every process. Call it once RLlib has built the algorithm."""
    stack = get_stack(algorithm.config)
    worker_ids = [worker_id for role in ROLES for worker_id in get_worker_ids(algorithm, role)]
    remote_ids = [each for each in worker_ids if each.role != ALGORITHM and has_own_process(algorithm, each)]
    local_workers = {each.role: get_local_worker(algorithm, each.role) for each in worker_ids if each not in remote_ids}
    _attach_process_state(stack, local_workers).record_baseline()
    for role in ROLES:
        call_on_workers(algorithm, role, functools.partial(_record_remote_baseline, stack), only=remote_ids)


def complete_driver_baseline(algorithm: Algorithm, metadata: RunMetadata) -> None:
    """Before the first step, add the attributes that a subclass assigned after `super().__init__`."""
    if PROCESS_ATTRIBUTE not in vars(algorithm):
        # `on_algorithm_init`, or a subclass's `setup`, is saving or restoring.
        record_baselines(algorithm)
    if metadata.has_run:
        return
    methods = [method for base in type(algorithm).__mro__ for method in iter_methods(base) if is_custom(method)]
    constructors = select_reachable(methods, ["__init__", "setup"])
    names = {name for constructor in constructors for name in get_stored_attributes(constructor.__code__)}
    if names:
        vars(algorithm)[PROCESS_ATTRIBUTE].add_constructed_attributes(f"{ALGORITHM}/{WORKER_ROOT}", names)


def get_process_state(stack: Stack, worker: Worker, role: str) -> ProcessState:
    """Return the `ProcessState` of `worker`. A restarted actor has no baseline, so all of its state is saved."""
    return vars(worker).get(PROCESS_ATTRIBUTE) or _attach_process_state(stack, {role: worker})


def _attach_process_state(stack: Stack, workers: dict[str, Worker]) -> ProcessState:
    process = ProcessState(
        {role: functools.partial(stack.list_user_objects, worker, role) for role, worker in workers.items()}
    )
    for worker in workers.values():
        vars(worker)[PROCESS_ATTRIBUTE] = process
    return process


def _record_remote_baseline(stack: Stack, worker: Worker, worker_id: WorkerId) -> None:
    _attach_process_state(stack, {worker_id.role: worker}).record_baseline()

"""Identifies the workers that have state, local or remote, and calls a function on each."""

import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils.actor_manager import FaultTolerantActorManager

from rllib_restore_fix import compat
from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.errors import RestoreError, describe_error

Worker: TypeAlias = Algorithm | Learner | EnvRunner
"""An object whose state is saved. The Policy stack's `RolloutWorker` is an `EnvRunner`.

An aggregator is a worker too, but its class differs between Ray versions.
"""

# The role names are stored in the manifest and in sidecar file names.
ALGORITHM, LEARNER, RUNNER, EVAL_RUNNER = "algorithm", "learner", "env_runner", "eval_env_runner"
AGGREGATOR = "aggregator"
ROLES = (ALGORITHM, LEARNER, RUNNER, EVAL_RUNNER, AGGREGATOR)
RUNNER_ROLES = (RUNNER, EVAL_RUNNER)

ResultT = TypeVar("ResultT")
_RemoteReply: TypeAlias = tuple["WorkerId", Any, RestoreError | None]


class WorkerId(NamedTuple):
    """The role of a worker, and its index among the workers of that role. Runner 0 is the local runner."""

    role: str
    index: int  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"{self.role}.{self.index}"


DRIVER, PRIMARY_LEARNER, LOCAL_RUNNER = WorkerId(ALGORITHM, 0), WorkerId(LEARNER, 0), WorkerId(RUNNER, 0)


def get_runner_group(algorithm: Algorithm, role: str = RUNNER) -> Any:
    """Return the `EnvRunnerGroup` (before Ray 2.21, the `WorkerSet`) of `role`, or None if the algorithm has none."""
    return compat.get_runner_group(algorithm, evaluation=role == EVAL_RUNNER)


def get_worker_ids(algorithm: Algorithm, role: str) -> list[WorkerId]:
    """Return the ids of all workers of `role` that the algorithm was built with, including dead ones."""
    if role == ALGORITHM:
        return [DRIVER]
    if role == AGGREGATOR:
        manager = compat.get_aggregator_manager(algorithm)
        return [WorkerId(role, index) for index in manager.actor_ids()] if manager else []
    group: Any = algorithm.learner_group if role == LEARNER else get_runner_group(algorithm, role)
    if group is None:
        return []
    if role == LEARNER:
        return [WorkerId(role, index) for index in range(1 if group.is_local else len(group._workers))]
    first_index = 1 if compat.get_local_runner(group) is None else 0
    return [WorkerId(role, index) for index in range(first_index, group.num_remote_workers() + 1)]


def count_envs_per_runner(algorithm: Algorithm) -> dict[str, int]:
    """Return `num_envs_per_env_runner` for each runner role."""
    configs = {RUNNER: compat.get_config(algorithm), EVAL_RUNNER: cast(AlgorithmConfig, algorithm.evaluation_config)}
    return {role: ConfigView(config).num_envs_per_env_runner for role, config in configs.items()}


def has_own_process(algorithm: Algorithm, worker_id: WorkerId) -> bool:
    """Return whether the worker is the main object of its process, as the algorithm and remote workers are."""
    if worker_id.role == LEARNER:
        return not _get_learner_group(algorithm).is_local
    return worker_id.role in (ALGORITHM, AGGREGATOR) or worker_id.index > 0


def call_on_workers(
    algorithm: Algorithm,
    role: str,
    function: Callable[[Any, WorkerId], ResultT],
    only: Collection[WorkerId] | None = None,
) -> dict[WorkerId, ResultT]:
    """Call `function(worker, worker_id)` in the process of each worker of `role`.

    Args:
        algorithm: The algorithm whose workers are called.
        role: One of `ROLES`.
        function: Its first parameter may have any type that the workers of `role` have, such as `TorchLearner`.
        only: If provided, workers with other ids are not called.

    Returns:
        The result of each call by worker id. Dead runners and aggregators are omitted.

    Raises:
        RestoreError: A learner is dead, or `function` raised in a remote worker.
    """
    worker_ids = [worker_id for worker_id in get_worker_ids(algorithm, role) if only is None or worker_id in only]
    remote_calls = {
        worker_id.index: _RemoteCall(function, worker_id)
        for worker_id in worker_ids
        if worker_id != DRIVER and has_own_process(algorithm, worker_id)
    }
    results = {
        worker_id: function(get_local_worker(algorithm, role), worker_id)
        for worker_id in worker_ids
        if worker_id.index not in remote_calls
    }
    if remote_calls:
        for worker_id, result, error in _run_remote_calls(algorithm, role, remote_calls):
            if error:
                raise error
            results[worker_id] = result
    return results


def find_dead_workers(algorithm: Algorithm, role: str) -> list[WorkerId]:
    """Return the ids of the workers of `role` that do not answer a call."""
    live_workers = call_on_workers(algorithm, role, lambda worker, worker_id: None)
    return [worker_id for worker_id in get_worker_ids(algorithm, role) if worker_id not in live_workers]


def count_runner_restarts(algorithm: Algorithm) -> int:
    """Return how many restarts of remote runners RLlib has noticed since the algorithm was built."""
    groups = [get_runner_group(algorithm, role) for role in RUNNER_ROLES]
    return sum(group.num_remote_worker_restarts() for group in groups if group is not None)


def get_local_worker(algorithm: Algorithm, role: str) -> Any:
    """Return the worker of `role` in this process, or None. Its class depends on the role and the API stack."""
    if role in RUNNER_ROLES:
        return compat.get_local_runner(get_runner_group(algorithm, role))
    return _get_learner_group(algorithm)._learner if role == LEARNER else algorithm


def _get_learner_group(algorithm: Algorithm) -> LearnerGroup:
    return cast(LearnerGroup, algorithm.learner_group)


def _run_remote_calls(algorithm: Algorithm, role: str, calls: "dict[int, _RemoteCall[ResultT]]") -> list[_RemoteReply]:
    if role != LEARNER:
        timeout = ConfigView(compat.get_config(algorithm)).env_runner_restore_timeout_s
        if role == AGGREGATOR:
            manager = cast(FaultTolerantActorManager, compat.get_aggregator_manager(algorithm))
            return compat.call_remote_actors(manager, calls, timeout, marks_unhealthy=True)
        group = get_runner_group(algorithm, role)
        # If the config tolerates no failure, the next `train` must still find the dead runner and raise.
        marks_unhealthy = compat.tolerates_runner_failures(group)
        return compat.call_remote_actors(compat.get_actor_manager(group), calls, timeout, marks_unhealthy)
    replies = compat.call_remote_learners(_get_learner_group(algorithm), calls)
    for reply in replies:
        if not reply.ok:
            raise RestoreError(f"Learner {reply.actor_id} is dead: {describe_error(reply.get())}")
    return [reply.get() for reply in replies]


@dataclass(frozen=True)
class _RemoteCall(Generic[ResultT]):
    """Returns errors instead of raising them, because RLlib marks an actor that raises as unhealthy."""

    function: Callable[[Any, WorkerId], ResultT]
    worker_id: WorkerId

    def __call__(self, worker: Worker) -> _RemoteReply:
        try:
            return self.worker_id, self.function(worker, self.worker_id), None
        except RestoreError as error:
            return self.worker_id, None, type(error)(str(error))
        except Exception:
            return self.worker_id, None, RestoreError(f"On {self.worker_id}: {traceback.format_exc()}")

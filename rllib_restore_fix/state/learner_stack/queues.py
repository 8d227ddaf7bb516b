"""The queues of IMPALA and APPO, whose learners train on a thread and whose runners sample asynchronously."""

from __future__ import annotations

import queue
from typing import TYPE_CHECKING, Any, TypedDict, cast

import ray

from rllib_restore_fix.compat import get_config
from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.state.common.learner_threads import wait_until_idle
from rllib_restore_fix.state.core.attributes import select_attributes, set_attributes
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.core.workers import LEARNER, WorkerId, call_on_workers

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.impala.impala_learner import IMPALALearner
    from ray.rllib.core.learner.learner_group import LearnerGroup
    from ray.rllib.utils.actor_manager import FaultTolerantActorManager

_LEARNER_ATTRIBUTES = ("_submitted_updates", "_num_updates", "_update_kwargs", "_learner_state")
_INITIAL_LEARNER_VALUES = {"_submitted_updates": 0, "_num_updates": 0, "_learner_state": None}
_OUTPUT_QUEUE_ATTRIBUTES = ("_learner_state_queue", "_learner_thread_out_queue")
_CIRCULAR_BUFFER_ATTRIBUTES = ("_num_added", "_offset", "_rng", "_total_puts")
_ALGORITHM_ATTRIBUTES = ("_episode_packs_being_built", "_ma_batches_being_built", "data_to_place_on_learner")


class LearnerQueuesState(TypedDict):
    """The stored queues of one idle learner."""

    attributes: dict[str, Any]
    queues: dict[str, list[Any]]
    """The items of each output queue, by attribute name."""
    circular_buffer: dict[str, Any]
    results_ready: bool


class AlgorithmQueuesState(TypedDict):
    """The samples that the algorithm has not yet sent to a learner."""

    attributes: dict[str, Any]
    asynchronous: bool
    """Whether the algorithm had remote actors, whose pending requests are not saved."""


def _has_learner_threads(algorithm: Algorithm) -> bool:
    return hasattr(algorithm, "data_to_place_on_learner")


def wait_for_learners(algorithm: Algorithm) -> None:
    """Block until the learners' threads have emptied their input queues and no longer modify any state."""
    if _has_learner_threads(algorithm):
        call_on_workers(algorithm, LEARNER, _wait_for_threads)


def _wait_for_threads(learner: IMPALALearner, worker_id: WorkerId) -> None:
    threads: list[Any] = [*getattr(learner, "_gpu_loader_threads", ()), learner._learner_thread]
    for thread in threads:
        wait_until_idle(thread, thread._in_queue)


def _capture_learner_queues(learner: IMPALALearner, context: SaveContext) -> LearnerQueuesState | None:
    if not hasattr(learner, "_learner_thread_in_queue"):
        return None
    output_queues = select_attributes(learner, _OUTPUT_QUEUE_ATTRIBUTES)
    return {
        "attributes": select_attributes(learner, _LEARNER_ATTRIBUTES),
        "queues": {name: list(output_queue.queue) for name, output_queue in output_queues.items()},
        "circular_buffer": select_attributes(learner._learner_thread_in_queue, _CIRCULAR_BUFFER_ATTRIBUTES),
        "results_ready": hasattr(learner, "_agg_event") and learner._agg_event.is_set(),
    }


def _apply_learner_queues(learner: IMPALALearner, saved: LearnerQueuesState, context: RestoreContext) -> None:
    _clear_learner_queues(learner, context)
    if not context.is_same_worker or "broadcast_interval" in context.changed_settings:
        return
    set_attributes(learner, saved["attributes"])
    if not isinstance(learner._learner_thread_in_queue, queue.Queue):
        set_attributes(learner._learner_thread_in_queue, saved["circular_buffer"])
    for name, output_queue in select_attributes(learner, saved["queues"]).items():
        for item in saved["queues"][name]:
            output_queue.put_nowait(item)
    if saved["results_ready"] and hasattr(learner, "_agg_event"):
        learner._agg_event.set()


def _clear_learner_queues(learner: IMPALALearner, context: RestoreContext) -> None:
    # After a rollback, queued results would send newer weights to the runners.
    if not hasattr(learner, "_learner_thread_in_queue"):
        return
    set_attributes(learner, {name: value for name, value in _INITIAL_LEARNER_VALUES.items() if hasattr(learner, name)})
    if hasattr(learner, "_agg_event"):
        learner._agg_event.clear()
    for output_queue in select_attributes(learner, _OUTPUT_QUEUE_ATTRIBUTES).values():
        output_queue.queue.clear()


def _get_actor_managers(algorithm: Algorithm) -> list[FaultTolerantActorManager]:
    managers: list[Any] = [
        algorithm.env_runner_group and algorithm.env_runner_group._worker_manager,
        getattr(algorithm, "_aggregator_actor_manager", None),
        cast("LearnerGroup", algorithm.learner_group)._worker_manager,
    ]
    return [manager for manager in managers if manager is not None]


def discard_requests_in_flight(algorithm: Algorithm) -> None:
    """Drop the results of all pending asynchronous requests, and invalidate the weights on the state server."""
    for manager in _get_actor_managers(algorithm):
        manager.fetch_ready_async_reqs(timeout_seconds=get_config(algorithm).env_runner_restore_timeout_s)
    if server := getattr(algorithm, "_env_runner_state_server", None):
        ray.get(server.push.remote({"weights_seq_no": -1}))


def _capture_algorithm_queues(algorithm: Algorithm, context: SaveContext) -> AlgorithmQueuesState | None:
    if not _has_learner_threads(algorithm):
        return None
    config = ConfigView(get_config(algorithm))
    has_actors = bool(config.num_env_runners or config.num_learners or config.num_aggregator_actors_per_learner)
    return {"attributes": select_attributes(algorithm, _ALGORITHM_ATTRIBUTES), "asynchronous": has_actors}


def _check_algorithm_queues(algorithm: Algorithm, saved: AlgorithmQueuesState, context: RestoreContext) -> None:
    if saved["asynchronous"]:
        context.record_loss("requests_in_flight", "samples and results that were in transit between actors are dropped")


def _apply_algorithm_queues(algorithm: Algorithm, saved: AlgorithmQueuesState, context: RestoreContext) -> None:
    if "num_learners" not in context.changed_settings:
        set_attributes(algorithm, saved["attributes"])


LEARNER_QUEUES: Part[IMPALALearner, LearnerQueuesState] = Part(
    "queues",
    _capture_learner_queues,
    _apply_learner_queues,
    fallback=_clear_learner_queues,
    list_attributes=lambda state: [*state["attributes"], *state["queues"], *state["circular_buffer"]],
)
ALGORITHM_QUEUES: Part[Algorithm, AlgorithmQueuesState] = Part(
    "queues",
    _capture_algorithm_queues,
    _apply_algorithm_queues,
    _check_algorithm_queues,
    list_attributes=lambda state: state["attributes"],
)

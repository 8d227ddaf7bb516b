"""The queues of IMPALA and APPO, whose local worker trains on a thread while the others sample asynchronously."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

from rllib_restore_fix.compat import get_config
from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.state.common.learner_threads import wait_until_idle
from rllib_restore_fix.state.core.attributes import select_attributes, set_attributes
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm

_BATCH_ATTRIBUTES = (
    "batch_being_built", "_batch_being_built", "batches_to_place_on_learner", "data_to_place_on_learner",
)  # fmt: skip
_THREAD_ATTRIBUTES = ("learner_info", "num_steps", "policy_ids_updated")
_MIXIN_BUFFER_ATTRIBUTES = ("num_added", "last_added_batches")
_MIXIN_BUFFER_SETTINGS = frozenset({"replay_buffer_num_slots", "replay_proportion"})


class QueuesState(TypedDict):
    """The stored queues of an algorithm whose learner thread is idle."""

    batches: dict[str, Any]
    thread: dict[str, Any]
    results: list[Any]
    """The items of the thread's output queue."""
    mixin: dict[str, Any] | None
    """The attributes of the mix-in replay buffer, if there is one."""
    slots: dict[str, dict[str, Any]] | None
    """The attributes of each of its per-policy buffers."""
    in_flight: bool
    """Whether there may have been samples that are not saved: pending requests, or batches with passes remaining."""


def _get_learner_thread(algorithm: Algorithm) -> Any:
    return getattr(algorithm, "_learner_thread", None)


def _get_mixin_buffer(algorithm: Algorithm) -> Any:
    return getattr(algorithm, "local_mixin_buffer", None)


def wait_for_learner_thread(algorithm: Algorithm) -> None:
    """Block until the learner thread, if there is one, has processed all queued batches."""
    thread = _get_learner_thread(algorithm)
    if thread is None:
        return
    # With multi-GPU towers, loader threads move each batch from `inqueue` to `ready_tower_stacks`.
    work_queue = getattr(thread, "ready_tower_stacks", thread.inqueue)
    wait_until_idle(thread, work_queue, lambda: work_queue.unfinished_tasks == thread.inqueue.unfinished_tasks)


def _capture_queues(algorithm: Algorithm, context: SaveContext) -> QueuesState | None:
    thread, mixin_buffer = _get_learner_thread(algorithm), _get_mixin_buffer(algorithm)
    if thread is None:
        return None
    minibatch_buffer = thread.minibatch_buffer or thread.ready_tower_stacks_buffer
    runner_count = ConfigView(get_config(algorithm)).num_env_runners
    return {
        "batches": select_attributes(algorithm, _BATCH_ATTRIBUTES),
        "thread": select_attributes(thread, _THREAD_ATTRIBUTES),
        "results": list(thread.outqueue.queue),
        "mixin": mixin_buffer and select_attributes(mixin_buffer, _MIXIN_BUFFER_ATTRIBUTES),
        "slots": mixin_buffer and {policy_id: vars(child) for policy_id, child in mixin_buffer.replay_buffers.items()},
        "in_flight": bool(runner_count or any(remaining_passes > 0 for remaining_passes in minibatch_buffer.ttl)),
    }


def _check_queues(algorithm: Algorithm, saved: QueuesState, context: RestoreContext) -> None:
    if saved["in_flight"]:
        context.record_loss("requests_in_flight", "samples that were in transit to the learner thread are dropped")


def _apply_queues(algorithm: Algorithm, saved: QueuesState, context: RestoreContext) -> None:
    thread, mixin_buffer = _get_learner_thread(algorithm), _get_mixin_buffer(algorithm)
    set_attributes(algorithm, saved["batches"])
    set_attributes(thread, saved["thread"])
    thread.outqueue.queue.clear()
    thread.outqueue.queue.extend(saved["results"])
    if mixin_buffer and saved["mixin"] and not _MIXIN_BUFFER_SETTINGS & context.changed_settings:
        set_attributes(mixin_buffer, saved["mixin"])
        mixin_buffer.replay_buffers.clear()
        for policy_id, attributes in (saved["slots"] or {}).items():
            set_attributes(mixin_buffer.replay_buffers[policy_id], attributes)


QUEUES: Part[Algorithm, QueuesState] = Part(
    "queues",
    _capture_queues,
    _apply_queues,
    _check_queues,
    list_attributes=lambda state: [*state["batches"], *state["thread"]],
)

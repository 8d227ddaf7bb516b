"""Waits until the background threads on which IMPALA and APPO learn have processed their queues."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from rllib_restore_fix.compat.frames import find_frame, is_any_local_bound
from rllib_restore_fix.errors import RestoreError

if TYPE_CHECKING:
    import queue
    import threading
    from collections import deque

    from ray.rllib.algorithms.appo.utils import CircularBuffer

BatchQueue: TypeAlias = "queue.Queue[Any] | deque[Any] | CircularBuffer"

IDLE_TIMEOUT_S = 600
_POLL_INTERVAL_S = 0.002
# The local variable that receives the dequeued batch in `Queue.get`, in `CircularBuffer.get` (Ray 2.61), and in
# `_LearnerThread.step` (Ray 2.40 and 2.48).
_BATCH_VARIABLES = ("item", "batch", "ma_batch_on_gpu")


def wait_until_idle(
    thread: threading.Thread, batch_queue: BatchQueue, has_all_batches: Callable[[], bool] = lambda: True
) -> None:
    """Block until `batch_queue` is empty and `thread` is waiting for its next batch.

    Args:
        thread: The thread that consumes `batch_queue`.
        batch_queue: The thread's input queue.
        has_all_batches: Returns False while another thread has a batch that it has yet to add to `batch_queue`.

    Raises:
        RestoreError: The thread has exited, or is still busy after `IDLE_TIMEOUT_S`.
        FrameInspectionError: The function in which the thread waits has none of the expected local variables.
    """
    deadline = time.monotonic() + IDLE_TIMEOUT_S
    while not (has_all_batches() and _is_waiting_for_batch(thread, batch_queue)):
        if not thread.is_alive():
            raise RestoreError(f"Learner thread {thread.name!r} exited before its queue was empty; see its log.")
        if time.monotonic() > deadline:
            raise RestoreError(
                f"Timed out after {IDLE_TIMEOUT_S} s waiting for learner thread {thread.name!r}; "
                f"{_count_queued_batches(batch_queue)} batches are still queued."
            )
        time.sleep(_POLL_INTERVAL_S)


def _is_waiting_for_batch(thread: threading.Thread, batch_queue: BatchQueue) -> bool:
    # The threads have no idle flag, and an empty queue does not mean that the last batch has been processed.
    if _count_queued_batches(batch_queue) or thread.ident is None:
        return False
    # Before Ray 2.61, the queue of a Learner's thread has no `get`, and the thread polls inside its own `step`.
    waiting_function = getattr(type(batch_queue), "get", None) or type(thread).step  # type: ignore[attr-defined]
    frame = find_frame(lambda frame: frame.f_code is waiting_function.__code__, thread.ident)
    return frame is not None and not is_any_local_bound(frame, _BATCH_VARIABLES)


def _count_queued_batches(batch_queue: BatchQueue) -> int:
    if hasattr(batch_queue, "_num_valid_batches"):
        # The length of Ray 2.40's `CircularBuffer` never decreases.
        entries = list(vars(batch_queue)["_buffer"])
        return sum(batch is not None for batch, _ in entries)
    return batch_queue.qsize() if hasattr(batch_queue, "qsize") else len(batch_queue)

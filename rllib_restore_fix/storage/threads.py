"""Thread pools for saves and restores. They persist, because starting threads would take a tenth of a small save."""

import contextvars
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Pool(NamedTuple):
    """Identifies a thread pool, which is started on first use."""

    name: str
    thread_count: int


CPU_POOL = Pool("cpu", min(8, 2 * (os.cpu_count() or 1)))
IO_POOL = Pool("io", 16)


@functools.cache
def _get_executor(pool: Pool, process_id: int) -> ThreadPoolExecutor:
    """Return the executor of `pool`. `process_id` is in the cache key because a forked child inherits no threads."""
    return ThreadPoolExecutor(pool.thread_count, f"rllib_restore_fix.{pool.name}")


class TaskGroup:
    """Tasks on one pool. Leaving the `with` block raises the first failure, and no task outlives the block."""

    def __init__(self, pool: Pool) -> None:
        self._executor = _get_executor(pool, os.getpid())
        self._futures: list[Future[Any]] = []

    def __enter__(self) -> "TaskGroup":
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        try:
            if error_type is None:
                self.wait_for_tasks()
        finally:
            wait([future for future in self._futures if not future.cancel()])

    def submit_task(self, function: Callable[..., _Result], *arguments: object) -> Future[_Result]:
        """Schedule `function(*arguments)` in a copy of the caller's `contextvars` context."""
        context = contextvars.copy_context()
        try:
            future = self._executor.submit(context.run, function, *arguments)
        except RuntimeError:
            # Executors reject tasks at interpreter exit, but a background save or one from `atexit` must succeed.
            future = Future()
            future.set_result(context.run(function, *arguments))
        self._futures.append(future)
        return future

    def wait_for_tasks(self) -> None:
        """Wait for every task submitted so far, and raise the first failure."""
        for future in self._futures:
            future.result()


def run_all(pool: Pool, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Apply `function` to each of `items` on `pool`, and return the results in order."""
    with TaskGroup(pool) as tasks:
        futures = [tasks.submit_task(function, item) for item in items]
    return [future.result() for future in futures]

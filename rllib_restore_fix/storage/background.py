"""Runs the rest of a save on a thread, and makes sure that its failure is noticed."""

import contextvars
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rllib_restore_fix.console import log_safely


class SaveFuture(Future[Any]):
    """The result of a background save. It cannot be cancelled."""

    _is_observed = False

    @classmethod
    def start(cls, function: Callable[[], object]) -> "SaveFuture":
        """Call `function` on a thread for which the interpreter waits at exit."""
        future = cls()
        future.set_running_or_notify_cancel()
        arguments = (future._run, function)
        try:
            threading.Thread(
                target=contextvars.copy_context().run, args=arguments, name="rllib_restore_fix.save", daemon=False
            ).start()
        except RuntimeError:  # No thread can start at interpreter exit.
            future._run(function)
        return future

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the save, and return its result or raise its error."""
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the save, and return its error or None."""
        error = super().exception(timeout)
        self._is_observed = True
        return error

    def wait_and_raise_once(self) -> None:
        """Wait for the save, and raise its error unless a caller has already received that."""
        if not self._is_observed:
            self.result()

    def _run(self, function: Callable[[], object]) -> None:
        try:
            result = function()
        except BaseException as error:
            # There may be no later call that could raise it.
            log_safely(logging.ERROR, f"A background save failed: {error}")
            self.set_exception(error)
        else:
            self.set_result(result)

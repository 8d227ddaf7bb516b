"""Converts a termination signal into a request to stop at the next point where a save is possible."""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, NoReturn

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name))
SIGNAL_EXIT_CODE_BASE = 128
DUPLICATE_INTERVAL_S = 0.5
"""Signals this close together count as one, because a launcher may forward one that its whole group has received."""
GRACE_PERIOD_S = 5.0
"""How long the process may continue after a signal has ended Ray's processes. A call to Ray would then hang."""
RAY_DIED_MESSAGE = "The signal has also ended Ray's processes. The last checkpoint is valid."
_POLL_INTERVAL_S = 0.25

_open_requests: list["StopRequest"] = []


class StopRequest:
    """Records one of `signal_numbers` instead of terminating. A second signal ends the process at once.

    As a context manager, it installs its handlers on entry and restores the previous ones on exit. Outside the main
    thread it installs none. A watchdog thread receives the signals too, through `signal.set_wakeup_fd`, because Python
    runs no handler while the main thread is blocked in one of Ray's native calls.

    Args:
        must_exit: Polled after a signal. Once it has been true for `GRACE_PERIOD_S`, the process exits. After `close`,
            only the time that the main thread spends in Ray's code counts.
        signal_numbers: The signals to handle.

    Attributes:
        signal: The number of the signal that was received, or 0.
    """

    def __init__(
        self, must_exit: Callable[[], bool] | None = None, signal_numbers: Collection[int] = STOP_SIGNALS
    ) -> None:
        self.signal = 0
        self._must_exit, self._signal_numbers = must_exit, signal_numbers
        self._first_times: dict[str, float] = {}
        """When the handler and the watchdog each observed the first signal."""
        self._previous_handlers: dict[int, Any] = {}
        self._previous_wakeup_fd = -1
        self._wakeup_socket: socket.socket | None = None

    @property
    def exit_code(self) -> int:
        """The conventional exit code for the signal that was received."""
        return SIGNAL_EXIT_CODE_BASE + self.signal

    @property
    def is_open(self) -> bool:
        """Whether the handlers have been installed, and `close` has not been called since."""
        return self._wakeup_socket is not None

    def install_handlers(self) -> None:
        """Install the signal handlers. Call it again after other code, such as `ray.init`, may have replaced them."""
        if threading.current_thread() is not threading.main_thread():
            return
        if not self.is_open:
            self._start_watchdog()
        for number in self._signal_numbers:
            previous = signal.signal(number, self._handle_signal)
            if previous != self._handle_signal:
                self._previous_handlers[number] = previous

    @contextlib.contextmanager
    def guard_ray_start(self) -> Iterator[None]:
        """Wrap code that may call `ray.init`, which replaces the handler of SIGTERM with one that exits with 15 or 1.

        Ray's processes inherit the signal mask. SIGUSR1 is blocked in it, as Ray itself blocks SIGINT, so that they
        survive one that is sent to every process. SIGTERM is not, because Ray stops its processes with it.
        """
        self.install_handlers()
        with contextlib.ExitStack() as stack:
            stack.callback(self.install_handlers)
            if self.is_open and hasattr(signal, "pthread_sigmask"):
                previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
            try:
                yield
            except SystemExit:
                time.sleep(_POLL_INTERVAL_S)  # Only the watchdog observes a signal that Ray's handler has received.
                if self.signal:
                    raise SystemExit(self.exit_code) from None
                raise

    def close(self) -> None:
        """Restore the handlers that these have replaced."""
        while self._previous_handlers:
            number, handler = self._previous_handlers.popitem()
            if signal.getsignal(number) == self._handle_signal:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if wakeup_socket := self._wakeup_socket:
            self._release_wakeup_fd(wakeup_socket, self._previous_wakeup_fd)

    def _start_watchdog(self) -> None:
        _register_fork_hook()
        reader, self._wakeup_socket = socket.socketpair()
        self._wakeup_socket.setblocking(False)
        self._previous_wakeup_fd = signal.set_wakeup_fd(self._wakeup_socket.fileno(), warn_on_full_buffer=False)
        _open_requests.append(self)
        threading.Thread(target=self._run_watchdog, args=[reader], daemon=True).start()

    def _release_wakeup_fd(self, wakeup_socket: socket.socket, replacement_fd: int) -> None:
        try:
            current_fd = signal.set_wakeup_fd(replacement_fd)
        except (OSError, ValueError):  # Its owner has closed `replacement_fd`.
            current_fd = signal.set_wakeup_fd(-1)
        if current_fd not in (wakeup_socket.fileno(), -1):
            signal.set_wakeup_fd(current_fd)  # An event loop has installed its own since.
        self._wakeup_socket = None
        _open_requests.remove(self)
        wakeup_socket.close()

    def _detach_from_parent(self) -> None:
        """In a forked child, keep its signals from the parent's watchdog, and let `Process.terminate` end it."""
        if self._wakeup_socket:
            self._release_wakeup_fd(self._wakeup_socket, -1)
        if signal.getsignal(signal.SIGTERM) == self._handle_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if self._record_signal(number, "handler"):
            if _is_interactive_interrupt(number):
                raise KeyboardInterrupt
            _exit_process(SIGNAL_EXIT_CODE_BASE + number)

    def _record_signal(self, number: int, observer: str) -> bool:
        """Record the signal, and return whether it is the second one that `observer` has received."""
        self.signal = self.signal or number
        now = time.monotonic()
        return now - self._first_times.setdefault(observer, now) >= DUPLICATE_INTERVAL_S

    def _run_watchdog(self, reader: socket.socket) -> None:
        with reader:
            while numbers := reader.recv(64):
                if self._previous_wakeup_fd != -1:
                    with contextlib.suppress(OSError):
                        os.write(self._previous_wakeup_fd, numbers)
                for number in set(numbers).intersection(self._signal_numbers):
                    if self._must_exit and "watchdog" not in self._first_times:
                        threading.Thread(target=self._exit_if_stuck, args=[self._must_exit], daemon=True).start()
                    if self._record_signal(number, "watchdog") and not _is_interactive_interrupt(number):
                        _exit_process(SIGNAL_EXIT_CODE_BASE + number)

    def _exit_if_stuck(self, must_exit: Callable[[], bool]) -> None:
        deadline = end_time = time.monotonic() + GRACE_PERIOD_S
        # It outlives `close`, because `Algorithm.stop` and Ray's exit handler can hang too.
        while time.monotonic() < end_time:
            time.sleep(_POLL_INTERVAL_S)
            is_open, is_broken = self.is_open, must_exit()
            if is_open or is_broken:
                end_time = time.monotonic() + GRACE_PERIOD_S
            if not (is_broken and (is_open or _is_main_thread_in_ray())):
                deadline = time.monotonic() + GRACE_PERIOD_S
            elif time.monotonic() >= deadline:
                _exit_process(self.exit_code, f"{RAY_DIED_MESSAGE}\n" if is_open else "")

    def __enter__(self) -> "StopRequest":
        self.install_handlers()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()


@functools.cache
def _register_fork_hook() -> None:
    def detach_requests() -> None:
        for request in _open_requests[::-1]:
            request._detach_from_parent()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=detach_requests)


def _is_interactive_interrupt(number: int) -> bool:
    """Return whether the signal is Ctrl-C in an interactive session or a notebook, which must survive it."""
    return number == signal.SIGINT and hasattr(sys, "ps1")


def _is_main_thread_in_ray() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    # Without a frame, the interpreter is exiting.
    frames = [each for each, _ in traceback.walk_stack(frame)] if frame else []
    return not frames or any(str(each.f_globals.get("__name__")).startswith("ray.") for each in frames)


def _exit_process(exit_code: int, message: str = "") -> NoReturn:
    """End the process without running exit handlers, which may call Ray."""

    def flush_output() -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
            os.write(2, message.encode())

    # On another thread, because the stream's lock may be taken, or its pipe full.
    with contextlib.suppress(RuntimeError):
        thread = threading.Thread(target=flush_output, daemon=True)
        thread.start()
        thread.join(_POLL_INTERVAL_S)
    os._exit(exit_code)

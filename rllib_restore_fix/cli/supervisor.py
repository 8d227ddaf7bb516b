"""Keeps the exit code at 128 plus the signal, even if Ray's native code ends the process.

Ray calls `_Exit(1)` from any thread that finds the object store gone, which only a parent process can correct.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from rllib_restore_fix.signals import RAY_DIED_MESSAGE, SIGNAL_EXIT_CODE_BASE, STOP_SIGNALS


@contextlib.contextmanager
def supervise_process() -> Iterator[None]:
    """Continue in a forked child. This process forwards signals to it, and exits when it does.

    Nothing is forked if another program has called the command, which is assumed if Ray has been imported.
    """
    if not hasattr(os, "fork") or "ray" in sys.modules or threading.active_count() > 1:
        yield
        return
    sys.stdout.flush()
    parent_socket, child_socket = socket.socketpair()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    if child_pid := os.fork():
        child_socket.close()
        _wait_for_child(child_pid, parent_socket)
    parent_socket.close()
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    threading.Thread(target=_exit_with_parent, args=[child_socket], daemon=True).start()
    try:
        yield
    except Exception:
        child_socket.send(b"\0")  # The command's own error keeps its exit code.
        raise


def _wait_for_child(child_pid: int, connection: socket.socket) -> NoReturn:
    received_signals: list[int] = []

    def forward_signal(number: int, frame: FrameType | None) -> None:
        received_signals.append(number)
        with contextlib.suppress(ProcessLookupError):
            os.kill(child_pid, number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    has_reported_error = False
    with contextlib.suppress(BlockingIOError):
        has_reported_error = bool(connection.recv(1, socket.MSG_DONTWAIT))
    if received_signals and exit_code in (1, -signal.SIGABRT) and not has_reported_error:
        os.write(2, f"{RAY_DIED_MESSAGE}\n".encode())
        exit_code = SIGNAL_EXIT_CODE_BASE + received_signals[0]
    os._exit(exit_code if exit_code >= 0 else SIGNAL_EXIT_CODE_BASE - exit_code)


def _exit_with_parent(connection: socket.socket) -> None:
    """SIGKILL cannot be forwarded, but it closes the parent's end of `connection`."""
    with contextlib.suppress(OSError):
        connection.recv(1)
    os.kill(os.getpid(), signal.SIGKILL)

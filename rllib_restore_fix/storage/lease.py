"""Excludes a second writer from a run directory: with `flock` where that exists, and otherwise with a lease.

The holder of a lease rewrites its own file at regular intervals. No clocks are compared, and the storage needs no
atomic operation: a process holds the lease if its file is the only one after it has written it.
"""

import contextlib
import logging
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rllib_restore_fix.console import log_safely
from rllib_restore_fix.errors import SaveError, describe_error
from rllib_restore_fix.storage.location import Location, get_safe_cause
from rllib_restore_fix.storage.locks import lock_directory, make_locked_error
from rllib_restore_fix.storage.reserved_names import LEASE

RENEWAL_INTERVAL_S = 3.0
TIMEOUT_S = 30.0
"""A lease that is not renewed for this long has expired."""


@contextlib.contextmanager
def lock_run_directory(directory: Location) -> Iterator[Callable[[], None]]:
    """Be the only writer to `directory`, which is created if necessary, until the block or the process ends.

    Yields:
        A function to call before each write. It raises `SaveError` if another process has taken over, which it can
        if this one was suspended or disconnected for `TIMEOUT_S`.

    Raises:
        SaveError: Another process is writing to `directory`, or the storage failed.
    """
    activity = f"training in {directory}"
    with contextlib.ExitStack() as stack:
        with _translate_storage_errors(directory):
            directory.create_directory()
            is_locked = directory.is_local and stack.enter_context(lock_directory(Path(directory.path), activity))
            lease = None if is_locked else _Lease(directory, activity)
            if lease:
                stack.callback(lease.release)
                lease.acquire()
        yield lease.confirm if lease else lambda: None


@contextlib.contextmanager
def _translate_storage_errors(directory: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SaveError(f"Could not lock {directory}: {describe_error(error)}.") from get_safe_cause(error)


class _Lease:
    """Each renewal creates a file with a new name and deletes the previous one, so no file is ever overwritten."""

    def __init__(self, directory: Location, activity: str) -> None:
        self._directory, self._activity = directory, activity
        self._prefix, self._renewal_count = f"{LEASE}.{secrets.token_hex(8)}.", 0
        self._is_lost = False
        self._lock, self._is_released = threading.Lock(), threading.Event()

    def acquire(self) -> None:
        """Take the lease, waiting up to `TIMEOUT_S` to tell a dead holder from a live one."""
        while True:
            self._remove_expired_files()
            self._write_next_file()
            if not self._list_files()[1]:
                break
            # Another process is starting too. The one that retries first wins.
            self._delete_own_files()
            self._renewal_count = 0
            time.sleep(random.SystemRandom().uniform(0, RENEWAL_INTERVAL_S))
        threading.Thread(target=self._renew_periodically, name="rllib_restore_fix.lease", daemon=True).start()

    def confirm(self) -> None:
        """Renew the lease. Raises `SaveError` if it was lost, or if the storage failed."""
        with _translate_storage_errors(self._directory):
            self._renew()
        if self._is_lost:
            raise SaveError(
                f"Another process is {self._activity}: it took over when this one did not renew its lease for "
                f"{TIMEOUT_S:g} s. Nothing was saved. Let the other process continue the run."
            )

    def release(self) -> None:
        """Stop renewing and delete the file. If that fails, the lease expires."""
        with self._lock, contextlib.suppress(OSError):
            self._is_released.set()
            self._delete_own_files()

    def _remove_expired_files(self) -> None:
        names, deadline = self._list_files()[1], time.monotonic() + TIMEOUT_S
        if names:
            log_safely(logging.WARNING, f"Waiting up to {TIMEOUT_S:g} s for the lease on {self._directory} to expire.")
        while names and time.monotonic() < deadline:
            time.sleep(RENEWAL_INTERVAL_S / 6)
            current_names = self._list_files()[1]
            # A process that is only trying to acquire the lease has the renewal count 1.
            if any(not name.endswith(".1") for name in current_names - names):
                raise make_locked_error(self._activity)
            if current_names - names:
                deadline = time.monotonic() + TIMEOUT_S
            names = current_names
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                (self._directory / name).delete()

    def _renew_periodically(self) -> None:
        while not self._is_released.wait(RENEWAL_INTERVAL_S):
            with contextlib.suppress(OSError):  # The next renewal may succeed, and `confirm` reports a failure.
                self._renew()

    def _renew(self) -> None:
        with self._lock:
            if self._is_lost or self._is_released.is_set():
                return
            current_name = self._write_next_file()
            previous_names = self._list_files()[0] - {current_name}
            # Only a process that takes over deletes another's file.
            self._is_lost = not previous_names
            for name in {current_name} if self._is_lost else previous_names:
                (self._directory / name).delete()

    def _write_next_file(self) -> str:
        self._renewal_count += 1
        name = f"{self._prefix}{self._renewal_count}"
        with (self._directory / name).create():
            return name

    def _delete_own_files(self) -> None:
        for name in self._list_files()[0]:
            (self._directory / name).delete()

    def _list_files(self) -> tuple[set[str], set[str]]:
        """Return the names of this process's lease files, and those of all others."""
        names = {child.name for child in self._directory.list_children() if child.name.startswith(f"{LEASE}.")}
        own_names = {name for name in names if name.startswith(self._prefix)}
        return own_names, names - own_names

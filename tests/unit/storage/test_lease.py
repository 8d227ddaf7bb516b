"""Exclusion of a second writer from a run directory that has no `flock`."""

import os
import signal
import time

import pyarrow.fs
import pytest

from rllib_restore_fix import SaveError
from rllib_restore_fix.storage import lease
from rllib_restore_fix.storage.lease import lock_run_directory
from rllib_restore_fix.storage.location import Location


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_INTERVAL_S", 0.03)
    monkeypatch.setattr(lease, "TIMEOUT_S", 0.4)
    return Location(pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem()), "run")


def test_second_writer_is_refused_until_the_first_has_finished(directory, monkeypatch):
    monkeypatch.setattr(lease, "TIMEOUT_S", 60)
    with lock_run_directory(directory) as confirm_lock:
        with pytest.raises(SaveError, match="Another process is training in run"), lock_run_directory(directory):
            pass
        confirm_lock()
    assert directory.list_children() == []
    with lock_run_directory(directory) as confirm_lock:
        confirm_lock()


def start_holder(directory):
    """Return the id of a process that holds the lease. It exits with 3 once it notices that it has lost it."""
    reader, writer = os.pipe()
    if pid := os.fork():
        os.close(writer)
        with os.fdopen(reader) as stream:
            assert stream.read(1) == "1"
        return pid
    try:
        with lock_run_directory(directory) as confirm_lock:
            os.write(writer, b"1")
            while True:
                time.sleep(0.02)
                confirm_lock()
    except SaveError as error:
        os._exit(3 if "took over" in str(error) else 1)
    finally:
        os._exit(1)


def test_lease_of_a_killed_writer_expires(directory):
    pid = start_holder(directory)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    with lock_run_directory(directory) as confirm_lock:
        confirm_lock()
    assert directory.list_children() == []


def test_suspended_writer_stops_once_another_has_taken_over(directory):
    pid = start_holder(directory)
    os.kill(pid, signal.SIGSTOP)
    try:
        with lock_run_directory(directory) as confirm_lock:
            os.kill(pid, signal.SIGCONT)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
            confirm_lock()
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        raise

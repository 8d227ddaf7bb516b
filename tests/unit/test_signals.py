"""`StopRequest` and the supervisor of `run`, in processes that do not import Ray."""

import signal
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.any_ray

PRELUDE = """
import ctypes, multiprocessing, os, signal, subprocess, sys, threading, time
from rllib_restore_fix import signals
from rllib_restore_fix.cli.supervisor import supervise_process
from rllib_restore_fix.signals import StopRequest

signals.GRACE_PERIOD_S = 0.5
script_pid = os.getpid()

def send_later(delay, number):
    threading.Timer(delay, os.kill, [os.getpid(), number]).start()

def block_in_native_call():
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    ctypes.CDLL(None).sleep(600)
"""


def run_script(code):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=30, start_new_session=True)
    return process.returncode, process.stdout.strip()


def test_signal_that_a_launcher_repeats_counts_once():
    assert run_script("""
        with StopRequest() as request:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.2)
        print(request.exit_code)
    """) == (0, "143")


def test_second_signal_exits_during_a_native_call_and_flushes_output():
    assert run_script("""
        with StopRequest():
            print("buffered")
            send_later(0.2, signal.SIGTERM)
            send_later(1.5, signal.SIGINT)
            block_in_native_call()
    """) == (130, "buffered")


def test_watchdog_exits_during_a_native_call():
    assert run_script("""
        with StopRequest(must_exit=lambda: True):
            send_later(0.2, signal.SIGTERM)
            block_in_native_call()
    """) == (143, "")


def test_after_close_the_watchdog_interrupts_only_calls_to_ray():
    assert run_script("""
        with StopRequest(must_exit=lambda: True):
            signal.raise_signal(signal.SIGTERM)
        time.sleep(1.5)
        print("cleaned up")
        exec("time.sleep(600)", {"__name__": "ray.worker", "time": time})
    """) == (143, "cleaned up")


def test_forked_child_can_be_terminated_without_stopping_its_parent():
    assert run_script("""
        with StopRequest() as request:
            context = multiprocessing.get_context("fork")
            started = context.Event()
            child = context.Process(target=lambda: (started.set(), time.sleep(600)))
            child.start()
            started.wait()
            os.kill(child.pid, signal.SIGINT)
            time.sleep(0.2)
            child.terminate()
            child.join()
        print(child.exitcode, request.signal)
    """) == (0, "-15 0")


def test_previous_wakeup_fd_receives_signals_and_is_restored():
    assert run_script("""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        with StopRequest():
            signal.raise_signal(signal.SIGTERM)
            print(list(os.read(reader, 1)))
        print(signal.set_wakeup_fd(-1) == writer)
    """) == (0, "[15]\nTrue")


def test_sigterm_handler_of_ray_init_does_not_change_the_exit_code():
    assert run_script("""
        with StopRequest() as request, request.guard_ray_start():
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(number))
            signal.raise_signal(signal.SIGTERM)
    """) == (143, "")


@pytest.mark.parametrize(
    ("ending", "expected_code"),
    [("os._exit(1)", 143), ("raise ValueError", 1), ("sys.exit(130)", 130), ("os.kill(os.getpid(), 9)", 137)],
)
def test_supervisor_replaces_only_a_native_exit_code(ending, expected_code):
    assert run_script(f"""
        with supervise_process(), StopRequest() as request:
            os.kill(script_pid, signal.SIGTERM)
            while not request.signal:
                time.sleep(0.01)
            {ending}
    """) == (expected_code, "")


def test_supervised_child_does_not_outlive_a_killed_supervisor():
    assert run_script("""
        with supervise_process():
            os.kill(script_pid, signal.SIGKILL)
            time.sleep(5)
            print("survived")
    """) == (-signal.SIGKILL, "")

"""Cancellation and context propagation in the thread pools."""

import contextvars
import time

import pytest

from rllib_restore_fix.storage.threads import CPU_POOL, IO_POOL, run_all

VARIABLE = contextvars.ContextVar("variable", default="default")


def test_no_task_outlives_failure_of_another():
    started, ended = [], []

    def invert_number(number):
        started.append(number)
        time.sleep(0.02 * bool(number))
        ended.append(number)
        return 1 / number

    with pytest.raises(ZeroDivisionError):
        run_all(CPU_POOL, invert_number, range(500))
    assert sorted(started) == sorted(ended) and len(started) < 500


def test_each_task_runs_in_separate_copy_of_submitter_context():
    def replace_value(index):
        nested_values = run_all(IO_POOL, lambda _: VARIABLE.get(), [0])
        VARIABLE.set(index)
        return nested_values[0]

    token = VARIABLE.set("submitter")
    assert run_all(CPU_POOL, replace_value, range(50)) == ["submitter"] * 50
    assert VARIABLE.get() == "submitter"
    VARIABLE.reset(token)
    assert run_all(CPU_POOL, replace_value, range(50)) == ["default"] * 50

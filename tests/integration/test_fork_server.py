"""The exact-resume tests are valid only if `run_in_new_process` shares no state between its processes."""

import os
import random
import time

import numpy as np
import pytest
import torch
from support.processes import run_in_new_process

CALL_PIDS = []


def draw_random_numbers():
    CALL_PIDS.append(os.getpid())
    return len(CALL_PIDS), [random.random(), np.random.random(), torch.rand(1, dtype=torch.float64).item()]


def test_processes_share_neither_globals_nor_rng_states():
    (first_count, first), (second_count, second) = (run_in_new_process(draw_random_numbers) for _ in range(2))
    assert (first_count, second_count) == (1, 1)
    assert len({*first, *second}) == 6


def test_an_exception_and_a_timeout_fail_the_caller_and_leave_the_server_usable():
    with pytest.raises(AssertionError, match="invalid literal"):
        run_in_new_process(int, "not a number")
    with pytest.raises(TimeoutError):
        run_in_new_process(time.sleep, 60, timeout=0.1)
    assert run_in_new_process(int, "3") == 3

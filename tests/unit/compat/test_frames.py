"""Inspection of stack frames."""

import sys
import threading

import pytest

from rllib_restore_fix import RestoreError
from rllib_restore_fix.compat.frames import find_frame, is_any_local_bound, read_locals
from rllib_restore_fix.errors import FrameInspectionError

pytestmark = pytest.mark.any_ray


def generate_batches():
    first = 1
    yield first
    second = 2
    yield second


@pytest.fixture
def frame():
    """The frame of a suspended generator, in which `first` is bound and `second` is not."""
    generator = generate_batches()
    next(generator)
    yield generator.gi_frame


def test_read_locals_returns_values_in_order_of_names():
    generator = generate_batches()
    assert [next(generator), next(generator)] == [1, 2]
    assert read_locals(generator.gi_frame, "second", "first") == (2, 1)


def test_read_locals_error_names_function_and_missing_variables(frame):
    expected = r"test_frames\.generate_batches has no local variable 'second', 'renamed'\. Upgrade rllib_restore_fix"
    with pytest.raises(FrameInspectionError, match=expected) as raised:
        read_locals(frame, "first", "second", "renamed")
    assert isinstance(raised.value, RestoreError)


def test_is_any_local_bound_distinguishes_bound_from_declared(frame):
    assert is_any_local_bound(frame, ["renamed", "first"])
    assert not is_any_local_bound(frame, ["renamed", "second"])


def test_is_any_local_bound_raises_if_no_variable_is_declared(frame):
    with pytest.raises(FrameInspectionError, match="generate_batches has no local variable 'renamed'"):
        is_any_local_bound(frame, ["renamed"])


def test_find_frame_returns_innermost_match_or_none():
    assert find_frame(lambda frame: True) is sys._getframe()
    assert find_frame(lambda frame: False) is None


def test_find_frame_searches_another_thread():
    started, finished = threading.Event(), threading.Event()

    def wait_until_finished(batch):
        started.set()
        finished.wait()

    thread = threading.Thread(target=wait_until_finished, args=["queued"])
    thread.start()
    try:
        started.wait()
        thread_frame = find_frame(lambda frame: frame.f_code is wait_until_finished.__code__, thread.ident)
        assert read_locals(thread_frame, "batch") == ("queued",)
    finally:
        finished.set()
        thread.join()
    assert find_frame(lambda frame: frame.f_code is wait_until_finished.__code__, thread.ident) is None

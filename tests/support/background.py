"""Holds a background save before it writes the model."""

import contextlib
import threading
from unittest import mock

from rllib_restore_fix.checkpointing.divergence import TrainedState


@contextlib.contextmanager
def hold_background_saves():
    """A background save checks the trained state first. It waits there until the block ends."""
    is_released, find_diverged_tensor = threading.Event(), TrainedState.find_diverged_tensor

    def wait_and_check(state):
        if threading.current_thread() is not threading.main_thread():
            is_released.wait()
        return find_diverged_tensor(state)

    with mock.patch.object(TrainedState, "find_diverged_tensor", wait_and_check):
        try:
            yield
        finally:
            is_released.set()

"""Runs each measurement in a new process. Importing this module confines Ray to loopback, so import it first."""

import logging
import multiprocessing
import os
import warnings

import psutil
from loopback import confine_ray

confine_ray()
logging.disable(logging.ERROR)
warnings.simplefilter("ignore")

MIN_FREE_MEMORY_BYTES = 2 << 30


def _call_and_send(pipe, function, arguments):
    os.dup2(2, 1)  # Only the table goes to standard output.
    pipe.send(function(*arguments))


def call_in_new_process(function, *arguments):
    """Return `function(*arguments)` from a process that inherits no heap, or None if memory runs out."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_call_and_send, args=(sender, function, arguments))
    process.start()
    sender.close()
    try:
        while not receiver.poll(0.2):
            if psutil.virtual_memory().available < MIN_FREE_MEMORY_BYTES:
                process.kill()
                return None
        return receiver.recv()
    finally:
        process.join()

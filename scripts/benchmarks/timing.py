"""Measurement of time, memory and size, which all implementations share."""

import statistics
import threading
import time
from dataclasses import dataclass, field

import psutil

# No further round starts once an implementation's first saves and restores have taken this long in total.
TIME_BUDGET_S = 20


@dataclass
class Measurements:
    first_save: list = field(default_factory=list)
    next_save: list = field(default_factory=list)
    restore: list = field(default_factory=list)
    size: int = 0

    def compute_medians(self):
        return [statistics.median(times) for times in (self.first_save, self.next_save, self.restore)]

    def iter_rounds(self, repeats):
        while len(self.first_save) < repeats and sum(self.first_save + self.restore) < TIME_BUDGET_S:
            yield len(self.first_save)


def time_call(function, *arguments):
    start_time = time.perf_counter()
    result = function(*arguments)
    elapsed = time.perf_counter() - start_time
    del result  # Deallocation is excluded from the time.
    return elapsed


def measure_memory_growth(function, *arguments):
    """Return the peak and the final growth of the resident set size during `function(*arguments)`, in bytes."""
    process, finished = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample_memory():
        while not finished.wait(0.005):
            sizes.append(process.memory_info().rss)

    thread = threading.Thread(target=sample_memory)
    thread.start()
    function(*arguments)
    finished.set()
    thread.join()
    sizes.append(process.memory_info().rss)
    return max(sizes) - sizes[0], sizes[-1] - sizes[0]


def get_directory_size(directory):
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())

"""Times this package through each of its interfaces."""

import contextlib
import importlib
import io
import json
import shutil
import statistics
import time
from collections import defaultdict
from pathlib import Path

import ray
from ray import tune

from benchmarks.processes import call_in_new_process
from benchmarks.timing import Measurements, get_directory_size, time_call
from rllib_restore_fix import FullStateCallback, restorable
from rllib_restore_fix.cli.main import main
from rllib_restore_fix.storage.reuse import ReusableFiles

# The algorithm class that `rllib-restore run` imports from this module.
TimedAlgorithm = None


def clear_save_cache(algorithm):
    algorithm._save_cache.reusable_files = ReusableFiles()
    algorithm._save_cache.buffer_files = {}


def build_algorithm(workload):
    config = workload.make_config()
    return restorable(config.algo_class)(config)


def time_restore(workload, directory):
    return time_call(build_algorithm(workload).restore, directory)


def measure_algorithm(workload, directory, repeats):
    algorithm, measurements = workload.fill_buffer(build_algorithm(workload)), Measurements()
    first_directory, next_directory = directory / "first", directory / "next"
    algorithm.train()
    for _ in measurements.iter_rounds(repeats):
        clear_save_cache(algorithm)
        measurements.first_save.append(time_call(algorithm.save, first_directory))
        measurements.size = measurements.size or get_directory_size(first_directory)  # After one iteration.
        algorithm.train()
        measurements.next_save.append(time_call(algorithm.save, next_directory))
        measurements.restore.append(call_in_new_process(time_restore, workload, next_directory))
        shutil.rmtree(first_directory)
        shutil.rmtree(next_directory)
    return measurements


def log_timings(log_file, **measurements):
    with log_file.open("a") as stream:
        print(json.dumps(measurements), file=stream)


def read_timings(log_file, checkpoint):
    timings = defaultdict(list)
    for line in log_file.read_text().splitlines():
        for name, value in json.loads(line).items():
            timings[name].append(value)
    baseline_interval = statistics.median(timings.get("no_save", [0]))
    saves = ([interval - baseline_interval for interval in timings[name]] for name in ("first_save", "next_save"))
    return Measurements(*saves, timings["restore"], get_directory_size(checkpoint))


class Crash(Exception):
    pass


def make_timed_class(workload, log_file, repeats, interval_names=("first_save", "next_save"), command_start_time=None):
    """Return an algorithm class that trains for `len(interval_names)` iterations and then raises `Crash`.

    `interval_names` contains the name under which the interval after each of those iterations is logged.
    """

    class TimedAlgorithm(restorable(workload.make_config().algo_class)):
        checkpoint_exclude = ("last_result_time", "iteration_count", "building_s", "restoring_s", "command_start_time")
        last_result_time, iteration_count, building_s, restoring_s = None, 0, 0.0, 0.0

        @classmethod
        def get_default_config(cls):
            return workload.make_config()

        def __init__(self, *arguments, **keywords):
            start_time = time.perf_counter()
            super().__init__(*arguments, **keywords)
            self.building_s = time.perf_counter() - start_time

        def restore(self, *arguments, **keywords):
            self.restoring_s = time_call(lambda: super(TimedAlgorithm, self).restore(*arguments, **keywords))

        def train(self):
            now = time.perf_counter()
            if self.iteration_count:
                log_timings(log_file, **{interval_names[self.iteration_count - 1]: now - self.last_result_time})
            elif self.iteration:
                # The command also reads the checkpoint before it builds the algorithm.
                start = command_start_time
                log_timings(log_file, restore=now - start - self.building_s if start else self.restoring_s)
            else:
                workload.fill_buffer(self)
            if self.iteration_count == len(interval_names):
                raise Crash
            if self.iteration_count == 0:
                if self.iteration == 2 * repeats:
                    raise Crash
                clear_save_cache(self)
            is_saved = interval_names[self.iteration_count] != "no_save"
            result = super().train() | {"should_checkpoint": is_saved}
            self.iteration_count, self.last_result_time = self.iteration_count + 1, time.perf_counter()
            return result

    return TimedAlgorithm


def measure_tune(workload, directory, repeats):
    """A save's time is the increase in the interval between two iterations.

    Each restore runs in a new actor. Its time excludes the actor's start-up, and includes the driver's verification.
    """
    log_file, verification_times = directory / "log", []

    class TimedCallback(FullStateCallback):
        def on_trial_recover(self, **info):
            verification_times.append(time_call(lambda: super(TimedCallback, self).on_trial_recover(**info)))

    start_ray()
    # An explicit frequency replaces the default save policy, so that the trainable requests every save.
    options = {
        "checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1000),
        "max_failures": repeats,
        "raise_on_failed_trial": False,
        "verbose": 0,
    }
    trainable = make_timed_class(workload, log_file, repeats, ("first_save", "next_save", "no_save"))
    config = workload.make_config()
    analysis = tune.run(trainable, config=config, storage_path=str(directory), callbacks=[TimedCallback()], **options)
    ray.shutdown()
    measurements = read_timings(log_file, Path(analysis.trials[0].checkpoint.path))
    measurements.restore = [sum(parts) for parts in zip(verification_times, measurements.restore, strict=True)]
    return measurements


def run_command(workload, directory, repeats):
    global TimedAlgorithm
    importlib.import_module("rllib_restore_fix.cli.training")  # The command would import it within the measured time.
    TimedAlgorithm = make_timed_class(workload, directory / "log", repeats, command_start_time=time.perf_counter())
    config_file = directory / "config.yaml"
    config_file.write_text(f"algorithm: {__name__}:TimedAlgorithm\n")
    with contextlib.suppress(Crash), contextlib.redirect_stdout(io.StringIO()):
        main(["run", str(config_file), "--dir", str(directory / "run"), "--iterations", "1000", "--keep", "1000"])


def measure_command(workload, directory, repeats):
    """A restore's time is everything before the first iteration, except imports and building the algorithm."""
    for _ in range(repeats + 1):
        call_in_new_process(run_command, workload, directory, repeats)
    return read_timings(directory / "log", max(directory.glob("run/checkpoint_*")))


def start_ray():
    runtime_env = {"env_vars": {"PYTHONPATH": str(Path(__file__).parents[1])}}
    ray.init(include_dashboard=False, log_to_driver=False, logging_level="critical", runtime_env=runtime_env)

"""Measures the wall time that checkpoints add to training: under the default policy, and after every iteration."""

import argparse
import functools
import tempfile
import time
from pathlib import Path

from benchmarks.processes import call_in_new_process

# isort: split
from ray import tune

from benchmarks import large_model
from benchmarks.interfaces import start_ray
from benchmarks.workloads import MILLION_STEPS
from rllib_restore_fix import CheckpointManager, FullStateCallback, RestorableSAC, Tuner
from rllib_restore_fix.tune.loggers import replace_stock_loggers


def measure_tune_overhead(workload, directory, seconds, frequency=1, is_subclass=False):
    """Return the ratio of other time to training time, with a checkpoint after every `frequency` 1 s iterations."""

    class FilledSAC(RestorableSAC):
        def setup(self, config):
            super().setup(config)
            workload.fill_buffer(self)

    class ResultTimer(tune.Callback):
        def __init__(self):
            self.results = []

        def on_trial_result(self, result, **info):
            self.results.append((time.perf_counter(), result["time_total_s"]))

    start_ray()
    timer, checkpoints = ResultTimer(), tune.CheckpointConfig(checkpoint_frequency=frequency, num_to_keep=2)
    config, options = workload.make_config(), {"checkpoint_config": checkpoints, "stop": {"time_total_s": seconds}}
    options |= {"storage_path": str(directory), "verbose": 0}
    if is_subclass:
        Tuner(FilledSAC, param_space=config, run_config=tune.RunConfig(callbacks=[timer], **options)).fit()
    else:
        # Only `tune.run` can start from a checkpoint, so it is given the callbacks that `Tuner` adds.
        workload.fill_buffer(RestorableSAC(workload.make_config())).save(directory / "filled")
        callbacks = replace_stock_loggers([FullStateCallback(), timer])
        tune.run("SAC", config=config, restore=str(directory / "filled"), callbacks=callbacks, **options)
    # Start at the second result, to exclude the first save.
    (start, start_training_s), (end, end_training_s) = timer.results[1], timer.results[-1]
    return (end - start) / (end_training_s - start_training_s) - 1


def measure_manager_overhead(workload, directory, seconds):
    """Return the share of the wall time in which a save was in progress, from the first save to the last.

    It is an upper bound for the time added, because training continues during the background part of a save.
    """
    if workload:
        algorithm = workload.fill_buffer(RestorableSAC(workload.make_config()))
    else:
        algorithm = large_model.build_algorithm(large_model.WIDTHS["25M"], is_stock=False)
    start_times, end_times = [], []
    with CheckpointManager(directory) as manager:
        while len(start_times) < 2 or start_times[-1] - start_times[0] < seconds:
            result, start_time = algorithm.train(), time.perf_counter()
            if manager.save(algorithm, result):
                start_times.append(start_time)
                manager._future.add_done_callback(lambda future: end_times.append(time.perf_counter()))
    return (sum(end_times[:-1]) - sum(start_times[:-1])) / (start_times[-1] - start_times[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=20, help="the minimum duration of each measurement")
    parser.add_argument("--episodes", type=Path, help="a directory in which to cache the transitions between runs")
    parser.add_argument("--only", default="", help="a part of the labels of the rows to measure")
    arguments = parser.parse_args()
    print("| Checkpoints | Wall time added |\n|---|--:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        workload = MILLION_STEPS.cache_episodes(arguments.episodes or Path(temporary_directory))
        measure_subclass = functools.partial(measure_tune_overhead, is_subclass=True)
        rows = {
            "Default policy, 1M steps": (measure_manager_overhead, workload),
            "Default policy, 25M parameters": (measure_manager_overhead, None),
            "Tune, after every 1 s iteration, 1M steps": (measure_tune_overhead, workload),
            "Tune, the same with a subclass": (measure_subclass, workload),
            "Tune, the same without checkpoints": (functools.partial(measure_subclass, frequency=10**6), workload),
        }
        for index, (label, (measure, row_workload)) in enumerate(rows.items()):
            if arguments.only not in label:
                continue
            overhead = call_in_new_process(
                measure, row_workload, Path(temporary_directory, str(index)), arguments.seconds
            )
            print(f"| {label} | {overhead:.1%} |", flush=True)


if __name__ == "__main__":
    main()

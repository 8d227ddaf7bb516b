"""Kills a Tune driver with SIGKILL at seeded times, restores it, and compares stock Tune with rllib_restore_fix."""

import argparse
import csv
import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from loopback import confine_ray

ITERATION_COUNT = 12
CHECKS = {
    "finished": "finishes",
    "identical_weights": "bit-identical weights",
    "nothing_retrained": "no saved iteration trained twice",
    "logs": "one row per iteration",
}


class TraceEntry(NamedTuple):
    """One trained iteration, as recorded by the trial's actor."""

    iteration: int
    weight_hash: str
    actor_pid: int


def run_driver(directory, stock, num_to_keep, resume):
    """Start or resume the experiment, and exit with the number of failed trials. Runs in a child process."""
    import numpy as np
    import tree
    from ray import tune
    from ray.rllib.algorithms.sac import SACConfig

    from rllib_restore_fix import Tuner

    def append_trace_entry(*, algorithm, result, **kwargs):
        arrays = tree.flatten(algorithm.learner_group.get_weights())
        weight_hash = hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()
        with open(directory / "trace", "a") as stream:
            print(algorithm.iteration, weight_hash, os.getpid(), file=stream)

    config = (
        SACConfig()
        .environment("Pendulum-v1")
        .training(train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=20)
        .training(replay_buffer_config={"capacity": 1000})
        .rl_module(model_config={"fcnet_hiddens": [16], "fusionnet_hiddens": [16]})
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=12)
        .callbacks(on_train_result=append_trace_entry)
        .debugging(seed=0)
    )
    tuner_class = tune.Tuner if stock else Tuner
    if resume:
        tuner = tuner_class.restore(str(directory / "run"), "SAC", param_space=config)
    else:
        checkpoint_config = tune.CheckpointConfig(checkpoint_frequency=1, num_to_keep=num_to_keep)
        stop = {"training_iteration": ITERATION_COUNT}
        run_config = tune.RunConfig("run", str(directory), stop=stop, checkpoint_config=checkpoint_config, verbose=0)
        tuner = tuner_class("SAC", param_space=config, run_config=run_config)
    sys.exit(tuner.fit().num_errors)


def start_driver(directory, address, stock, num_to_keep, resume=False):
    directory.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, __file__, "--driver", json.dumps([str(directory), stock, num_to_keep, resume])]
    with (directory / "log").open("a") as log:
        return subprocess.Popen(command, env=os.environ | {"RAY_ADDRESS": address}, stdout=log, stderr=log)


def read_trace(directory):
    trace_file = directory / "trace"
    if not trace_file.exists():
        return []
    complete_lines = trace_file.read_text().split("\n")[:-1]
    return [
        TraceEntry(int(iteration), weight_hash, int(pid))
        for iteration, weight_hash, pid in map(str.split, complete_lines)
    ]


def compute_reference_hash(directory, address):
    """Return the hash of the final weights of an uninterrupted experiment."""
    exit_code = start_driver(directory, address, stock=False, num_to_keep=1).wait()
    assert exit_code == 0, (directory / "log").read_text()
    return read_trace(directory)[-1].weight_hash


def read_latest_saved_iteration(directory):
    from rllib_restore_fix import RestoreError
    from rllib_restore_fix.cli.commands.inspect import describe_checkpoint
    from rllib_restore_fix.formats.discovery import find_checkpoint

    try:
        return describe_checkpoint(find_checkpoint(directory / "run"))["iteration"]
    except RestoreError:
        return 0


def has_one_row_per_iteration(directory):
    try:
        (json_file,) = directory.glob("run/*/result.json")
        (csv_file,) = directory.glob("run/*/progress.csv")
        json_iterations = [json.loads(line)["training_iteration"] for line in json_file.read_text().splitlines()]
        with csv_file.open(newline="") as stream:
            csv_iterations = [int(row["training_iteration"]) for row in csv.DictReader(stream)]
    except (ValueError, TypeError):
        return False
    return json_iterations == csv_iterations == list(range(1, ITERATION_COUNT + 1))


def kill_and_restore(directory, address, stock, seed, expected_hash):
    """Kill an experiment at a time chosen by `seed`, resume it, and return the result of each of `CHECKS`."""
    import psutil

    rng = random.Random(seed)
    num_to_keep = 1 + seed % 2
    kill_iteration = rng.randint(1, ITERATION_COUNT)
    kill_delay_s = rng.uniform(0, 0.3)
    driver = start_driver(directory, address, stock, num_to_keep)
    while len(read_trace(directory)) < kill_iteration and driver.poll() is None:
        time.sleep(0.005)
    time.sleep(kill_delay_s)
    driver.kill()
    driver.wait()
    # Ray terminates the trial's actor, which may complete a save first.
    actor_pids = {entry.actor_pid for entry in read_trace(directory)}
    while any(map(psutil.pid_exists, actor_pids)):
        time.sleep(0.1)

    saved_iteration = read_latest_saved_iteration(directory)
    entry_count_at_kill = len(read_trace(directory))
    exit_code = start_driver(directory, address, stock, num_to_keep, resume=True).wait()
    trace = read_trace(directory)
    resumed_entries = trace[entry_count_at_kill:]
    finished = exit_code == 0 and trace[-1].iteration == ITERATION_COUNT
    return {
        "finished": finished,
        "identical_weights": finished and trace[-1].weight_hash == expected_hash,
        "nothing_retrained": finished and all(entry.iteration > saved_iteration for entry in resumed_entries),
        "logs": has_one_row_per_iteration(directory),
    }


def print_scores(title, outcomes):
    print(title)
    for check, label in CHECKS.items():
        pass_count = sum(outcome[check] for outcome in outcomes)
        print(f"  {label}: {pass_count}/{len(outcomes)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--driver", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.driver:
        directory, *driver_arguments = json.loads(arguments.driver)
        return run_driver(Path(directory), *driver_arguments)
    confine_ray()
    import ray

    context = ray.init(address="local", num_cpus=4, include_dashboard=False, log_to_driver=False)
    address = context.address_info["gcs_address"]
    with tempfile.TemporaryDirectory() as temporary_directory, ThreadPoolExecutor(2) as pool:
        root = Path(temporary_directory)
        expected_hash = compute_reference_hash(root / "uninterrupted", address)

        def run_kills(name, stock):
            futures = [
                pool.submit(kill_and_restore, root / f"{name}-{seed}", address, stock, seed, expected_hash)
                for seed in range(arguments.kills)
            ]
            return [future.result() for future in futures]

        outcomes = run_kills("full-state", stock=False)
        print_scores("rllib_restore_fix", outcomes)
        print_scores("stock Tune", run_kills("stock", stock=True))
    if not all(all(outcome.values()) for outcome in outcomes):
        sys.exit(1)


if __name__ == "__main__":
    main()

"""Small Tune experiments, and readers of their output files."""

import csv
import json
import os
import signal
from pathlib import Path

from ray import tune
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.ppo import PPO
from ray.train import CheckpointConfig

from rllib_restore_fix import compat
from rllib_restore_fix.tune.tensorboard_log import EVENT_FILES, iter_event_records
from support.processes import run_in_new_process
from support.training import build_algorithm, hash_weights, train_iterations


class Tracing(DefaultCallbacks):
    """Adds state to each result that is otherwise accessible only inside the trial's actor."""

    def on_train_result(self, *, algorithm, result, **kwargs):
        buffer = algorithm.local_replay_buffer
        if algorithm.learner_group is not None:
            name = "default_optimizer" if buffer is None else "policy"
            optimizer = algorithm.learner_group._learner.get_optimizer(optimizer_name=name)
        else:
            optimizer = algorithm.get_policy()._optimizers[0]
        result["weights"] = hash_weights(algorithm)
        result["buffer"] = 0 if buffer is None else len(buffer)
        result["live_lr"] = float(optimizer.param_groups[0]["lr"])
        result["run_id"] = algorithm._run_metadata.run_id if hasattr(algorithm, "_run_metadata") else None
        result["score"] = algorithm.config.env_config.get("bonus", 0.0)


class SerialPPO(PPO):
    """Needs more than half of the `cluster` fixture's CPUs, so that trials run one at a time and reuse one actor."""

    @classmethod
    def default_resource_request(cls, config):
        return tune.PlacementGroupFactory([{"CPU": 7}])


def add_tracing(config):
    return config.callbacks(Tracing)


def compute_reference_hashes(config, iterations):
    return [step["weights"] for step in train_iterations(build_algorithm(config), iterations)]


def make_run_config(directory, iterations, keep=None, every=1, **options):
    checkpoints = getattr(tune, "CheckpointConfig", CheckpointConfig)(checkpoint_frequency=every, num_to_keep=keep)
    stop = {"training_iteration": iterations}
    return compat.RunConfig(
        directory.name, str(directory.parent), stop=stop, checkpoint_config=checkpoints, verbose=0, **options
    )


class SignalAfter(tune.Callback):
    """Sends this process a signal at the experiment's nth result, unless the file `marker` exists."""

    def __init__(self, result_count, marker, signal_number=signal.SIGKILL):
        self.remaining_results, self.marker, self.signal_number = result_count, marker, signal_number

    def on_trial_result(self, **info):
        self.remaining_results -= 1
        if not self.remaining_results and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), self.signal_number)


def run_until_killed(make_tuner, directory, address):
    """Run the experiment of `make_tuner(directory)` in a new process, which a `SignalAfter` callback must kill."""
    run_in_new_process(fit_tuner, make_tuner, directory, address=address, expected_exit_code=-signal.SIGKILL)


def fit_tuner(make_tuner, directory):
    make_tuner(directory).fit()


def list_trial_directories(experiment):
    return sorted(file.parent for file in Path(experiment).glob("*/result.json"))


def read_results(trial):
    return [json.loads(line) for line in (Path(trial) / "result.json").read_text().splitlines()]


def read_column(trial, key):
    return [row[key] for row in read_results(trial)]


def assert_logs_have_each_iteration_once(trial, iterations):
    from tensorboardX.proto.event_pb2 import Event

    expected = list(range(1, iterations + 1))
    assert read_column(trial, "training_iteration") == expected
    with (Path(trial) / "progress.csv").open(newline="") as stream:
        table = list(csv.DictReader(stream))
    assert [int(row["training_iteration"]) for row in table] == expected
    assert [row["weights"] for row in table] == read_column(trial, "weights")
    assert not any(None in row or None in row.values() for row in table)
    records = [
        record for file in sorted(Path(trial).glob(EVENT_FILES)) for _, record in iter_event_records(file.read_bytes())
    ]
    events = [Event.FromString(record[12:-4]) for record in records]
    steps = [row.get("timesteps_total") or row["training_iteration"] for row in read_results(trial)]
    assert [event.step for event in events for value in event.summary.value if value.tag == "ray/tune/buffer"] == steps

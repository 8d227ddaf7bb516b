"""Times how stock RLlib and other libraries save the same transitions durably, and load them."""

import os
import pickle
import shutil
from functools import partial

import torch
from ray.rllib.utils.from_config import from_config
from ray.rllib.utils.replay_buffers import ReplayBuffer

from benchmarks.processes import call_in_new_process
from benchmarks.timing import Measurements, get_directory_size, time_call
from benchmarks.workloads import concatenate_transitions

BUFFER_FILE = "buffer.pkl"


def sync_directory(directory):
    for path in [*directory.rglob("*"), directory]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def build_stock_algorithm(workload):
    config = workload.make_config()
    if workload.steps:
        config.training(store_buffer_in_checkpoints=True)

    class Stock(config.algo_class):
        def _create_local_replay_buffer_if_necessary(self, config):
            # Stock DQN cannot build its buffer on the Policy stack.
            return (
                from_config(ReplayBuffer, config.replay_buffer_config) if config.get("replay_buffer_config") else None
            )

    return Stock(config)


def measure_baseline(directory, repeats, save, time_restore):
    """A baseline writes all its data in every save, so its next save takes as long as its first."""
    measurements, directory = Measurements(), directory / "baseline"
    for _ in measurements.iter_rounds(repeats):
        directory.mkdir()
        measurements.first_save.append(time_call(lambda: (save(directory), sync_directory(directory))))
        measurements.restore.append(time_restore(directory))
        measurements.size = get_directory_size(directory)
        shutil.rmtree(directory)
    measurements.next_save = measurements.first_save
    return measurements


def time_rllib_restore(workload, directory):
    stock = build_stock_algorithm(workload)

    def restore():
        stock.restore(str(directory))
        if (directory / BUFFER_FILE).exists():
            with (directory / BUFFER_FILE).open("rb") as stream:
                stock.local_replay_buffer.set_state(pickle.load(stream))

    return time_call(restore)


def measure_rllib(workload, directory, repeats):
    """Time a stock save with the buffer, which on the Learner stack has to be pickled separately."""
    stock = workload.fill_buffer(build_stock_algorithm(workload))
    stock.train()

    def save(directory):
        stock.save(str(directory))
        if workload.steps and not workload.policy_stack:
            with (directory / BUFFER_FILE).open("wb") as stream:
                pickle.dump(stock.local_replay_buffer.get_state(), stream, pickle.HIGHEST_PROTOCOL)

    return measure_baseline(directory, repeats, save, partial(call_in_new_process, time_rllib_restore, workload))


def measure_stable_baselines3(workload, directory, repeats):
    """Time only the transitions, without an algorithm."""
    from stable_baselines3.common.buffers import ReplayBuffer
    from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

    episodes = workload.load_episodes()
    buffer = ReplayBuffer(workload.steps, episodes[0].observation_space, episodes[0].action_space, device="cpu")
    arrays = (buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards)
    for array, values in zip(arrays, concatenate_transitions(episodes).values(), strict=True):
        array[:] = values.reshape(array.shape)

    def save(directory):
        save_to_pkl(directory / BUFFER_FILE, buffer)

    return measure_baseline(
        directory, repeats, save, lambda directory: time_call(load_from_pkl, directory / BUFFER_FILE)
    )


def measure_torchrl(workload, directory, repeats):
    """Time only the transitions, without an algorithm."""
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    def make_buffer():
        return ReplayBuffer(storage=LazyTensorStorage(workload.steps))

    def restore(directory):
        target = make_buffer()
        target.loads(directory)
        return target

    columns = {
        name: torch.from_numpy(values) for name, values in concatenate_transitions(workload.load_episodes()).items()
    }
    buffer = make_buffer()
    buffer.extend(TensorDict(columns, [workload.steps]))
    del columns
    return measure_baseline(directory, repeats, buffer.dumps, partial(time_call, restore))

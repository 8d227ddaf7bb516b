"""Times a background save and a restore of PPO with a large network, against `torch` and stock RLlib.

The Learner uses a GPU if there is one.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.processes import call_in_new_process

# isort: split
import torch.distributed.checkpoint
from ray.rllib.algorithms.ppo import PPOConfig

from benchmarks.timing import measure_memory_growth, time_call
from rllib_restore_fix import RestorablePPO

# The policy and the value function each have three layers of this width.
WIDTHS = {"25M": 2500, "50M": 3536}


def build_algorithm(width, is_stock):
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0).debugging(seed=0)
    config.rl_module(model_config={"fcnet_hiddens": [width] * 3})
    config.training(train_batch_size_per_learner=32, minibatch_size=32, num_epochs=1)
    config.learners(num_gpus_per_learner=int(torch.cuda.is_available()))
    return config.build_algo() if is_stock else RestorablePPO(config)


def start_torch_save(algorithm, directory):
    learner = algorithm.learner_group._learner
    state = {"model": learner.module["default_policy"].state_dict(), "optimizer": learner.get_optimizer().state_dict()}
    return torch.distributed.checkpoint.async_save(state, checkpoint_id=directory)


def measure_saves(contender, width, directory, repeats):
    """Return the median time for which a save blocks training, and the median time until it is finished."""
    algorithm = build_algorithm(width, is_stock=contender in ("torch async_save", "RLlib"))
    start_save = {
        "torch async_save": lambda path: start_torch_save(algorithm, path),
        "save_async": lambda path: algorithm.save_async(path),
    }.get(contender, lambda path: algorithm.save(str(path)))
    blocked_times, total_times = [], []
    for index in range(repeats):
        algorithm.train()
        start_time = time.perf_counter()
        result = start_save(directory / str(index))
        blocked_times.append(time.perf_counter() - start_time)
        if "async" in contender:
            result.result()
        total_times.append(time.perf_counter() - start_time)
        shutil.rmtree(directory / str(index - 1), ignore_errors=True)
    return statistics.median(blocked_times), statistics.median(total_times)


def measure_restore(is_stock, width, directory):
    """Return the time and the peak memory growth of a new process's first restore."""
    algorithm, times = build_algorithm(width, is_stock), []
    peak_bytes, _ = measure_memory_growth(lambda: times.append(time_call(algorithm.restore, str(directory))))
    return times[0], peak_bytes


def print_rows(size, contenders, repeats, directory):
    """Each restore has its own process. The contenders take turns, because the machine's speed drifts."""
    width = WIDTHS[size]
    saves = {name: call_in_new_process(measure_saves, name, width, directory / name, repeats) for name in contenders}
    restores = {name: [] for name in contenders if "async" not in name}
    for _ in range(repeats):
        for name, samples in restores.items():
            checkpoint = directory / name / str(repeats - 1)
            samples.append(call_in_new_process(measure_restore, name == "RLlib", width, checkpoint))
    for name, times in saves.items():
        cells = [f"{seconds:.3f} s" for seconds in times] + ["", ""]
        if name in restores:
            seconds, peak_bytes = zip(*restores[name], strict=True)
            restore_time = f"{statistics.median(seconds):.3f} s ({min(seconds):.2f} to {max(seconds):.2f})"
            cells[2:] = restore_time, f"+{statistics.median(peak_bytes) / 1e6:,.0f} MB"
        print("|", " | ".join([size, name, *cells]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--sizes", nargs="+", choices=WIDTHS, default=WIDTHS)
    arguments = parser.parse_args()
    print("| Parameters | Contender | Training blocked | Save finished | Restore | Restore's peak memory |")
    print("|---|---|--:|--:|--:|--:|")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as directory:
            if size == "25M":
                print_rows(
                    size, ("RLlib", "torch async_save", "save", "save_async"), arguments.repeats, Path(directory)
                )
            else:  # It is run for its memory, which hardly varies.
                print_rows(size, ("RLlib", "save"), 1, Path(directory))


if __name__ == "__main__":
    main()

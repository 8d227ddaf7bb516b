"""Times what a constant dataset in an environment adds to a save, and what the episode recorder adds to sampling."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from loopback import confine_ray

confine_ray()

import gymnasium as gym  # noqa: E402
import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
import ray  # noqa: E402
from ray.rllib.algorithms.ppo import PPOConfig  # noqa: E402

from rllib_restore_fix import RestorablePPO  # noqa: E402

COLUMN_COUNT = 16


class DatasetEnv(gym.Wrapper):
    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1"))
        values = np.arange(config["megabytes"] << 17, dtype=np.float64).reshape(-1, COLUMN_COUNT)
        self.dataset = pd.DataFrame(values) if config["is_frame"] else values


def make_config(env, env_config=None, env_count=1):
    config = PPOConfig().environment(env, env_config=env_config or {}).debugging(seed=0, log_sys_usage=False)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=env_count)
    return config.training(train_batch_size_per_learner=128, minibatch_size=128, num_epochs=1)


def measure_seconds(function, *arguments, **options):
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def benchmark_datasets(megabytes, repeat_count):
    """The algorithms take turns, so that a change in the machine's speed affects all alike."""
    rows = {"None": (0, True), "DataFrame": (megabytes, True), "NumPy array": (megabytes, False)}
    algorithms = {
        name: RestorablePPO(make_config(DatasetEnv, {"megabytes": size, "is_frame": is_frame}, env_count=2))
        for name, (size, is_frame) in rows.items()
    }
    times = {name: [] for name in rows}
    print(f"| {megabytes} MB in each of 2 environments | Later save | Added | Checkpoint size |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        for index in range(repeat_count + 1):
            for name, algorithm in algorithms.items():
                algorithm.train()
                times[name].append(measure_seconds(algorithm.save, Path(directory, name, str(index))))
        medians = {name: statistics.median(samples[1:]) for name, samples in times.items()}
        for name, median in medians.items():
            size = sum(file.stat().st_size for file in Path(directory, name, "0").rglob("*") if file.is_file())
            print(f"| {name} | {median * 1000:.1f} ms | {median / medians['None'] - 1:+.0%} | {size / 1e6:.1f} MB |")


def benchmark_recorder(repeat_count):
    """The runners take turns, and the result is the median ratio of the pairs."""
    config = make_config("LunarLander-v3")
    runners = RestorablePPO(config).env_runner, config.build_algo().env_runner
    ratios = []
    for index in range(repeat_count * 20):
        seconds = {}
        for runner in runners if index % 2 else reversed(runners):
            seconds[runner] = measure_seconds(runner.sample, num_timesteps=50)
        ratios.append(seconds[runners[0]] / seconds[runners[1]])
    print(f"\nSampling LunarLander with the recorder, against stock RLlib: {statistics.median(ratios) - 1:+.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=21)
    arguments = parser.parse_args()
    ray.init(num_cpus=1, include_dashboard=False, log_to_driver=False)
    benchmark_datasets(arguments.megabytes, arguments.repeats)
    benchmark_recorder(arguments.repeats)


if __name__ == "__main__":
    main()

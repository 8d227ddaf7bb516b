"""Times a new process from its start to its first action, imports included, on a checkpoint with two runners."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

from loopback import confine_ray

confine_ray()

SAVE_CODE = """
from ray.rllib.algorithms.ppo import PPOConfig
config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=2).training(num_epochs=1)
config.api_stack(enable_rl_module_and_learner={learner}, enable_env_runner_and_connector_v2={learner})
algorithm = config.build_algo()
algorithm.train()
algorithm.save({directory!r})
"""
LOAD_POLICY_CODE = """
from rllib_restore_fix import load_policy
load_policy({directory!r}).act([0.0] * 4)
print("acted", flush=True)
"""
RLLIB_CODE = """
import numpy as np, torch
from ray.rllib.algorithms.algorithm import Algorithm
algorithm = Algorithm.from_checkpoint({directory!r})
if {learner}:
    algorithm.get_module().forward_inference(dict(obs=torch.zeros(1, 4)))
else:
    algorithm.compute_single_action(np.zeros(4))
print("acted", flush=True)
"""


def time_first_action(code):
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if b"acted\n" not in process.stdout:
            raise RuntimeError(f"The process exited before its first action. Its code was: {code}")
        seconds = time.perf_counter() - start_time
        process.communicate()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    print("| Stack | `load_policy` | `Algorithm.from_checkpoint` |\n|---|--:|--:|")
    for stack in ("Learner", "Policy"):
        with tempfile.TemporaryDirectory() as directory:
            values = {"directory": directory, "learner": stack == "Learner"}
            subprocess.run([sys.executable, "-c", SAVE_CODE.format(**values)], check=True, capture_output=True)
            times = [
                [time_first_action(code.format(**values)) for _ in range(repeats)]
                for code in (LOAD_POLICY_CODE, RLLIB_CODE)
            ]
        print("|", " | ".join([stack, *(f"{statistics.median(samples):.1f} s" for samples in times)]), "|", flush=True)


if __name__ == "__main__":
    main()

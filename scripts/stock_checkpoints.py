"""Checks that this package reads the weights in the stock checkpoints of any Ray version.

    python scripts/stock_checkpoints.py write DIRECTORY       # with the Ray under test; it does not import this package
    python scripts/stock_checkpoints.py check DIRECTORY...    # with the newest Ray

`write` saves a checkpoint of each API stack, and beside it the weights that RLlib itself reports.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

import numpy as np

STACKS = ("policy_stack", "learner_stack")
POLICY_ID = "default_policy"
SIZES = {"train_batch_size": 16, "minibatch_size": 16, "sgd_minibatch_size": 16, "num_epochs": 1, "num_sgd_iter": 1}
MODEL = {"fcnet_hiddens": [4]}


def make_config(stack):
    """Return a small PPO config on `stack`, with the settings that select it in the installed Ray."""
    from ray.rllib.algorithms.ppo import PPOConfig

    has_learner = stack == "learner_stack"
    config = PPOConfig().environment("CartPole-v1").framework("torch").debugging(seed=0)
    if hasattr(config, "api_stack"):
        config.api_stack(enable_rl_module_and_learner=has_learner, enable_env_runner_and_connector_v2=has_learner)
    elif "_enable_new_api_stack" in vars(config):
        config.experimental(_enable_new_api_stack=has_learner)
    else:
        config.rl_module(_enable_rl_module_api=has_learner).training(_enable_learner_api=has_learner)
    # RLlib keeps a removed setting with the value -1.
    sizes = {name: value for name, value in SIZES.items() if vars(config).get(name, -1) != -1}
    config.update_from_dict(sizes | {"num_workers": 0})
    model_attribute = next((name for name in ("_model_config", "_model_config_dict") if name in vars(config)), "model")
    getattr(config, model_attribute if has_learner else "model").update(MODEL)
    return config


def write_checkpoints(directory):
    """Train each stack for one iteration, and save it to `directory`."""
    from loopback import confine_ray

    confine_ray()
    import ray

    # An older Ray would start a larger cluster by itself.
    os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
    ray.init(num_cpus=0, include_dashboard=False, object_store_memory=100 << 20)
    for stack in STACKS:
        config = make_config(stack)
        algorithm = config.algo_class(config)
        algorithm.train()
        shutil.rmtree(directory / stack, ignore_errors=True)
        algorithm.save(str(directory.resolve() / stack))
        if stack == "learner_stack":
            state = algorithm.learner_group._learner.module[POLICY_ID].state_dict()
        else:
            state = algorithm.get_weights()[POLICY_ID]
        np.savez(directory / f"{stack}.npz", **{name: np.asarray(array) for name, array in state.items()})
        algorithm.stop()


def find_problem(directory, stack):
    """Return how the checkpoint of `stack` in `directory` is misread, or None."""
    from rllib_restore_fix import RestoreError, read_checkpoint

    try:
        record = read_checkpoint(directory / stack)
    except RestoreError as error:
        return str(error)
    actual, expected = record.policies[POLICY_ID].weights, dict(np.load(directory / f"{stack}.npz"))
    if different := [name for name in actual | expected if not np.array_equal(actual.get(name), expected.get(name))]:
        return f"these weights differ: {', '.join(different)}"
    return f"these pieces are unreadable: {record.unreadable}" if record.unreadable else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["write", "check"])
    parser.add_argument("directories", nargs="+", type=Path)
    arguments = parser.parse_args()
    if arguments.step == "write":
        if len(arguments.directories) > 1:
            parser.error("write takes one directory")
        write_checkpoints(arguments.directories[0])
        return
    problems = {path / stack: find_problem(path, stack) for path in arguments.directories for stack in STACKS}
    for checkpoint, problem in problems.items():
        if problem:
            print(f"{checkpoint}: {problem}")
    print(f"{list(problems.values()).count(None)} of {len(problems)} stock checkpoints are read correctly.")
    sys.exit(any(problems.values()))


if __name__ == "__main__":
    main()

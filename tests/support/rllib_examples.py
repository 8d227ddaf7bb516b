"""Takes the config of a script in the installed `ray.rllib.examples`, shrinks it, and trains, saves and resumes it.

A script runs as `__main__` until it starts its first experiment, so its classes and registrations are those of a user's
process. Every function that takes an `Example` needs a process of its own.
"""

import ast
import importlib.util
import sys
from dataclasses import dataclass, field
from pathlib import Path

import ray.rllib
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.tune.registry import get_trainable_cls
from ray.tune.search.sample import Domain

from rllib_restore_fix import from_checkpoint, restorable
from support.training import train_iterations

EXAMPLES_DIRECTORY = Path(ray.rllib.__file__).parent / "examples"
ITERATIONS_BEFORE_SAVE, ITERATIONS_AFTER_SAVE = 2, 2
# A prime number, so that the save falls inside an episode of fixed length.
STEPS_PER_ITERATION = 53


@dataclass(frozen=True)
class Example:
    script: str
    """The path in `EXAMPLES_DIRECTORY`, without its suffix."""
    arguments: tuple[str, ...] = ()
    settings: dict = field(default_factory=dict)
    """Applied after the config has been shrunk."""


class ExperimentStarted(BaseException):
    """Ends a script at the call that would start training. Its argument is the config."""


def list_scripts():
    """Return the modules that do something when run: they have a `__main__` block, or call `print` at the top level."""
    scripts = []
    for file in sorted(EXAMPLES_DIRECTORY.rglob("*.py")):
        statements = [node for node in ast.parse(file.read_text()).body if isinstance(node, ast.If | ast.Expr)]
        if any(ast.unparse(node).startswith(("if __name__ ==", "print(")) for node in statements):
            scripts.append(file.relative_to(EXAMPLES_DIRECTORY).with_suffix("").as_posix())
    return scripts


def get_script_file(script):
    return EXAMPLES_DIRECTORY / f"{script}.py"


def capture_config(example):
    """Run the script up to its first experiment, and return that experiment's config."""
    spec = importlib.util.spec_from_file_location("__main__", get_script_file(example.script))
    # `runpy` would put the previous `__main__` back, in which a restore could not find the script's classes.
    sys.modules["__main__"] = module = importlib.util.module_from_spec(spec)
    sys.argv = [spec.origin, *example.arguments]
    sys.settrace(raise_at_experiment_start)
    try:
        spec.loader.exec_module(module)
    except ExperimentStarted as start:
        return start.args[0]
    finally:
        sys.settrace(None)
    raise AssertionError(f"{example.script} ended without starting an experiment.")


def raise_at_experiment_start(frame, event, argument):
    code = frame.f_code
    if code.co_name == "run_rllib_example_script_experiment":
        raise ExperimentStarted(apply_command_line(frame.f_locals["base_config"], frame.f_locals["args"]))
    if code is tune.Tuner.__init__.__code__:
        raise ExperimentStarted(make_trial_config(frame.f_locals["trainable"], frame.f_locals["param_space"]))
    if code is AlgorithmConfig.build_algo.__code__:
        raise ExperimentStarted(frame.f_locals["self"])


def apply_command_line(config, arguments):
    """Apply the one option of RLlib's example runner that a script sets and `shrink_config` does not replace."""
    return config.env_runners(
        num_envs_per_env_runner=arguments.num_envs_per_env_runner or config.num_envs_per_env_runner
    )


def make_trial_config(trainable, param_space):
    """Return the config of the trial in which each searched hyperparameter has its lower bound."""
    if isinstance(param_space, AlgorithmConfig):
        vars(param_space).update(
            {key: each.lower for key, each in vars(param_space).items() if isinstance(each, Domain)}
        )
        return param_space
    algorithm_class = get_trainable_cls(trainable) if isinstance(trainable, str) else trainable
    if not isinstance(algorithm_class, type):
        return PPOConfig().update_from_dict(param_space)  # The one function trainable builds PPO.
    config = algorithm_class.get_default_config().update_from_dict(param_space)
    config.algo_class = algorithm_class
    return config


def shrink_config(config):
    """Make `config` seeded and local to one process, with short iterations that do not depend on the clock."""
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=min(config.num_envs_per_env_runner, 2))
    config.learners(num_learners=0, num_gpus_per_learner=0, num_aggregator_actors_per_learner=0)
    config.evaluation(evaluation_num_env_runners=0, evaluation_parallel_to_training=False, evaluation_duration=2)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=STEPS_PER_ITERATION)
    config.training(train_batch_size=STEPS_PER_ITERATION, train_batch_size_per_learner=STEPS_PER_ITERATION)
    if isinstance(config, PPOConfig):
        config.training(minibatch_size=32, num_epochs=1)
    return config.debugging(seed=7, log_sys_usage=False)


def make_config(example):
    return shrink_config(capture_config(example)).update_from_dict(example.settings)


def train_and_stop(algorithm):
    try:
        return train_iterations(algorithm, ITERATIONS_AFTER_SAVE)
    finally:
        algorithm.stop()


def run_from_seed(example, checkpoint_directory=None, is_stock=False):
    """Train, save if there is a `checkpoint_directory`, and return the iterations that follow."""
    config = make_config(example)
    algorithm = (config.algo_class if is_stock else restorable(config.algo_class))(config)
    train_iterations(algorithm, ITERATIONS_BEFORE_SAVE)
    if checkpoint_directory:
        algorithm.save(str(checkpoint_directory))
    return train_and_stop(algorithm)


def run_from_checkpoint(example, checkpoint_directory):
    """Return the iterations that follow a restore, and its report."""
    capture_config(example)
    algorithm = from_checkpoint(checkpoint_directory)
    return train_and_stop(algorithm), algorithm.restore_report


def run_from_stock_checkpoint(example, checkpoint_directory):
    capture_config(example)
    return train_and_stop(Algorithm.from_checkpoint(str(checkpoint_directory)))

"""DreamerV3 up to Ray 2.48, which has a TensorFlow Learner and its own runner."""

import os

import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm
from support.installed import HAS_TENSORFLOW_DREAMER, RAY_MINOR
from support.processes import get_tensorflow_variables, run_in_new_process
from support.training import build_algorithm

from rllib_restore_fix import compat, from_checkpoint, load_policy
from rllib_restore_fix.audit.graph import capture_object_graph, find_differences
from rllib_restore_fix.state.core.workers import RUNNER, get_local_worker

pytestmark = [
    pytest.mark.any_ray,
    pytest.mark.tensorflow,
    pytest.mark.skipif(not HAS_TENSORFLOW_DREAMER, reason="This Ray's DreamerV3 uses torch."),
]
# Later versions fail to save DreamerV3, because its runner is not checkpointable.
HAS_STOCK_CHECKPOINTS = RAY_MINOR < 33


def make_dreamer_config():
    config = (
        compat.get_algorithm_class("DreamerV3")
        .get_default_config()
        .environment("CartPole-v1")
        .framework(eager_tracing=False)
        .training(model_size="nano", training_ratio=4, batch_size_B=2, batch_length_T=2, horizon_H=1)
        .debugging(seed=1, log_sys_usage=False)
    )
    if hasattr(config, "_dont_auto_sync_env_runner_states"):
        # From Ray 2.33 on, stock DreamerV3 raises KeyError in this synchronization if its runner is local.
        config._dont_auto_sync_env_runner_states = True
    return config


def read_variables(algorithm):
    learner, runner = algorithm.learner_group._learner, get_local_worker(algorithm, RUNNER)
    slots = [variable for optimizer in learner._named_optimizers.values() for variable in optimizer.variables()]
    networks = [learner.module["default_policy"].weights, runner.module.weights, slots]
    return [[variable.numpy().tobytes() for variable in group] for group in networks]


def capture_state(algorithm):
    return {"variables": read_variables(algorithm), "graph": capture_object_graph(algorithm)}


def find_stock_failure(uses_tracing):
    """Return the error with which stock DreamerV3 fails to train, or None."""
    config = make_dreamer_config().framework(eager_tracing=uses_tracing)
    try:
        config.algo_class(config).train()
    except Exception as error:
        return str(error).strip().splitlines()[-1].strip()
    return None


def train_and_save(directory):
    """If training fails, and stock RLlib's does too with and without tracing, return its errors."""
    try:
        algorithm = build_algorithm(make_dreamer_config())
        for _ in range(2):
            algorithm.train()
    except Exception:
        if all(stock_failures := [find_stock_failure(uses_tracing) for uses_tracing in (False, True)]):
            return " With tracing: ".join(stock_failures)
        raise
    saved = capture_state(algorithm)
    algorithm.save(directory / "full_state")
    if HAS_STOCK_CHECKPOINTS:
        (directory / "stock").mkdir()
        Algorithm.save_checkpoint(algorithm, str(directory / "stock"))
    algorithm.train()
    return saved, algorithm.replay_buffer.get_num_timesteps()


def restore_and_train(directory):
    os.chdir(directory)
    algorithm = from_checkpoint("full_state")
    restored = capture_state(algorithm) | {"lost": set(algorithm.restore_report.lost)}
    restored["iteration"] = algorithm.train()["training_iteration"]
    restored["trained_variables"] = read_variables(algorithm)
    restored["buffer_step_count"] = algorithm.replay_buffer.get_num_timesteps()
    policy = load_policy("full_state")
    assert [weight.numpy().tobytes() for weight in policy.backend.module.weights] == restored["variables"][1]
    assert all(policy.action_space.contains(policy.act(np.zeros(4))) for _ in range(2))
    if HAS_STOCK_CHECKPOINTS:
        algorithm.restore("stock")
        assert read_variables(algorithm) == restored["variables"]
    return restored


def test_dreamer_restores_its_full_state_from_a_relative_path(tmp_path):
    outcome = run_in_new_process(train_and_save, tmp_path, **get_tensorflow_variables())
    if isinstance(outcome, str):
        pytest.skip(f"This Ray's stock DreamerV3 cannot train: {outcome}")
    saved, next_step_count = outcome
    restored = run_in_new_process(restore_and_train, tmp_path, **get_tensorflow_variables())
    assert restored["variables"] == saved["variables"]
    differences = list(map(str, find_differences(saved["graph"], restored["graph"])))
    assert not differences, "\n".join(differences)
    assert (restored["iteration"], restored["lost"]) == (3, {"tensorflow_rng"})
    assert restored["buffer_step_count"] == next_step_count
    learner_weights, runner_weights, _ = restored["trained_variables"]
    assert learner_weights == runner_weights != saved["variables"][0]

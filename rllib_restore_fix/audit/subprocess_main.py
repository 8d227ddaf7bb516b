"""Executes one run of an audit in its own process: `python -m rllib_restore_fix.audit.subprocess_main FILE`.

FILE contains a pickled `RunSpec`, which is replaced by the pickled `RunResult` or `RestoreError`.
"""

from __future__ import annotations

import importlib
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import ray
import tree
import xxhash
from ray import cloudpickle
from ray.tune.registry import _global_registry

from rllib_restore_fix import compat
from rllib_restore_fix.audit.graph import Graph, capture_object_graph
from rllib_restore_fix.audit.report import Iteration
from rllib_restore_fix.config.environment import require_env
from rllib_restore_fix.errors import ConfigError, RestoreError
from rllib_restore_fix.resources.cluster import scale_to_cluster
from rllib_restore_fix.state.core.stack import get_stack

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

MODULE_NAME = "rllib_restore_fix.audit.subprocess_main"
MAX_WARM_UP_ITERATIONS = 100


@dataclass(frozen=True)
class RunSpec:
    """The input of one run."""

    algorithm_class: type[Algorithm]
    config: AlgorithmConfig
    is_stock: bool
    iterations_before: int
    iterations_after: int
    fixed_settings: set[str]
    registry_entries: dict[tuple[str, str], object]
    """The objects in Ray's registry that the config refers to, by category and name."""
    env_spec: EnvSpec | None
    """The environment's entry in Gymnasium's registry."""
    save_to: Path | None = None
    restore_from: Path | None = None


@dataclass
class RunResult:
    """The output of one run."""

    iterations_before: list[Iteration]
    graph: Graph
    """Captured between `iterations_before` and `iterations_after`."""
    iterations_after: list[Iteration]
    agent_and_policy_ids: list[str] = field(default_factory=list)
    reported_losses: dict[str, str] = field(default_factory=dict)
    """The restore's own `RestoreReport.lost`."""

    @property
    def iterations(self) -> list[Iteration]:
        """All iterations of the run."""
        return self.iterations_before + self.iterations_after


def execute_run(spec: RunSpec) -> RunResult:
    """Train or restore up to the save point, capture the object graph, save if requested, and continue training."""
    _prepare_process(spec)
    algorithm = _build_algorithm(spec)
    try:
        iterations_before = [] if spec.restore_from else _train_until_weights_change(algorithm, spec.iterations_before)
        graph = capture_object_graph(algorithm)
        if spec.save_to:
            algorithm.save(str(spec.save_to))
        iterations_after = []
        for _ in range(spec.iterations_after):
            iteration, result = _train_iteration(algorithm)
            iterations_after.append(iteration)
        ids = list(compat.get_config(algorithm).policies)
        steps_by_agent = result.get("env_runners", {}).get("num_agent_steps_sampled_lifetime")
        if isinstance(steps_by_agent, dict):
            ids += steps_by_agent
        report = getattr(algorithm, "restore_report", None)
        reported_losses = report.lost if report else {}
        return RunResult(iterations_before, graph, iterations_after, sorted(map(str, ids)), reported_losses)
    finally:
        get_stack(compat.get_config(algorithm)).close_data_readers(algorithm)
        algorithm.stop()


def _prepare_process(spec: RunSpec) -> None:
    if os.environ.get("RAY_ADDRESS"):
        # The workers of a cluster that is already running do not inherit these variables.
        ray.init(runtime_env={"env_vars": {name: os.environ[name] for name in ("PYTHONPATH", "PYTHONHASHSEED")}})
    for (category, name), value in spec.registry_entries.items():
        _global_registry.register(category, name, value)
    if spec.env_spec:
        gym.registry.setdefault(spec.env_spec.id, spec.env_spec)
    require_env(spec.config, "Register it with ray.tune.register_env.")


def _build_algorithm(spec: RunSpec) -> Algorithm:
    if spec.restore_from:
        return spec.algorithm_class.from_checkpoint(str(spec.restore_from))
    config = spec.config.copy(copy_frozen=False)
    scale_to_cluster(config, True, spec.fixed_settings)
    return spec.algorithm_class(config=config)


def _train_until_weights_change(algorithm: Algorithm, min_iterations: int) -> list[Iteration]:
    """Train past the warm-up, during which a save would not test optimizers or target networks."""
    initial_digest = _hash_weights(algorithm)
    iterations = [_train_iteration(algorithm)[0] for _ in range(min_iterations)]
    while iterations[-1].weights == initial_digest:
        if len(iterations) >= MAX_WARM_UP_ITERATIONS:
            raise ConfigError(f"No weight changed in {len(iterations)} iterations. Shorten the warm-up for the audit.")
        iterations.append(_train_iteration(algorithm)[0])
    return iterations


def _train_iteration(algorithm: Algorithm) -> tuple[Iteration, dict[str, Any]]:
    result = algorithm.train()
    steps = get_stack(compat.get_config(algorithm)).get_lifetime_steps(algorithm)
    return Iteration(algorithm.iteration, steps, _hash_weights(algorithm), compat.get_mean_return(result)), result


def _hash_weights(algorithm: Algorithm) -> str:
    digest = xxhash.xxh3_64()
    for leaf in tree.flatten((algorithm.learner_group or algorithm).get_weights()):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def main() -> None:
    """Execute the run in the file that the first command-line argument names."""
    exchange_file = Path(sys.argv[1])
    try:
        outcome: RunResult | RestoreError = execute_run(cloudpickle.loads(exchange_file.read_bytes()))
    except RestoreError as error:
        outcome = error
    exchange_file.write_bytes(cloudpickle.dumps(outcome))


if __name__ == "__main__":
    # Imported by name, so that `RunResult` is pickled as the parent's class and not as a copy from `__main__`.
    importlib.import_module(MODULE_NAME).main()

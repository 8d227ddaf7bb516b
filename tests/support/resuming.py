"""The exactness tests' experiment: train, save and continue; then restore in a new process and continue."""

import copy
import importlib
from dataclasses import dataclass, field

import numpy as np
import pytest
import ray
import tree

from rllib_restore_fix import from_checkpoint, load_policy, read_checkpoint
from rllib_restore_fix.audit.graph import capture_object_graph, find_differences
from rllib_restore_fix.state.core.stack import get_stack
from rllib_restore_fix.state.core.workers import RUNNER, get_local_worker
from support.processes import run_in_new_process
from support.training import build_algorithm, train_iterations

ITERATIONS_BEFORE_SAVE, ITERATIONS_AFTER_SAVE = 3, 3


@dataclass
class Run:
    graph: dict
    iterations: list
    report: object = None
    saved_weights: dict = field(default_factory=dict)


def make_scenario_config(name, module_name):
    """`module_name` names a module of scenarios, which is imported late because Ray 2.9 cannot import all."""
    return importlib.import_module(f"support.{module_name}").SCENARIOS[name]()


def copy_weights(algorithm):
    """Return the weights by policy id, without changing which policies are swapped out."""
    if algorithm.learner_group is not None:
        return copy.deepcopy(algorithm.learner_group.get_weights())
    policies = get_local_worker(algorithm, RUNNER).policy_map
    weights = {name: ray.get(reference)["weights"] for name, reference in policies._policy_state_refs.items()}
    return copy.deepcopy(weights | {name: policy.get_weights() for name, policy in policies.cache.items()})


def run_with_save(directory, name, module_name):
    algorithm = build_algorithm(make_scenario_config(name, module_name))
    train_iterations(algorithm, ITERATIONS_BEFORE_SAVE)
    graph = capture_object_graph(algorithm)
    algorithm.save(directory / name)
    return finish_run(algorithm, graph, saved_weights=copy_weights(algorithm))


def run_from_checkpoint(directory, name, module_name, skip):
    make_scenario_config(name, module_name)  # Registers its environment, as the user's script would.
    algorithm = from_checkpoint(directory / name, skip=skip)
    return finish_run(algorithm, capture_object_graph(algorithm))


def run_without_save(name, module_name):
    algorithm = build_algorithm(make_scenario_config(name, module_name))
    train_iterations(algorithm, ITERATIONS_BEFORE_SAVE)
    return finish_run(algorithm, {})


def finish_run(algorithm, graph, **fields):
    try:
        return Run(graph, train_iterations(algorithm, ITERATIONS_AFTER_SAVE), algorithm.restore_report, **fields)
    finally:
        get_stack(algorithm.config).close_data_readers(algorithm)
        algorithm.stop()


def make_cases(module_name, scenarios, slow=()):
    """Return pytest parameters that keep all tests of a scenario in one xdist worker, where they share its runs.

    `scenarios` is a list of scenario names, or a dict from the parameter value to the scenario that it uses.
    """
    names = scenarios if isinstance(scenarios, dict) else {name: name for name in scenarios}
    cases = []
    for value, name in names.items():
        marks = [pytest.mark.xdist_group(f"{module_name}.{name}")]
        if name in slow:
            marks.append(pytest.mark.slow)
        cases.append(pytest.param(value, marks=marks))
    return cases


class Experiment:
    """Computes each run of a scenario at its first use, in a separate process."""

    def __init__(self, directory, address, module_name="scenarios"):
        self.directory, self.address, self.module_name = directory, address, module_name
        self._runs = {}

    def _get_run(self, function, *arguments):
        key = function, arguments
        if key not in self._runs:
            self._runs[key] = run_in_new_process(function, *arguments, address=self.address)
        return self._runs[key]

    def get_original(self, name):
        return self._get_run(run_with_save, self.directory, name, self.module_name)

    def get_resumed(self, name, skip=()):
        self.get_original(name)  # Writes the checkpoint.
        return self._get_run(run_from_checkpoint, self.directory, name, self.module_name, tuple(skip))

    def get_uninterrupted(self, name):
        return self._get_run(run_without_save, name, self.module_name)

    def list_differences(self, name, skip=()):
        return list(map(str, find_differences(self.get_original(name).graph, self.get_resumed(name, skip).graph)))

    def assert_same_bits(self, name):
        original, resumed = self.get_original(name), self.get_resumed(name)
        weight_hashes = {iteration["weights"] for iteration in original.iterations}
        assert len(weight_hashes) == ITERATIONS_AFTER_SAVE, "the scenario does not learn"
        assert resumed.iterations == original.iterations
        assert resumed.report.exact

    def assert_each_policy_acts_with_saved_weights(self, name):
        expected_weights = self.get_original(name).saved_weights
        record = read_checkpoint(self.directory / name)
        assert record.policies.keys() == expected_weights.keys()
        for policy_id, saved in record.policies.items():
            policy = load_policy(self.directory / name, policy_id, agent_id=next(iter(saved.filters), None))
            backend = policy.backend
            weights = backend.module.get_state() if hasattr(backend, "module") else backend.policy.get_weights()
            assert weights
            # An inference-only module omits the critic and the target networks.
            np.testing.assert_equal(dict(weights), {key: expected_weights[policy_id][key] for key in weights})
            # An unbounded space gives numbers that overflow in a filter.
            observation = tree.map_structure(lambda leaf: np.clip(leaf, 0, 1), policy.observation_space.sample())
            for explore in (False, True):
                assert policy.action_space.contains(policy.act(observation, explore=explore))

"""TensorFlow policies in graph and eager mode. One process saves, and another restores with a different seed."""

import functools
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import tree
from ray.rllib.policy.policy import Policy
from support import policy_scenarios as scenarios
from support.installed import IS_NEWEST_RAY
from support.processes import Batch, get_tensorflow_variables, run_in_new_process
from support.training import build_algorithm, train_iterations

from rllib_restore_fix import ConfigError, FullStateTFPolicy, from_checkpoint
from rllib_restore_fix.audit.graph import capture_object_graph, find_differences
from rllib_restore_fix.state.core.workers import RUNNER, get_local_worker

pytestmark = pytest.mark.any_ray

# With more threads, SAC's graph updates the critic while the actor's gradient is still reading it.
SINGLE_THREAD_SESSION_ARGS = {"inter_op_parallelism_threads": -1, "intra_op_parallelism_threads": 1}
SCENARIOS = {
    "sac": functools.partial(
        scenarios.make_sac_config, _deterministic_loss=True, local_tf_session_args=SINGLE_THREAD_SESSION_ARGS
    ),
    "dqn": scenarios.make_dqn_config,
    "ppo": functools.partial(scenarios.make_ppo_config, observation_filter="MeanStdFilter", **scenarios.SCHEDULES),
    "appo": functools.partial(scenarios.make_impala_config, "APPO", use_kl_loss=True, eager_tracing=False),
    "impala": functools.partial(scenarios.make_impala_config, "IMPALA", eager_tracing=False),
    "cql": lambda **settings: scenarios.SCENARIOS["cql"]().update_from_dict(settings | {"eager_tracing": False}),
    "bc": functools.partial(scenarios.make_offline_config, "BC", eager_tracing=False),
    "marwil": functools.partial(scenarios.make_offline_config, "MARWIL", eager_tracing=False),
}


class Runs(NamedTuple):
    saved: Batch
    restored: Batch
    stock_weights: tuple


def read_variables(variables, policy):
    values = policy.get_session().run(variables) if policy.get_session() else [v.numpy() for v in variables]
    return [value.tolist() for value in values]


def read_network_weights(policy):
    target = getattr(policy, "target_model", policy.model)
    return read_variables(policy.model.variables(), policy), read_variables(target.variables(), policy)


def update_and_stop(algorithm, batch):
    graph, policy = capture_object_graph(algorithm), algorithm.get_policy()
    before = read_network_weights(policy)
    policy.learn_on_batch(batch.copy())
    outcome = {"graph": graph, "before": before, "after": read_network_weights(policy)}
    outcome |= {"report": algorithm.restore_report, "iteration": train_iterations(algorithm, 1)[0]["iteration"]}
    algorithm.stop()
    return outcome


def save_scenario(directory, framework, name):
    algorithm = build_algorithm(SCENARIOS[name](framework=framework, seed=1))
    train_iterations(algorithm, 2)
    batch = get_local_worker(algorithm, RUNNER).sample().as_multi_agent()["default_policy"]
    (directory / f"{name}.batch").write_bytes(pickle.dumps(batch))
    algorithm.save(directory / name)
    return update_and_stop(algorithm, batch)


def save_stock(directory, framework):
    config = SCENARIOS["sac"](framework=framework, seed=1)
    algorithm = config.algo_class(config)
    train_iterations(algorithm, 2)
    algorithm.save(str(directory / "stock"))
    return read_network_weights(algorithm.get_policy())


def save_all(directory, framework):
    saved = Batch.run(functools.partial(save_scenario, directory, framework), SCENARIOS)
    return saved, save_stock(directory, framework)


def restore_case(directory, framework, name):
    if name == "standalone policy":
        policy = Policy.from_checkpoint(str(directory / "sac/policies/default_policy"))
        return isinstance(policy, FullStateTFPolicy), read_network_weights(policy)
    if name == "stock":
        algorithm = from_checkpoint(directory / "stock", overrides={"seed": 2})
        return read_network_weights(algorithm.get_policy()), algorithm.restore_report
    if name == "overridden":
        algorithm = from_checkpoint(directory / "ppo", overrides={"lr": 0.0})
        return update_and_stop(algorithm, pickle.loads((directory / "ppo.batch").read_bytes()))
    algorithm = build_algorithm(SCENARIOS[name](framework=framework, seed=2))
    algorithm.restore(directory / name)
    return update_and_stop(algorithm, pickle.loads((directory / f"{name}.batch").read_bytes()))


@pytest.fixture(scope="module", params=["tf", "tf2"])
def runs(request, tmp_path_factory):
    directory, framework = tmp_path_factory.mktemp(request.param), request.param
    scenarios.write_offline_episodes()
    saved, stock_weights = run_in_new_process(save_all, directory, framework, **get_tensorflow_variables())
    # The standalone policy is loaded first, before an algorithm enables eager mode.
    cases = ["standalone policy", *SCENARIOS, "stock", "overridden"]
    restored = run_in_new_process(
        Batch.run, functools.partial(restore_case, directory, framework), cases, **get_tensorflow_variables()
    )
    return Runs(saved, restored, stock_weights)


def list_differences_except_seed(before, after):
    differences = find_differences(before, after)
    return [str(difference) for difference in differences if not difference.path.endswith(("seed", "seed']"))]


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.tensorflow
def test_every_variable_and_slot_is_equal_after_a_restore_and_after_the_next_update(runs, name):
    saved, restored = runs.saved[name], runs.restored[name]
    assert list_differences_except_seed(saved["graph"], restored["graph"]) == []
    # TensorFlow's graph optimizer may sum a gradient's terms in a different order in each process.
    after, expected, before = map(tree.flatten, (restored["after"], saved["after"], saved["before"]))
    if name != "cql":  # Its loss draws random actions inside ops.
        np.testing.assert_allclose(after, expected, rtol=0, atol=2e-7)
    assert np.abs(np.subtract(expected, before)).max() > 1e-5
    assert restored["iteration"] == 3
    assert restored["report"].lost.keys() == {"tensorflow_rng"}


@pytest.mark.tensorflow
def test_standalone_policy_loads_with_its_mixin_and_target_network(runs):
    online, target = runs.saved["sac"]["before"]
    assert runs.restored["standalone policy"] == (True, (online, target))
    assert online != target


@pytest.mark.tensorflow
def test_stock_checkpoint_sets_the_target_from_the_online_network(runs):
    (online, target), report = runs.restored["stock"]
    assert online == target == runs.stock_weights[0]
    assert "set from the online networks" in report.lost["target_networks"]
    assert "_actor_optimizer" in report.lost["optimizers"]


@pytest.mark.tensorflow
def test_learning_rate_override_replaces_the_saved_schedule(runs):
    assert runs.restored["overridden"]["after"] == runs.restored["overridden"]["before"] == runs.saved["ppo"]["before"]


def get_tf2_build_error():
    with pytest.raises(ConfigError) as raised:
        build_algorithm(scenarios.make_ppo_config(framework="tf2"))
    return str(raised.value)


def test_without_tensorflow_the_error_names_the_extra():
    assert "[tf]" in get_tf2_build_error()


@pytest.mark.skipif(not IS_NEWEST_RAY, reason="The TensorFlow of the older Ray environments includes Keras 2.")
@pytest.mark.tensorflow
def test_with_keras_3_the_error_names_the_fix():
    assert "TF_USE_LEGACY_KERAS=1" in run_in_new_process(
        get_tf2_build_error, **get_tensorflow_variables() | {"TF_USE_LEGACY_KERAS": None}
    )

"""`import_policy` on the Learner stack."""

import numpy as np
import pytest
from ray.rllib.connectors.env_to_module import MeanStdFilter
from support import envs
from support.commands import run_cli
from support.scenarios import make_filter_connector, make_ppo_config, make_sac_config, map_agent_to_module
from support.training import build_algorithm, train_and_save, train_iterations

from rllib_restore_fix import import_policy, load_policy, read_checkpoint
from rllib_restore_fix.state.core.workers import LEARNER, RUNNER, call_on_workers
from rllib_restore_fix.state.learner_stack.weights import get_modules

pytestmark = pytest.mark.usefixtures("cluster")


def make_per_agent_filter(env, spaces, device):
    return MeanStdFilter(multi_agent=True)


def get_actor_heads(worker, worker_id):
    return {name: module.get_state()["pi.net.mlp.0.weight"] for name, module in get_modules(worker).items()}


def get_filter_counts(runner, worker_id):
    (connector,) = (c for c in runner._env_to_module.connectors if isinstance(c, MeanStdFilter))
    return {agent: agent_filter.running_stats.n for agent, agent_filter in connector._filters.items()}


@pytest.mark.slow
def test_one_of_three_agents_starts_from_a_pretrained_policy_on_the_learner_and_every_runner(tmp_path):
    train_and_save(
        make_ppo_config().env_runners(env_to_module_connector=make_filter_connector).debugging(seed=1), tmp_path
    )
    source = read_checkpoint(tmp_path).policies["default_policy"]
    config = make_ppo_config(envs.TwoCartPoles, {"num_agents": 3}).multi_agent(
        policies=["p0", "p1", "p2"], policy_mapping_fn=map_agent_to_module
    )
    algorithm = build_algorithm(
        config.env_runners(num_env_runners=1, env_to_module_connector=make_per_agent_filter).learners(num_learners=1)
    )
    before = call_on_workers(algorithm, LEARNER, get_actor_heads) | call_on_workers(algorithm, RUNNER, get_actor_heads)
    assert import_policy(algorithm, tmp_path, "p1").restored == ["connectors", "optimizers", "weights"]
    after = call_on_workers(algorithm, LEARNER, get_actor_heads) | call_on_workers(algorithm, RUNNER, get_actor_heads)
    assert len(after) == 3
    for worker_id, heads in after.items():
        np.testing.assert_equal(heads, before[worker_id] | {"p1": source.weights["pi.net.mlp.0.weight"]})
    count = source.filters[None].statistics[0].count
    assert list(call_on_workers(algorithm, RUNNER, get_filter_counts).values()) == [{0: 0, 1: count, 2: 0}] * 2
    assert train_iterations(algorithm, 1)[0]["iteration"] == 1
    algorithm.stop()


def test_safetensors_are_read_back_and_targets_match(tmp_path):
    train_and_save(make_sac_config().debugging(seed=1), tmp_path / "source")
    run_cli("export", tmp_path / "source", tmp_path / "policy.safetensors")
    algorithm = build_algorithm(make_sac_config())
    import_policy(algorithm, tmp_path / "policy.safetensors")
    pairs = algorithm.learner_group._learner.module["default_policy"].get_target_network_pairs()
    for online, target in pairs:
        np.testing.assert_equal(*([p.detach().numpy() for p in net.parameters()] for net in (online, target)))
    algorithm.save(tmp_path / "imported")
    assert load_policy(tmp_path / "imported").act(np.ones(3)) == load_policy(tmp_path / "source").act(np.ones(3))

"""`import_policy` on the Policy stack, for every supported Ray."""

import numpy as np
import pytest
from ray.rllib.policy.policy import PolicySpec
from support import envs
from support.commands import run_cli
from support.policy_scenarios import make_ppo_config, make_sac_config, map_agent_to_policy
from support.training import build_algorithm, hash_weights, train_and_save, train_iterations

from rllib_restore_fix import ConfigError, import_policy, load_policy, read_weights
from rllib_restore_fix.state.core.workers import RUNNER, call_on_workers

pytestmark = [pytest.mark.any_ray, pytest.mark.usefixtures("cluster")]
FILTER = {"observation_filter": "MeanStdFilter"}


def get_weights_and_filter_counts(worker, worker_id):
    return {
        name: (worker.get_policy(name).get_weights(), worker.filters[name].running_stats.n) for name in ("p0", "p1")
    }


def test_one_of_three_agents_starts_from_a_pretrained_policy_on_every_runner(tmp_path):
    source = train_and_save(make_ppo_config(seed=1, **FILTER), tmp_path / "source")
    run_cli("export", tmp_path / "source", tmp_path / "policy.safetensors")
    agents = {"policies": {f"p{agent}": PolicySpec() for agent in range(3)}, "policy_mapping_fn": map_agent_to_policy}
    algorithm = build_algorithm(
        make_ppo_config(env=envs.TwoCartPoles, env_config={"num_agents": 3}, num_env_runners=1, **agents, **FILTER)
    )
    before = call_on_workers(algorithm, RUNNER, get_weights_and_filter_counts)
    with pytest.raises(ConfigError, match="policy_id to one of: p0, p1, p2"):
        import_policy(algorithm, tmp_path / "source")
    assert "optimizers" in import_policy(algorithm, tmp_path / "policy.safetensors", "p1").lost
    report = import_policy(algorithm, tmp_path / "source", "p1")
    assert (report.restored, report.exact) == (["connectors", "optimizers", "weights"], False)
    assert str(report).startswith(f"Imported the policy 'p1' from {tmp_path / 'source'}.")
    pretrained = (
        source.get_policy().get_weights(),
        source.get_policy().agent_connectors["MeanStdObservationFilterAgentConnector"][0].filter.running_stats.n,
    )
    for worker_id, policies in call_on_workers(algorithm, RUNNER, get_weights_and_filter_counts).items():
        np.testing.assert_equal(policies, {"p0": before[worker_id]["p0"], "p1": pretrained})
    assert len(before) == 2
    assert train_iterations(algorithm, 1)[0]["iteration"] == 1
    algorithm.stop()


def test_targets_are_reset_to_match_and_the_policy_acts_as_its_source(tmp_path):
    train_and_save(make_sac_config(seed=1), tmp_path / "source")
    algorithm = build_algorithm(make_sac_config())
    import_policy(algorithm, tmp_path / "source")
    policy = algorithm.get_policy()
    for network in (policy.model, *policy.target_models.values()):
        tensors = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
        np.testing.assert_equal(tensors, read_weights(tmp_path / "source")["default_policy"])
    algorithm.save(tmp_path / "imported")
    assert load_policy(tmp_path / "imported").act(np.ones(3)) == load_policy(tmp_path / "source").act(np.ones(3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "trained on filtered observations"),
        (FILTER | {"model": {"fcnet_hiddens": [16], "fcnet_activation": "relu"}}, "fcnet_activation='tanh'"),
    ],
)
def test_an_incompatibility_with_equal_shapes_is_rejected(tmp_path, settings, message):
    train_and_save(make_ppo_config(seed=1, **FILTER), tmp_path, 1)
    algorithm = build_algorithm(make_ppo_config(**settings))
    before = hash_weights(algorithm)
    with pytest.raises(ConfigError, match=message):
        import_policy(algorithm, tmp_path)
    assert hash_weights(algorithm) == before

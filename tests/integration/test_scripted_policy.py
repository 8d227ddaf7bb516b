"""A checkpoint in which one policy has no weights."""

import numpy as np
import pytest
from ray.rllib.policy.policy import Policy, PolicySpec
from support import envs
from support.commands import run_cli
from support.policy_scenarios import make_ppo_config, map_agent_to_policy
from support.training import build_algorithm

from rllib_restore_fix import ConfigError, from_checkpoint, import_policy, load_policy, read_weights

pytestmark = [pytest.mark.any_ray, pytest.mark.usefixtures("cluster")]


class ConstantPolicy(Policy):
    def compute_actions(self, obs_batch, *args, **kwargs):
        return np.zeros(len(obs_batch), dtype=np.int64), [], {}

    def get_weights(self):
        return None

    def set_weights(self, weights):
        pass


def test_other_policy_is_read_loaded_and_restored(tmp_path):
    config = make_ppo_config(
        env=envs.TwoCartPoles,
        env_config={"num_agents": 2},
        policies={"p0": PolicySpec(policy_class=ConstantPolicy), "p1": PolicySpec()},
        policy_mapping_fn=map_agent_to_policy,
        policies_to_train=["p1"],
    )
    algorithm = build_algorithm(config)
    algorithm.train()
    algorithm.save(tmp_path)
    expected = algorithm.get_policy("p1").get_weights()
    np.testing.assert_equal(read_weights(tmp_path), {"p0": {}, "p1": expected})
    assert run_cli("verify", tmp_path).startswith("valid")
    assert load_policy(tmp_path, "p1").act(np.zeros(4, np.float32)) in (0, 1)
    np.testing.assert_equal(from_checkpoint(tmp_path).get_policy("p1").get_weights(), expected)
    with pytest.raises(ConfigError, match="has no weights"):
        import_policy(algorithm, tmp_path, "p1", source_id="p0")

"""Non-finite weights and optimizer state are never saved, and never resumed automatically."""

import math

import pytest
import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from support import policy_scenarios, scenarios
from support.training import build_algorithm, hash_weights, train_and_save, train_iterations

from rllib_restore_fix import CorruptCheckpointError, SaveError, from_checkpoint

pytestmark = pytest.mark.usefixtures("cluster")
STACKS = pytest.mark.parametrize("scenario_module", [scenarios, policy_scenarios], ids=["learner", "policy"])


def get_optimizer(algorithm):
    if algorithm.learner_group is None:
        return algorithm.get_policy()._optimizers[0]
    return algorithm.learner_group._learner.get_optimizer()


def get_tensor(algorithm, kind):
    optimizer = get_optimizer(algorithm)
    parameter = optimizer.param_groups[0]["params"][0]
    return parameter.data if kind == "weight" else optimizer.state[parameter]["exp_avg_sq"]


@STACKS
def test_a_diverged_state_does_not_replace_a_checkpoint(tmp_path, scenario_module):
    algorithm = train_and_save(scenario_module.make_ppo_config(), tmp_path, 1)
    expected_hash = hash_weights(algorithm)
    for kind, name in [("weight", r"default_policy/.*\.weight"), ("optimizer state", ".*exp_avg_sq")]:
        for value in (math.nan, math.inf):
            get_tensor(algorithm, kind).view(-1)[0] = value
            with pytest.raises(SaveError, match=rf"the {kind} {name} has 1 NaN or infinite value.*seed"):
                algorithm.save(tmp_path)
            algorithm.restore(tmp_path, strict=True)
            assert hash_weights(algorithm) == expected_hash


class MaskedModule(DefaultPPOTorchRLModule):
    def setup(self):
        super().setup()
        self.register_buffer("lowest_value", torch.zeros(1))
        self.bounds = torch.nn.Parameter(torch.tensor([-math.inf, 1.0]))


def test_constant_infinities_and_those_in_buffers_are_saved(tmp_path):
    config = scenarios.make_ppo_config().rl_module(rl_module_spec=RLModuleSpec(MaskedModule))
    algorithm = build_algorithm(config)
    train_iterations(algorithm, 1)
    module = algorithm.learner_group._learner.module["default_policy"]
    module.lowest_value[0] = -math.inf
    algorithm.save(tmp_path)
    assert hash_weights(from_checkpoint(tmp_path)) == hash_weights(algorithm)
    module.bounds.data[1] = math.inf
    with pytest.raises(SaveError, match="default_policy/bounds has 2"):
        algorithm.save(tmp_path)


@STACKS
def test_a_diverged_stock_checkpoint_is_not_resumed_automatically(tmp_path, scenario_module):
    algorithm = scenario_module.make_ppo_config().build_algo()
    for number, kind in enumerate([None, "weight", "optimizer state"]):
        if kind:
            get_tensor(algorithm, kind).view(-1)[0] = math.nan
        else:
            train_iterations(algorithm, 1)
        algorithm.save(str(tmp_path / f"checkpoint_{number}"))
    report = from_checkpoint(tmp_path).restore_report
    assert report.path.endswith("checkpoint_0")
    assert ["training had diverged" in sentence for sentence in report.corruption] == [True, True]
    (tmp_path / "other").mkdir()
    (tmp_path / "checkpoint_2").rename(tmp_path / "other/checkpoint_2")
    with pytest.raises(CorruptCheckpointError, match=r"No checkpoint .* is not finite"):
        from_checkpoint(tmp_path / "other")

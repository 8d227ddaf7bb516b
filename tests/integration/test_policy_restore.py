"""Overrides, rollbacks, stock checkpoints and the mixins, on the Policy stack."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.sac.sac_torch_policy import SACTorchPolicy
from ray.rllib.policy.policy import Policy
from support import envs
from support.policy_scenarios import (
    LOCAL,
    SCHEDULES,
    CoolingPolicy,
    make_dqn_config,
    make_offline_config,
    make_ppo_config,
    make_sac_config,
    write_offline_episodes,
)
from support.processes import build_environment
from support.training import build_algorithm, hash_weights, train_and_save, train_iterations

from rllib_restore_fix import ConfigError, CorruptCheckpointError, FullStateTorchPolicy, from_checkpoint
from rllib_restore_fix.state.core.workers import RUNNER, get_local_worker

pytestmark = [pytest.mark.any_ray, pytest.mark.usefixtures("cluster")]


def train_and_save_stock(config, directory, iterations=3):
    algorithm = config.algo_class(config)
    train_iterations(algorithm, iterations)
    algorithm.save(str(directory))
    return algorithm


def have_equal_tensors(first, second):
    return all(torch.equal(value, second.state_dict()[name]) for name, value in first.state_dict().items())


def get_learning_rates(policy):
    return [optimizer.param_groups[0]["lr"] for optimizer in policy._optimizers]


def get_policy_buffer(algorithm):
    return algorithm.local_replay_buffer.replay_buffers["default_policy"]


@pytest.fixture(scope="module")
def sac_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sac")
    return train_and_save(make_sac_config(store_buffer_in_checkpoints=True), directory), directory


@pytest.fixture(scope="module")
def ppo_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ppo")
    return train_and_save(make_ppo_config(**SCHEDULES), directory), directory


@pytest.mark.parametrize("name", ["sac", "ppo_lstm", "ppo_self_play", "bc"])
def test_a_running_algorithm_rolls_back(name, tmp_path):
    algorithm = train_and_save(LOCAL[name](), tmp_path, 2)
    expected = train_iterations(algorithm, 2)
    algorithm.restore(tmp_path)
    assert train_iterations(algorithm, 2) == expected


def test_a_dataset_resumes_at_its_row(tmp_path):
    config = make_offline_config(
        "BC", input="dataset", input_config={"format": "json", "paths": write_offline_episodes()}
    )
    expected = train_iterations(train_and_save(config, tmp_path, 1), 1)
    assert train_iterations(from_checkpoint(tmp_path), 1) == expected


def test_the_buffer_is_stored_once(sac_run):
    assert "local_replay_buffer" not in pickle.loads((sac_run[1] / "algorithm_state.pkl").read_bytes())
    assert len(from_checkpoint(sac_run[1]).local_replay_buffer) == 72


def test_stock_from_checkpoint_restores_the_full_state(tmp_path):
    original = train_and_save(LOCAL["sac_multi_agent"]().multi_agent(policies_to_train=["p0"]), tmp_path)
    expected, restored = train_iterations(original, 2), Algorithm.from_checkpoint(str(tmp_path))
    assert restored.restore_report.exact
    assert restored.config.policies_to_train == ["p0"]
    assert train_iterations(restored, 2) == expected


def test_stock_rllib_loads_a_full_state_checkpoint_without_this_package(sac_run):
    code = """if True:
        import sys
        sys.modules["rllib_restore_fix"] = None
        import pydoc
        locate, pydoc.locate = pydoc.locate, lambda name: None if name.startswith("rllib_") else locate(name)
        from ray.rllib.algorithms.algorithm import Algorithm
        from ray.rllib.policy.policy import Policy
        algorithm, policy = Algorithm.from_checkpoint(sys.argv[1]), Policy.from_checkpoint(sys.argv[1])
        total = float(sum(map(lambda w: w.sum(), policy["default_policy"].get_weights().values())))
        print(type(algorithm).__name__, total, algorithm.train()["training_iteration"], "tensorflow" in sys.modules)
    """
    process = subprocess.run(
        [sys.executable, "-c", code, sac_run[1]], env=build_environment(), capture_output=True, text=True
    )
    total = float(sum(weights.sum() for weights in sac_run[0].get_policy().get_weights().values()))
    assert process.stdout.splitlines()[-1:] == [f"SAC {total} 4 False"], process.stderr[-3000:]


def test_a_policy_alone_is_restored_with_its_mixin_target_and_counters(sac_run):
    original, loaded = sac_run[0].get_policy(), Policy.from_checkpoint(str(sac_run[1]))["default_policy"]
    assert isinstance(loaded, FullStateTorchPolicy)
    assert have_equal_tensors(loaded.target_model, original.target_model)
    assert loaded.num_grad_updates == original.num_grad_updates > 0


class CustomSACPolicy(FullStateTorchPolicy, SACTorchPolicy):
    pass


def test_the_mixin_works_in_a_custom_policy_under_a_stock_algorithm(tmp_path):
    config = make_sac_config(policies={"default_policy": (CustomSACPolicy, None, None, {})})
    original, restored = train_and_save_stock(config, tmp_path), config.algo_class(config)
    restored.restore(str(tmp_path))
    assert have_equal_tensors(restored.get_policy().target_model, original.get_policy().target_model)


def test_explicit_and_added_policies_get_the_mixin_and_keep_their_filter():
    algorithm = build_algorithm(
        make_ppo_config(
            observation_filter="MeanStdFilter", policies={"default_policy": (CoolingPolicy, None, None, {})}
        )
    )
    train_iterations(algorithm, 1)
    main, worker = algorithm.get_policy(), get_local_worker(algorithm, RUNNER)
    added = algorithm.add_policy("copy", CoolingPolicy, config={"lr": 0.5})
    added.set_state(main.get_state())
    assert isinstance(main, FullStateTorchPolicy)
    assert (added.scale, added.config["lr"]) == (main.scale, 0.5)
    assert any(getattr(c, "filter", None) is worker.filters["copy"] for c in added.agent_connectors.connectors)
    assert worker.filters["copy"].running_stats.n == worker.filters["default_policy"].running_stats.n > 60


def test_the_kl_coefficient_continues_and_optimizer_settings_keep_their_types(ppo_run):
    original, restored = ppo_run[0].get_policy(), from_checkpoint(ppo_run[1]).get_policy()
    assert restored.kl_coeff == original.kl_coeff != original.config["kl_coeff"]
    (group,) = restored._optimizers[0].param_groups
    assert (group["betas"], group["foreach"], group["fused"]) == ((0.9, 0.999), None, None)


@pytest.mark.parametrize(
    ("overrides", "rate", "entropy"),
    [
        ({"lr": 0.0}, 0.0, 0.055),
        (lambda config: config.training(lr=0.25), 0.25, 0.055),
        ({"lr": [[0, 0.0], [360, 0.2]], "entropy_coeff": 0.3}, 0.1, 0.3),
        ({"entropy_coeff_schedule": [[0, 0.0], [360, 0.4]]}, 5.545e-4, 0.2),
    ],
)
def test_new_rates_and_schedules_apply_from_the_first_update(ppo_run, overrides, rate, entropy):
    policy = from_checkpoint(ppo_run[1], overrides=overrides).get_policy()
    assert (*get_learning_rates(policy), policy.entropy_coeff) == pytest.approx((rate, entropy))
    assert policy.kl_coeff == ppo_run[0].get_policy().kl_coeff


def test_sac_overrides_apply_under_their_old_and_new_names(sac_run):
    overrides = {"actor_lr": 0.1, "optimization": {"entropy_learning_rate": 0.2}, "target_entropy": -7, "tau": 0.5}
    policy = from_checkpoint(sac_run[1], overrides=overrides).get_policy()
    assert get_learning_rates(policy) == [0.1, 3e-4, 3e-4, 0.2]
    assert (policy.model.target_entropy.item(), policy.config["tau"]) == (-7, 0.5)
    assert policy.model.log_alpha.item() == sac_run[0].get_policy().model.log_alpha.item() != 0


def test_a_smaller_buffer_keeps_the_newest_steps_and_their_priorities(sac_run):
    restored = from_checkpoint(sac_run[1], overrides={"buffer_size": 30})
    old, new = get_policy_buffer(sac_run[0]), get_policy_buffer(restored)
    assert [item["obs"].tolist() for item in new._storage] == [item["obs"].tolist() for item in old._storage[-30:]]
    assert [new._it_sum[i] for i in range(30)] == pytest.approx([old._it_sum[i] for i in range(42, 72)])
    assert "oldest steps are dropped" in restored.restore_report.lost["replay_buffer"]
    assert train_iterations(restored, 1)[0]["iteration"] == 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": {"fcnet_hiddens": [32]}}, r"\(16, 4\) in the checkpoint and \(32, 4\) here"),
        ({"model": {"fcnet_hidden": [32]}}, "Did you mean 'fcnet_hiddens'"),
        ({"num_learners": 2}, "never reads"),
        ({"enable_rl_module_and_learner": True}, "Learner stack"),
    ],
)
def test_an_override_that_cannot_take_effect_is_rejected(ppo_run, overrides, message):
    with pytest.raises(ConfigError, match=message):
        from_checkpoint(ppo_run[1], overrides=overrides)


@pytest.mark.parametrize("scenario", [make_sac_config, make_dqn_config])
def test_a_stock_checkpoints_target_is_set_from_the_online_network(scenario, tmp_path):
    # Stock Ray 2.61 cannot build DQN's buffer unless its type is a fully qualified name.
    config = scenario(buffer={"type": "ray.rllib.utils.replay_buffers.MultiAgentPrioritizedReplayBuffer"})
    original = train_and_save(config, tmp_path / "full_state")
    (tmp_path / "stock").mkdir()
    Algorithm.save_checkpoint(original, str(tmp_path / "stock"))
    restored = from_checkpoint(tmp_path / "stock")
    policy, report = restored.get_policy(), restored.restore_report
    assert hash_weights(restored) == hash_weights(original)
    assert have_equal_tensors(policy.target_model, policy.model)
    assert "set from the online networks" in report.lost["target_networks"]
    assert {"weights", "optimizers"} <= set(report.restored)
    assert policy._optimizers[0].state_dict()["state"][0]["step"] == original.get_policy().num_grad_updates
    # The buffer is refilled before learning resumes.
    assert "replay_buffer" in report.lost
    restored.train()
    assert 0 < policy.num_grad_updates - original.get_policy().num_grad_updates <= 2


def test_a_stock_checkpoint_restores_its_buffer_if_it_has_one(tmp_path):
    original, restored = (
        train_and_save_stock(make_sac_config(store_buffer_in_checkpoints=True), tmp_path),
        from_checkpoint(tmp_path),
    )
    assert "replay_buffer" in restored.restore_report.restored
    assert [get_policy_buffer(restored)._it_sum[i] for i in range(72)] == pytest.approx(
        [get_policy_buffer(original)._it_sum[i] for i in range(72)]
    )


def test_a_stock_checkpoint_restores_its_opponents_filters_and_schedule_step(tmp_path):
    config = LOCAL["ppo_self_play"]().update_from_dict(SCHEDULES)
    original, restored = train_and_save_stock(config, tmp_path), build_algorithm(config)
    restored.restore(tmp_path)
    old, new = get_local_worker(original, RUNNER), get_local_worker(restored, RUNNER)
    assert hash_weights(restored) == hash_weights(original)
    assert (new.policy_mapping_fn(1), new.get_policies_to_train()) == ("opponent3", {"p0"})
    assert np.array_equal(new.filters["p0"].running_stats.mean, old.filters["p0"].running_stats.mean)
    assert get_learning_rates(new.policy_map["p0"]) == get_learning_rates(old.policy_map["p0"])
    assert new.policy_map["p0"].kl_coeff == old.policy_map["p0"].kl_coeff
    assert train_iterations(restored, 1)[0]["iteration"] == 4
    (tmp_path / "policies/p1/policy_state.pkl").unlink()
    with pytest.raises(CorruptCheckpointError, match=r"policies/p1/policy_state\.pkl is missing"):
        restored.restore(tmp_path)


def test_sac_q_values_drop_after_a_stock_restore_but_not_after_a_full_state_restore(tmp_path):
    high_learning_rates = dict.fromkeys(("actor_learning_rate", "critic_learning_rate", "entropy_learning_rate"), 1e-2)
    settings = {
        "gamma": 0.9,
        "tau": 0.05,
        "target_network_update_freq": 0,
        "optimization": high_learning_rates,
        "initial_alpha": 0.05,
    }
    config = make_sac_config(
        env=envs.Aim, train_batch_size=32, rollout_fragment_length=1, metrics_num_episodes_for_smoothing=3, **settings
    )

    def train_and_get_stats(algorithm):
        result = algorithm.train()
        stats = result["info"]["learner"]["default_policy"]["learner_stats"]
        return stats["mean_q"], result.get("env_runners", result)["episode_reward_mean"]

    original = build_algorithm(config)
    history = [train_and_get_stats(original) for _ in range(22)]
    (q, last_return), first_return = history[-1], history[0][1]
    assert last_return > 8 > 6 > first_return
    original.save(tmp_path / "full_state")
    stock_state = original.__getstate__()
    del stock_state["worker"]["policy_states"]["default_policy"]["full_state"]
    as_stock = config.algo_class(config)
    as_stock.__setstate__(stock_state)
    assert train_and_get_stats(as_stock)[0] < 0.7 * q
    assert train_and_get_stats(from_checkpoint(tmp_path / "full_state"))[0] == pytest.approx(q, rel=0.1)

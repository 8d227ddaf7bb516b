"""Incremental saves of complete algorithms."""

import os
import random
import shutil
import sys

import pytest
from ray.rllib.policy.policy import Policy
from support import envs, policy_scenarios
from support.installed import IS_OLD_RAY, RAY_MINOR
from support.training import build_algorithm, train_and_save, train_iterations

from rllib_restore_fix import SaveError, from_checkpoint, restorable
from rllib_restore_fix.storage import progress

pytestmark = pytest.mark.any_ray


def count_new_bytes(directory):
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file() and file.stat().st_nlink == 1)


def test_frozen_opponents_use_no_new_disk_space(cluster, tmp_path):
    opponents = [f"opponent{index}" for index in range(6)]
    settings = {
        "env": envs.TwoCartPoles,
        "env_config": {"num_agents": 2},
        "policies": {"p0", *opponents},
        "policies_to_train": ["p0"],
        "policy_mapping_fn": lambda agent, *args, **kwargs: random.choice(opponents) if agent else "p0",
    }
    configs = [policy_scenarios.make_ppo_config(model={"fcnet_hiddens": [256, 256]}, **settings)]
    if not IS_OLD_RAY:
        from support.scenarios import make_ppo_config

        configs.append(
            make_ppo_config().update_from_dict(settings).rl_module(model_config={"fcnet_hiddens": [256, 256]})
        )
    # On the Policy stack, a policy's file has its step count, and so changes if the policy samples.
    configs[0].multi_agent(policy_mapping_fn=lambda agent, *args, **kwargs: "p0")
    for index, config in enumerate(configs):
        algorithm = train_and_save(config, tmp_path / f"{index}.0", 1)
        train_iterations(algorithm, 1)
        algorithm.save(tmp_path / f"{index}.first")  # It adds parity for the files that are reused.
        train_iterations(algorithm, 1)
        algorithm.save(tmp_path / f"{index}.second")
        weight_bytes = 2 * 4 * 256 * 256
        # One copy each of the trained policy and Adam's two moments. Ray 2.40 pickles a second copy of the moments.
        assert (
            3 * weight_bytes
            < count_new_bytes(tmp_path / f"{index}.second")
            < (6 if RAY_MINOR <= 40 else 4) * weight_bytes
        )
        shutil.rmtree(tmp_path / f"{index}.first")
        assert train_iterations(algorithm, 1) == train_iterations(from_checkpoint(tmp_path / f"{index}.second"), 1)


def test_the_file_of_a_frozen_policy_has_its_current_step_count(cluster, tmp_path):
    settings = policy_scenarios.make_two_agent_settings() | {"policies_to_train": ["p0"]}
    algorithm = train_and_save(policy_scenarios.make_ppo_config(env=envs.TwoCartPoles, **settings), tmp_path, 1)
    first_count = algorithm.get_policy("p1").global_timestep
    train_iterations(algorithm, 1)
    algorithm.save(tmp_path)
    stock_policy = Policy.from_checkpoint(str(tmp_path / "policies/p1"))
    assert stock_policy.global_timestep == algorithm.get_policy("p1").global_timestep > first_count


def test_a_subclass_may_not_change_the_files_that_contain_the_weights(cluster, tmp_path):
    config = policy_scenarios.make_ppo_config(model={"fcnet_hiddens": [64, 64]})

    class FileDeletingAlgorithm(restorable(config.algo_class)):
        def save_checkpoint(self, checkpoint_dir):
            super().save_checkpoint(checkpoint_dir)
            shutil.rmtree(os.path.join(checkpoint_dir, "policies"))

    with pytest.raises(SaveError, match=r"policy_state\.pkl was changed"):
        FileDeletingAlgorithm(config).save(tmp_path)


def test_a_slow_save_and_restore_show_progress_on_a_terminal(cluster, tmp_path, monkeypatch):
    algorithm, (terminal_reader, terminal) = build_algorithm(policy_scenarios.make_sac_config()), os.openpty()
    os.set_blocking(terminal_reader, False)
    monkeypatch.setattr(progress, "DELAY_S", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    with monkeypatch.context() as patch, os.fdopen(terminal, "w") as stream:
        patch.setattr(sys, "stderr", stream)
        algorithm.save(tmp_path)
        algorithm.restore(tmp_path)
        output = os.read(terminal_reader, 1 << 16).decode()
    assert all(f"{activity} {tmp_path}" in output for activity in ("Saving to", "Checking", "Reading"))

"""Checkpoints and exports of Ray 1.13, 2.9 and 2.40, opened on the installed Ray."""

import json
import shutil

import numpy as np
import pytest
from support import policy_scenarios
from support.commands import run_cli, run_cli_expecting_error
from support.old_checkpoints import (
    CHECKPOINTS,
    EXPORTS,
    PARTS,
    assert_matches_recorded_outputs,
    get_spaces,
    get_upgrade_arguments,
)
from support.training import build_algorithm, hash_weights, train_iterations
from support.upgrading import upgrade_and_train

from rllib_restore_fix import ConfigError, from_checkpoint, read_checkpoint, read_weights
from rllib_restore_fix.storage.location import read_directory

pytestmark = pytest.mark.usefixtures("cluster")
TO_MODULES = ("--set", "enable_rl_module_and_learner=true")
MLP = {"fcnet_hiddens": [8, 6]}
SAVER_EXPORT, TORCH_CHECKPOINT = (
    "ray-1.13/a2c/exported_checkpoint/model",
    "ray-1.13/ppo_torch/checkpoint_000002/checkpoint-2",
)


@pytest.mark.parametrize("name", [*CHECKPOINTS, *PARTS, *EXPORTS])
def test_every_layout_is_read_and_matches_the_recorded_outputs(fixtures, name):
    ((policy_id, weights),) = read_weights(fixtures / name).items()
    assert weights and all(isinstance(array, np.ndarray) for array in weights.values())
    assert policy_id == ("3" if "a2c" in name else "default_policy")
    description = json.loads(run_cli("inspect", fixtures / name, "--json"))
    assert description["full_state"] == ("full_state" in name)
    if description["full_state"]:  # Its description comes from the manifest, which lists state and not policies.
        assert (description["algorithm"], description["iteration"]) == ("SAC", 2)
        assert {"weights", "optimizers", "replay_buffer"} <= set(description["parts"])
    else:
        assert list(description["policies"]) == [policy_id]
        weight_count = sum(array.size for array in weights.values())
        assert f"{weight_count:,} weights in {len(weights)} tensors" in description["policies"][policy_id]
    assert run_cli("verify", fixtures / name).startswith("valid")
    assert_matches_recorded_outputs(fixtures, name, overrides=get_spaces(name) if name in EXPORTS else None)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_an_upgraded_checkpoint_matches_the_recorded_outputs_and_trains(fixtures, name, tmp_path):
    upgrade_and_train(fixtures, name, tmp_path / "new")


@pytest.mark.parametrize(
    "name",
    [
        "ray-1.13/ppo_tf_conv/checkpoint_000002",
        "ray-1.13/ppo_tf_filter/checkpoint_000002",
        "ray-2.9/ppo_torch_conv/checkpoint",
        "ray-2.9/ppo_torch_filter/checkpoint",
        "ray-2.9/ppo_torch_lstm_filter/checkpoint",
        "ray-2.9/ppo_tf2_lstm/checkpoint",
        "ray-2.9/dqn_torch/checkpoint",
        "ray-2.9/sac_torch/checkpoint",
    ],
)
def test_a_policy_becomes_an_rl_module(fixtures, name, tmp_path):
    upgrade_and_train(fixtures, name, tmp_path / "new", *TO_MODULES)
    assert json.loads(run_cli("inspect", tmp_path / "new", "--json"))["stack"] == "learner_stack"


def test_an_exported_saver_bundle_restores_by_its_prefix_with_its_optimizer(fixtures, tmp_path):
    algorithm = build_algorithm(policy_scenarios.make_ppo_config(model=MLP | {"vf_share_layers": True}))
    algorithm.restore(str(fixtures / SAVER_EXPORT))
    assert {"weights", "optimizers"} <= set(algorithm.restore_report.restored)
    algorithm.save(tmp_path)
    assert_matches_recorded_outputs(fixtures, SAVER_EXPORT, tmp_path)
    assert train_iterations(algorithm, 1)[0]["iteration"] == 1


def test_an_optimizer_whose_flags_are_none_loads_and_they_stay_none(fixtures):
    (saved,) = read_checkpoint(fixtures / TORCH_CHECKPOINT).policies["default_policy"].optimizers.values()
    assert (saved.options["foreach"], saved.options["fused"]) == (None, None)
    algorithm = build_algorithm(policy_scenarios.make_ppo_config(env="Pendulum-v1", model=MLP))
    algorithm.restore(fixtures / TORCH_CHECKPOINT)
    state = algorithm.get_policy()._optimizers[0].state_dict()
    (group,) = state["param_groups"]
    assert (group["foreach"], group["fused"], type(group["betas"][0])) == (None, None, float)
    assert all(np.array_equal(state["state"][i]["exp_avg"], slots["exp_avg"]) for i, slots in saved.slots.items())
    assert len(saved.slots) == len(group["params"])
    assert train_iterations(algorithm, 1)[0]["iteration"] == 3


def test_an_incompatible_network_lists_the_tensors_and_changes_nothing(fixtures):
    algorithm = build_algorithm(policy_scenarios.make_ppo_config(env="Pendulum-v1", model={"fcnet_hiddens": [8, 7]}))
    before = hash_weights(algorithm)
    with pytest.raises(ConfigError, match=r"Only in the checkpoint: .*\(6, 8\).* Only in this network: .*\(7, 8\)"):
        algorithm.restore(fixtures / TORCH_CHECKPOINT)
    assert hash_weights(algorithm) == before


def test_a_full_state_checkpoint_keeps_its_buffer_and_targets_across_a_ray_upgrade(fixtures, tmp_path):
    old = fixtures / "ray-2.9/sac_full_state/checkpoint"
    run_cli("upgrade", old, tmp_path / "new")
    before, after = (json.loads(run_cli("inspect", path, "--json")) for path in (old, tmp_path / "new"))
    assert before["replay_steps"] == after["replay_steps"] == {"local_replay_buffer": before["env_steps"]}
    algorithm = from_checkpoint(tmp_path / "new")
    algorithm.restore(old)
    assert algorithm.restore_report.lost == {}
    assert {"replay_buffer", "target_networks", "optimizers", "connectors"} <= set(algorithm.restore_report.restored)
    step_count = algorithm.train()["num_env_steps_sampled"]
    (episode,) = algorithm.env_runner.episode_runner._active_episodes.values()
    assert episode.total_env_steps == step_count > before["env_steps"]


def test_upgrade_requests_missing_settings_and_never_overwrites(fixtures, tmp_path):
    a2c, new = fixtures / "ray-1.13/a2c/checkpoint_000002", tmp_path / "new"
    assert "--set algorithm=PPO" in run_cli_expecting_error("upgrade", a2c, new)
    assert "--set env=" in run_cli_expecting_error("upgrade", a2c, new, "--set", "algorithm=PPO")
    assert "never changed" in run_cli_expecting_error("upgrade", a2c, a2c / "new")
    assert not new.exists()
    assert "dropped setting: multiagent.policy_mapping_fn" in run_cli(
        "upgrade", a2c, new, *get_upgrade_arguments("a2c")
    )
    assert "exists already" in run_cli_expecting_error("upgrade", a2c, new, *get_upgrade_arguments("a2c"))


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_checkpoint_from_windows_loads(tmp_path, is_flat):
    config = policy_scenarios.make_ppo_config()
    stock = config.build()
    stock.train()
    stock.save(str(tmp_path / "saved"))
    for metadata in (tmp_path / "saved").rglob("rllib_checkpoint.json"):
        fields = json.loads(metadata.read_text())
        metadata.write_text(json.dumps(fields | {"state_file": "C:\\Users\\user\\run\\algorithm_state.pkl"}))
    (tmp_path / "moved").mkdir()
    for name in read_directory(tmp_path / "saved"):
        # Some tools unpack an archive from Windows into files with backslashes in their names.
        target = tmp_path / "moved" / (name.replace("/", "\\") if is_flat else name)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "saved" / name, target)
    algorithm = build_algorithm(config)
    algorithm.restore(tmp_path / "moved")
    assert (hash_weights(algorithm), algorithm.iteration) == (hash_weights(stock), 1)

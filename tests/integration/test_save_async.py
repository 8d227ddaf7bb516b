"""Background saves."""

import math
import os
import shutil
import time

import pytest
import torch
from support import policy_scenarios, scenarios
from support.background import hold_background_saves
from support.killing import kill_at_line
from support.processes import run_in_new_process
from support.released import diff_checkpoints
from support.replay import list_reward_arrays
from support.training import build_algorithm, get_trained_network, hash_weights, train_and_save, train_iterations

from rllib_restore_fix import RestorablePPO, SaveError, from_checkpoint
from rllib_restore_fix.formats.discovery import find_checkpoint
from rllib_restore_fix.storage import commit

pytestmark = pytest.mark.usefixtures("cluster")
WIDE = {"fcnet_hiddens": [300, 300]}
CONFIGS = {
    "learner": lambda: scenarios.make_dqn_config().rl_module(model_config=WIDE),
    "policy": lambda: policy_scenarios.make_dqn_config(model=WIDE),
    "remote": lambda: CONFIGS["learner"]().env_runners(num_env_runners=1).learners(num_learners=1),
    "appo": lambda: scenarios.UNREPEATABLE["appo"]().rl_module(model_config=WIDE),
}


@pytest.mark.parametrize(
    "name", ["learner", "policy", *(pytest.param(name, marks=pytest.mark.slow) for name in ("remote", "appo"))]
)
def test_checkpoint_has_the_state_at_the_call(tmp_path, name):
    algorithm = train_and_save(CONFIGS[name](), tmp_path / "sync", 2)
    shutil.move(tmp_path / "sync", tmp_path / "expected")  # No file is reused.
    expected_hash = hash_weights(algorithm)
    with hold_background_saves():
        future = algorithm.save_async(tmp_path / "async")
        expected = train_iterations(algorithm, 1)
        if name in ("learner", "policy"):
            for rewards in list_reward_arrays(algorithm):
                rewards[0] = 7.0
            for parameter in get_trained_network(algorithm).parameters():
                parameter.data.fill_(math.nan)
            assert not (tmp_path / "async").exists()
    assert future.result().checkpoint.path == str(tmp_path / "async")
    differences = diff_checkpoints(tmp_path / "expected", tmp_path / "async")
    assert (differences["tensors"], differences["buffer"], differences["counters"]) == ({}, {}, {})
    sizes = [find_checkpoint(tmp_path / directory).manifest.size for directory in ("expected", "async")]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)
    algorithm.stop()

    restored = from_checkpoint(tmp_path / "async")
    assert hash_weights(restored) == expected_hash
    if name != "appo":
        assert train_iterations(restored, 1) == expected
    restored.stop()


@pytest.mark.parametrize("name", ["learner", "policy"])
def test_stock_rllib_reads_the_model_of_which_one_copy_was_made(tmp_path, name):
    config = scenarios.make_ppo_config().rl_module(model_config=WIDE)
    config = config if name == "learner" else policy_scenarios.make_ppo_config(model=WIDE)
    algorithm, stock = build_algorithm(config), config.build_algo()
    train_iterations(algorithm, 1)
    with hold_background_saves():
        future = algorithm.save_async(tmp_path)
        size_at_return = sum(file.stat().st_size for file in tmp_path.rglob("*"))
    future.result()
    assert size_at_return < sum(file.stat().st_size for file in tmp_path.rglob("*")) / 3
    stock.restore(str(tmp_path))
    assert hash_weights(stock) == hash_weights(algorithm)
    layer_count = sum(parameter.numel() == 300 * 300 for parameter in get_trained_network(algorithm).parameters())
    # The weights and Adam's two moments.
    assert len(algorithm._save_cache.copy_buffers[300 * 300 * 4]) == 3 * layer_count


def test_failure_is_raised_once_by_the_future_or_by_the_next_call(tmp_path):
    algorithm = train_and_save(scenarios.make_ppo_config(), tmp_path / "valid", 1)
    next_calls = [lambda: algorithm.restore(tmp_path / "valid"), lambda: algorithm.save_async(tmp_path / "next")]
    for next_call in [None, *next_calls, algorithm.stop]:
        algorithm.restore(tmp_path / "valid")
        next(get_trained_network(algorithm).parameters()).data[0] = math.nan
        future = algorithm.save_async(tmp_path / "valid")
        with pytest.raises(SaveError, match="diverged"):
            (next_call or future.result)()
    assert os.listdir(tmp_path) == ["valid"]


class CopyingPPO(RestorablePPO):
    def save_checkpoint(self, checkpoint_dir):
        super().save_checkpoint(checkpoint_dir)
        shutil.copytree(checkpoint_dir, self.copy_directory)
        torch.save({}, os.path.join(checkpoint_dir, "extra.pt"))


def test_override_sees_complete_files(tmp_path):
    config = scenarios.make_ppo_config().rl_module(model_config=WIDE)
    algorithm = CopyingPPO(config)
    algorithm.copy_directory = tmp_path / "copy"
    algorithm.save_async(tmp_path / "checkpoint").result()
    assert diff_checkpoints(tmp_path / "copy", tmp_path / "checkpoint")["tensors"] == {}
    assert "extra.pt" in find_checkpoint(tmp_path / "checkpoint").list_files()


def start_slow_save(directory):
    find_parents = commit.local.get_parent_directories
    commit.local.get_parent_directories = lambda names: time.sleep(1) or find_parents(names)
    return build_algorithm(CONFIGS["learner"]()).save_async(directory).done()


def test_interpreter_exit_waits(cluster, tmp_path):
    assert run_in_new_process(start_slow_save, tmp_path / "checkpoint", address=cluster) is False
    assert find_checkpoint(tmp_path / "checkpoint").iteration == 0


def list_outcomes_of_kills(directory):
    algorithm, outcomes = train_and_save(CONFIGS["learner"](), directory, 1), []
    train_iterations(algorithm, 1)
    for kill_index in range(0, 1000, 6):
        is_killed = kill_at_line(directory, kill_index, lambda: algorithm.save_async(directory).result())
        outcomes.append(find_checkpoint(directory).iteration)
        if not is_killed:
            return outcomes


@pytest.mark.slow
def test_kill_leaves_the_old_or_the_new_checkpoint(cluster, tmp_path):
    outcomes = run_in_new_process(list_outcomes_of_kills, tmp_path / "checkpoint", address=cluster)
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {1, 2}

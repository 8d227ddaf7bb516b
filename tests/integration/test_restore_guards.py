"""Restores of files over the reader's size limit, and of checkpoints with the bytecode of another Python."""

import platform

import pytest
from support import envs, policy_scenarios, scenarios
from support.commands import run_cli
from support.training import build_algorithm, hash_weights, train_and_save, train_iterations

from rllib_restore_fix import RestoreError, from_checkpoint, read_weights
from rllib_restore_fix.formats.parsers import limits

pytestmark = pytest.mark.usefixtures("cluster")
STACKS = pytest.mark.parametrize("scenario_module", [scenarios, policy_scenarios], ids=["learner", "policy"])


@STACKS
def test_a_stock_checkpoint_over_the_size_limit_restores_and_verifies(tmp_path, monkeypatch, scenario_module):
    original = scenario_module.make_ppo_config().build_algo()
    train_iterations(original, 1)
    original.save(str(tmp_path))
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1000)
    with pytest.raises(RestoreError, match="larger than the limit"):
        read_weights(tmp_path)
    assert run_cli("verify", tmp_path).startswith("valid")
    restored = from_checkpoint(tmp_path)
    assert (restored.iteration, hash_weights(restored)) == (1, hash_weights(original))


class WalkWithFunctions(envs.Walk):
    """Its infos contain a function that is pickled by value, and that no source file defines."""

    def info(self):
        return {"function": eval("lambda: 7", {})}


@STACKS
def test_bytecode_of_another_python_in_a_replay_buffer_is_not_loaded(tmp_path, monkeypatch, scenario_module):
    config = scenario_module.make_sac_config(env=WalkWithFunctions)
    with monkeypatch.context() as patch:
        patch.setattr(platform, "python_version", lambda: "3.9.0")
        original = train_and_save(config, tmp_path, 1)
    restored = build_algorithm(config)
    restored.restore(tmp_path)
    assert "code that Python 3.9.0 compiled" in restored.restore_report.lost["replay_buffer"]
    assert hash_weights(restored) == hash_weights(original)

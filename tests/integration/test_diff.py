import json

import numpy as np
import pytest
from support import policy_scenarios
from support.commands import run_cli, run_cli_expecting_error
from support.installed import IS_OLD_RAY
from support.training import train_and_save, train_iterations

from rllib_restore_fix import from_checkpoint, read_weights

pytestmark = pytest.mark.any_ray


@pytest.fixture(scope="module", params=["policy"] if IS_OLD_RAY else ["policy", "learner"])
def checkpoints(request, tmp_path_factory):
    """A directory with `early`, its restored and saved `copy`, and `late`, which trained further with gamma=0.5."""
    directory, scenario_module = tmp_path_factory.mktemp("diff"), policy_scenarios
    if request.param == "learner":
        from support import scenarios as scenario_module
    train_and_save(scenario_module.make_sac_config(env=policy_scenarios.envs.Walk), directory / "early").stop()
    from_checkpoint(directory / "early").save(directory / "copy")
    algorithm = from_checkpoint(directory / "early", overrides={"gamma": 0.5})
    train_iterations(algorithm, 2)
    algorithm.save(directory / "late")
    return directory


def diff_checkpoints(first, second):
    return json.loads(run_cli("diff", first, second, "--json"))


def test_config_counters_tensors_state_and_buffer_are_compared(checkpoints):
    differences = diff_checkpoints(checkpoints / "early", checkpoints / "late")
    assert differences["config"] == {"gamma": [0.99, 0.5]}
    assert differences["counters"]["iteration"] == [3, 5] and differences["counters"]["env_steps"] == [72, 120]
    early, late = (read_weights(checkpoints / name)["default_policy"] for name in ("early", "late"))
    expected = {f"default_policy/{name}": np.linalg.norm(early[name] - late[name]) for name in early}
    distances = {name: change["distance"] for name, change in differences["tensors"].items()}
    assert distances == pytest.approx({name: distance for name, distance in expected.items() if distance}, rel=1e-4)
    assert differences["state"]["algorithm.0 rng"] == "differs"
    buffer = differences["buffer"]["local_replay_buffer"]
    assert buffer["steps"] == [72, 120]
    assert buffer["episodes or batches in both"] >= 5 and buffer["only in the second"] >= 4
    assert buffer["only in the first"] <= 1  # The episode that was open.
    assert "  gamma: 0.99 → 0.5\n" in run_cli("diff", checkpoints / "early", checkpoints / "late")


def test_a_restored_copy_has_the_same_config_counters_tensors_and_buffer(checkpoints):
    differences = diff_checkpoints(checkpoints / "early", checkpoints / "copy")
    assert [differences[section] for section in ("config", "counters", "tensors", "buffer")] == [{}] * 4
    assert run_cli("diff", checkpoints / "early", checkpoints / "early").count(": same") == 5


def test_an_export_can_be_compared_and_a_missing_path_is_named(checkpoints):
    run_cli("export", checkpoints / "early", checkpoints / "early.safetensors")
    differences = diff_checkpoints(checkpoints / "early.safetensors", checkpoints / "early")
    assert differences["tensors"] == {} and differences["buffer"]["local_replay_buffer"]["steps"] == ["<absent>", 72]
    assert "nowhere does not exist" in run_cli_expecting_error("diff", checkpoints / "early", checkpoints / "nowhere")

"""Checkpoints of `scripts/fixtures/user_script.py`, restored without the script: its classes are stored by value."""

import json
import runpy

import pytest
from support.processes import get_tensorflow_variables, run_in_new_process
from support.released import (
    STACKS,
    assert_continues_exactly,
    diff_checkpoints,
    get_fixture_directory,
    list_current_archives,
)

from rllib_restore_fix import from_checkpoint


def load_state_getter(directory):
    return runpy.run_path(str(directory / "user_script.py"), run_name="user_script")["get_user_state"]


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("archive", list_current_archives("user-script"))
def test_user_state_is_restored_and_training_resumes_exactly(fixtures, archive, stack, tmp_path):
    directory = get_fixture_directory(fixtures, archive) / stack
    get_user_state = load_state_getter(directory.parent)
    expected = json.loads((directory / "expected.json").read_text())
    assert all(expected["checkpoint"].values()), "A value of 0 is also that of a new object."

    algorithm = from_checkpoint(directory / "checkpoint", strict=True)
    assert get_user_state(algorithm) == expected["checkpoint"]
    assert_continues_exactly(algorithm, directory, tmp_path)
    assert get_user_state(algorithm) == expected["next"]


def restore_save_and_train(directory, destination):
    algorithm = from_checkpoint(directory / "checkpoint")
    user_state = load_state_getter(directory.parent)(algorithm)
    algorithm.save(destination)
    return algorithm.restore_report.lost, user_state, algorithm.train()["training_iteration"]


@pytest.mark.tensorflow
@pytest.mark.parametrize("archive", list_current_archives("tensorflow-script"))
def test_user_state_of_tensorflow_policy_is_restored(fixtures, archive, tmp_path):
    directory = get_fixture_directory(fixtures, archive) / "tensorflow"
    lost_parts, user_state, iteration = run_in_new_process(
        restore_save_and_train, directory, tmp_path / "copy", **get_tensorflow_variables()
    )
    assert (lost_parts.keys(), iteration) == ({"tensorflow_rng"}, 3)
    assert user_state == json.loads((directory / "expected.json").read_text())["checkpoint"]
    differences = diff_checkpoints(directory / "checkpoint", tmp_path / "copy")
    assert differences["tensors"] == {}
    assert [key for key in differences["state"] if key.startswith("default_policy")] == []

"""An absent optional piece, or one of an unknown structure, costs only that piece."""

import pickle
import shutil

import numpy as np
import pytest
from support.commands import run_cli

from rllib_restore_fix import CorruptCheckpointError, RestoreError, read_checkpoint, read_weights

LEARNER_STACK, POLICY_STACK = "ray-2.40/ppo_filter/checkpoint", "ray-2.9/ppo_torch_filter/checkpoint"
LEARNER_STATE = "learner_group/learner/state.pkl"


@pytest.fixture
def copy_checkpoint(fixtures, tmp_path):
    return lambda name: shutil.copytree(fixtures / name, tmp_path / "checkpoint")


def add_policy(checkpoint, policy_id, state):
    (checkpoint / "policies" / policy_id).mkdir()
    (checkpoint / "policies" / policy_id / "policy_state.pkl").write_bytes(pickle.dumps(state))


def test_connectors_are_read_from_their_directories_if_the_pipeline_does_not_list_them(fixtures, copy_checkpoint):
    checkpoint = copy_checkpoint(LEARNER_STACK)
    for file in checkpoint.glob("env_runner/*_connector/class_and_ctor_args.pkl"):
        assert b"\x0aconnectors" in file.read_bytes()
        file.write_bytes(file.read_bytes().replace(b"\x0aconnectors", b"\x0aother_name"))
    actual, expected = read_checkpoint(checkpoint), read_checkpoint(fixtures / LEARNER_STACK)
    assert actual.unreadable == {}
    for pipeline, connectors in expected.connectors.items():
        assert {each.name for each in actual.connectors[pipeline]} == {each.name for each in connectors}
    assert actual.policies["default_policy"].filters


@pytest.mark.parametrize(
    ("file", "piece"),
    [
        (LEARNER_STATE, "optimizers"),
        ("algorithm_state.pkl", "counters"),
        ("env_runner/env_to_module_connector/class_and_ctor_args.pkl", "connectors"),
    ],
)
def test_piece_of_unknown_structure_is_named_and_the_weights_are_read(fixtures, copy_checkpoint, file, piece):
    checkpoint = copy_checkpoint(LEARNER_STACK)
    (checkpoint / file).write_bytes(pickle.dumps(["a later layout"]))
    assert list(read_checkpoint(checkpoint).unreadable) == [piece]
    np.testing.assert_equal(read_weights(checkpoint), read_weights(fixtures / LEARNER_STACK))
    assert run_cli("verify", checkpoint).startswith("valid")
    assert f"{piece}: unknown structure" in run_cli("inspect", checkpoint)


def test_truncated_optional_file_is_corruption(copy_checkpoint):
    file = (checkpoint := copy_checkpoint(LEARNER_STACK)) / LEARNER_STATE
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(CorruptCheckpointError, match=r"state\.pkl"):
        read_checkpoint(checkpoint)


def test_policy_without_weights_does_not_affect_the_others(fixtures, copy_checkpoint):
    checkpoint = copy_checkpoint(POLICY_STACK)
    add_policy(checkpoint, "a_scripted", {"weights": None, "policy_spec": {}})
    np.testing.assert_equal(read_weights(checkpoint), read_weights(fixtures / POLICY_STACK) | {"a_scripted": {}})
    assert run_cli("verify", checkpoint).startswith("valid")


def test_checkpoint_with_no_readable_weights_is_not_called_corrupt(copy_checkpoint):
    checkpoint = copy_checkpoint(POLICY_STACK)
    (checkpoint / "policies/default_policy/policy_state.pkl").write_bytes(pickle.dumps({"parameters": []}))
    with pytest.raises(RestoreError, match="no weights that this release can read") as error:
        read_weights(checkpoint)
    assert not isinstance(error.value, CorruptCheckpointError)


def test_missing_policies_directory_is_named(copy_checkpoint):
    checkpoint = copy_checkpoint(POLICY_STACK)
    shutil.rmtree(checkpoint / "policies")
    with pytest.raises(CorruptCheckpointError, match=r"policies/\S* is missing"):
        read_weights(checkpoint)

"""Old checkpoints upgraded into TensorFlow policies."""

import functools

import pytest
from support.processes import Batch, get_tensorflow_variables, run_in_new_process
from support.upgrading import upgrade_and_train

pytestmark = pytest.mark.tensorflow


def upgrade_to_tensorflow(fixtures, directory, case):
    name, framework = case
    return upgrade_and_train(
        fixtures, name, directory / f"{name.split('/')[1]}-{framework}", "--set", f"framework={framework}"
    )


def test_tensorflow_and_torch_checkpoints_upgrade_to_tensorflow(fixtures, tmp_path, cluster):
    cases = [
        ("ray-2.9/ppo_tf2/checkpoint", "tf2"),  # First, because eager mode cannot be enabled once a graph exists.
        ("ray-1.13/a2c/checkpoint_000002", "tf2"),
        ("ray-1.13/ppo_tf_filter/checkpoint_000002", "tf"),
        ("ray-2.9/ppo_torch_conv/checkpoint", "tf"),
        ("ray-2.9/ppo_torch_lstm_filter/checkpoint", "tf"),
    ]
    upgrade_case = functools.partial(upgrade_to_tensorflow, fixtures, tmp_path)
    outputs = run_in_new_process(Batch.run, upgrade_case, cases, address=cluster, **get_tensorflow_variables())
    for case in cases:
        assert "lost: optimizers" not in outputs[case]

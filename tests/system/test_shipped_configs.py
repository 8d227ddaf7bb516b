"""The YAML files in `configs/`."""

import json

import numpy as np
import pytest
import yaml
from support.commands import run_cli
from support.paths import CONFIGS

from rllib_restore_fix import read_weights


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.stem)
def test_every_shipped_config_trains_its_algorithm(cluster, file, tmp_path):
    run_cli("run", file, "--dir", tmp_path, "--iterations", 2)
    checkpoints = sorted(tmp_path.glob("checkpoint_*"))
    settings = yaml.safe_load(file.read_text())
    descriptions = [json.loads(run_cli("inspect", checkpoint, "--json")) for checkpoint in checkpoints]
    assert [
        (description["iteration"], description["algorithm"], description["env"]) for description in descriptions
    ] == [(iteration, settings["algorithm"], settings["env"]) for iteration in (1, 2)]
    first_weights, second_weights = (read_weights(checkpoint)["default_policy"] for checkpoint in checkpoints)
    assert any(not np.array_equal(first_weights[name], second_weights[name]) for name in first_weights), (
        "iteration 2 changed no weight"
    )
    assert all(np.isfinite(array).all() for array in second_weights.values())

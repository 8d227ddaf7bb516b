"""Searches and audits of experiment files."""

import json
import sys

import pytest
from support.commands import run_cli, run_cli_expecting_error
from support.config_files import OLD_SAC_EXPERIMENT, PPO_SCRIPT

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.any_ray
def test_grid_search_is_resumed_and_extended(tmp_path):
    file, directory = tmp_path / "grid.yaml", tmp_path / "run"
    file.write_text(OLD_SAC_EXPERIMENT.replace("fcnet_hiddens: [16]", "fcnet_hiddens: {grid_search: [[4], [16]]}"))
    assert run_cli("run", file, "--dir", directory, "--iterations", 1).count(": iteration 1, return") == 2
    assert run_cli("run", file, "--dir", directory).count(": iteration 3, return") == 2
    logs = [list(map(json.loads, log.read_text().splitlines())) for log in directory.glob("*/result.json")]
    assert [[row["training_iteration"] for row in rows] for rows in logs] == [[1, 2, 3]] * 2
    assert sorted(rows[-1]["config"]["q_model_config"]["fcnet_hiddens"] for rows in logs) == [[4], [16]]
    file.write_text(OLD_SAC_EXPERIMENT)
    assert "has the trials of a search" in run_cli_expecting_error("run", file, "--dir", directory)


def test_search_in_a_python_file_keeps_the_best_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    (tmp_path / "grid.py").write_text(PPO_SCRIPT.replace("lr=0.001", "lr=tune.grid_search([0.001, 0.01])"))
    options = ["--iterations", 4, "--keep-best", 1, "--metric", "training_iteration", "--mode", "min"]
    run_cli("run", tmp_path / "grid.py", "--dir", tmp_path / "run", *options)
    trials = [log.parent for log in tmp_path.glob("run/*/result.json")]
    listings = [json.loads(run_cli("inspect", trial, "--json"))["checkpoints"] for trial in trials]
    assert [[row["iteration"] for row in rows] for rows in listings] == [[1, 4]] * 2


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("sac.yaml", OLD_SAC_EXPERIMENT + "other: {run: PPO, env: CartPole-v1}", ["--experiment", "swing-up"]),
        ("ppo.py", PPO_SCRIPT, []),
    ],
    ids=["YAML", "Python"],
)
def test_audit_accepts_the_file(tmp_path, monkeypatch, name, text, options):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    (tmp_path / name).write_text(text)
    assert "Exact" in run_cli("audit", tmp_path / name, "--before", 1, "--after", 1, *options)

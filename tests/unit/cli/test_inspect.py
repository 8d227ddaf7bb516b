"""The list of checkpoints that `inspect` prints for a run directory of stock RLlib."""

import json
import shutil

import pytest
from support.commands import invoke_cli, run_cli


@pytest.fixture
def run_directory(fixtures, tmp_path):
    for name in ("checkpoint_000000", "checkpoint_000001"):
        shutil.copytree(fixtures / "ray-2.9/ppo_torch_filter/checkpoint", tmp_path / name)
    (tmp_path / "checkpoint_000001/algorithm_state.pkl").write_bytes(b"\x80\x04")
    return tmp_path


def test_returns_of_stock_checkpoints_are_read_from_the_log(run_directory):
    iteration = json.loads(run_cli("inspect", run_directory / "checkpoint_000000", "--json"))["iteration"]
    row = {"training_iteration": iteration, "episode_reward_mean": 21.5}
    (run_directory / "result.json").write_text(f'{json.dumps(row)}\n{{"truncated')
    first, second = json.loads(invoke_cli("inspect", run_directory, "--json").stdout)["checkpoints"]
    size = sum(file.stat().st_size for file in (run_directory / "checkpoint_000000").rglob("*") if file.is_file())
    expected = {"checkpoint": "checkpoint_000000", "iteration": iteration, "return": 21.5, "bytes": size}
    assert first == expected | {"status": "valid"}
    assert (second["status"], second["return"]) == ("CORRUPT", None)


def test_checkpoints_are_listed_even_if_none_is_valid(run_directory):
    shutil.rmtree(run_directory / "checkpoint_000000")
    result = invoke_cli("inspect", run_directory)
    assert result.exit_code == 1
    header, row = map(str.split, result.stdout.splitlines())
    assert header == ["checkpoint", "iteration", "return", "size", "status"]
    assert (row[0], row[-1]) == ("checkpoint_000001", "CORRUPT")

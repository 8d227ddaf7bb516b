import json
import signal
import subprocess
import sys

import pytest
from support.commands import invoke_cli
from support.config_files import SMALL_SAC
from support.processes import build_environment
from support.scenarios import make_sac_config
from support.training import build_algorithm, hash_weights, train_iterations

from rllib_restore_fix import ConfigError, from_checkpoint
from rllib_restore_fix.cli.config_file import parse_assignments

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def config_file(tmp_path):
    (tmp_path / "sac.yaml").write_text(SMALL_SAC)
    return tmp_path / "sac.yaml"


def run_training(config_file, directory, iterations, *options):
    result = invoke_cli("run", config_file, "--dir", directory, "--iterations", iterations, *options)
    assert result.exit_code == 0, result.output
    return result.output


def read_iteration(path):
    return json.loads(invoke_cli("inspect", path, "--json").stdout)["iteration"]


@pytest.mark.slow
def test_a_run_that_is_terminated_interrupted_and_killed_is_bit_identical(cluster, config_file, tmp_path):
    directory, iteration_count = tmp_path / "run", 30
    command = [
        sys.executable,
        "-m",
        "rllib_restore_fix",
        "run",
        config_file,
        "--dir",
        directory,
        "--iterations",
        str(iteration_count),
    ]
    for signal_number, options in (
        (signal.SIGTERM, ["--every", "100"]),
        (signal.SIGINT, ["--every", "100"]),
        (signal.SIGKILL, []),
    ):
        with subprocess.Popen(
            [*command, *options], env=build_environment(cluster), stdout=subprocess.PIPE, text=True
        ) as child:
            first_line = next(line for line in child.stdout if line.startswith("iteration"))
            child.send_signal(signal_number)
            lines = [first_line, *child.stdout]
        if signal_number != signal.SIGKILL:
            assert child.returncode == 128 + signal_number
            assert lines[-1].startswith(f"Stopped at iteration {read_iteration(directory)}.")
    assert ", exactly" in run_training(config_file, directory, iteration_count)
    assert sorted(path.name for path in directory.glob("checkpoint_*")) == [f"checkpoint_0000{n}" for n in (28, 29, 30)]
    assert "already" in run_training(config_file, directory, iteration_count)
    run_training(config_file, tmp_path / "uninterrupted", iteration_count, "--every", iteration_count)
    assert hash_weights(from_checkpoint(directory)) == hash_weights(from_checkpoint(tmp_path / "uninterrupted"))


def test_a_run_resumes_from_the_last_valid_checkpoint_and_never_restarts(config_file, tmp_path):
    directory = tmp_path / "run"
    run_training(config_file, directory, 3, "--keep", 2)
    (directory / "checkpoint_000003/algorithm_state.pkl").write_bytes(b"")
    result = invoke_cli("verify", directory)
    assert result.exit_code == 1
    assert "algorithm_state.pkl has 0 of its" in result.output
    assert "Restored iteration 2" in run_training(config_file, directory, 3)
    assert invoke_cli("verify", directory).exit_code == 0

    for manifest in directory.glob("*/full_state.json"):
        manifest.unlink()
    result = invoke_cli("run", config_file, "--dir", directory, "--iterations", 4)
    assert result.exit_code == 1
    assert "No checkpoint in" in result.output


def test_inspect_and_verify_run_no_stored_code_and_import_no_framework(tmp_path):
    algorithm = build_algorithm(make_sac_config())
    train_iterations(algorithm, 2)
    algorithm.save(tmp_path / "full_state")
    stock = make_sac_config().build_algo()
    stock.train()
    stock.save(str(tmp_path / "stock"))
    code = (
        "import pickle, sys; sys.modules.update(ray=None, torch=None); pickle.load = pickle.loads = None;"
        "from rllib_restore_fix.cli.main import main; main()"
    )

    def run_without_frameworks(*arguments):
        return subprocess.run(
            [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
        ).stdout

    description = json.loads(run_without_frameworks("inspect", tmp_path / "full_state", "--json"))
    assert (description["iteration"], description["algorithm"], description["replay_steps"]) == (
        2,
        "SAC",
        {"local_replay_buffer": 48},
    )
    assert json.loads(run_without_frameworks("inspect", tmp_path / "stock", "--json"))["iteration"] == 1
    assert run_without_frameworks("verify", tmp_path / "full_state").startswith("valid")


def test_terminal_control_characters_are_escaped(tmp_path):
    directory = tmp_path / "red\x1b[31m"
    build_algorithm(make_sac_config()).save(directory)
    for command in ("inspect", "verify"):
        assert "red\\x1b[31m" in invoke_cli(command, directory).output


def test_set_changes_a_resumed_run(config_file, tmp_path):
    run_training(config_file, tmp_path / "run", 1)
    assert "actor_lr: 0.0003 → 0.001 (overridden)" in run_training(
        config_file, tmp_path / "run", 2, "--set", "actor_lr=1e-3"
    )
    with pytest.raises(ConfigError, match="key=value"):
        parse_assignments(["actor_lr"])

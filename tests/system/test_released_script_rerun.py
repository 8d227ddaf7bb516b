"""The script that wrote a fixture is run again, so that it defines its classes before it restores them."""

import json
import subprocess
import sys

import pytest
from support.processes import build_environment
from support.released import STACKS, assert_same_training_state, get_fixture_directory, list_current_archives


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("archive", list_current_archives("user-script"))
def test_rerun_script_restores_its_state_and_resumes_exactly(fixtures, archive, stack, tmp_path):
    directory = get_fixture_directory(fixtures, archive) / stack
    command = [sys.executable, directory.parent / "user_script.py", "restore", stack, directory]
    process = subprocess.run(command, cwd=tmp_path, env=build_environment(), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    assert json.loads((tmp_path / "actual.json").read_text()) == json.loads((directory / "expected.json").read_text())
    assert_same_training_state(directory / "next", tmp_path / "next")

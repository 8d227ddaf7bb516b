"""Checkpoints of released code with the stored state of ALE and of an async vector environment."""

import pytest
from support.released import assert_continues_exactly, get_fixture_directory, list_current_archives

from rllib_restore_fix import from_checkpoint


@pytest.mark.parametrize("case", ["atari", "async_vector"])
@pytest.mark.parametrize("archive", list_current_archives("environments"))
def test_builtin_environment_resumes_exactly(fixtures, archive, case, tmp_path):
    directory = get_fixture_directory(fixtures, archive) / case
    algorithm = from_checkpoint(directory / "checkpoint", strict=True)
    try:
        assert "env" in algorithm.restore_report.restored
        assert_continues_exactly(algorithm, directory, tmp_path)
    finally:
        algorithm.stop()

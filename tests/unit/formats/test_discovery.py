"""Selection of a checkpoint from a directory that contains several."""

import pytest
from support.checkpoint_files import NEW, OLD, load, save

from rllib_restore_fix import CorruptCheckpointError, RestoreError


def test_run_directory_resolves_to_newest_valid_checkpoint(tmp_path, caplog):
    for number, files in ((9, NEW), (10, OLD), (11, NEW)):
        save(tmp_path / "trial" / f"checkpoint_{number}", files)
    (tmp_path / "trial/checkpoint_11/state.pkl").write_bytes(b"new")
    assert load(tmp_path / "trial") == load(tmp_path) == OLD
    assert "Skipped a corrupt checkpoint" in caplog.text
    with pytest.raises(
        CorruptCheckpointError, match=r"state.pkl has 3 of its 10 bytes. checkpoint_10 passes verification"
    ):
        load(tmp_path / "trial/checkpoint_11")


def test_ambiguous_directory_error_lists_runs(tmp_path):
    for trial in ("first", "second"):
        save(tmp_path / trial / "checkpoint_000000", NEW)
    with pytest.raises(RestoreError, match=r"several runs.*first.*second"):
        load(tmp_path)


def test_named_checkpoints_are_ordered_by_iteration_only_within_one_run(tmp_path):
    save(tmp_path / "best", NEW, iteration=8, run_id="a")
    save(tmp_path / "early", OLD, iteration=2, run_id="a")
    assert load(tmp_path) == NEW
    save(tmp_path / "other", OLD, iteration=9, run_id="b")
    with pytest.raises(RestoreError, match="several runs"):
        load(tmp_path)

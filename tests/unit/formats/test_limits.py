"""A file over a limit, or in a newer format, is never reported as corrupt."""

import io
import json
import os
import pickle
import pickletools
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from support.commands import invoke_cli

from rllib_restore_fix import CorruptCheckpointError, read_checkpoint
from rllib_restore_fix.formats.discovery import find_checkpoint
from rllib_restore_fix.formats.parsers import limits
from rllib_restore_fix.formats.parsers.limits import ReaderLimitError, UnsupportedCheckpointError
from rllib_restore_fix.formats.parsers.pickle_scanner import iter_opcodes
from rllib_restore_fix.formats.stock_files import read_stock_iteration
from rllib_restore_fix.storage.location import Location

POLICY_STACK, LEARNER_STACK = "ray-2.9/ppo_torch_filter/checkpoint", "ray-2.40/ppo_filter/checkpoint"


def enlarge_pickle(file):
    """Insert a sparse byte string over the size limit, followed by POP, after the PROTO opcode."""
    content, length = file.read_bytes(), limits.MAX_FILE_BYTES + 1
    with file.open("wb") as stream:
        stream.write(content[:2] + pickle.BINBYTES8 + length.to_bytes(8, "little"))
        stream.seek(length, os.SEEK_CUR)
        stream.write(pickle.POP + content[2:])


@pytest.fixture(params=[POLICY_STACK, LEARNER_STACK])
def source(request, fixtures):
    return fixtures / request.param


@pytest.fixture
def newest_checkpoint(source, tmp_path):
    """The newer of two stock checkpoints in the run directory `tmp_path`."""
    shutil.copytree(source, tmp_path / "checkpoint_000001")
    return shutil.copytree(source, tmp_path / "checkpoint_000002")


def test_a_checkpoint_over_the_size_limit_opens_in_bounded_memory(source, newest_checkpoint):
    enlarge_pickle(newest_checkpoint / "algorithm_state.pkl")
    tracemalloc.start()
    try:
        checkpoint = find_checkpoint(newest_checkpoint.parent)
        iteration = checkpoint.iteration
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert checkpoint.location.name == newest_checkpoint.name
    assert checkpoint.is_algorithm_directory
    assert iteration == read_checkpoint(source).iteration > 0
    assert peak_bytes < 50 << 20
    with pytest.raises(ReaderLimitError):
        read_checkpoint(newest_checkpoint)


def test_a_checkpoint_over_the_size_limit_is_verified_and_described(source, newest_checkpoint):
    enlarge_pickle(newest_checkpoint / "algorithm_state.pkl")
    result = invoke_cli("verify", newest_checkpoint)
    assert (result.exit_code, result.output.split()[0]) == (0, "valid")
    actual, expected = (
        json.loads(invoke_cli("inspect", path, "--json").output) for path in (newest_checkpoint, source)
    )
    assert "larger than the limit" in actual["incomplete"]
    for key in ("layout", "algorithm", "env", "iteration", "versions"):
        assert actual[key] == expected[key]
    assert actual["policies"].keys() == expected["policies"].keys()


@pytest.mark.parametrize("removed_bytes", [1, 1 << 30])
def test_truncation_is_detected_over_the_size_limit(newest_checkpoint, removed_bytes):
    file = newest_checkpoint / "algorithm_state.pkl"
    enlarge_pickle(file)
    os.truncate(file, file.stat().st_size - removed_bytes)
    result = invoke_cli("verify", newest_checkpoint)
    assert (result.exit_code, result.output.split()[0]) == (1, "CORRUPT")
    assert find_checkpoint(newest_checkpoint.parent).location.name == "checkpoint_000001"


def use_newer_pickle_protocol(directory):
    (directory / "algorithm_state.pkl").write_bytes(b"\x80\x06\xff")


def use_newer_checkpoint_version(directory):
    (directory / "rllib_checkpoint.json").write_text(json.dumps({"checkpoint_version": "3.0"}))
    (directory / "algorithm_state.pkl").rename(directory / "renamed_state.pkl")


@pytest.mark.parametrize("modify", [use_newer_pickle_protocol, use_newer_checkpoint_version])
def test_a_newer_format_is_unsupported_and_is_not_skipped(newest_checkpoint, modify):
    modify(newest_checkpoint)
    with pytest.raises(UnsupportedCheckpointError):
        find_checkpoint(newest_checkpoint.parent)
    result = invoke_cli("verify", newest_checkpoint.parent)
    assert result.exit_code == 3
    assert [line.split()[0] for line in result.output.splitlines()] == ["UNSUPPORTED", "valid"]


def test_an_export_over_the_size_limit_is_unsupported(source, tmp_path, monkeypatch):
    invoke_cli("export", source, tmp_path / "policy.safetensors")
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100)
    result = invoke_cli("verify", tmp_path / "policy.safetensors")
    assert (result.exit_code, result.output.split()[0]) == (3, "UNSUPPORTED")


def test_an_export_with_an_unknown_field_is_unsupported(tmp_path):
    metadata = {"rllib_restore_fix": json.dumps({"CheckpointRecord": {"future_field": 1}})}
    safetensors.numpy.save_file({"weight": np.eye(2)}, tmp_path / "policy.safetensors", metadata)
    with pytest.raises(UnsupportedCheckpointError, match="future_field"):
        read_checkpoint(tmp_path)


def test_a_missing_file_in_a_known_format_is_corrupt(newest_checkpoint):
    (newest_checkpoint / "algorithm_state.pkl").unlink()
    with pytest.raises(CorruptCheckpointError, match="is missing"):
        find_checkpoint(newest_checkpoint)


@pytest.mark.parametrize("protocol", range(6))
def test_the_scanner_agrees_with_pickletools_and_rejects_truncation(protocol):
    content = pickle.dumps({"array": np.arange(3), "values": ["é", 2.5, 1 << 99], "long": "x" * 70_000}, protocol)
    actual = [name for name, _ in iter_opcodes(io.BytesIO(content), len(content))]
    assert actual == [opcode.name for opcode, _, _ in pickletools.genops(content)]
    for length in [*range(400), *range(len(content) - 20, len(content))]:
        with pytest.raises(ValueError):
            list(iter_opcodes(io.BytesIO(content[:length]), length))


@pytest.mark.parametrize("protocol", range(2, 6))
def test_the_iteration_is_read_when_its_key_is_a_memo_reference(tmp_path, protocol):
    state = {"config": {"training_iteration": 3}, "training_iteration": 700, "other": 1}
    (tmp_path / "algorithm_state.pkl").write_bytes(pickle.dumps(state, protocol))
    assert read_stock_iteration(Location.resolve(tmp_path)) == 700

"""Format and validation of the manifest."""

import json
import random

import pytest
from support.checkpoint_files import NEW, OLD, load, save

from rllib_restore_fix import CorruptCheckpointError, RestoreError, SaveError
from rllib_restore_fix.formats.discovery import find_checkpoint
from rllib_restore_fix.storage import manifest as manifest_module
from rllib_restore_fix.storage.manifest import FORMAT_VERSION, MANIFEST, Manifest


def test_any_bit_flip_or_truncation_of_manifest_is_corruption(tmp_path):
    save(tmp_path, NEW, iteration=3)
    original, rng = (tmp_path / MANIFEST).read_bytes(), random.Random(0)
    for position in range(len(original)):
        flipped = bytearray(original)
        flipped[position] ^= 1 << rng.randrange(8)
        for corrupt in (flipped, original[:position]):
            (tmp_path / MANIFEST).write_bytes(corrupt)
            with pytest.raises(CorruptCheckpointError, match=MANIFEST):
                load(tmp_path)


def test_manifest_is_json(tmp_path):
    save(tmp_path, NEW, iteration=3)
    document = json.loads((tmp_path / MANIFEST).read_text())
    assert (document["format"], document["info"], document["files"].keys()) == (
        2,
        {"iteration": 3},
        NEW.keys(),
    )


def test_newer_format_is_rejected_and_not_skipped(tmp_path):
    save(tmp_path / "checkpoint_000001", OLD)
    save(tmp_path / "checkpoint_000002", NEW)
    (tmp_path / "checkpoint_000002" / MANIFEST).write_bytes(Manifest({}, {}, FORMAT_VERSION + 1).to_bytes())
    with pytest.raises(RestoreError, match=r"has format 3, newer .* Upgrade"):
        load(tmp_path)


def test_manifest_cannot_list_file_outside_checkpoint(tmp_path):
    save(tmp_path, NEW)
    entry = find_checkpoint(tmp_path).manifest.files["state.pkl"]
    (tmp_path / MANIFEST).write_bytes(Manifest({}, {"../other": entry}).to_bytes())
    with pytest.raises(CorruptCheckpointError, match="outside the checkpoint"):
        load(tmp_path)


def test_bit_flip_in_format_number_is_corruption(tmp_path):
    save(tmp_path, NEW)
    (tmp_path / MANIFEST).write_bytes((tmp_path / MANIFEST).read_bytes().replace(b'"format": 2', b'"format": 3'))
    with pytest.raises(CorruptCheckpointError, match="checksum"):
        load(tmp_path)


@pytest.mark.parametrize("content", [Manifest({}, {}, 3).to_bytes(), b'{"format": 3, "sha256": "0"}'])
def test_newer_format_is_not_corruption(tmp_path, content):
    (tmp_path / MANIFEST).write_bytes(content)
    with pytest.raises(RestoreError, match="Upgrade") as raised:
        load(tmp_path)
    assert not isinstance(raised.value, CorruptCheckpointError)


def test_manifest_over_size_limit_is_not_corruption(tmp_path, monkeypatch):
    save(tmp_path, NEW)
    size = (tmp_path / MANIFEST).stat().st_size
    monkeypatch.setattr(manifest_module, "MAX_MANIFEST_BYTES", size)
    assert load(tmp_path) == NEW
    monkeypatch.setattr(manifest_module, "MAX_MANIFEST_BYTES", size - 1)
    with pytest.raises(RestoreError, match="larger than the limit") as raised:
        load(tmp_path)
    assert not isinstance(raised.value, CorruptCheckpointError)


def test_manifest_that_could_not_be_read_back_is_not_committed(tmp_path, monkeypatch):
    save(tmp_path, OLD)
    monkeypatch.setattr(manifest_module, "MAX_MANIFEST_BYTES", 1000)
    with pytest.raises(SaveError, match="limit of 1,000 bytes"):
        save(tmp_path, NEW, env="x" * 1000)
    with pytest.raises(SaveError, match="outside the checkpoint"):
        save(tmp_path, {"..\\file": b""})
    assert load(tmp_path) == OLD


@pytest.mark.parametrize("has_valid_checksum", [False, True])
def test_manifest_with_too_many_values_is_refused_without_parsing(tmp_path, monkeypatch, has_valid_checksum):
    body = b'"format": 2, "info": [' + b"{}," * 21_000_000 + b"{}]}"
    checksum_line = manifest_module._make_checksum_line(body if has_valid_checksum else b"")
    (tmp_path / MANIFEST).write_bytes(checksum_line + b"\n" + body)
    monkeypatch.delattr(json, "loads")
    with pytest.raises(RestoreError, match="5,000,000 values"):
        load(tmp_path)

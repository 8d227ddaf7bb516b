"""One corrupt file costs at most one checkpoint, although consecutive checkpoints share files."""

import os
import random
import shutil

import pytest
from support.checkpoint_files import load
from support.commands import invoke_cli
from support.corruption import CORRUPTIONS, flip_bit

from rllib_restore_fix import CorruptCheckpointError
from rllib_restore_fix.formats.discovery import find_checkpoint, is_checkpoint
from rllib_restore_fix.storage import parity, reuse
from rllib_restore_fix.storage.commit import commit_checkpoint
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import CHUNKS

pytestmark = pytest.mark.usefixtures("skip_fsync")


class ChunkSaver:
    """Saves chunks that are reused if possible, a file that never changes, and a file that always does."""

    def __init__(self, run_directory, seed=0):
        self.run_directory, self.rng = run_directory, random.Random(seed)
        self.chunks, self.reusable_files, self.contents = {}, reuse.ReusableFiles(), []
        self.frozen_content = self.rng.randbytes(reuse.MIN_REUSED_FILE_BYTES)

    def add_chunk(self, size):
        self.chunks[f"{CHUNKS}/{self.rng.getrandbits(64):x}.raw"] = self.rng.randbytes(size)

    def save(self):
        directory = self.run_directory / f"checkpoint_{len(self.contents):06d}"
        target, other_files = (
            Location.resolve(directory),
            {"frozen": self.frozen_content, "state": self.rng.randbytes(9)},
        )
        with commit_checkpoint(target, is_checkpoint(target), self.reusable_files) as staged:
            (staged.directory / CHUNKS).mkdir(parents=True)
            for name, content in self.chunks.items():
                if not staged.reuse_file(name):
                    staged.write_immutable_file(name, [content])
            for name, content in other_files.items():
                (staged.directory / name).write_bytes(content)
            staged.owned_files = set(other_files)
        self.contents.append(self.chunks | other_files)
        return directory


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_any_one_file_costs_at_most_one_checkpoint(tmp_path, monkeypatch, corrupt, seed):
    monkeypatch.setattr(parity, "_SMALL_FILE_BYTES", 100)
    monkeypatch.setattr(parity, "READ_BUFFER_BYTES", 700)
    saver = ChunkSaver(tmp_path, seed)
    for _ in range(6):
        for _ in range(saver.rng.randint(1, 4)):
            saver.add_chunk(saver.rng.choice([1, 50, 700, 1400, 3000]))
        if len(saver.chunks) > 4:
            del saver.chunks[saver.rng.choice(list(saver.chunks))]
        newest = saver.save()
    for directory in sorted(tmp_path.iterdir())[:-2]:
        shutil.rmtree(directory)
    parity_names, outcomes = find_checkpoint(newest).manifest.parity, set()
    for file in sorted(file for file in newest.rglob("*") if file.is_file()):
        name, content = file.relative_to(newest).as_posix(), file.read_bytes()
        corrupt(file)
        loaded, corruption = load(tmp_path), find_checkpoint(tmp_path).corruption
        assert loaded == saver.contents[-1 if name in parity_names or name in saver.chunks or name == "frozen" else -2]
        assert (file.name in " ".join(corruption)) == (name not in parity_names)
        outcomes.add(loaded == saver.contents[-1])
        file.write_bytes(content)
    assert outcomes == {False, True}


def test_parity_of_many_equal_files_is_an_eighth_and_is_reused(tmp_path):
    saver = ChunkSaver(tmp_path)
    for _ in range(16):
        saver.add_chunk(300_000)
    first_files = set(saver.save().glob(f"{CHUNKS}/*.xor"))
    assert [file.stat().st_size for file in first_files] == [300_000] * 2
    saver.save()
    assert [file.stat().st_nlink for file in first_files] == [2, 2]


def test_verify_names_a_repairable_file_and_two_in_a_group_are_an_error(tmp_path):
    saver = ChunkSaver(tmp_path)
    for _ in range(2):
        saver.add_chunk(100)
    directory = saver.save()
    for name in [next(iter(saver.chunks)), *find_checkpoint(directory).manifest.parity]:
        flip_bit(directory / name)
        result = invoke_cli("verify", directory)
        assert (result.exit_code, result.output.split()[0]) == (1, "CORRUPT")
        assert f"{name} does not match its checksum" in result.output
        assert "can still be restored" in result.output
        flip_bit(directory / name)
    for name in saver.chunks:
        flip_bit(directory / name)
    with pytest.raises(CorruptCheckpointError, match="does not match its checksum"):
        load(directory)


def flip_bit_silently(saver, name):
    """Bit rot changes none of a file's timestamps."""
    cached = saver.reusable_files.files[name]
    flip_bit(cached.file.path)
    cached.signature = reuse._read_local_signature(cached.file)


def test_bit_rot_is_found_within_ten_saves_and_every_checkpoint_can_be_restored_meanwhile(
    tmp_path, monkeypatch, caplog
):
    # A buffer of 200 MB in blocks of 32 MB and 24 MB, at a scale of 1 to 1,024.
    monkeypatch.setattr(reuse, "SCRUB_BYTES", reuse.SCRUB_BYTES >> 10)
    monkeypatch.setattr(reuse, "_OPEN_COST_BYTES", reuse._OPEN_COST_BYTES >> 10)
    saver = ChunkSaver(tmp_path)
    for size in [32, 24] * 4:
        saver.add_chunk(size << 10)
    saver.save()
    for name in saver.chunks:
        flip_bit_silently(saver, name)
        caplog.clear()
        for _ in range(10):
            directory = saver.save()
            assert load(directory) == saver.contents[-1]
        assert find_checkpoint(directory).corruption == []
        assert f"{name} does not match its checksum. The new checkpoint will not reuse it" in caplog.text


def test_corrupt_file_that_is_found_while_its_parity_is_computed_fails_only_one_attempt(tmp_path, monkeypatch):
    monkeypatch.setattr(reuse, "SCRUB_BYTES", 0)
    saver = ChunkSaver(tmp_path)
    saver.add_chunk(100)
    saver.save()
    flip_bit_silently(saver, next(iter(saver.chunks)))
    saver.add_chunk(100)
    with pytest.raises(parity.CorruptReusedFileError):
        saver.save()
    assert len(os.listdir(tmp_path)) == 1
    assert find_checkpoint(saver.save()).corruption == []

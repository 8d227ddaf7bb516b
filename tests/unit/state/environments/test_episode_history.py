"""Incremental storage of an open episode's chunks."""

import random

import pytest
from support.values import make_exact_key, make_random_value

from rllib_restore_fix import SaveError
from rllib_restore_fix.formats.discovery import find_checkpoint, is_checkpoint
from rllib_restore_fix.serialization.bundle import Bundle, read_byte_ranges
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.storage import segments
from rllib_restore_fix.storage.chunks import ChunkReader, ChunkWriter
from rllib_restore_fix.storage.commit import commit_checkpoint
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.reuse import ReusableFiles

pytestmark = pytest.mark.usefixtures("skip_fsync")
SIDECAR = "full_state/lists.zst"


def compute_digest(items):
    return Bundle.encode({"": items}, CODEC).compute_digest()


def save_lists(lists, directory, reusable_files, segment_files, should_fail=False):
    target = Location.resolve(directory)
    with commit_checkpoint(target, is_checkpoint(target), reusable_files) as staged:
        with ChunkWriter(staged, CODEC, lambda count: None) as writer:
            stored_keys = segment_files.reuse_segments(writer)
            segmented_lists = {
                name: segments.split_into_segments(items, lambda item: item[0], compute_digest, 1, stored_keys)
                for name, items in lists.items()
            }
            bundle = Bundle.encode({"lists": segmented_lists}, CODEC)
            writer.write_bundle(SIDECAR, bundle, stored_columns=segment_files.write_segments(bundle, writer))
            if should_fail:
                raise OSError("the disk is full")
        staged.owned_files = {*staged.list_files(), *staged.reused_files}


@pytest.mark.parametrize("seed", range(5))
def test_changing_lists_round_trip_despite_failed_saves_and_deleted_chunks(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(segments, "SEGMENT_ITEMS", 3)
    rng, lists, reusable_files, segment_files = random.Random(seed), {}, ReusableFiles(), segments.SegmentFiles()
    for _ in range(40):
        items, directory = lists.setdefault(rng.randrange(3), []), tmp_path / rng.choice("ab")
        items += [(rng.random(), make_random_value(rng, 2)) for _ in range(rng.randrange(6))]
        event, chunk_files = rng.randrange(10), sorted(tmp_path.glob("*/full_state/chunks/*"))
        if event == 0:
            items.clear()
        elif event == 1 and items:
            item_index = rng.randrange(len(items))
            items[item_index] = items[item_index][0], f"edited {rng.random()}"
        elif event == 2 and chunk_files:
            rng.choice(chunk_files).unlink()
        elif event == 3:
            with pytest.raises(SaveError, match="the disk is full"):
                save_lists(lists, directory, reusable_files, segment_files, should_fail=True)
        save_lists(lists, directory, reusable_files, segment_files)
        assert make_exact_key(ChunkReader(directory, CODEC).read_bundle(SIDECAR)[0]["lists"]) == make_exact_key(lists)
        referenced_files = {byte_range.file for byte_range in read_byte_ranges((directory / SIDECAR).read_bytes())} - {
            ""
        }
        assert set(find_checkpoint(directory).list_files()) == {SIDECAR, *referenced_files}

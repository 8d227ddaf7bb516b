"""Reading single sidecars and chunks."""

import contextvars
import pickle
import shutil

import numpy as np
import pyarrow.fs
import pytest
from support.checkpoint_files import save

from rllib_restore_fix import CorruptCheckpointError, RestoreError
from rllib_restore_fix.serialization.bundle import Bundle, build_frame
from rllib_restore_fix.serialization.columns import Codec
from rllib_restore_fix.storage.chunks import Chunk, ChunkReader, ChunkWriter
from rllib_restore_fix.storage.commit import commit_checkpoint
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.manifest import get_sidecar_name
from rllib_restore_fix.storage.pickled_arrays import PickledArrays
from rllib_restore_fix.storage.reserved_names import INCOMING
from rllib_restore_fix.storage.stored_checkpoint import StoredCheckpoint

CODEC = Codec([], pickle.dumps, pickle.loads)
SIDECAR_NAME = get_sidecar_name("run")
ARRAYS = {
    "compressible": np.zeros(3 << 20, np.uint8),
    "raw": np.random.default_rng(0).integers(0, 256, 3 << 20, np.uint8),
    "pickled": np.arange(1000.0),
}


@pytest.fixture
def directory(tmp_path):
    with (
        commit_checkpoint(Location.resolve(tmp_path / "checkpoint"), False) as staged,
        ChunkWriter(staged, CODEC, lambda byte_count: None) as writer,
    ):
        (staged.directory / "state.pkl").write_bytes(pickle.dumps(ARRAYS["pickled"]))
        (staged.directory / "unrelated").touch()
        staged.owned_files = {"state.pkl"}
        pickled = PickledArrays(staged, ["state.pkl"], [ARRAYS["pickled"].nbytes])
        writer.write_bundle(SIDECAR_NAME, Bundle.encode(ARRAYS, CODEC), find_stored_range=pickled.find_byte_range)
    return tmp_path / "checkpoint"


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("is_mid_commit", [False, True])
def test_read_sidecar_needs_only_files_that_it_refers_to(directory, is_remote, is_mid_commit):
    (directory / "unrelated").unlink()
    if is_mid_commit:
        (directory / INCOMING).mkdir()
        for name in ("full_state", "full_state.json"):
            shutil.move(directory / name, directory / INCOMING)
    remote = Location(pyarrow.fs.SubTreeFileSystem(str(directory.parent), pyarrow.fs.LocalFileSystem()), "checkpoint")
    values, lost = StoredCheckpoint(remote if is_remote else Location.resolve(directory)).read_sidecar("run", CODEC)
    np.testing.assert_equal(values, ARRAYS)
    assert lost == {}


@pytest.mark.parametrize("pattern", [SIDECAR_NAME, "full_state/chunks/*.raw", "state.pkl"])
def test_read_sidecar_verifies_each_file(directory, pattern):
    (file,) = directory.glob(pattern)
    for parity_file in directory.rglob("*.xor"):
        parity_file.unlink()
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(CorruptCheckpointError, match=f"{file.name} does not match its checksum"):
        StoredCheckpoint(Location.resolve(directory)).read_sidecar("run", CODEC)


@pytest.mark.parametrize("node", [["future_kind", 1], ["record", "future_handler", ["none"]]])
def test_unknown_node_kind_or_type_handler_means_newer_release(tmp_path, node):
    save(tmp_path, {SIDECAR_NAME: build_frame({"value": node}, [], 1)})
    for read_values in (
        lambda: StoredCheckpoint(Location.resolve(tmp_path)).read_sidecar("run", CODEC),
        lambda: ChunkReader(tmp_path, CODEC).read_chunks([Chunk(SIDECAR_NAME)]),
    ):
        with pytest.raises(RestoreError, match=r"run\.zst.*future_.*newer release\. Upgrade") as raised:
            read_values()
        assert not isinstance(raised.value, CorruptCheckpointError)


def test_chunks_are_unpickled_in_context_of_caller(tmp_path):
    variable = contextvars.ContextVar("variable", default="default")
    (tmp_path / "chunk").write_bytes(Bundle.encode({"value": object()}, CODEC).to_bytes())
    variable.set("caller")
    reader = ChunkReader(tmp_path, Codec([], pickle.dumps, lambda content: variable.get()))
    assert reader.read_chunks([Chunk("chunk")]) == [{"value": "caller"}]

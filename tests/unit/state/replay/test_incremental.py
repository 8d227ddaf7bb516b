"""A save writes only the changed data. The tests use each replay buffer directly, without an algorithm."""

import copy
import os
import pickle
import random
import shutil
import time

import numpy as np
import pytest
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils import replay_buffers
from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer
from support import policy_scenarios
from support.installed import IS_OLD_RAY

from rllib_restore_fix import compat
from rllib_restore_fix.audit.graph import _GraphBuilder, find_differences
from rllib_restore_fix.formats.discovery import find_checkpoint, is_checkpoint
from rllib_restore_fix.serialization.bundle import Bundle, read_bundle
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.state.replay.incremental import index, items
from rllib_restore_fix.state.replay.incremental.buffer import BufferFiles
from rllib_restore_fix.state.replay.incremental.runs import Runs, make_chunk_runs
from rllib_restore_fix.state.replay.restore import apply_buffer
from rllib_restore_fix.storage import blocks, chunks, reuse
from rllib_restore_fix.storage.commit import commit_checkpoint
from rllib_restore_fix.storage.location import Location

pytestmark = [pytest.mark.any_ray, pytest.mark.usefixtures("skip_fsync")]

INDEX = "full_state/index.zst"


def make_empty_episode():
    if not hasattr(compat.SingleAgentEpisode, "add_env_reset"):
        pytest.skip("This Ray's episodes have another API, which the DreamerV3 tests cover.")
    return compat.SingleAgentEpisode()


class BufferSaver:
    """Saves and restores one buffer, as an algorithm does."""

    def __init__(self, make_buffer, detect_edits=True):
        self.make_buffer, self.buffer, self.detect_edits = make_buffer, make_buffer(), detect_edits
        self.buffer_files, self.reusable_files = BufferFiles(), reuse.ReusableFiles()

    def save(self, directory):
        """Return the number of bytes written, excluding reused files and parity, which is in `parity_bytes`."""
        target = Location.resolve(directory)
        with commit_checkpoint(target, is_checkpoint(target), self.reusable_files) as staged:
            with chunks.ChunkWriter(staged, CODEC, lambda count: None) as writer:
                buffer_index = self.buffer_files.save(self.buffer, writer, self.detect_edits)
                writer.write_bundle(INDEX, Bundle.encode(buffer_index, CODEC))
            staged.owned_files = set(staged.list_files())
        written = {
            name: entry.size for name, entry in staged.immutable_files.items() if name not in staged.reused_files
        }
        self.parity_bytes = sum(written.pop(name, 0) for name in staged.parity)
        return sum(written.values())

    def restore(self, directory):
        restored_saver, stored = BufferSaver(self.make_buffer, self.detect_edits), find_checkpoint(directory)
        reader = chunks.ChunkReader(directory, CODEC)
        restored_saver.buffer_files = apply_buffer(
            None, restored_saver.buffer, BufferFiles.load(reader.read_bundle(INDEX)[0], reader), []
        )
        restored_saver.reusable_files.track_files(stored.manifest, stored.location, stored.list_reusable_files())
        return restored_saver


def capture_graph(buffer):
    return _GraphBuilder(None).visit_value(buffer)


class BatchSource:
    def __init__(self, rng):
        self.rng = rng

    def add_to_buffer(self, buffer):
        def make_batch():
            values = np.float32([self.rng.random() for _ in range(count)])
            infos = np.array([{"n": 1}] * count)
            return SampleBatch({"obs": np.stack([values, values], 1), "rewards": values, "infos": infos})

        count = self.rng.choice([1, 1, 3, 8, 30])
        buffer.add(
            MultiAgentBatch({"p0": make_batch(), "p1": make_batch()}, count)
            if hasattr(buffer, "replay_buffers")
            else make_batch()
        )

    def update_priorities(self, buffer):
        for policy_buffer in getattr(buffer, "replay_buffers", {"": buffer}).values():
            if hasattr(policy_buffer, "_it_sum") and len(policy_buffer):
                indices = policy_buffer.sample(4, beta=0.4)["batch_indexes"]
                policy_buffer.update_priorities(indices, make_priorities(self.rng, len(indices)))


class EpisodeSource:
    """Three environments, whose episodes arrive in chunks."""

    def __init__(self, rng):
        self.rng, self.open_episodes = rng, [None] * 3

    def make_observation(self):
        return np.float32([self.rng.random(), 1])

    def start_episode(self):
        episode = make_empty_episode()
        episode.add_env_reset(self.make_observation())
        return episode

    def add_step(self, episode, is_terminated):
        episode.add_env_step(self.make_observation(), 0, self.rng.random(), terminated=is_terminated)

    def add_to_buffer(self, buffer):
        env = self.rng.randrange(3)
        episode = self.open_episodes[env] or self.start_episode()
        if episode.id_ not in buffer.episode_id_to_index and self.open_episodes[env] is not None:
            episode = self.start_episode()
        for remaining_steps in reversed(range(self.rng.randint(1, 6))):
            self.add_step(episode, remaining_steps == 0 and self.rng.random() < 0.5)
        self.open_episodes[env] = None if episode.is_done else episode.cut()
        buffer.add([episode])

    def update_priorities(self, buffer):
        if hasattr(buffer, "update_priorities") and len(buffer.episodes):
            buffer.sample(4, n_step=1, beta=0.4)
            buffer.update_priorities(make_priorities(self.rng, len(buffer._last_sampled_indices)))


class MultiAgentEpisodeSource(EpisodeSource):
    def make_observations(self):
        return {"a": self.make_observation(), 1: self.make_observation()}

    def start_episode(self):
        from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

        episode = MultiAgentEpisode(agent_to_module_mapping_fn=policy_scenarios.map_agent_to_policy)
        episode.add_env_reset(observations=self.make_observations())
        return episode

    def add_step(self, episode, is_terminated):
        zeros = {"a": 0, 1: 0}
        episode.add_env_step(self.make_observations(), zeros, zeros, terminateds={"__all__": is_terminated})

    def update_priorities(self, buffer):
        if hasattr(buffer, "update_priorities") and len(buffer.episodes):
            buffer.sample(4, n_step=1, beta=0.4)
            for module, sampled in buffer._module_to_last_sampled_indices.items():
                buffer.update_priorities(make_priorities(self.rng, len(sampled)), module)


def make_priorities(rng, count):
    return np.array([rng.random() + 0.1 for _ in range(count)], rng.choice([np.float32, np.float64]))


class RelabelingBuffer(EpisodeReplayBuffer):
    """Modifies stored episodes, which RLlib's buffers never do."""

    def add(self, episodes):
        super().add(episodes)
        self.episodes[0].rewards.data[0] += 1


def make_stock_factory(name, **options):
    return lambda: getattr(replay_buffers, name)(capacity=60, **options)


BUFFERS = {
    "batches": (make_stock_factory("ReplayBuffer"), BatchSource),
    "fragments": (make_stock_factory("PrioritizedReplayBuffer", storage_unit="fragments", alpha=0.6), BatchSource),
    "batches per policy": (make_stock_factory("MultiAgentPrioritizedReplayBuffer"), BatchSource),
    "reservoir": (make_stock_factory("ReservoirReplayBuffer"), BatchSource),
    "episodes": (lambda: EpisodeReplayBuffer(60), EpisodeSource),
    "custom": (lambda: RelabelingBuffer(60), EpisodeSource),
}
if not IS_OLD_RAY:
    BUFFERS |= {
        "prioritized": (make_stock_factory("PrioritizedEpisodeReplayBuffer", alpha=0.6), EpisodeSource),
        "multi-agent": (make_stock_factory("MultiAgentEpisodeReplayBuffer"), MultiAgentEpisodeSource),
        "multi-agent prioritized": (
            make_stock_factory("MultiAgentPrioritizedEpisodeReplayBuffer", alpha=0.6),
            MultiAgentEpisodeSource,
        ),
    }


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(items, "CHUNK_STEPS", 24)
    monkeypatch.setattr(index, "BLOCK_ROWS", 16)


def edit_random_item(buffer, rng):
    """Change one stored episode or batch, as relabeling does."""
    buffer = rng.choice(list(getattr(buffer, "replay_buffers", {}).values()) or [buffer])
    stored_items = buffer.episodes if hasattr(buffer, "episodes") else buffer._storage
    if not stored_items:
        return
    item_index = rng.randrange(len(stored_items))
    if rng.random() < 0.3:
        stored_items[item_index] = copy.deepcopy(stored_items[item_index])
    item = stored_items[item_index]
    if isinstance(item, SampleBatch):
        columns, infos = [item["obs"], item["rewards"]], item["infos"]
    else:
        episode = rng.choice(list(getattr(item, "agent_episodes", {"": item}).values()))
        observations, rewards, infos = (
            values if isinstance(values, list | np.ndarray) else values.data
            for values in (episode.observations, episode.rewards, episode.infos)
        )
        columns = [observations[0], rewards]
    if rng.random() < 0.3:
        infos[0] = {"edited": rng.random()}
    else:
        rng.choice(columns)[0] = rng.random()


@pytest.mark.parametrize("has_edits", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("name", BUFFERS)
def test_buffer_round_trips_after_any_sequence_of_changes_saves_and_restores(small_chunks, tmp_path, name, has_edits):
    rng = random.Random(has_edits)
    make_buffer, source_class = BUFFERS[name]
    saver, source, expected_by_name = BufferSaver(make_buffer, has_edits), source_class(rng), {}
    for step in range(24):
        for _ in range(rng.choice([0, 1, 1, 2, 5, 25])):
            rng.choice([source.add_to_buffer, source.add_to_buffer, source.update_priorities])(saver.buffer)
        if has_edits and rng.random() < 0.7:
            edit_random_item(saver.buffer, rng)
        directory = tmp_path / str(rng.choice([step, step, *list(expected_by_name)[-1:]]))
        saver.save(directory)
        expected_by_name[directory.name] = (
            capture_graph(saver.buffer),
            copy.deepcopy(source.__dict__.get("open_episodes")),
        )
        assert len(list(directory.glob("full_state/chunks/*.zst"))) < 70
        restored_name = rng.choice([directory.name, rng.choice(list(expected_by_name))])
        restored = saver.restore(tmp_path / restored_name)
        assert (
            list(map(str, find_differences(expected_by_name[restored_name][0], capture_graph(restored.buffer)))) == []
        )
        if rng.random() < 0.3:
            saver, source.open_episodes = restored, copy.deepcopy(expected_by_name[restored_name][1])
        if rng.random() < 0.5:
            deleted_name = rng.choice(list(expected_by_name))
            shutil.rmtree(tmp_path / deleted_name)
            del expected_by_name[deleted_name]


@pytest.mark.parametrize("name", sorted(BUFFERS.keys() - {"custom", "reservoir"}))
def test_unedited_items_are_not_written_again_also_after_restore(small_chunks, tmp_path, name):
    make_buffer, source_class = BUFFERS[name]
    saver, source = BufferSaver(make_buffer), source_class(random.Random(0))
    for _ in range(30):
        source.add_to_buffer(saver.buffer)
    saver.save(tmp_path / "first")
    saver.save(tmp_path / "second")
    saver.restore(tmp_path / "second").save(tmp_path / "third")
    first, second, third = (
        {file.name for file in tmp_path.glob(f"{directory}/full_state/chunks/*")}
        for directory in ("first", "second", "third")
    )
    assert first == second == third


@pytest.mark.parametrize("seed", range(5))
def test_runs_agree_with_list_of_item_locations(seed):
    rng, runs, locations = random.Random(seed), Runs(), []
    for chunk in range(200):
        start, stop = sorted(rng.randrange(len(locations) + 3) for _ in range(2))
        evicted_count = rng.choice([0, 0, 1, start])
        runs.evict_items(evicted_count)
        del locations[:evicted_count]
        changed_indices = sorted(rng.sample(range(len(locations)), min(len(locations), 3)))
        runs.mark_changed(slice(start, stop))
        runs.mark_changed(np.array(changed_indices, int))
        for i in range(len(locations)):
            if start <= i < stop or i in changed_indices:
                locations[i] = None
        item_count = max(len(locations) + rng.randrange(-3, 20), 0)
        runs.set_item_count(item_count)
        locations = (locations + [None] * item_count)[:item_count]
        unsaved_indices = runs.get_unsaved_indices()
        assert unsaved_indices.tolist() == [i for i, location in enumerate(locations) if location is None]
        runs.replace_unsaved_runs([make_chunk_runs(chunk, unsaved_indices, np.ones(len(unsaved_indices)))])
        for offset, i in enumerate(unsaved_indices):
            locations[i] = chunk, offset
        assert [(row["chunk"], row["offset"] + i) for row in runs.rows for i in range(row["count"])] == locations


def make_random_episode(steps, seed=0, episode=None):
    episode, rng = episode or make_empty_episode(), np.random.default_rng(seed)
    if not len(episode.observations):
        episode.add_env_reset(rng.random(5000))
    for _ in range(steps):
        episode.add_env_step(rng.random(5000), 0, 0.0)
    return episode


@pytest.fixture
def filled_saver(tmp_path, monkeypatch):
    """A saver that has saved 20 MB of random data once, in five episodes of which the last is open."""
    monkeypatch.setattr(items, "CHUNK_BYTES", 1 << 20)
    monkeypatch.setattr(blocks, "SLICE_BYTES", 1 << 20)
    monkeypatch.setattr(blocks, "SLICES_PER_BLOCK", 1)
    monkeypatch.setattr(reuse, "SCRUB_BYTES", 0)
    saver = BufferSaver(lambda: EpisodeReplayBuffer(510))
    saver.buffer.add([make_random_episode(100, seed) for seed in range(5)])
    assert saver.save(tmp_path / "first") > 20e6
    return saver


def test_later_save_writes_only_new_data_also_after_restore(filled_saver, tmp_path):
    assert {file.suffix for file in tmp_path.glob("first/*/chunks/*") if file.stat().st_size > 1e5} == {".raw", ".xor"}
    for number, saver in enumerate([filled_saver, filled_saver.restore(tmp_path / "first")]):
        saver.buffer.add(make_random_episode(2, episode=saver.buffer.episodes[-1].cut()))
        assert saver.save(tmp_path / str(number)) < 1.2e6
        assert saver.parity_bytes < 4e6
        assert capture_graph(saver.restore(tmp_path / str(number)).buffer) == capture_graph(saver.buffer)


def test_final_array_reuses_full_blocks_and_needs_fewer_files(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "SLICE_BYTES", 1 << 20)
    noise, reusable_files = np.random.default_rng(0).integers(0, 256, 11 << 20, np.uint8), reuse.ReusableFiles()
    for omitted_bytes, is_final, reused_count, written_count in [
        (30, False, 0, 5),
        (20, False, 4, 1),
        (10, True, 2, 1),
    ]:
        directory = tmp_path / str(omitted_bytes)
        with (
            commit_checkpoint(Location.resolve(directory), False, reusable_files) as staged,
            chunks.ChunkWriter(staged, CODEC, int) as writer,
        ):
            chunk = writer.write_chunk(Bundle.encode({"": noise[:-omitted_bytes]}, CODEC, is_final))
        assert (len(staged.reused_files.keys() - staged.parity), len(chunk.blocks)) == (
            reused_count,
            reused_count + written_count,
        )
        assert np.array_equal(
            chunks.ChunkReader(directory, CODEC).read_bundle(chunk.name)[0][""], noise[:-omitted_bytes]
        )


class CustomReplayBuffer(replay_buffers.ReplayBuffer):
    """A subclass, which the package must assume to modify its batches in place."""


@pytest.mark.parametrize("cls", [replay_buffers.ReplayBuffer, CustomReplayBuffer])
def test_an_observation_that_is_also_a_next_observation_is_stored_once(tmp_path, cls):
    saver = BufferSaver(lambda: cls(200))
    observations = np.random.default_rng(0).random((401, 2000))
    saver.buffer.add(SampleBatch({"obs": observations[:-1].copy(), "new_obs": observations[1:].copy()}))
    assert 0.5 * observations.nbytes < saver.save(tmp_path / "first") < 0.51 * observations.nbytes
    restored = saver.restore(tmp_path / "first")
    assert capture_graph(restored.buffer) == capture_graph(saver.buffer)
    step, next_step = restored.buffer._storage[:2]
    assert not np.shares_memory(step["new_obs"], next_step["obs"])
    # An untracked buffer reuses its blocks, but rewrites its chunks.
    assert restored.save(tmp_path / "second") < (2e4 if cls is CustomReplayBuffer else 1e4)
    shutil.rmtree(tmp_path / "first")
    assert capture_graph(restored.restore(tmp_path / "second").buffer) == capture_graph(saver.buffer)


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))])
def test_repeated_arrays_round_trip_in_any_order(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(blocks, "SLICE_BYTES", 2 << 20)
    monkeypatch.setattr(blocks, "SLICES_PER_BLOCK", 2)
    rng = np.random.default_rng(seed)
    width, lengths = rng.choice([900, 70_000], p=[0.2, 0.8]), [[1], [0, 1, 2, 3], [1, 1, 2, 80]][seed % 3]
    # Some arrays are compressible and some are not.
    pool = [rng.integers(0, rng.choice([2, 256]), (rng.choice(lengths), width), np.uint8) for _ in range(50)]
    starts = {name: rng.integers(len(pool), size=30) for name in "abc"}
    values = {name: [array for start in starts[name] for array in pool[start : start + 4]] for name in starts}
    with (
        commit_checkpoint(Location.resolve(tmp_path), False) as staged,
        chunks.ChunkWriter(staged, CODEC, lambda count: None) as writer,
    ):
        writer.write_bundle(INDEX, Bundle.encode({"": values}, CODEC, is_final=bool(seed % 2)))
    reader = chunks.ChunkReader(tmp_path, CODEC)
    detached = pickle.loads(pickle.dumps(reader.detach_bundle(INDEX)))
    for actual in (reader.read_bundle(INDEX)[0], read_bundle(detached, CODEC)[0]):
        for name, arrays in values.items():
            assert all(np.array_equal(*pair) for pair in zip(actual[""][name], arrays, strict=True))


def flip_first_bit(file, preserve_mtime):
    original_stat = file.stat()
    time.sleep(0.02)  # File timestamps have a coarse resolution.
    with file.open("r+b") as stream:
        first_byte = stream.read(1)
        stream.seek(0)
        stream.write(bytes([first_byte[0] ^ 1]))
    if preserve_mtime:
        os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


@pytest.mark.parametrize("target", ["first", "second"])
@pytest.mark.parametrize("corruption", ["deleted", "modified", "modified with same mtime", "bit rot"])
def test_deleted_or_corrupt_chunk_is_rewritten(filled_saver, tmp_path, monkeypatch, corruption, target):
    chunk_file = min(tmp_path.glob("first/*/chunks/*.raw"))
    if corruption == "deleted":
        chunk_file.unlink()
    else:
        flip_first_bit(chunk_file, preserve_mtime=corruption != "modified")
    if corruption == "bit rot":
        # Bit rot changes none of the file's timestamps.
        cached = filled_saver.reusable_files.files[f"full_state/chunks/{chunk_file.name}"]
        cached.signature = reuse._read_local_signature(cached.file)
        monkeypatch.setattr(reuse, "SCRUB_BYTES", 1 << 30)
    assert 1e5 < filled_saver.save(tmp_path / target) < 1.2e6
    assert capture_graph(filled_saver.restore(tmp_path / target).buffer) == capture_graph(filled_saver.buffer)


def test_chunk_count_stays_bounded(tmp_path):
    saver, source = BufferSaver(lambda: EpisodeReplayBuffer(200)), EpisodeSource(random.Random(0))
    for _ in range(150):
        source.add_to_buffer(saver.buffer)
        saver.save(tmp_path)
    assert len(list(tmp_path.glob("full_state/chunks/*"))) < 20

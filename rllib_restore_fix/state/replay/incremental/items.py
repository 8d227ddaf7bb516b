"""Stores a buffer's episodes or batches. An item is rewritten only if it changes or its chunk is merged."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict, cast

import numpy as np

from rllib_restore_fix.serialization.bundle import Bundle
from rllib_restore_fix.state.core.part import REPLAY_BUFFER
from rllib_restore_fix.state.replay.incremental.runs import RUN_DTYPE, UNSAVED, Runs, make_chunk_runs
from rllib_restore_fix.storage.chunks import Chunk, ChunkReader, ChunkWriter

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from typing_extensions import NotRequired

    from rllib_restore_fix.serialization.columns import Codec

# A chunk is full at about one of these limits. With each `new_obs` deduplicated, its observations then fill one block.
CHUNK_BYTES, CHUNK_STEPS, CHUNK_ITEMS = 56 << 20, 65536, 8192
# Every save adds a chunk, so chunks below this fill are merged when their number exceeds the maximum.
_SMALL_CHUNK_FILL, _MAX_SMALL_CHUNKS = 0.25, 6
# On an object store, reusing a chunk takes three requests.
_MAX_SMALL_OBJECTS = 2


class ItemLayout(TypedDict):
    """The stored location of every item."""

    chunks: dict[int, tuple[str, dict[str, str]]]
    """The leading fields of each `Chunk`, by chunk number."""
    runs: list[tuple[int, int, int]]
    """The chunk number, offset and item count of each run, in buffer order."""
    digests: NotRequired[dict[int, str | None]]
    """The `_StoredItems.digest` of each chunk. Format 1 has none."""


@dataclass
class _StoredItems:
    """One chunk, and what is needed to detect that its items were edited."""

    chunk: Chunk
    digest: str | None
    """The `Bundle.compute_digest` of the items when they were written, or None if it was not computed."""
    items: list[Any]
    """Includes those that the buffer has evicted since, because `digest` covers them. Empty if `digest` is None."""


class ItemStore:
    """The chunks that contain one buffer's items. `count_steps` returns the number of steps in an item."""

    def __init__(self, count_steps: Callable[[Any], int]) -> None:
        self.count_steps = count_steps
        self.chunks: dict[int, _StoredItems] = {}
        self.runs = Runs()

    def save_items(self, items: Sequence[Any], writer: ChunkWriter, is_tracked: bool, detect_edits: bool) -> ItemLayout:
        """Write the items that `runs` marks as unsaved or that were edited, and reuse the chunks of the others.

        Args:
            items: All items of the buffer.
            writer: The destination of the chunks.
            is_tracked: Whether the buffer is a stock class, whose own changes `runs` reflects.
            detect_edits: Whether to compare the other items with their chunks, because user code can reach them.

        Returns:
            The argument for `load_items`.
        """
        self.runs.set_item_count(len(items))
        # Separate chunks for the episodes that are still growing keep the digests of the others valid.
        growing_indices = _select_unfinished(items, self.runs.get_unsaved_indices()) if is_tracked else []
        self._reuse_chunks(items, writer, detect_edits)
        other_indices, new_runs = np.setdiff1d(self.runs.get_unsaved_indices(), growing_indices, True), []
        for indices in (other_indices, np.array(growing_indices, np.int64)):
            item_fills = self._estimate_fills(items, indices, writer.codec)
            for group in _group_into_chunks(item_fills):
                number = next(number for number in range(len(self.chunks) + 1) if number not in self.chunks)
                members = list(map(items.__getitem__, indices[group].tolist()))
                self.chunks[number] = _write_items(members, writer, is_tracked, is_tracked and detect_edits)
                new_runs.append(make_chunk_runs(number, indices[group], item_fills[group]))
        self.runs.replace_unsaved_runs(new_runs)
        return {
            "chunks": {number: (stored.chunk.name, stored.chunk.lost) for number, stored in self.chunks.items()},
            "runs": self._list_runs("chunk", "offset", "count"),
            "digests": {number: stored.digest for number, stored in self.chunks.items()},
        }

    def load_items(self, layout: ItemLayout, reader: ChunkReader) -> list[Any]:
        """Return the items that `layout` describes, and record their chunks for the next save."""
        chunks = {number: Chunk(*fields) for number, fields in layout["chunks"].items()}
        contents = dict(zip(chunks, reader.read_chunks(chunks.values()), strict=True))
        self.chunks = {}
        for number, chunk in chunks.items():
            digest = layout.get("digests", {}).get(number)
            self.chunks[number] = _StoredItems(chunk, digest, contents[number][REPLAY_BUFFER] if digest else [])
        items: list[Any] = []
        rows = self.runs.rows = np.empty(len(layout["runs"]), RUN_DTYPE)
        for row, (number, offset, count) in enumerate(layout["runs"]):
            rows[row] = len(items), count, number, offset, 0
            items += contents[number][REPLAY_BUFFER][offset : offset + count]
        item_fills = self._estimate_fills(items, np.arange(len(items)), reader.codec)
        rows["fill"] = np.add.reduceat(item_fills, rows["start"]) / rows["count"]
        return items

    def _reuse_chunks(self, items: Sequence[Any], writer: ChunkWriter, detect_edits: bool) -> None:
        """Keep the chunks that are current, available and not due for a merge. Mark the others' items as unsaved."""
        chunk_fills = self.runs.compute_chunk_fills()
        max_small_count = _MAX_SMALL_OBJECTS if writer.staged.target.is_object_store else _MAX_SMALL_CHUNKS
        kept_numbers = chunk_fills.keys() - _select_chunks_to_merge(chunk_fills, max_small_count)
        if detect_edits:
            kept_numbers -= self._find_chunks_with_replaced_items(items)
            kept_numbers = {number for number in kept_numbers if _is_unedited(self.chunks[number], writer.codec)}
        self.chunks = {
            number: stored
            for number, stored in self.chunks.items()
            if number in kept_numbers and writer.reuse_chunk(stored.chunk)
        }
        self.runs.invalidate_chunks(list(chunk_fills.keys() - self.chunks.keys()))

    def _find_chunks_with_replaced_items(self, items: Sequence[Any]) -> set[int]:
        """Return the numbers of the chunks for which the buffer has another object at the index of an item."""
        numbers = set()
        for start, count, number, offset in self._list_runs("start", "count", "chunk", "offset"):
            stored_items = self.chunks[number].items[offset : offset + count] if number != UNSAVED else []
            if not all(map(operator.is_, items[start : start + count], stored_items)):
                numbers.add(number)
        return numbers

    def _list_runs(self, *fields: str) -> list[Any]:
        return cast("list[Any]", self.runs.rows[list(fields)].tolist())

    def _estimate_fills(self, items: Sequence[Any], indices: np.ndarray, codec: Codec) -> np.ndarray:
        """Return the fraction of a full chunk that each item at `indices` occupies."""
        if not len(indices):
            return np.empty(0)
        step_counts = np.fromiter(map(self.count_steps, map(items.__getitem__, indices.tolist())), float, len(indices))
        longest_item = items[int(indices[step_counts.argmax()])]
        bytes_per_step = Bundle.encode({"": longest_item}, codec).nbytes / max(float(step_counts.max()), 1)
        return step_counts * max(bytes_per_step / CHUNK_BYTES, 1 / CHUNK_STEPS) + 1 / CHUNK_ITEMS


def _select_unfinished(items: Sequence[Any], indices: np.ndarray) -> list[int]:
    """Return those of `indices` at which `items` has an episode that has not ended."""
    if not (items and hasattr(items[0], "is_done")):
        return []
    return [index for index in indices.tolist() if not items[index].is_done]


def _write_items(items: list[Any], writer: ChunkWriter, is_tracked: bool, needs_digest: bool) -> _StoredItems:
    is_final = is_tracked and not _select_unfinished(items, np.arange(len(items)))
    bundle = Bundle.encode({REPLAY_BUFFER: items}, writer.codec, is_final)
    chunk = writer.write_chunk(bundle)
    return _StoredItems(chunk, bundle.compute_digest(), items) if needs_digest else _StoredItems(chunk, None, [])


def _is_unedited(stored: _StoredItems, codec: Codec) -> bool:
    if stored.digest is None:
        return False
    return Bundle.encode({REPLAY_BUFFER: stored.items}, codec).compute_digest() == stored.digest


def _select_chunks_to_merge(fills: dict[int, float], max_small_count: int) -> list[int]:
    """Return the numbers of the small chunks, from the first that is no larger than all smaller ones combined.

    This size-tiered rule limits how often an item is rewritten.
    """
    small_numbers = [number for number in fills if fills[number] < _SMALL_CHUNK_FILL]
    if len(small_numbers) <= max_small_count:
        return []
    small_numbers.sort(key=fills.__getitem__, reverse=True)
    for start in range(len(small_numbers) - 2):
        if fills[small_numbers[start]] <= sum(map(fills.__getitem__, small_numbers[start + 1 :])):
            return small_numbers[start:]
    return small_numbers[-2:]


def _group_into_chunks(fills: np.ndarray) -> list[np.ndarray]:
    """Return the indices into `fills` of each new chunk's items.

    An item that fills a chunk starts a new one, so that its existing blocks stay identical when it grows.
    """
    if not len(fills):
        return []
    starts_chunk = (np.diff(np.floor(np.cumsum(fills) - fills)) > 0) | (fills[1:] >= 1)
    return np.split(np.arange(len(fills)), np.flatnonzero(starts_chunk) + 1)

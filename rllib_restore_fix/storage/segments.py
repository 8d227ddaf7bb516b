"""Incremental storage of append-only lists in a worker's state. Each save encodes only the new items."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar, cast

from rllib_restore_fix.serialization.bundle import Bundle, ByteRange, get_byte_view
from rllib_restore_fix.serialization.columns import Node, Segment, SegmentedList
from rllib_restore_fix.storage.blocks import split_immutable_column
from rllib_restore_fix.storage.chunks import ChunkWriter

# Above either threshold, encoding the items again at every save costs much more than a separate file.
SEGMENT_ITEMS, SEGMENT_BYTES = 32, 2 << 20

_Item = TypeVar("_Item")


class SegmentKey(NamedTuple):
    """Identifies the items of a segment."""

    first_item: Hashable
    """The index and the version of its first item."""
    length: int
    digest: Hashable


def split_into_segments(
    items: list[_Item],
    get_version: Callable[[_Item], Hashable],
    compute_digest: Callable[[list[_Item]], Hashable],
    item_bytes: int,
    stored_keys: Mapping[Hashable, SegmentKey],
) -> SegmentedList:
    """Split `items` into the segments that are already stored, and a new segment or an unsegmented tail.

    Args:
        items: The list to save.
        get_version: Returns a value that differs from those of the items in other lists.
        compute_digest: Returns a value that changes whenever one of the given items does.
        item_bytes: The estimated size of one item.
        stored_keys: The keys of the stored segments, by `first_item`.
    """

    def make_key(start: int, length: int) -> SegmentKey:
        return SegmentKey((start, get_version(items[start])), length, compute_digest(items[start : start + length]))

    segments, start = [], 0
    while start < len(items):
        key = stored_keys.get((start, get_version(items[start])))
        if key is None or key != make_key(start, key.length):
            break
        segments.append(Segment(key, key.length))
        start += key.length
    tail = items[start:]
    if len(tail) < SEGMENT_ITEMS and len(tail) * item_bytes < SEGMENT_BYTES:
        return SegmentedList(segments, tail)
    return SegmentedList([*segments, Segment(make_key(start, len(tail)), len(tail), tail)], [])


class _StoredSegment(NamedTuple):
    node: Node
    byte_ranges: Sequence[Future[ByteRange]]

    def get_file_names(self) -> list[str]:
        """Return the names of its blocks. One that a failed save did not write is "", which no checkpoint contains."""
        return ["" if future.cancelled() or future.exception() else future.result().file for future in self.byte_ranges]


class SegmentFiles:
    """The files in which the previous save stored one worker's segments."""

    def __init__(self) -> None:
        self._segments: dict[Hashable, _StoredSegment] = {}

    def reuse_segments(self, writer: ChunkWriter) -> dict[Hashable, SegmentKey]:
        """Reuse every stored segment that is still available, and return their keys by `first_item`.

        Call it before the worker omits those segments, because the previous checkpoint may be deleted at any time.
        """
        self._segments = {
            key: segment for key, segment in self._segments.items() if writer.reuse_files(segment.get_file_names())
        }
        return {key.first_item: key for key in cast("Iterable[SegmentKey]", self._segments)}

    def write_segments(self, bundle: Bundle, writer: ChunkWriter) -> dict[int, Sequence[Future[ByteRange]]]:
        """Write the new segments of `bundle`, fill in the nodes of the reused ones, and remove the unused ones.

        Returns:
            The byte ranges of each segment, by its index in `bundle.columns`.
        """
        reused_segments, self._segments = self._segments, {}
        for index, segment in bundle.segments.items():
            if segment.node:
                blocks = split_immutable_column(list(map(get_byte_view, bundle.columns[index])))
                stored = _StoredSegment(segment.node, writer.write_blocks(blocks))
            else:
                stored = reused_segments.pop(segment.key)
                segment.node[:] = stored.node
            self._segments[segment.key] = stored
        for unused in reused_segments.values():
            writer.staged.remove_reused_files(unused.get_file_names())
        return {index: self._segments[segment.key].byte_ranges for index, segment in bundle.segments.items()}

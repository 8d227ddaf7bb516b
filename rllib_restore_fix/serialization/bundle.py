"""The bundle file format: one zstd frame with a JSON header, followed by the arrays that are not in other files."""

import contextlib
import functools
import gc
import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash
import zstandard

from rllib_restore_fix.serialization.columns import Codec, Decoder, Encoder, Node, Segment

SUFFIX = ".zst"
COMPACT_LEVEL = 1
# Disables entropy coding, which gains little on weights and takes most of the time.
FAST_LEVEL = -1
_HEADER_LENGTH_BYTES = 8
_NODES_KEY, _RANGES_KEY = "nodes", "pieces"


class ByteRange(NamedTuple):
    """The location of a contiguous range of a bundle's array bytes. The field order is stored."""

    size: int
    file: str = ""
    """Relative to the checkpoint. Empty if the bytes are in the bundle's own frame."""
    offset: int = 0
    """In the file's content, after decompression."""


RangeRequest = tuple[ByteRange, memoryview]
RangeFetcher = Callable[[Sequence[RangeRequest]], None]
"""Fills each view with the bytes of its range."""


@dataclass
class Bundle:
    """Encoded named values. It refers to their arrays without copying, so write it before they change."""

    nodes: dict[str, Node]
    columns: list[list[np.ndarray]]
    """The arrays, grouped by their position in the nested structure."""
    lost: dict[str, str] = field(default_factory=dict)
    """For each name, the first reason why part of its value could not be pickled."""
    is_final: bool = False
    """Whether the values have stopped growing, so that a later save is unlikely to produce any of the same blocks."""
    segments: dict[int, Segment] = field(default_factory=dict)
    """By their index in `columns`."""

    @classmethod
    def encode(cls, values: Mapping[str, Any], codec: Codec, is_final: bool = False) -> "Bundle":
        """Encode each of `values` with `codec`."""
        bundle = cls({}, [], is_final=is_final)
        for name, value in values.items():
            encoder = Encoder(codec)
            bundle.nodes[name] = encoder.encode_column([value])
            bundle.segments |= {len(bundle.columns) + index: segment for index, segment in encoder.segments.items()}
            bundle.columns += encoder.columns
            if encoder.errors:
                bundle.lost[name] = encoder.errors[0]
        return bundle

    @property
    def nbytes(self) -> int:
        """The total uncompressed size of the arrays."""
        return sum(array.nbytes for column in self.columns for array in column)

    def compute_digest(self) -> str:
        """Return a digest of the encoded values. Bundles with the same digest decode to the same values."""
        hasher = xxhash.xxh3_128(json.dumps(self.nodes).encode())
        for column in self.columns:
            for array in column:
                hasher.update(array.ravel().data)
        return hasher.hexdigest()

    def to_bytes(self) -> bytes:
        """Return a self-contained frame, which `read_bundle` decodes."""
        views = [get_byte_view(array) for column in self.columns for array in column]
        return build_frame(self.nodes, views, FAST_LEVEL)


def get_byte_view(array: np.ndarray) -> memoryview:
    """Return the bytes of `array` in C order, copying only if it is not contiguous."""
    return array.ravel().view(np.uint8).data


def build_frame(nodes: dict[str, Node], content: Sequence[memoryview | ByteRange], level: int) -> bytes:
    """Return the zstd frame, compressed at `level`, of `nodes` and their inline or external array bytes."""
    byte_ranges: list[ByteRange] = []
    for item in content:
        byte_range = item if isinstance(item, ByteRange) else ByteRange(len(item))
        if byte_ranges and not byte_range.file and not byte_ranges[-1].file:
            byte_range = ByteRange(byte_range.size + byte_ranges.pop().size)
        byte_ranges.append(byte_range)
    header = json.dumps({_NODES_KEY: nodes, _RANGES_KEY: byte_ranges}, separators=(",", ":")).encode()
    arrays = (item for item in content if not isinstance(item, ByteRange))
    # One call, because a thread must reacquire the GIL after each.
    return zstandard.compress(b"".join([len(header).to_bytes(_HEADER_LENGTH_BYTES, "little"), header, *arrays]), level)


@dataclass(frozen=True)
class DetachedBundle:
    """An undecoded frame and a function that reads its external byte ranges. Pickling it includes those ranges."""

    frame: bytes
    fetch_ranges: RangeFetcher

    def __reduce__(self) -> tuple[Any, ...]:
        external_ranges = [byte_range for byte_range in read_byte_ranges(self.frame) if byte_range.file]
        buffers = {byte_range: np.empty(byte_range.size, np.uint8) for byte_range in external_ranges}
        self.fetch_ranges([(byte_range, buffer.data) for byte_range, buffer in buffers.items()])
        return DetachedBundle, (self.frame, functools.partial(_copy_ranges, buffers))


def _copy_ranges(buffers: dict[ByteRange, np.ndarray], requests: Sequence[RangeRequest]) -> None:
    for byte_range, view in requests:
        view[:] = buffers[byte_range].data


def read_byte_ranges(frame: bytes) -> list[ByteRange]:
    """Return the non-empty byte ranges that the header of `frame` lists."""
    with zstandard.ZstdDecompressor().stream_reader(frame) as reader:
        return _read_header(reader)[1]


def _read_header(reader: "zstandard.ZstdDecompressionReader") -> tuple[dict[str, Node], list[ByteRange]]:
    header = json.loads(reader.read(int.from_bytes(reader.read(_HEADER_LENGTH_BYTES), "little")))
    return header[_NODES_KEY], [ByteRange(*fields) for fields in header[_RANGES_KEY] if fields[0]]


def read_bundle(
    source: BinaryIO | bytes | DetachedBundle, codec: Codec, fetch_ranges: RangeFetcher | None = None
) -> tuple[dict[str, Any], dict[str, str]]:
    """Decode a bundle.

    Args:
        source: The frame.
        codec: Provides the type handlers and the unpickler.
        fetch_ranges: Reads the byte ranges that are in other files.

    Returns:
        The values by name, and for each name the first reason why part of it could not be unpickled.

    Raises:
        NewerFormatError: A node kind or type handler is unknown.
        ValueError: The data is truncated, or is in other files and `fetch_ranges` is None.
    """
    if isinstance(source, DetachedBundle):
        return read_bundle(source.frame, codec, source.fetch_ranges)
    values, lost = {}, {}
    with zstandard.ZstdDecompressor().stream_reader(source, closefd=False) as reader:
        nodes, byte_ranges = _read_header(reader)
        stream = _ArrayStream(reader, byte_ranges, fetch_ranges)
        for name, node in nodes.items():
            decoder = Decoder(codec, stream.read_into)
            (values[name],) = decoder.decode_column(node, 1)
            if decoder.errors:
                lost[name] = decoder.errors[0]
    return values, lost


class _ArrayStream:
    """Reads a bundle's array bytes in order, from the frame and from other files."""

    def __init__(
        self,
        frame_reader: "zstandard.ZstdDecompressionReader",
        byte_ranges: list[ByteRange],
        fetch_ranges: RangeFetcher | None,
    ) -> None:
        self._frame_reader, self._ranges, self._fetcher = frame_reader, deque(byte_ranges), fetch_ranges
        self._remaining_inline_bytes, self._buffer = 0, memoryview(b"")

    def read_into(self, array: np.ndarray) -> None:
        view, direct_requests = array.reshape(-1).view(np.uint8).data, []
        while view:
            if self._remaining_inline_bytes:
                count = self._frame_reader.readinto(view[: self._remaining_inline_bytes])
                self._remaining_inline_bytes -= count
            elif self._buffer:
                count = min(len(view), len(self._buffer))
                view[:count], self._buffer = self._buffer[:count], self._buffer[count:]
            elif self._ranges and self._ranges[0].file and self._ranges[0].size <= len(view):
                count = self._ranges[0].size
                direct_requests.append((self._ranges.popleft(), view[:count]))
            elif self._ranges:
                self._open_range(self._ranges.popleft())
                continue
            else:
                count = 0
            if not count:
                raise ValueError("the array data is truncated")
            view = view[count:]
        if direct_requests:
            self._fetch_ranges(direct_requests)

    def _open_range(self, byte_range: ByteRange) -> None:
        if byte_range.file:
            self._buffer = np.empty(byte_range.size, np.uint8).data
            self._fetch_ranges([(byte_range, self._buffer)])
        else:
            self._remaining_inline_bytes = byte_range.size

    def _fetch_ranges(self, requests: list[RangeRequest]) -> None:
        if self._fetcher is None:
            raise ValueError(f"part of the data is in {requests[0][0].file}, but fetch_ranges is None")
        self._fetcher(requests)


@contextlib.contextmanager
def pause_garbage_collection(long_lived: bool = False) -> Iterator[None]:
    """Disable the cyclic collector inside the block, where millions of new containers would trigger full collections.

    Args:
        long_lived: Move all objects to the oldest generation on exit. Promoting them one generation at a time would
            slow down the next training iteration.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if long_lived and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()

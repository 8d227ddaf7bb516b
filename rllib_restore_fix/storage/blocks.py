"""Splits a bundle's large columns into blocks. Each block is a file that later checkpoints can reuse."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby

import numpy as np
import xxhash
import zstandard

from rllib_restore_fix.serialization.bundle import COMPACT_LEVEL

# A block is compressed slice by slice, which bounds the memory of each thread.
SLICE_BYTES, SLICES_PER_BLOCK = 8 << 20, 4
MIN_BLOCK_COLUMN_BYTES = 2 << 20
# NumPy releases the GIL for each array that it copies, which is faster only for large arrays.
_LARGE_VIEW_BYTES = 256 << 10
_SAMPLE_COUNT, _SAMPLE_BYTES = 4, 16 << 10
# Above this ratio, compression takes longer than writing the bytes that it would save.
_MAX_COMPRESSION_RATIO = 0.8
# The window is as large as a slice, so that zstd finds what a large observation shares with the previous one.
_COMPRESSION_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(COMPACT_LEVEL, window_log=23)

_Slice = list[memoryview]


@dataclass
class Block:
    """The bytes of one block file, as views of the arrays that they come from."""

    slices: list[_Slice]
    is_content_addressed: bool = True
    """Whether a later save may produce the same block, so that its file must be named after its digest."""

    @property
    def size(self) -> int:
        """The uncompressed size in bytes."""
        return sum(map(len, chain.from_iterable(self.slices)))

    def compute_digest(self) -> str:
        """Return the XXH3-128 of the uncompressed bytes."""
        hasher = xxhash.xxh3_128()
        for view in chain.from_iterable(self.slices):
            hasher.update(view)
        return hasher.hexdigest()

    def is_compressible(self) -> bool:
        """Return whether evenly spaced samples of the block compress to `_MAX_COMPRESSION_RATIO` or less."""
        views = list(chain.from_iterable(self.slices))
        # Small views need more samples to reach the same total size.
        count = max(_SAMPLE_COUNT, min(len(views), _SAMPLE_COUNT * _SAMPLE_BYTES * len(views) // self.size))
        positions = (divmod(sample_index * len(views), count) for sample_index in range(count))
        sample = b"".join(
            views[index][len(views[index]) * remainder // count :][:_SAMPLE_BYTES] for index, remainder in positions
        )
        return len(zstandard.compress(sample, COMPACT_LEVEL)) <= _MAX_COMPRESSION_RATIO * len(sample)

    def iter_raw_slices(self) -> Iterator[memoryview]:
        """Yield each slice as one contiguous view, which is valid until the next is requested."""
        buffer = np.empty(SLICE_BYTES, np.uint8).data
        return (views[0] if len(views) == 1 else _join_views(views, buffer) for views in self.slices)

    def iter_compressed_slices(self) -> Iterator[bytes]:
        """Yield each slice as one zstd frame."""
        compressor = zstandard.ZstdCompressor(compression_params=_COMPRESSION_PARAMETERS)
        return map(compressor.compress, self.iter_raw_slices())


def split_column(column: list[memoryview], is_final: bool) -> Iterator[Block]:
    """Split `column` from its start, so that a column that has grown keeps its earlier blocks.

    Fewer blocks make later saves faster. But unless `is_final`, the tail is split into single slices, because it is
    written again when the column grows.
    """
    for is_large, views in groupby(filter(len, column), lambda view: len(view) >= MIN_BLOCK_COLUMN_BYTES):
        # A large array gets separate blocks, which are written and read without a copy.
        for slices in map(_split_view, views) if is_large else [_group_views(views)]:
            tail_start = len(slices) if is_final else (len(slices) - 1) // SLICES_PER_BLOCK * SLICES_PER_BLOCK
            for start in range(0, tail_start, SLICES_PER_BLOCK):
                # An earlier save may have stored this block while the array was still growing.
                precedes_tail = is_large and start + SLICES_PER_BLOCK < len(slices)
                yield Block(slices[start : start + SLICES_PER_BLOCK], not is_final or precedes_tail)
            yield from (Block([tail_slice]) for tail_slice in slices[tail_start:])


def split_immutable_column(column: list[memoryview]) -> Iterator[Block]:
    """Split `column` into the fewest blocks. They are not content-addressed."""
    slices = _group_views(chain.from_iterable(chain.from_iterable(map(_split_view, column))))
    return (Block(slices[start : start + SLICES_PER_BLOCK], False) for start in range(0, len(slices), SLICES_PER_BLOCK))


def _split_view(view: memoryview) -> list[_Slice]:
    return [[view[start : start + SLICE_BYTES]] for start in range(0, len(view), SLICE_BYTES)]


def _group_views(views: Iterable[memoryview]) -> list[_Slice]:
    slices: list[_Slice] = []
    size = SLICE_BYTES
    for view in views:
        if size + len(view) > SLICE_BYTES:
            slices.append([])
            size = 0
        slices[-1].append(view)
        size += len(view)
    return slices


def _join_views(views: _Slice, buffer: memoryview) -> memoryview:
    size, offset = sum(map(len, views)), 0
    if size > len(views) * _LARGE_VIEW_BYTES:
        np.concatenate(views, out=np.asarray(buffer[:size]))
    else:
        for view in views:
            buffer[offset : offset + len(view)] = view
            offset += len(view)
    return buffer[:size]

"""Private copies of arrays, from which a background save writes while training changes the originals."""

import mmap
import pickle
import secrets
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np

from rllib_restore_fix.serialization.bundle import get_byte_view
from rllib_restore_fix.storage.threads import CPU_POOL, TaskGroup

MIN_SHARED_BYTES = 256 << 10
"""A smaller array is copied, or pickled, at once."""
_SLICE_BYTES = 16 << 20
# Pickle writes a value of this size outside any frame, so its length can be changed afterwards.
_MARKER_BYTES = 64 << 10
_BYTEARRAY8, _LENGTH_BYTES, _INDEX_BYTES = b"\x96", 8, 4

BufferPool = dict[int, list[np.ndarray]]
"""Byte arrays by size."""


class ArrayCopies:
    """Copies each large array once, however many views of it are passed.

    Args:
        pool: The memory of the previous save's copies. Reusing it avoids page faults, which take longer than copying.
    """

    def __init__(self, pool: BufferPool) -> None:
        self._free_buffers, self._tasks = pool, TaskGroup(CPU_POOL)
        self.buffers: BufferPool = defaultdict(list)
        # The source is kept, so that its address is not reused.
        self._copies_by_address: dict[tuple[int, int], tuple[np.ndarray, np.ndarray]] = {}
        self._deferred: list[np.ndarray] = []
        self._marker_prefix = secrets.token_bytes(16)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # The state of a remote worker is copied on its way through Ray.

    def copy_array(self, array: np.ndarray) -> np.ndarray:
        """Return a copy of `array`. It may be read only after `finish_copying`."""
        if not _is_shareable(array):
            return array.copy()
        key = array.ctypes.data, array.nbytes
        if key not in self._copies_by_address:
            free_buffers, source = self._free_buffers.get(array.nbytes), array.reshape(-1).view(np.uint8)
            buffer = free_buffers.pop() if free_buffers else np.empty(array.nbytes, np.uint8)
            self.buffers[array.nbytes].append(buffer)
            self._copies_by_address[key] = source, buffer
            for start in range(0, array.nbytes, _SLICE_BYTES):
                part = slice(start, start + _SLICE_BYTES)
                self._tasks.submit_task(np.copyto, buffer[part], source[part])
        return self._copies_by_address[key][1].view(array.dtype).reshape(array.shape)

    def finish_copying(self) -> None:
        """Return once the copies are complete, after which the originals may change."""
        self._tasks.wait_for_tasks()
        self._copies_by_address.clear()
        self._free_buffers.clear()

    def defer_array(self, value: object) -> object:
        """Return `value`, or for a large array a placeholder that pickles quickly. `complete_pickles` fills it in."""
        if type(value) is not np.ndarray or not _is_shareable(value):
            return value
        self._deferred.append(self.copy_array(value))
        marker = self._marker_prefix + (len(self._deferred) - 1).to_bytes(_INDEX_BYTES, "little")
        return _ArrayPlaceholder(value, marker.ljust(_MARKER_BYTES, b"\0"))

    def complete_pickles(self, files: Iterable[Path]) -> None:
        """Replace the marker of each placeholder in `files` by the bytes of its array."""
        header = _BYTEARRAY8 + _MARKER_BYTES.to_bytes(_LENGTH_BYTES, "little")
        for file in files:
            if not self._deferred or file.stat().st_size < _MARKER_BYTES:
                continue
            with file.open("rb") as source, mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if content.find(header + self._marker_prefix) < 0:
                    continue
                first_piece, *pieces = content[:].split(header + self._marker_prefix)
            with file.open("wb") as stream:
                stream.write(first_piece)
                for piece in pieces:
                    array = self._deferred[int.from_bytes(piece[:_INDEX_BYTES], "little")]
                    stream.write(_BYTEARRAY8 + array.nbytes.to_bytes(_LENGTH_BYTES, "little"))
                    stream.write(get_byte_view(array))
                    stream.write(piece[_MARKER_BYTES - len(self._marker_prefix) :])


class _ArrayPlaceholder:
    """Pickles as `array` does, with `marker` in place of its bytes."""

    def __init__(self, array: np.ndarray, marker: bytes) -> None:
        self.array, self.marker = array, marker

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced: Any = self.array.__reduce_ex__(protocol)
        build, (content, *arguments), *_ = reduced
        # Before protocol 5, NumPy's form has no buffer, and the array is pickled in full.
        return (build, (bytearray(self.marker), *arguments)) if isinstance(content, pickle.PickleBuffer) else reduced


def _is_shareable(array: np.ndarray) -> bool:
    return array.nbytes >= MIN_SHARED_BYTES and array.flags.c_contiguous and array.dtype.kind in "biufc"

"""Finds arrays inside RLlib's pickle files, so that a sidecar can refer to their bytes instead of storing a copy."""

import mmap
import re
from collections.abc import Iterable

import xxhash

from rllib_restore_fix.serialization.bundle import ByteRange
from rllib_restore_fix.storage.manifest import FileEntry
from rllib_restore_fix.storage.rllib_paths import CONSTRUCTOR_FILE
from rllib_restore_fix.storage.staging import StagedCheckpoint

MIN_ARRAY_BYTES = 2048


class PickledArrays:
    """An index of the arrays in staged pickle files, built without unpickling.

    Pickle writes an array's bytes verbatim, after an opcode and their length.

    Args:
        staged: The checkpoint that contains the files.
        names: The relative paths of the files to scan.
        sizes: The sizes in bytes of the arrays to look for.
    """

    def __init__(self, staged: StagedCheckpoint, names: Iterable[str], sizes: Iterable[int]) -> None:
        self._staged = staged
        self._ranges_by_digest: dict[bytes, ByteRange] = {}
        self._indexed_sizes: set[int] = set()
        self._entries: dict[str, FileEntry] = {}
        sizes_by_header = {
            header: size for size in set(sizes) if size >= MIN_ARRAY_BYTES for header in _make_pickle_headers(size)
        }
        if not sizes_by_header:
            return
        pattern = re.compile(b"|".join(map(re.escape, sizes_by_header)))
        for name in names:
            has_state = name.endswith((".pkl", ".pt")) and not name.endswith(CONSTRUCTOR_FILE)
            if has_state and (staged.directory / name).stat().st_size >= MIN_ARRAY_BYTES:
                self._scan_file(name, pattern, sizes_by_header)

    def find_byte_range(self, content: memoryview) -> ByteRange | None:
        """Return the byte range that equals `content`, if any, and mark its file as referenced."""
        if len(content) not in self._indexed_sizes:
            return None
        byte_range = self._ranges_by_digest.get(xxhash.xxh3_128_digest(content))
        if byte_range:
            self._staged.referenced_files[byte_range.file] = self._entries[byte_range.file]
        return byte_range

    def _scan_file(self, name: str, pattern: re.Pattern[bytes], sizes_by_header: dict[bytes, int]) -> None:
        with (
            (self._staged.directory / name).open("rb") as stream,
            mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
            memoryview(mapped) as content,
        ):
            self._entries[name] = FileEntry.from_bytes(content)
            offset = 0
            while match := pattern.search(mapped, offset):
                start, size = match.end(), sizes_by_header[match[0]]
                # A false match only reduces deduplication: a range is used only if its digest equals an array's.
                self._ranges_by_digest.setdefault(
                    xxhash.xxh3_128_digest(content[start : start + size]), ByteRange(size, name, start)
                )
                self._indexed_sizes.add(size)
                offset = start + size
        self._staged.cache_file_entry(name, self._entries[name])


def _make_pickle_headers(size: int) -> list[bytes]:
    """Return the opcodes BYTEARRAY8, BINBYTES8 and BINBYTES, each followed by `size`."""
    headers = [b"\x96" + size.to_bytes(8, "little"), b"\x8e" + size.to_bytes(8, "little")]
    if size < 1 << 32:
        headers.append(b"B" + size.to_bytes(4, "little"))
    return headers

"""Writes and reads bundles on threads, with their large arrays in block files that later checkpoints can reuse."""

import contextlib
import os
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from rllib_restore_fix.errors import CorruptCheckpointError, describe_error
from rllib_restore_fix.serialization.bundle import (
    COMPACT_LEVEL,
    SUFFIX,
    Bundle,
    ByteRange,
    DetachedBundle,
    RangeRequest,
    build_frame,
    get_byte_view,
    read_bundle,
)
from rllib_restore_fix.serialization.columns import Codec, NewerFormatError, Node
from rllib_restore_fix.storage.blocks import MIN_BLOCK_COLUMN_BYTES, Block, split_column
from rllib_restore_fix.storage.manifest import CHUNKS
from rllib_restore_fix.storage.progress import ProgressCallback
from rllib_restore_fix.storage.staging import StagedCheckpoint
from rllib_restore_fix.storage.threads import CPU_POOL, Pool, TaskGroup, run_all

_RAW_SUFFIX = ".raw"
_MAX_PENDING_BUNDLES = 6
# On an object store, checking and copying a chunk takes three requests, and uploading a small one again takes one.
_MIN_COPIED_OBJECT_BYTES = 64 << 10
# Separate from the pool that reads blocks, because a decoding task waits for those reads.
_DECODING_POOL = Pool("decoding", 2)

_FrameItem = memoryview | ByteRange | Future[ByteRange]


@dataclass(eq=False)
class Chunk:
    """A bundle file that is written once and then reused by later checkpoints. The field order is stored."""

    name: str
    lost: dict[str, str] = field(default_factory=dict)
    blocks: list[str] = field(default_factory=list)


class ChunkWriter:
    """Writes bundles to a staged checkpoint in the background. Leaving the `with` block waits for all of them.

    Attributes:
        lost: The values that could not be pickled, in all chunks that were written or reused.
    """

    def __init__(self, staged: StagedCheckpoint, codec: Codec, report_progress: ProgressCallback) -> None:
        self.staged, self.codec = staged, codec
        self.lost: dict[str, str] = {}
        self._report_progress = report_progress
        self._tasks = TaskGroup(CPU_POOL)
        self._pending_bundles: deque[Future[None]] = deque()
        self._block_names_by_digest: dict[str, Future[str]] = {}
        self._lock = threading.Lock()
        (staged.directory / CHUNKS).mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> "ChunkWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self._tasks.__exit__(*exception)

    def reuse_chunk(self, chunk: Chunk) -> bool:
        """Reuse `chunk` and its blocks from the previous checkpoint. If this returns False, write it again."""
        is_reused = self.reuse_files([chunk.name, *chunk.blocks])
        if is_reused:
            self.lost = chunk.lost | self.lost
        return is_reused

    def reuse_files(self, names: list[str]) -> bool:
        """Reuse the files `names` from the previous checkpoint, and return whether all of them were available."""
        with self._lock:
            return all(map(self.staged.reusable_files.get_entry, names)) and all(map(self.staged.reuse_file, names))

    def write_chunk(self, values: Mapping[str, Any] | Bundle) -> Chunk:
        """Write `values`, which may be encoded already, under a new name."""
        bundle = values if isinstance(values, Bundle) else Bundle.encode(values, self.codec)
        chunk = self.write_bundle(_make_chunk_stem() + SUFFIX, bundle)
        target, is_overwrite = self.staged.target, self.staged.target == self.staged.reusable_files.directory
        if target.is_object_store and not is_overwrite and bundle.nbytes < _MIN_COPIED_OBJECT_BYTES:
            self.staged.single_use_files.add(chunk.name)
        self.lost = chunk.lost | self.lost
        return chunk

    def write_bundle(
        self,
        name: str,
        bundle: Bundle,
        level: int = COMPACT_LEVEL,
        find_stored_range: Callable[[memoryview], ByteRange | None] | None = None,
        stored_columns: Mapping[int, Sequence[Future[ByteRange]]] | None = None,
    ) -> Chunk:
        """Start writing `bundle`, and return its chunk, whose `blocks` are set once it is written.

        Args:
            name: The file's path relative to the checkpoint.
            bundle: The encoded values.
            level: The zstd compression level.
            find_stored_range: Returns where the checkpoint already contains an array's bytes, if it does.
            stored_columns: The byte ranges of the columns that are already stored, by column index.
        """
        while len(self._pending_bundles) >= _MAX_PENDING_BUNDLES:
            self._pending_bundles.popleft().result()
        content: list[_FrameItem] = []
        for index, column in enumerate(bundle.columns):
            if stored_columns and index in stored_columns:
                content += stored_columns[index]
                continue
            views = [get_byte_view(array) for array in column]
            stored_ranges = [find_stored_range(view) for view in views] if find_stored_range else []
            if any(stored_ranges):
                content += [byte_range or view for byte_range, view in zip(stored_ranges, views, strict=True)]
            elif sum(map(len, views)) >= MIN_BLOCK_COLUMN_BYTES:
                content += self.write_blocks(split_column(views, bundle.is_final))
            else:
                content += views
        chunk = Chunk(name, bundle.lost)
        # Its blocks precede it in the queue, so waiting for them cannot deadlock the pool.
        self._pending_bundles.append(self._tasks.submit_task(self._write_frame, chunk, bundle.nodes, content, level))
        return chunk

    def write_blocks(self, blocks: Iterable[Block]) -> list[Future[ByteRange]]:
        """Start writing or reusing each of `blocks`, and return their future byte ranges."""
        return [self._tasks.submit_task(self._write_block, block) for block in blocks]

    def _write_frame(self, chunk: Chunk, nodes: dict[str, Node], content: list[_FrameItem], level: int) -> None:
        chunk.blocks = [item.result().file for item in content if isinstance(item, Future)]
        resolved = [item.result() if isinstance(item, Future) else item for item in content]
        self.staged.write_immutable_file(chunk.name, [build_frame(nodes, resolved, level)])
        self._report_progress(sum(len(item) for item in resolved if not isinstance(item, ByteRange)))

    def _write_block(self, block: Block) -> ByteRange:
        name = self._reuse_or_store_block(block) if block.is_content_addressed else self._store_block(block)
        self._report_progress(size := block.size)
        return ByteRange(size, name)

    def _reuse_or_store_block(self, block: Block) -> str:
        digest = block.compute_digest()
        with self._lock:
            is_first = digest not in self._block_names_by_digest
            future_name = self._block_names_by_digest.setdefault(digest, Future())
            candidates = (f"{CHUNKS}/{digest}{suffix}" for suffix in (SUFFIX, _RAW_SUFFIX))
            reused_name = next(filter(self.staged.reuse_file, candidates), None)
        if is_first:
            try:
                future_name.set_result(reused_name or self._store_block(block, digest))
            except BaseException as error:
                future_name.set_exception(error)
        return future_name.result()

    def _store_block(self, block: Block, digest: str | None = None) -> str:
        stem = f"{CHUNKS}/{digest}" if digest else _make_chunk_stem()
        if block.is_compressible():
            return self.staged.write_immutable_file(stem + SUFFIX, block.iter_compressed_slices())
        return self.staged.write_immutable_file(stem + _RAW_SUFFIX, block.iter_raw_slices(), digest)


def _make_chunk_stem() -> str:
    return f"{CHUNKS}/{secrets.token_hex(8)}"


class ChunkReader:
    """Reads bundles from a local checkpoint directory whose files have been verified.

    Its methods raise `CorruptCheckpointError` for a file that cannot be decoded, and `NewerFormatError` for one that a
    newer release wrote.

    Attributes:
        lost: The values that could not be unpickled, in all chunks that `read_chunks` has read.
    """

    def __init__(self, directory: Path, codec: Codec, report_progress: ProgressCallback = lambda count: None) -> None:
        self.directory, self.codec = directory, codec
        self.lost: dict[str, str] = {}
        self._report_progress = report_progress

    def read_bundle(self, name: str) -> tuple[dict[str, Any], dict[str, str]]:
        """Decode the bundle in the file `name`. The result is that of `read_bundle`."""
        with self._translate_errors(name):
            return read_bundle(self._read_file(name), self.codec, self._fetch_ranges)

    def detach_bundle(self, name: str) -> DetachedBundle:
        """Return the bundle in the file `name` undecoded. It stays readable while the directory exists."""
        with self._translate_errors(name):
            return DetachedBundle(self._read_file(name), self._translate_errors(name)(self._fetch_ranges))

    def read_chunks(self, chunks: Iterable[Chunk]) -> list[dict[str, Any]]:
        """Return the values of each chunk, and set its `blocks`, so that the next save can reuse it."""

        def read_chunk(chunk: Chunk) -> dict[str, Any]:
            def fetch_ranges(requests: Sequence[RangeRequest]) -> None:
                chunk.blocks += [byte_range.file for byte_range, _ in requests]
                self._fetch_ranges(requests)

            with self._translate_errors(chunk.name):
                values, lost = read_bundle(self._read_file(chunk.name), self.codec, fetch_ranges)
            self.lost.update(lost)
            return values

        return run_all(_DECODING_POOL, read_chunk, chunks)

    @contextlib.contextmanager
    def _translate_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except NewerFormatError as error:
            raise NewerFormatError(f"{self.directory / name}: {error}") from None
        except (OSError, ValueError, LookupError, TypeError, zstandard.ZstdError) as error:
            raise CorruptCheckpointError(f"{self.directory / name} cannot be read: {describe_error(error)}.") from error

    def _resolve_path(self, name: str) -> Path:
        if os.path.isabs(name) or ".." in name.replace("\\", "/").split("/"):
            raise ValueError(f"{name!r} is outside the checkpoint")
        return self.directory / name

    def _read_file(self, name: str) -> bytes:
        return self._resolve_path(name).read_bytes()

    def _open_file(self, name: str) -> BinaryIO:
        return self._resolve_path(name).open("rb")

    def _fetch_ranges(self, requests: Sequence[RangeRequest]) -> None:
        if len(requests) > 1 and requests[0][0].size >= MIN_BLOCK_COLUMN_BYTES:
            run_all(CPU_POOL, self._fetch_range, requests)
        else:
            for request in requests:
                self._fetch_range(request)

    def _fetch_range(self, request: RangeRequest) -> None:
        byte_range, view = request
        with self._open_decompressed(byte_range.file) as source:
            source.seek(byte_range.offset)
            while view and (count := source.readinto(view)):
                view = view[count:]
        if view:
            raise ValueError(f"{byte_range.file} is truncated")
        self._report_progress(byte_range.size)

    def _open_decompressed(self, name: str) -> Any:
        if not name.endswith(SUFFIX):
            return self._open_file(name)
        # From bytes, because zstd holds the GIL while it reads from a file.
        return zstandard.ZstdDecompressor().stream_reader(self._read_file(name), read_across_frames=True)

"""An append-only log in the journal, for state that grows with each result. It needs no file append, as S3 has none."""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from typing import Any

from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.tune.journal import Journal, LogPosition

SEGMENT_BYTES = 32 << 10
"""The size at which the newest records move from the experiment's entry to a segment file."""


class RecordLog:
    """One session's log. A record is durable once the experiment's entry has a later result of `flush_records`."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        # A new id, because the stored entry refers to the previous session's segments until it is replaced.
        self.log_id = uuid.uuid4().hex[:8]
        self._segment_count = 0
        self._tail: list[bytes] = []

    def append_records(self, records: Iterable[object]) -> None:
        """Append `records`, which are pickled now."""
        self._tail += map(pickling.dumps, records)

    def flush_records(self) -> LogPosition:
        """Write a segment if the newest records fill one, and return the log's position."""
        if sum(map(len, self._tail)) >= SEGMENT_BYTES:
            self._journal.write_segment(self.log_id, self._segment_count, self._tail)
            self._segment_count, self._tail = self._segment_count + 1, []
        return self.log_id, self._segment_count, list(self._tail)


def read_records(journal: Journal, position: LogPosition | None) -> list[Any]:
    """Return the records up to `position`. Raises `CorruptCheckpointError` if a segment is missing or corrupt."""
    if position is None:
        return []
    log_id, segment_count, tail = position
    segments = [journal.read_segment(log_id, index) for index in range(segment_count)]
    return [pickling.loads(record) for segment in [*segments, tail] for record in segment]

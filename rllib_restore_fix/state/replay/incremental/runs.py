"""Run-length encoded map from a buffer's items to chunks, so that bookkeeping cost is independent of item count."""

import numpy as np

UNSAVED = -1
RUN_DTYPE = np.dtype(
    [("start", np.int64), ("count", np.int64), ("chunk", np.int64), ("offset", np.int64), ("fill", float)]
)
"""A run is `count` consecutive items from buffer index `start`, stored from index `offset` of chunk number `chunk`.

`fill` is the fraction of a full chunk that one of its items occupies.
"""


class Runs:
    """The chunk number and offset of every item of a buffer, as rows of `RUN_DTYPE` sorted by `start`."""

    def __init__(self) -> None:
        self.rows = np.empty(0, RUN_DTYPE)

    @property
    def item_count(self) -> int:
        """The number of items, saved or not."""
        return int(self.rows["count"].sum())

    def evict_items(self, count: int) -> None:
        """Remove the first `count` items and shift the indices of the others."""
        self._split_runs([count])
        self.rows = self.rows[self.rows["start"] >= count]
        self.rows["start"] -= count

    def set_item_count(self, count: int) -> None:
        """Truncate to `count` items, or append unsaved items up to `count`."""
        self._split_runs([count])
        self.rows = self.rows[self.rows["start"] < count]
        previous_count = self.item_count
        if count > previous_count:
            new_run = np.array((previous_count, count - previous_count, UNSAVED, 0, 0), RUN_DTYPE)
            self.rows = np.append(self.rows, new_run)

    def mark_changed(self, indices: slice | np.ndarray) -> None:
        """Mark the items at `indices` as unsaved."""
        if isinstance(indices, np.ndarray):
            self._split_runs([*indices, *(indices + 1)])
            self.rows["chunk"][np.isin(self.rows["start"], indices)] = UNSAVED
        elif changed := range(self.item_count)[indices]:
            self._split_runs([changed.start, changed.stop])
            self.rows["chunk"][(self.rows["start"] >= changed.start) & (self.rows["start"] < changed.stop)] = UNSAVED

    def compute_chunk_fills(self) -> dict[int, float]:
        """Return, by chunk number, the fraction of a full chunk that is still referenced."""
        saved_runs = self.rows[self.rows["chunk"] != UNSAVED]
        fills = np.bincount(saved_runs["chunk"], saved_runs["fill"] * saved_runs["count"])
        return {number: fills[number] for number in np.unique(saved_runs["chunk"]).tolist()}

    def invalidate_chunks(self, chunk_numbers: list[int]) -> None:
        """Mark all items of the chunks `chunk_numbers` as unsaved."""
        self.rows["chunk"][np.isin(self.rows["chunk"], chunk_numbers)] = UNSAVED

    def get_unsaved_indices(self) -> np.ndarray:
        """Return the buffer indices of the unsaved items, in ascending order."""
        runs = self.rows[self.rows["chunk"] == UNSAVED]
        preceding_counts = np.cumsum(runs["count"]) - runs["count"]
        return np.repeat(runs["start"] - preceding_counts, runs["count"]) + np.arange(runs["count"].sum())

    def replace_unsaved_runs(self, new_rows: list[np.ndarray]) -> None:
        """Replace all unsaved runs by `new_rows`, which must cover the same items."""
        rows = np.concatenate([self.rows[self.rows["chunk"] != UNSAVED], *new_rows])
        self.rows = rows[rows["start"].argsort()]

    def _split_runs(self, indices: list[int]) -> None:
        """Split runs so that one starts at each of `indices` that is less than `item_count`."""
        item_count = self.item_count
        starts = np.union1d(self.rows["start"], np.array([index for index in indices if index < item_count], np.int64))
        rows = self.rows[np.searchsorted(self.rows["start"], starts, "right") - 1]
        rows["offset"] += starts - rows["start"]
        rows["start"], rows["count"] = starts, np.diff(starts, append=item_count)
        self.rows = rows


def make_chunk_runs(chunk_number: int, indices: np.ndarray, fills: np.ndarray) -> np.ndarray:
    """Return the runs of a chunk that contains the items at the ascending `indices`, whose sizes are `fills`."""
    offsets = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
    rows = np.empty(len(offsets), RUN_DTYPE)
    rows["start"], rows["count"] = indices[offsets], np.diff(offsets, append=len(indices))
    rows["chunk"], rows["offset"] = chunk_number, offsets
    rows["fill"] = np.add.reduceat(fills, offsets) / rows["count"]
    return rows

"""Shows that a pandas DataFrame is unchanged without reading its data.

With copy-on-write, pandas copies a column before writing to it whenever another frame shares its memory. So a frame
that still shares all memory with a shallow copy has not been written to.
"""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class FrameSnapshot:
    """A shallow copy of a DataFrame."""

    shallow_copy: Any

    def is_current(self, frame: Any) -> bool:
        """Return whether `frame` is known to equal the snapshot. False means that its data must be compared."""
        copy = self.shallow_copy
        if not (frame.columns.identical(copy.columns) and frame.index.is_(copy.index) and frame.attrs == copy.attrs):
            return False
        if frame.index.names != copy.index.names:
            return False
        pairs = zip(frame.items(), copy.items(), strict=True)
        return all(_share_values(current, copied) for (_, current), (_, copied) in pairs)


def snapshot_frame(value: Any) -> FrameSnapshot | None:
    """Return a snapshot of `value` if it is a DataFrame and pandas uses copy-on-write, else None."""
    pandas = sys.modules.get("pandas")
    if pandas is None or type(value) is not pandas.DataFrame:
        return None
    has_copy_on_write = int(pandas.__version__.partition(".")[0]) >= 3
    return FrameSnapshot(value.copy(deep=False)) if has_copy_on_write else None


def _share_values(current: Any, copied: Any) -> bool:
    if not isinstance(current.dtype, np.dtype):
        return bool(current.dtype == copied.dtype and current.equals(copied))
    # The objects in a column can be modified without pandas knowing.
    return (
        not current.dtype.hasobject and current.to_numpy().__array_interface__ == copied.to_numpy().__array_interface__
    )

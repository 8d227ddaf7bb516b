"""Reads and rebuilds the hash table of a set, which decides the order of iteration and of `pop`.

That order depends on the history of insertions and removals, so `random.choice(list(free_cells))` would pick another
cell from an equal set. The table is read through ctypes, but is rebuilt with ordinary set operations only.
"""

import contextlib
import ctypes
import sys
from collections.abc import Sequence

import numpy as np
import xxhash

SetLayout = tuple[int, bytes, bytes]
"""The slot at which `pop` continues, the state of each slot, and a digest of the members' hashes."""

_UNUSED, _ACTIVE, _REMOVED = range(3)
_INITIAL_SLOT_COUNT = 8
# The integer `_PLACEHOLDER_OFFSET + slot` hashes to `slot` in a table of any size.
_PLACEHOLDER_OFFSET = 1 << 60


class _SetHeader(ctypes.Structure):
    """The fields of CPython's `PySetObject`."""

    _fields_ = tuple((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger"))


class _FailingKey:
    def __init__(self, key: int) -> None:
        self.key = key

    def __hash__(self) -> int:
        return self.key

    def __eq__(self, other: object) -> bool:
        raise LookupError


def read_set_layout(value: set[object]) -> SetLayout | None:
    """Return the layout of `value`, or None if this interpreter's sets have another structure."""
    if sys.implementation.name != "cpython" or sys.maxsize < _PLACEHOLDER_OFFSET:
        return None
    header = _SetHeader.from_address(id(value) + object.__basicsize__)
    if header.used != set.__len__(value) or header.mask & (header.mask + 1) or header.fill > header.mask:
        return None
    table = np.frombuffer(ctypes.string_at(header.table, (header.mask + 1) * 16), np.int64)
    is_used, hashes = table[::2] != 0, table[1::2]
    states = is_used.astype(np.uint8) + (is_used & (hashes == -1))
    return header.finger, states.tobytes(), xxhash.xxh3_64_digest(hashes[states == _ACTIVE].tobytes())


def fill_set(target: set[object], members: Sequence[object], layout: SetLayout | None) -> None:
    """Replace the content of `target`. `layout` applies unless the members' hashes differ in this process."""
    set.clear(target)
    set.update(target, members)
    if layout is None or read_set_layout(target) in (layout, None):
        return
    finger, states, digest = layout
    if digest != xxhash.xxh3_64_digest(np.fromiter(map(hash, members), np.int64, len(members)).tobytes()):
        return
    slots = np.frombuffer(states, np.uint8)
    used, active, removed = (
        (np.flatnonzero(mask) + _PLACEHOLDER_OFFSET).tolist()
        for mask in (slots != _UNUSED, slots == _ACTIVE, slots == _REMOVED)
    )
    if finger or any(read_set_layout(target)[:1]):  # type: ignore[index]
        _reset_table(target, len(slots), _PLACEHOLDER_OFFSET + (finger - 1) % len(slots))
        set.pop(target)
    set.clear(target)
    if used:
        _reset_table(target, len(slots), used[0])
    set.update(target, used)
    # An insertion reuses the removed entry on its probe sequence, and there is only one at a time.
    for placeholder, member in zip(active, members, strict=True):
        set.remove(target, placeholder)
        set.add(target, member)
    for placeholder in removed:
        set.remove(target, placeholder)


def _reset_table(target: set[object], slot_count: int, placeholder: int) -> None:
    """Give `target` a table of `slot_count` slots that contains only `placeholder`."""
    set.clear(target)
    set.add(target, placeholder)
    if slot_count > _INITIAL_SLOT_COUNT:
        # `update` resizes the table for a dict before it inserts the first key.
        keys = dict.fromkeys([_FailingKey(placeholder), *range(slot_count // 4)])
        with contextlib.suppress(LookupError):
            set.update(target, keys)

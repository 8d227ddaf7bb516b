"""Pickle support for types whose own is missing or loses state."""

import ast
import copy
import gc
import io
import itertools
import logging
import operator
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Container
from typing import Any, NamedTuple, cast

import numpy as np
import ray
import torch
import xxhash

from rllib_restore_fix.state.codec.pickling import PortablePickler
from rllib_restore_fix.state.user.fields import get_components
from rllib_restore_fix.state.user.kinds import DICT_VIEW_METHODS, Kind, get_kind

Reduced = tuple[Any, ...]
_PLAIN_FILE_TYPES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_LOCK_FACTORIES = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


def reduce_iterator(iterator: object) -> Reduced | None:
    """Return the `__reduce__` value of an iterator, or None if its position cannot be read."""
    try:
        if isinstance(iterator, types.GeneratorType):
            return iter, ((),)  # Only an exhausted one is classified as an iterator.
        # Python 3.14 has removed pickle support from itertools.
        if type(iterator) is itertools.cycle:
            return itertools.cycle, (_get_next_cycle(iterator),)
        if type(iterator) is itertools.count:
            return itertools.count, ast.literal_eval(repr(iterator).removeprefix("count")[:-1] + ",)")
        return cast(Reduced, iterator.__reduce__())
    except Exception:
        return None


def _get_next_cycle(cycle: "itertools.cycle[object]") -> tuple[object, ...]:
    referents = [referent for referent in gc.get_referents(cycle) if referent is not itertools.cycle]
    seen_items = next(referent for referent in referents if type(referent) is list)
    source = next((referent for referent in referents if referent is not seen_items), None)
    if source is None:
        # One full turn leaves it where it was.
        return tuple(itertools.islice(cycle, len(seen_items)))
    return (*copy.copy(source), *seen_items)


def reduce_special(value: object) -> Reduced | None:
    """Return a `__reduce__` value for a type that plain pickle rejects or stores incompletely, else None."""
    if type(value) in _LOCK_FACTORIES:
        return _LOCK_FACTORIES[type(value)], ()
    if value is sys.stdout or value is sys.stderr:
        return getattr, (sys, "stdout" if value is sys.stdout else "stderr")
    if type(value) in (weakref.ref, *weakref.ProxyTypes):
        (referent,) = get_components(value)
        return weakref.ref if type(value) is weakref.ref else weakref.proxy, (set() if referent is None else referent,)
    if type(value) is weakref.WeakMethod and (method := value()):
        return weakref.WeakMethod, (method,)
    if type(value) in DICT_VIEW_METHODS:
        return operator.methodcaller(DICT_VIEW_METHODS[type(value)]), get_components(value)
    if isinstance(value, ray.ObjectRef):
        return ray.put, (ray.get(value),)
    if type(value) is np.random.Generator:
        return np.random.Generator, (value.bit_generator,)
    if isinstance(value, np.random.BitGenerator):
        # Before NumPy 2, pickle drops the seed sequence, from which `spawn` derives child generators.
        return type(value), (value._seed_seq,), value.state  # type: ignore[attr-defined]
    return None


def reduce_closure(reduced: Reduced, enclosing_function: object) -> Reduced:
    """Change cloudpickle's `__reduce__` value of a function, so that it shares its module's globals and has no copy."""
    make_function, (code, _, *arguments), (attributes, slots), *rest = reduced
    return (
        make_function,
        (code, _Globals(enclosing_function), *arguments),
        (attributes, slots | {"__globals__": {}}),
        *rest,
    )


class _Globals:
    def __init__(self, function: object) -> None:
        self.function = function

    def __reduce__(self) -> Reduced:
        return getattr, (self.function, "__globals__")


def is_named_file(value: object) -> bool:
    """Return whether `value` is an open file that a restore can open again by its path."""
    if type(value) not in _PLAIN_FILE_TYPES or cast(io.IOBase, value).closed:
        return False
    # A compressed file has a name too, but appending plain data would corrupt it.
    stream = getattr(value, "buffer", value)
    raw = getattr(stream, "raw", stream)
    name = raw.name if type(raw) is io.FileIO else None
    return isinstance(name, str | os.PathLike) and str(name)[0] != "<" and hasattr(value, "mode")


def can_recreate(value: object) -> bool:
    """Return whether a restore can create a resource or stateful object that construction does not build."""
    if isinstance(value, io.IOBase):
        return is_named_file(value) or value is sys.stdout or value is sys.stderr
    return type(value) in _LOCK_FACTORIES or isinstance(value, logging.Logger) or get_kind(value) is Kind.STATEFUL


def can_pickle(value: object, known_ids: Container[int]) -> bool:
    """Return whether `value` can be pickled, apart from other objects in `known_ids`, which are saved separately."""

    class Pickler(PortablePickler):
        def persistent_id(self, obj: object) -> int | None:
            return 0 if id(obj) in known_ids and obj is not value else None

    try:
        Pickler(io.BytesIO(), 5, lambda buffer: None).dump(value)
    except Exception:
        return False
    return True


class PickleDigest(NamedTuple):
    """The digests of an object's pickle."""

    complete: bytes
    arrays: bytes
    """Of its array data alone. The rest depends on which strings are shared, and so differs between processes."""
    size: int


def compute_pickle_digest(value: object) -> PickleDigest | None:
    """Return the digests of the pickle of `value`, or None if it cannot be pickled."""
    stream, array_digest, size = io.BytesIO(), xxhash.xxh3_128(), 0

    def hash_buffer(buffer: pickle.PickleBuffer) -> None:
        nonlocal size
        array_digest.update(buffer.raw())
        size += buffer.raw().nbytes

    try:
        _DigestPickler(stream, 5, hash_buffer).dump(value)
    except Exception:
        return None
    arrays = array_digest.digest()
    return PickleDigest(xxhash.xxh3_128_digest(stream.getvalue() + arrays), arrays, size + stream.tell())


class _DigestPickler(PortablePickler):
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, torch.Tensor):  # Its own pickle contains a memory address.
            return np.asarray, (obj.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy(),)
        return super().reducer_override(obj)

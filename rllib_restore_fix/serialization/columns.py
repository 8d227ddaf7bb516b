"""Encodes nested Python data as JSON plus raw array bytes, and decodes it with every type preserved.

The unit of encoding is a column: the values at the same position in their nested structures. A million index tuples
thus become three arrays, and a million empty dicts need no bytes. A node is `[kind, *details]`, and its arrays are
stored in the order in which the nodes are visited. Every node kind is part of the stored format.
"""

import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, islice, repeat, starmap
from operator import attrgetter, concat, itemgetter
from typing import Any

import numpy as np
import xxhash

from rllib_restore_fix.errors import RestoreError, describe_error

Node = list[Any]
MAX_DEPTH = 64
_MAX_INLINE_LENGTH = 16
_MAX_STRUCT_KEYS = 64
_SMALL_ARRAY_BYTES = 2048
_SEQUENCE_CLASSES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_SEQUENCE_KINDS = {cls: kind for kind, cls in _SEQUENCE_CLASSES.items()}
_SHAPE, _DTYPE, _NBYTES = attrgetter("shape"), attrgetter("dtype"), attrgetter("nbytes")
_NUMBER_DTYPES = {bool: "|b1", int: "<i8", float: "<f8"}
_JSON_CLASSES = {bool, int, str, type(None)}
_PLAIN_DTYPE_KINDS = "biufc"
_NUMPY_SCALARS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}


class NewerFormatError(RestoreError):
    """The data is not corrupt, but a newer release wrote it in a format that this release cannot read."""


@dataclass(frozen=True)
class TypeHandler:
    """Converts instances of `cls` to and from plain data. `name` is stored, and so must never change."""

    name: str
    cls: type
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]
    identity: Callable[[Any], Hashable] | None = None
    """Instances with the same identity are stored once and are decoded as one object."""


@dataclass(frozen=True)
class PickledValue:
    """Makes the encoder pickle `value` as one unit, which preserves shared references inside it."""

    label: str
    value: Any


@dataclass(frozen=True)
class UnavailableValue:
    """A placeholder for a value that could not be pickled or unpickled."""

    reason: str


@dataclass(frozen=True)
class ConstantArray:
    """Is decoded as an array of `shape` that is filled with `value`."""

    shape: tuple[int, ...]
    value: np.ndarray


@dataclass
class Segment:
    """Consecutive items of a list, encoded separately so that a later save can reuse their node and their bytes."""

    key: Hashable
    count: int
    items: Sequence[Any] = ()
    """Empty once they are encoded, or if the previous save stored them."""
    node: Node = field(default_factory=list)


@dataclass(frozen=True)
class SegmentedList:
    """Is decoded as one list: the items of `segments`, followed by `tail`."""

    segments: list[Segment]
    tail: Sequence[Any]


class SchemaError(Exception):
    """Raised by a handler's `unpack` if the data does not fit its class. The objects decode as `UnavailableValue`."""


class Codec:
    """The type handlers and pickling functions that encoders and decoders use.

    Args:
        handlers: The handlers of the classes that are stored as plain data.
        dumps: Pickles any other value.
        loads: Unpickles a value.
        unpack_unknown: Decodes the data of a stored handler name that is not among `handlers`.
    """

    def __init__(
        self,
        handlers: Iterable[TypeHandler],
        dumps: Callable[[Any], bytes],
        loads: Callable[[bytes], Any],
        unpack_unknown: Callable[[Any], Any] | None = None,
    ) -> None:
        self.by_name = {handler.name: handler for handler in handlers}
        self.by_class = {handler.cls: handler for handler in self.by_name.values()}
        self.dumps, self.loads, self.unpack_unknown = dumps, loads, unpack_unknown

    def get_unpacker(self, name: str) -> Callable[[Any], Any]:
        """Return the function that decodes data stored under the handler `name`, or raise `NewerFormatError`."""
        if name in self.by_name:
            return self.by_name[name].unpack
        if self.unpack_unknown is None:
            raise _make_newer_format_error(f"type handler {name!r}")
        return self.unpack_unknown


class Encoder:
    """Encodes columns as nodes, and collects their arrays in `columns` and pickling failures in `errors`."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self._stored_steps: dict[Hashable, dict[bytes, int]] = defaultdict(dict)
        self.columns: list[list[np.ndarray]] = []
        self.segments: dict[int, Segment] = {}
        """By the index in `columns` of the segment's arrays. Segments with an unpicklable value are omitted."""
        self.errors: list[str] = []
        self._open_containers: set[int] = set()
        self._depth = 0

    def encode_column(self, values: Sequence[Any]) -> Node:
        """Return the node of `values`, and append their arrays to `columns`."""
        # Most columns of settings and metrics are a single number or string.
        if not values or (len(values) == 1 and _is_json_scalar(values[0])):
            return ["json", list(values)]
        classes = set(map(type, values))
        if len(classes) > 1:
            return self._encode_groups(values, list(map(type, values)), self.encode_column)
        (cls,) = classes
        if cls is type(None):
            return ["none"]
        if cls is str:
            return self._encode_distinct(values, values, lambda distinct: ["json", distinct])
        if cls in _NUMBER_DTYPES:
            return self._encode_numbers(values, cls)
        if cls is bytes:
            self.columns.append([np.frombuffer(b"".join(values), np.uint8)])
            return ["bytes", list(map(len, values))]
        if cls in _NUMPY_SCALARS:
            self.columns.append([np.array(values, cls)])
            return ["scalar", self.columns[-1][0].dtype.str]
        if cls is np.ndarray:
            if _are_all_equal(map(_SHAPE, values)) and _are_all_equal(map(_DTYPE, values)):
                return (
                    self._encode_single_steps(values) if _are_large_steps(values) else self._encode_arrays(values, True)
                )
            return self._encode_groups(
                values, [(array.dtype, array.ndim, array.shape[1:]) for array in values], self._encode_arrays
            )
        if cls is UnavailableValue:
            return ["lost", [value.reason for value in values]]
        if cls is ConstantArray:
            return [
                "filled",
                [list(array.shape) for array in values],
                self.encode_column([array.value for array in values]),
            ]
        if cls is SegmentedList:
            segments = [list(map(self._encode_segment, value.segments)) for value in values]
            return ["spliced", segments, self.encode_column([value.tail for value in values])]
        if cls in self.codec.by_class:
            return self._encode_with_handler(values, self.codec.by_class[cls])
        if cls is dict or cls in _SEQUENCE_KINDS:
            return self._encode_containers(values, cls)
        return self._encode_pickles(values)

    def _encode_groups(self, values: Sequence[Any], group_keys: list[Any], encode: Callable[[list[Any]], Node]) -> Node:
        codes, distinct_count = _assign_codes(group_keys)
        if distinct_count == 1:
            return encode(list(values))
        self.columns.append([codes])
        groups = [encode(list(compress(values, (codes == code).tolist()))) for code in range(distinct_count)]
        return ["mixed", codes.dtype.str, groups]

    def _encode_distinct(self, values: Sequence[Any], keys: Sequence[Any], encode: Callable[[list[Any]], Node]) -> Node:
        if len(set(keys)) == len(values):
            return encode(list(values))
        codes, distinct_count = _assign_codes(keys)
        self.columns.append([codes])
        return [
            "repeated",
            codes.dtype.str,
            distinct_count,
            encode(list(dict(zip(keys, values, strict=True)).values())),
        ]

    def _encode_numbers(self, values: Sequence[Any], cls: type) -> Node:
        if len(values) <= _MAX_INLINE_LENGTH and all(map(_is_json_scalar, values)):
            return ["json", list(values)]
        try:
            array = np.fromiter(values, _NUMBER_DTYPES[cls], len(values))
        except OverflowError:
            return ["json", list(values)]
        if cls is int:
            # Indices mostly increase or repeat, so their differences compress much better than their values.
            self.columns.append([np.diff(array, prepend=0)])
            return ["steps"]
        self.columns.append([array])
        return ["number", array.dtype.str]

    def _encode_arrays(self, arrays: Sequence[np.ndarray], are_uniform: bool = False) -> Node:
        first = arrays[0]
        if first.dtype.kind == "O" and first.ndim == 1:
            if are_uniform and len(first) == 1 and len(arrays) > 1:
                return ["single_objects", self.encode_column([np.concatenate(arrays).tolist()])]
            return ["objects", self.encode_column([array.tolist() for array in arrays])]
        if first.dtype.kind not in _PLAIN_DTYPE_KINDS:
            return self._encode_pickles(arrays)
        if are_uniform:
            lengths, size = ["all", len(first)] if first.ndim else None, first.nbytes * len(arrays)
        else:
            lengths = self.encode_column(list(map(len, arrays))) if first.ndim else None
            size = sum(map(_NBYTES, arrays))
        # Many small arrays are concatenated, so that they need one write.
        is_small = first.ndim and len(arrays) > 1 and size < _SMALL_ARRAY_BYTES * len(arrays)
        self.columns.append([np.concatenate(arrays, dtype=first.dtype)] if is_small else list(arrays))
        return ["array", first.dtype.str, list(first.shape[1:]), lengths]

    def _encode_single_steps(self, arrays: Sequence[np.ndarray]) -> Node:
        """Store each distinct array once, because one step's `new_obs` is the next step's `obs`."""
        dtype, shape = arrays[0].dtype.str, arrays[0].shape
        stored = self._stored_steps[dtype, shape]
        digests = list(map(xxhash.xxh3_128_digest, map(np.ascontiguousarray, arrays)))
        new_arrays = {digest: array for digest, array in zip(digests, arrays, strict=True) if digest not in stored}
        stored |= {digest: index for index, digest in enumerate(new_arrays, len(stored))}
        indices = self.encode_column(list(map(stored.__getitem__, digests)))
        self.columns.append(list(new_arrays.values()))
        return ["once", dtype, list(shape), indices, len(new_arrays)]

    def _encode_segment(self, segment: Segment) -> Node:
        encoder = Encoder(self.codec)
        if segment.items:
            segment.node[:], segment.items = encoder.encode_column(segment.items), ()
        if not encoder.errors:
            self.segments[len(self.columns)] = segment
        self.columns.append(list(chain.from_iterable(encoder.columns)))
        self.errors += encoder.errors
        return [segment.count, segment.node]

    def _encode_with_handler(self, values: Sequence[Any], handler: TypeHandler) -> Node:
        def encode_instances(instances: Sequence[Any]) -> Node:
            return ["record", handler.name, self.encode_column([handler.pack(instance) for instance in instances])]

        if handler.identity is None:
            return encode_instances(values)
        identities = {key: handler.identity(value) for key, value in {id(v): v for v in values}.items()}
        return self._encode_distinct(values, [identities[id(value)] for value in values], encode_instances)

    def _encode_containers(self, values: Sequence[Any], cls: type) -> Node:
        if cls is dict and not any(values):
            return ["struct", [], []]
        if self._depth >= MAX_DEPTH:
            return self._encode_pickles(values)
        ids = set() if cls is tuple else set(map(id, values))
        revisited_ids = ids & self._open_containers
        if revisited_ids and any(id(value) in revisited_ids and _contains_itself(value) for value in values):
            return self._encode_pickles(values)
        ids -= revisited_ids
        self._open_containers |= ids
        self._depth += 1
        node = self._encode_dicts(values) if cls is dict else self._encode_sequences(values, cls)
        self._open_containers -= ids
        self._depth -= 1
        return node

    def _encode_dicts(self, dicts: Sequence[dict[Any, Any]]) -> Node:
        first = dicts[0]
        if len(first) <= _MAX_STRUCT_KEYS and set(map(type, first)) == {str} and _are_all_equal(map(tuple, dicts)):
            return ["struct", list(first), [self.encode_column(list(map(itemgetter(key), dicts))) for key in first]]
        keys, values = chain.from_iterable(dicts), chain.from_iterable(map(dict.values, dicts))
        return ["dict", *(self.encode_column(list(column)) for column in (map(len, dicts), keys, values))]

    def _encode_sequences(self, values: Sequence[Any], cls: type) -> Node:
        lengths = list(map(len, values))
        if cls is tuple and 0 < lengths[0] <= _MAX_INLINE_LENGTH and len(set(lengths)) == 1:
            return ["rows", [self.encode_column(list(map(itemgetter(i), values))) for i in range(lengths[0])]]
        maxlen_nodes = [self.encode_column([value.maxlen for value in values])] if cls is deque else []
        return [
            _SEQUENCE_KINDS[cls],
            *maxlen_nodes,
            self.encode_column(lengths),
            self.encode_column(list(chain.from_iterable(values))),
        ]

    def _encode_pickles(self, values: Sequence[Any]) -> Node:
        by_id = {key: self._pickle_value(value) for key, value in {id(v): v for v in values}.items()}
        pickles = [by_id[id(value)] for value in values]
        # The pairs of label and bytes do not count towards the depth.
        depth, self._depth = self._depth, 0
        node = ["pickle", self._encode_distinct(pickles, pickles, self.encode_column)]
        self._depth = depth
        return node

    def _pickle_value(self, value: object) -> tuple[str, bytes] | UnavailableValue:
        if not isinstance(value, PickledValue):
            value = PickledValue(f"a value of type {type(value).__qualname__}", value)
        try:
            return value.label, self.codec.dumps(value.value)
        except Exception as error:
            self.errors.append(f"{value.label} could not be pickled: {describe_error(error)}")
            return UnavailableValue(self.errors[-1])


class Decoder:
    """Decodes nodes, reading their arrays with `read_into`, and collects unpickling failures in `errors`."""

    def __init__(self, codec: Codec, read_into: Callable[[np.ndarray], None]) -> None:
        self.codec = codec
        self.errors: list[str] = []
        self._read_into = read_into
        self._stored_steps: dict[Hashable, list[np.ndarray]] = defaultdict(list)

    def decode_column(self, node: Node, count: int) -> Any:
        """Return the `count` values of `node`, as a list or as an array with one row for each value."""
        match node:
            case ["json", values]:
                return list(values)
            case ["none"]:
                return [None] * count
            case ["all", value]:
                return [value] * count
            case ["number", dtype]:
                return self._read_array(dtype, count).tolist()
            case ["steps"]:
                return np.cumsum(self._read_array(_NUMBER_DTYPES[int], count)).tolist()
            case ["scalar", dtype]:
                return list(self._read_array(dtype, count))
            case ["bytes", lengths]:
                return [self._read_array("|u1", length).tobytes() for length in lengths]
            case ["array", dtype, _, None]:
                return [self._read_array(dtype) for _ in range(count)]
            case ["array", dtype, inner_shape, lengths]:
                return self._decode_arrays(dtype, inner_shape, self.decode_column(lengths, count))
            case ["once", dtype, shape, indices, new_count, *_]:  # Format 1 has one more detail.
                return self._decode_single_steps(dtype, shape, self.decode_column(indices, count), new_count)
            case ["single_objects", items]:
                return np.fromiter(self.decode_column(items, 1)[0], object, count).reshape(count, 1)
            case ["objects", lists]:
                return [np.fromiter(items, object, len(items)) for items in self.decode_column(lists, count)]
            case ["lost", reasons]:
                return list(map(UnavailableValue, reasons))
            case ["mixed", dtype, groups]:
                codes = self._read_array(dtype, count)
                sizes = np.bincount(codes).tolist()
                columns = [iter(self.decode_column(group, size)) for group, size in zip(groups, sizes, strict=True)]
                return list(map(next, map(columns.__getitem__, codes.tolist())))
            case ["repeated", dtype, distinct_count, values]:
                codes = self._read_array(dtype, count)
                return list(map(self.decode_column(values, distinct_count).__getitem__, codes.tolist()))
            case ["filled", shapes, values]:
                return list(map(np.full, shapes, self.decode_column(values, count)))
            case ["spliced", segments, tails]:
                heads = [list(chain.from_iterable(starmap(self._decode_segment, group))) for group in segments]
                return list(map(concat, heads, self.decode_column(tails, count)))
            case ["record", name, fields]:
                return self._unpack_records(name, self.decode_column(fields, count))
            case ["struct", keys, fields]:
                return _build_dicts(keys, [self.decode_column(values, count) for values in fields], count)
            case ["dict", lengths, keys, values]:
                sizes = self.decode_column(lengths, count)
                pairs = zip(self.decode_column(keys, sum(sizes)), self.decode_column(values, sum(sizes)), strict=True)
                return [dict(islice(pairs, size)) for size in sizes]
            case ["rows", fields]:
                return list(zip(*(self.decode_column(values, count) for values in fields), strict=True))
            case ["deque", maxlen_nodes, lengths, items]:
                maxlens = self.decode_column(maxlen_nodes, count)
                return list(map(deque, self.decode_column(["list", lengths, items], count), maxlens))
            case [kind, lengths, items] if kind in _SEQUENCE_CLASSES:
                sizes = self.decode_column(lengths, count)
                flat = iter(self.decode_column(items, sum(sizes)))
                return [_SEQUENCE_CLASSES[kind](islice(flat, size)) for size in sizes]
            case ["pickle", pickles]:
                return list(map(self._unpickle_value, self.decode_column(pickles, count)))
        raise _make_newer_format_error(f"node of kind {node[0]!r}")

    def _read_array(self, dtype: str, *shape: int) -> np.ndarray:
        array = np.empty(shape, dtype)
        if array.dtype.kind not in _PLAIN_DTYPE_KINDS:
            raise ValueError(f"{dtype} is not a numeric type")
        self._read_into(array)
        return array

    def _decode_arrays(self, dtype: str, inner_shape: list[int], lengths: list[int]) -> Iterable[np.ndarray]:
        if len(lengths) > 1 and set(lengths) == {1}:
            # Single steps of a replay buffer, which were views of one array before the save too.
            return self._read_array(dtype, len(lengths), 1, *inner_shape)
        if max(lengths) * math.prod(inner_shape) * np.dtype(dtype).itemsize > _SMALL_ARRAY_BYTES:
            return [self._read_array(dtype, length, *inner_shape) for length in lengths]
        # Copies, so that evicting one episode later frees its memory.
        block, ends = self._read_array(dtype, sum(lengths), *inner_shape), np.cumsum(lengths).tolist()
        return [block[end - length : end].copy() for end, length in zip(ends, lengths, strict=True)]

    def _decode_single_steps(self, dtype: str, shape: list[int], indices: list[int], new_count: int) -> list[Any]:
        stored = self._stored_steps[dtype, tuple(shape)]
        stored += list(self._read_array(dtype, new_count, *shape))
        arrays = list(map(stored.__getitem__, indices))
        if new_count == len(arrays):
            return arrays
        # Copies, so that a write to one step's `obs` does not change another step's `new_obs`.
        return list(np.stack(arrays, dtype=dtype))

    def _unpack_records(self, handler_name: str, records: list[Any]) -> list[Any]:
        try:
            return list(map(self.codec.get_unpacker(handler_name), records))
        except SchemaError as error:
            self.errors.append(str(error))
            return [UnavailableValue(str(error))] * len(records)

    def _decode_segment(self, count: int, node: Node) -> list[Any]:
        decoder = Decoder(self.codec, self._read_into)
        decoder.errors = self.errors
        return decoder.decode_column(node, count)

    def _unpickle_value(self, entry: tuple[str, bytes] | UnavailableValue) -> Any:
        if isinstance(entry, UnavailableValue):
            return entry
        label, pickled = entry
        try:
            return self.codec.loads(pickled)
        except Exception as error:
            self.errors.append(f"{label} could not be unpickled: {describe_error(error)}")
            return UnavailableValue(self.errors[-1])


def _make_newer_format_error(description: str) -> NewerFormatError:
    return NewerFormatError(
        f"The data has an unknown {description}, so it was written by a newer release. Upgrade rllib_restore_fix."
    )


def _build_dicts(keys: list[str], columns: list[Any], count: int) -> list[dict[str, Any]]:
    """Build dicts with the same memory layout as those created in training, which are faster to sample."""
    keys = list(map(sys.intern, keys))
    if np.ndarray in map(type, columns):
        # Create the views step by step, so that those of one step are adjacent in memory.
        columns = list(zip(*zip(*columns, strict=True), strict=True))
    dicts: list[dict[str, Any]] = list(map(dict.copy, repeat(dict.fromkeys(keys), count)))
    for key, values in zip(keys, columns, strict=True):
        for target, value in zip(dicts, values, strict=True):
            target[key] = value
    return dicts


def _is_json_scalar(value: object) -> bool:
    return type(value) in _JSON_CLASSES or (type(value) is float and math.isfinite(value))


def _are_all_equal(values: Iterable[Any]) -> bool:
    """Return whether all `values` are equal. This is faster than a set, because it hashes nothing."""
    items = list(values)
    return items.count(items[0]) == len(items)


def _are_large_steps(arrays: Sequence[np.ndarray]) -> bool:
    first = arrays[0]
    is_large_step = first.shape[:1] == (1,) and first.nbytes >= _SMALL_ARRAY_BYTES
    return len(arrays) > 1 and is_large_step and first.dtype.kind in _PLAIN_DTYPE_KINDS


def _assign_codes(keys: Sequence[Hashable]) -> tuple[np.ndarray, int]:
    """Return the code of each key, in order of first appearance, and the number of distinct keys."""
    codes = {key: code for code, key in enumerate(dict.fromkeys(keys))}
    return np.fromiter(map(codes.__getitem__, keys), np.min_scalar_type(len(codes)), len(keys)), len(codes)


def _contains_itself(container: Iterable[Any]) -> bool:
    seen, pending = set(), [container]
    while pending:
        current = pending.pop()
        for child in current.values() if isinstance(current, dict) else current:
            if child is container:
                return True
            if isinstance(child, dict | list | tuple | deque) and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
    return False

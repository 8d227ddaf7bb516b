"""TensorFlow's checkpoint files: a LevelDB table of protobuf entries that point into data files.

They are parsed here because TensorFlow takes seconds to import, and aborts the process on some corrupt files.
"""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from rllib_restore_fix.formats.parsers.limits import UnsupportedFormat, require_size
from rllib_restore_fix.formats.parsers.object_stubs import build_array

INDEX_SUFFIX = ".index"
_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", 9: "<i8", 10: "?", 19: "<f2"}
_STRING_DTYPE = 7
_OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# Field numbers of BundleEntryProto.
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC = range(1, 7)


class TensorBundle(NamedTuple):
    """The numeric tensors of a bundle."""

    tensors: dict[str, np.ndarray]
    """By variable name."""
    object_paths: dict[str, str]
    """The path of each variable in TensorFlow 2's object graph. It is empty for a bundle of TensorFlow 1."""


def read_bundle(read_file: Callable[[str], bytes], prefix: str) -> TensorBundle:
    """Read the bundle at `prefix`, and verify its checksums."""
    entries = {
        key.decode(): _parse_message(value) for key, value in _iter_table_entries(read_file(prefix + INDEX_SUFFIX))
    }
    shard_count = entries.pop("")[1][0]
    shards = [read_file(f"{prefix}.data-{shard:05d}-of-{shard_count:05d}") for shard in range(shard_count)]
    require_size(sum(sum(entry[_SIZE]) for entry in entries.values()))
    tensors, names = {}, {}
    for key, entry in entries.items():
        offset, (dtype,) = sum(entry[_OFFSET]), entry[_DTYPE]
        content = shards[sum(entry[_SHARD])][offset : offset + sum(entry[_SIZE])]
        if key == _OBJECT_GRAPH_KEY:
            names = _parse_variable_names(content)
        elif dtype != _STRING_DTYPE:
            _verify_checksum(content, entry[_CRC][0], f"the tensor {key}")
            if dtype not in _DTYPES:
                raise UnsupportedFormat(f"contains the tensor {key} with TensorFlow data type {dtype}")
            shape = [
                sum(_parse_message(axis)[1])
                for shape_message in entry[_SHAPE]
                for axis in _parse_message(shape_message)[2]
            ]
            tensors[key] = build_array(content, _DTYPES[dtype], shape)
    bundle = TensorBundle({}, {})
    # A variable that has the name of an earlier one is listed under its key.
    for key, tensor in tensors.items():
        name = key if names.get(key, key) in bundle.tensors else names.get(key) or key
        bundle.tensors[name] = tensor
        if names:
            bundle.object_paths[name] = key
    return bundle


def _parse_variable_names(content: bytes) -> dict[str, str]:
    """Return each variable's name by its key, which in TensorFlow 2 is its path in the object graph."""
    stream = io.BytesIO(content)
    length = _read_varint(stream)
    nodes = _parse_message(content[-length:])[1]
    attributes = [_parse_message(attribute) for node in nodes for attribute in _parse_message(node)[2]]
    return {b"".join(fields[3]).decode(): b"".join(fields[2]).decode() for fields in attributes}


def _iter_table_entries(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    if not content.endswith(_MAGIC):
        raise ValueError("the file does not end with the magic number of a TensorFlow index")
    footer = io.BytesIO(content[-_FOOTER_BYTES:])
    _read_varint(footer), _read_varint(footer)  # The handle of the empty metadata block.
    for _, handle in _iter_block_entries(content, footer):
        yield from _iter_block_entries(content, io.BytesIO(handle))


def _iter_block_entries(content: bytes, handle: io.BytesIO) -> Iterator[tuple[bytes, bytes]]:
    start = _read_varint(handle)
    end = start + _read_varint(handle)
    _verify_checksum(content[start : end + 1], int.from_bytes(content[end + 1 : end + 5], "little"), "the index")
    restart_count = int.from_bytes(content[end - 4 : end], "little")
    body = content[start : end - 4 * (restart_count + 1)]
    stream, key = io.BytesIO(body), b""
    while stream.tell() < len(body):
        shared_length, suffix_length, size = _read_varint(stream), _read_varint(stream), _read_varint(stream)
        key = key[:shared_length] + stream.read(suffix_length)
        yield key, stream.read(size)


def _verify_checksum(content: bytes, masked_crc: int, description: str) -> None:
    crc = google_crc32c.value(content)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != masked_crc:
        raise ValueError(f"{description} does not match its checksum")


def _parse_message(content: bytes) -> dict[int, list[Any]]:
    """Return the values of a protobuf message by field number."""
    stream, fields = io.BytesIO(content), defaultdict(list)
    while stream.tell() < len(content):
        number, wire_type = divmod(_read_varint(stream), 8)
        if wire_type == 2:
            value: Any = stream.read(_read_varint(stream))
        else:
            value = (
                int.from_bytes(stream.read({1: 8, 5: 4}[wire_type]), "little") if wire_type else _read_varint(stream)
            )
        fields[number].append(value)
    return fields


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a varint is longer than 10 bytes")

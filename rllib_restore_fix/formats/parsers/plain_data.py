"""Parses RLlib's msgpack files and text-encoded arrays, and applies the reader's limits to JSON."""

import base64
import io
import zlib
from typing import Any, TypeVar

import msgpack
import numpy as np

from rllib_restore_fix.formats.parsers.limits import MAX_DEPTH, LimitExceeded, require_shape
from rllib_restore_fix.formats.parsers.object_stubs import ObjectStub, build_array

_MAX_TEXT_ARRAY_BYTES = 256 << 20
_ValueT = TypeVar("_ValueT")


def load_msgpack(content: bytes) -> Any:
    """Parse `content` without msgpack-numpy, which would unpickle object arrays."""
    try:
        return enforce_limits(msgpack.unpackb(content, object_hook=_decode_array, strict_map_key=False))
    except msgpack.StackError:
        raise LimitExceeded(f"is nested deeper than the limit of {MAX_DEPTH} levels") from None


def _decode_array(fields: dict[Any, Any]) -> Any:
    if b"nd" not in fields:
        return fields
    if fields.get(b"kind") or str(fields[b"type"])[1:2] in "US":
        return ObjectStub("numpy.ndarray")
    array = build_array(fields[b"data"], fields[b"type"], fields.get(b"shape", ()))
    return array if fields[b"nd"] else array.item()


def enforce_limits(value: _ValueT) -> _ValueT:
    """Return `value`, or raise `LimitExceeded` if it has too many levels or values."""
    level: list[Any] = [value]
    depth, count = 0, 0
    while level:
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        depth, count = depth + 1, count + sum(map(len, containers))
        require_shape(depth, count)
        level = [child for container in containers for child in container]
    return value


def convert_to_array(value: object) -> np.ndarray:
    """Convert an array, numbers, or RLlib's base64 encoding of an array to a numeric array."""
    if not isinstance(value, str):
        array = np.asarray(value)
        return build_array(array.tobytes(), array.dtype.str, array.shape)
    content = zlib.decompressobj().decompress(base64.b64decode(value), _MAX_TEXT_ARRAY_BYTES + 1)
    if len(content) > _MAX_TEXT_ARRAY_BYTES:
        raise LimitExceeded(f"contains a text-encoded array over the limit of {_MAX_TEXT_ARRAY_BYTES >> 20} MB")
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    return build_array(stream.read(), dtype.str, shape, "F" if is_fortran else "C")

"""Iterates over the opcodes of a pickle of any size in bounded memory, without executing them."""

import io
import pickletools
from collections.abc import Iterator
from typing import BinaryIO

from rllib_restore_fix.formats.parsers.limits import UnsupportedFormat

_HIGHEST_PROTOCOL = 5
_MAX_ARGUMENT_BYTES = 1 << 16
_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}
# Arguments with a 1-byte length prefix are short, so they need no special handling.
_LENGTH_PREFIX_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}


def require_supported_protocol(protocol: object) -> None:
    """Raise `UnsupportedFormat` if `protocol`, the argument of a PROTO opcode, is newer than the known ones."""
    if isinstance(protocol, int) and protocol > _HIGHEST_PROTOCOL:
        raise UnsupportedFormat(f"uses pickle protocol {protocol}")


def iter_opcodes(stream: BinaryIO, file_size: int) -> Iterator[tuple[str, object]]:
    """Yield the name and the argument of each opcode, up to and including STOP.

    Args:
        stream: A seekable stream at the start of the pickle. Arguments over 64 KB are skipped, and yielded as None.
        file_size: The size of the stream in bytes.

    Raises:
        ValueError: The pickle is truncated or malformed.
        UnsupportedFormat: The pickle uses a newer protocol.
    """
    while True:
        opcode = _OPCODES.get(stream.read(1))
        if opcode is None:
            raise ValueError(f"no valid opcode at offset {stream.tell():,}")
        descriptor = opcode.arg
        if descriptor is None:
            argument = None
        elif descriptor.n in _LENGTH_PREFIX_BYTES:
            argument = _read_prefixed_argument(stream, descriptor, file_size)
        elif descriptor.n == pickletools.UP_TO_NEWLINE:
            argument = _read_line_argument(stream, descriptor)
        else:
            argument = descriptor.reader(stream)
        if opcode.name == "PROTO":
            require_supported_protocol(argument)
        yield opcode.name, argument
        if opcode.name == "STOP":
            return


def _read_prefixed_argument(stream: BinaryIO, descriptor: pickletools.ArgumentDescriptor, file_size: int) -> object:
    prefix = stream.read(_LENGTH_PREFIX_BYTES[descriptor.n])
    length = int.from_bytes(prefix, "little")
    if length <= _MAX_ARGUMENT_BYTES:
        return descriptor.reader(io.BytesIO(prefix + stream.read(length)))
    end = stream.tell() + length
    if end > file_size:
        raise ValueError(f"an argument ends at offset {end:,}, but the file has {file_size:,} bytes")
    stream.seek(end)
    return None


def _read_line_argument(stream: BinaryIO, descriptor: pickletools.ArgumentDescriptor) -> object:
    line_count = 2 if descriptor is pickletools.stringnl_noescape_pair else 1
    content, is_skipped = b"", False
    for _ in range(line_count):
        while not (line := stream.readline(_MAX_ARGUMENT_BYTES)).endswith(b"\n"):
            if not line:
                raise ValueError("the file ends inside a text argument")
            is_skipped = True
        content += line
    return None if is_skipped else descriptor.reader(io.BytesIO(content))

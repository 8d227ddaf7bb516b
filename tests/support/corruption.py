"""Ways in which one file gets corrupted. The first two also affect its other hard links."""

import contextlib
import os


def flip_bit(file):
    """Flip the same bit at each call."""
    with open(file, "r+b") as stream:
        offset = os.path.getsize(file) // 2
        stream.seek(offset)
        byte = stream.read(1)[0]
        stream.seek(offset)
        stream.write(bytes([byte ^ 4]))


def truncate_file(file):
    os.truncate(file, os.path.getsize(file) - 1)


CORRUPTIONS = [flip_bit, truncate_file, os.unlink]


@contextlib.contextmanager
def corrupt_temporarily(file, corrupt):
    content = file.read_bytes()
    corrupt(file)
    try:
        yield
    finally:
        file.write_bytes(content)

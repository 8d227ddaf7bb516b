"""The reader's limits, and the classification of parse failures as corruption or as unsupported input."""

import contextlib
from collections.abc import Iterator

from rllib_restore_fix.errors import CorruptCheckpointError, RestoreError, describe_error

MAX_FILE_BYTES = 4 << 30
"""Applies to one file, and to the total size of the arrays that it contains."""
MAX_DEPTH = 100
MAX_VALUES = 2_000_000
"""An array counts as one value. A value that is referenced twice counts twice."""
STRUCTURE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, StopIteration)
"""What code raises when parsed data does not have the structure that it expects."""


class UnsupportedCheckpointError(RestoreError):
    """A checkpoint uses a format that this release cannot read. This does not imply that it is corrupt."""


class ReaderLimitError(UnsupportedCheckpointError):
    """A file exceeds a limit of the reader. The Ray version that wrote it can still load it."""


class LimitExceeded(Exception):
    """Raised by a parser, which does not know the file's path, for `translate_parse_errors` to convert."""


class UnsupportedFormat(Exception):
    """Raised by a parser for well-formed input that it does not support, for `translate_parse_errors` to convert."""


def require_size(byte_count: int) -> None:
    """Raise `LimitExceeded` if `byte_count` exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise LimitExceeded(f"is larger than the limit of {MAX_FILE_BYTES >> 30} GB")


def require_shape(depth: int, value_count: int) -> None:
    """Raise `LimitExceeded` if `depth` exceeds `MAX_DEPTH`, or `value_count` exceeds `MAX_VALUES`."""
    if depth > MAX_DEPTH:
        raise LimitExceeded(f"is nested deeper than the limit of {MAX_DEPTH} levels")
    if value_count > MAX_VALUES:
        raise LimitExceeded(f"expands to more than the limit of {MAX_VALUES:,} values")


@contextlib.contextmanager
def translate_structure_errors(path: object) -> Iterator[None]:
    """Like `translate_parse_errors`, for interpreting files that were parsed, where no failure proves corruption."""
    with translate_parse_errors(path):
        try:
            yield
        except RestoreError:
            raise
        except STRUCTURE_ERRORS as error:
            raise UnsupportedFormat(f"has an unknown structure ({describe_error(error)[:200]})") from error


@contextlib.contextmanager
def translate_parse_errors(file: object) -> Iterator[None]:
    """Convert an exception that is raised while parsing `file` into a `RestoreError` that names `file`.

    Raises:
        ReaderLimitError: The file exceeds a limit or the available memory.
        UnsupportedCheckpointError: The file uses an unsupported or newer format.
        CorruptCheckpointError: Parsing failed otherwise. Corrupt bytes can cause an exception of any type.
    """
    hint = "Open it with the Ray version that wrote it, and export its policy."
    try:
        yield
    except LimitExceeded as error:
        raise ReaderLimitError(f"{file} {error}. {hint}") from None
    except RecursionError:
        raise ReaderLimitError(f"{file} is nested deeper than the limit of {MAX_DEPTH} levels. {hint}") from None
    except MemoryError:
        raise ReaderLimitError(f"{file} cannot be parsed in the available memory. {hint}") from None
    except UnsupportedFormat as error:
        raise UnsupportedCheckpointError(f"{file} {error}, which this release cannot read.") from None
    except (RestoreError, PermissionError):
        raise
    except Exception as error:
        raise CorruptCheckpointError(f"{file} is truncated or unreadable ({describe_error(error)[:200]}).") from error

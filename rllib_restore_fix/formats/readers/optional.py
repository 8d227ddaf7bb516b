"""Confines the failure to interpret an optional piece of a checkpoint to that piece."""

import contextlib
from collections.abc import Iterator

from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.formats.parsers.limits import STRUCTURE_ERRORS, ReaderLimitError, UnsupportedCheckpointError
from rllib_restore_fix.formats.readers.files import MissingFileError
from rllib_restore_fix.formats.records import CheckpointRecord
from rllib_restore_fix.redaction import redact_text

_MAX_REASON_LENGTH = 200


@contextlib.contextmanager
def read_optional(record: CheckpointRecord, piece: str, policy_id: str | None = None) -> Iterator[None]:
    """Add `piece` to `record.unreadable` if the block finds it absent or of an unknown structure.

    A file that cannot be parsed, or that exceeds a limit, still raises.
    """
    key = piece if policy_id is None else f"{policy_id}/{piece}"
    try:
        yield
    except ReaderLimitError:
        raise
    except MissingFileError as error:
        record.unreadable.setdefault(key, f"{error.name} is absent")
    except UnsupportedCheckpointError as error:
        record.unreadable.setdefault(key, str(error).rstrip("."))
    except STRUCTURE_ERRORS as error:
        description = redact_text(describe_error(error))[:_MAX_REASON_LENGTH]
        record.unreadable.setdefault(key, f"unknown structure, {description}")

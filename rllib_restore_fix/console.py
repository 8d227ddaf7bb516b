"""Helpers for text that goes to a terminal or a log."""

import contextlib
import logging
from collections.abc import Iterator

from rllib_restore_fix.redaction import redact_text


@contextlib.contextmanager
def suppress_log_warnings() -> Iterator[None]:
    """Disable log records of level WARNING and below, for all loggers, inside the block."""
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(previous_level)


def sanitize_text(text: str) -> str:
    """Return `text` with credentials redacted and control characters escaped, so that it is safe to display."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in redact_text(text))


def log_safely(level: int, message: str) -> None:
    """Log the sanitized `message` to the package's logger, ignoring any exception from a handler, filter or stream."""
    with contextlib.suppress(Exception):
        logging.getLogger("rllib_restore_fix").log(level, "%s", sanitize_text(message), stacklevel=2)

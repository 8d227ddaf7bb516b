"""The exceptions that this package raises, and helpers for their messages."""

import difflib
from collections.abc import Iterable

from rllib_restore_fix.redaction import redact_text


class RestoreError(Exception):
    """The base class of every error raised by this package. Credentials in the message are redacted."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact_text(message))


class CorruptCheckpointError(RestoreError):
    """A file of a checkpoint is missing, truncated or modified. The message names the file."""


class NoCheckpointError(RestoreError, FileNotFoundError):
    """The provided path does not exist, or contains no checkpoint."""


class SaveError(RestoreError):
    """A save did not complete. A checkpoint that was already at the target is still valid."""


class ConfigError(RestoreError, ValueError):
    """A config, an override or an argument is invalid, or is incompatible with the checkpoint or the cluster."""


class UnavailableAlgorithmError(ConfigError, AttributeError):
    """The installed Ray lacks the algorithm of a `Restorable` class. It is an `AttributeError` for `hasattr`."""


class FrameInspectionError(RestoreError):
    """A function of Ray or Gymnasium no longer has a local variable that this package reads."""


def format_suggestion(word: object, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the choice closest to `word`, or "" if none is close."""
    choices_by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(word).lower(), choices_by_lower_case, n=1)
    return f" Did you mean {choices_by_lower_case[matches[0]]!r}?" if matches else ""


def describe_error(error: BaseException) -> str:
    """Return the class name and message of `error`."""
    return f"{type(error).__name__}: {error}"

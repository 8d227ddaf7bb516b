"""The commands' output: files, error messages and RLlib's warnings."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import click

from rllib_restore_fix.console import sanitize_text, suppress_log_warnings
from rllib_restore_fix.errors import ConfigError, describe_error
from rllib_restore_fix.redaction import redact_known_secrets
from rllib_restore_fix.storage.commit import write_atomically
from rllib_restore_fix.storage.location import Location

_SETTINGS_KEY = "rllib_restore_fix.settings"


def write_output_file(file: Path, content: bytes) -> None:
    """Replace `file` atomically with `content`. Raises `ConfigError` if it cannot be written."""
    try:
        write_atomically(Location.resolve(file), content)
    except OSError as error:
        raise ConfigError(f"Cannot write {file}: {describe_error(error)}.") from error


def print_notes(notes: Iterable[str]) -> None:
    """Print each of `notes` to standard error."""
    for note in notes:
        click.echo(sanitize_text(f"Note: {note}"), err=True)


def register_secrets(settings: Mapping[str, object]) -> None:
    """Make `format_error` redact the secrets in `settings` for the rest of the current command."""
    if context := click.get_current_context(silent=True):
        context.meta.setdefault(_SETTINGS_KEY, []).append(dict(settings))


def format_error(error: Exception) -> str:
    """Return the message of `error` without secrets or control characters."""
    message = redact_known_secrets(str(error), click.get_current_context().meta.get(_SETTINGS_KEY))
    return "\n".join(map(sanitize_text, message.splitlines()))


@contextlib.contextmanager
def suppress_rllib_warnings() -> Iterator[None]:
    """Suppress warnings inside the block. They concern RLlib's internals, which the user cannot change."""
    with suppress_log_warnings(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield

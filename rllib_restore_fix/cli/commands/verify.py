"""`rllib-restore verify`: checks every file of a checkpoint, or of all checkpoints in a run."""

import sys

import click

from rllib_restore_fix.cli.checkpoint_summary import CORRUPT, UNSUPPORTED, check_checkpoint
from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.formats.discovery import find_candidates
from rllib_restore_fix.storage.location import Location

_EXIT_CORRUPT = 1
_EXIT_UNSUPPORTED = 3


@click.command("verify")
@click.argument("path")
def verify_checkpoints(path: str) -> None:
    """Check every file of a checkpoint, or of all checkpoints in a run.

    Prints valid, CORRUPT or UNSUPPORTED for each. Exits with 1 if any is corrupt, and otherwise with 3 if any has a
    newer format or exceeds a limit of the reader.
    """
    statuses = set()
    for directory in find_candidates(Location.resolve(path)):
        status, detail, _ = check_checkpoint(directory)
        statuses.add(status)
        click.echo(sanitize_text(f"{status:7}  {detail}"))
    if CORRUPT in statuses:
        sys.exit(_EXIT_CORRUPT)
    if UNSUPPORTED in statuses:
        sys.exit(_EXIT_UNSUPPORTED)

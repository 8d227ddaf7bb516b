"""The entry point of `rllib-restore`: registers the commands, and converts errors to messages."""

import logging
import os

import click

from rllib_restore_fix._version import __version__
from rllib_restore_fix.cli.commands import audit, diff, evaluate, export, inspect, run, upgrade, verify
from rllib_restore_fix.cli.output import format_error
from rllib_restore_fix.errors import RestoreError

_COMMANDS = (
    audit.audit_config,
    diff.diff_checkpoints,
    evaluate.evaluate_checkpoint,
    export.export_policy,
    inspect.inspect_checkpoint,
    run.run_training,
    upgrade.upgrade_checkpoint,
    verify.verify_checkpoints,
)


class _CommandGroup(click.Group):
    """Reports expected errors as a message with exit code 1, instead of a traceback."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except (RestoreError, PermissionError) as error:
            raise click.ClickException(format_error(error)) from error


@click.group(cls=_CommandGroup, commands=_COMMANDS)
@click.version_option(__version__)
def main() -> None:
    """Exact, crash-safe checkpoints for Ray RLlib."""
    logging.getLogger("rllib_restore_fix").setLevel(logging.WARNING)
    # Every runner repeats these warnings, which concern RLlib's use of its own classes.
    os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", "DeprecationWarning: `RLModule|on the new API stack!")

"""Runs the `rllib-restore` command as `python -m rllib_restore_fix`."""

from rllib_restore_fix.cli.main import main

main(prog_name="rllib-restore")

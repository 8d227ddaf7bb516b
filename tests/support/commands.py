"""Runs `rllib-restore` in this process."""

from click.testing import CliRunner

from rllib_restore_fix.cli.main import main


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_cli(*arguments):
    result = invoke_cli(*arguments)
    assert result.exit_code == 0, result.output
    return result.output


def run_cli_expecting_error(*arguments):
    result = invoke_cli(*arguments)
    assert result.exit_code == 1, result.output
    return result.output

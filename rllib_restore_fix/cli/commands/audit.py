"""`rllib-restore audit`: tests whether a config resumes exactly."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from rllib_restore_fix.cli.config_file import add_experiment_option, add_set_option, read_experiment
from rllib_restore_fix.cli.output import print_notes, suppress_rllib_warnings, write_output_file
from rllib_restore_fix.errors import ConfigError

_EXIT_STATE_LOST = 3
_EXIT_NOT_REPRODUCIBLE = 4


@click.command("audit")
@click.argument("config", type=click.Path(path_type=Path))
@add_experiment_option
@click.option("--before", default=3, show_default=True, type=click.IntRange(1), help="Iterations before the save.")
@click.option("--after", default=3, show_default=True, type=click.IntRange(1), help="Iterations after the save.")
@add_set_option("Override a setting of CONFIG.")
@click.option("--stock", is_flag=True, help="Audit unmodified RLlib.")
@click.option("--ignore", multiple=True, metavar="[CLASS.]NAME", help="An attribute to ignore, such as a cache.")
@click.option("--plot", type=click.Path(path_type=Path, dir_okay=False), help="Plot the curves, as .png, .svg or .pdf.")
def audit_config(
    config: Path,
    experiment_name: str | None,
    before: int,
    after: int,
    overrides: dict[str, Any],
    stock: bool,
    ignore: tuple[str, ...],
    plot: Path | None,
) -> None:
    """Test whether CONFIG resumes exactly. Exits with 3 if state is lost, and with 4 if runs are not reproducible."""
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot must end in .png, .svg or .pdf, but is {plot}.")
    if plot and not find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib. Install rllib_restore_fix[plot].")
    experiment = read_experiment(config, overrides, experiment_name)
    search_notes = ["Auditing the first trial of the search. Select another with --set."]
    print_notes([*experiment.notes, *(search_notes if experiment.param_space else [])])
    from rllib_restore_fix.audit.runner import audit_resume

    with suppress_rllib_warnings():
        report = audit_resume(
            experiment.config,
            experiment.algorithm_class,
            before=before,
            after=after,
            stock=stock,
            ignore=ignore,
            pinned=experiment.fixed_settings,
            announce=lambda step: click.echo(f"{step}...", err=True),
        )
    click.echo(report)
    if plot:
        from rllib_restore_fix.audit.plot import draw_report

        write_output_file(plot.expanduser(), draw_report(report, plot.suffix[1:]))
    if report.lost:
        sys.exit(_EXIT_STATE_LOST)
    if report.causes:
        sys.exit(_EXIT_NOT_REPRODUCIBLE)

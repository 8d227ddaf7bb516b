"""`rllib-restore run`: starts or resumes the experiment that a file describes."""

from __future__ import annotations

import sys
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console

from rllib_restore_fix.cli import run_options
from rllib_restore_fix.cli.config_file import add_experiment_option, add_set_option, read_experiment
from rllib_restore_fix.cli.output import print_notes
from rllib_restore_fix.cli.supervisor import supervise_process
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.manager import stop_conditions
from rllib_restore_fix.manager.stop_conditions import EVALUATION_PREFIX, MEAN_RETURN, StopCondition
from rllib_restore_fix.signals import SIGNAL_EXIT_CODE_BASE, StopRequest
from rllib_restore_fix.storage.location import Location

if TYPE_CHECKING:
    from rllib_restore_fix.cli.experiment import Experiment


@click.command("run")
@click.argument("config", type=click.Path(path_type=Path))
@click.option("--dir", "directory", required=True, help="The run directory. Training resumes from its checkpoints.")
@add_experiment_option
@add_set_option("Override a setting of CONFIG.")
@click.option("--iterations", type=run_options.parse_count, metavar="N", help="Stop at N iterations in total.")
@click.option("--steps", type=run_options.parse_count, metavar="N", help="Stop at N environment steps in total.")
@click.option(
    "--time", "duration", type=run_options.parse_duration, metavar="DURATION", help="Stop at this total training time."
)
@click.option(
    "--stop",
    multiple=True,
    type=run_options.parse_stop_condition,
    metavar="METRIC=VALUE",
    help="Stop once METRIC is at least VALUE. Also 'METRIC<=VALUE'.",
)
@click.option(
    "--every",
    type=run_options.parse_interval,
    metavar="N|DURATION|auto",
    help="Iterations or time between saves. auto uses 1% of the time.  [default: 1]",
)
@click.option("--keep", "keep_last", type=click.IntRange(1), help="Newest checkpoints to keep.  [default: 3]")
@click.option("--keep-best", type=click.IntRange(0), help="Checkpoints with the best --metric to keep as well.")
@click.option("--metric", help="The metric for --keep-best.  [default: the mean return]")
@click.option("--mode", type=click.Choice(["max", "min"]), help="Which --metric is best.  [default: max]")
@click.option("--keep-every", type=click.IntRange(1), help="Save and keep each multiple of this iteration count.")
@click.option("--strict", is_flag=True, help="Fail if any state cannot be restored.")
@click.option("--fit/--no-fit", default=True, show_default=True, help="Scale down to this cluster.")
def run_training(
    config: Path,
    directory: str,
    experiment_name: str | None,
    overrides: dict[str, Any],
    iterations: int | None,
    steps: int | None,
    duration: timedelta | None,
    stop: tuple[StopCondition, ...],
    strict: bool,
    fit: bool,
    **save_options: Any,
) -> None:
    """Train the experiment in CONFIG, a YAML or Python file, with checkpoints. Run the command again to resume."""
    limits = {
        stop_conditions.ITERATION: iterations,
        stop_conditions.STEPS: steps,
        stop_conditions.TIME: duration.total_seconds() if duration else None,
    }
    conditions = [*stop, *(StopCondition(metric, limit) for metric, limit in limits.items() if limit)]
    if save_options["metric"]:
        stop_conditions.validate_metric_name(save_options["metric"])
    with supervise_process():
        # The imports take seconds, during which Ctrl-C would exit with 1.
        with StopRequest() as early_request:
            experiment = read_experiment(config, overrides, experiment_name)
            from rllib_restore_fix.cli import search
            from rllib_restore_fix.cli.training import TrainingRun
            from rllib_restore_fix.manager.manager import CheckpointManager

            conditions = stop_conditions.merge_stop_conditions([*experiment.options.stop_conditions, *conditions])
            saving = run_options.resolve_save_settings(
                run_options.SaveOptions(**save_options), experiment.options, _get_default_metric(experiment)
            )
            _validate_options(experiment, conditions, saving.metric, strict)
            search.require_matching_directory(Location.resolve(directory), experiment.is_search)
            manager = CheckpointManager(directory, **asdict(saving))
        if early_request.signal:
            sys.exit(early_request.exit_code)
        print_notes([*experiment.notes, *([] if conditions else ["No stop condition is set. Stop with Ctrl-C."])])
        console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        if experiment.is_search:
            search.run_search(search.create_tuner(experiment, manager._directory, conditions, saving, fit), console)
        else:
            TrainingRun(experiment, manager, conditions, fit, strict, console).train_until_stopped()
    if manager.stop_signal:
        sys.exit(SIGNAL_EXIT_CODE_BASE + manager.stop_signal)


def _get_default_metric(experiment: Experiment) -> str:
    """An offline algorithm has episodes only in its evaluations."""
    return MEAN_RETURN if experiment.config.input_ == "sampler" else EVALUATION_PREFIX + MEAN_RETURN


def _validate_options(
    experiment: Experiment, conditions: list[StopCondition], metric: str | None, strict: bool
) -> None:
    if strict and experiment.is_search:
        raise ConfigError("--strict applies to a single run, but this is a search. Remove it.")
    config = experiment.config
    if config.evaluation_interval or getattr(config, "offline_evaluation_interval", None):
        return
    # A condition that cannot be met is harmless next to one that can.
    names = [condition.metric for condition in conditions]
    required_names = [metric or "", *(names if all(name.startswith(EVALUATION_PREFIX) for name in names) else ())]
    if name := next((name for name in required_names if name.startswith(EVALUATION_PREFIX)), None):
        raise ConfigError(f"The metric {name} needs evaluations. Pass --set evaluation_interval=1, or use another.")

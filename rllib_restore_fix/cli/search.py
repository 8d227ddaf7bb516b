"""Runs an experiment with several trials through `Tuner`. Import it after `require_supported_ray`."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

from ray import tune

from rllib_restore_fix import compat
from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.errors import ConfigError, RestoreError
from rllib_restore_fix.formats.discovery import list_checkpoints
from rllib_restore_fix.manager.stop_conditions import ITERATION, Metrics, StopCondition, normalize_metric_name
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.tune.internals.tuner_state import TUNER_FILE
from rllib_restore_fix.tune.stopper import MetricStopper
from rllib_restore_fix.tune.tuner import Tuner

if TYPE_CHECKING:
    from rich.console import Console

    from rllib_restore_fix.cli.experiment import Experiment
    from rllib_restore_fix.cli.run_options import SaveSettings

_CheckpointConfig = compat.find_symbol("ray.tune:CheckpointConfig", "ray.train:CheckpointConfig")
_FailureConfig = compat.find_symbol("ray.tune:FailureConfig", "ray.train:FailureConfig")
_HAS_RUNNER_SECTION = bool(compat.find_symbol("ray.rllib.utils.metrics:EPISODE_RETURN_MEAN"))


def require_matching_directory(directory: Location, is_search: bool) -> None:
    """Raise `ConfigError` if `directory` has a single run and the file describes a search, or the reverse."""
    if is_search and list_checkpoints(directory):
        raise ConfigError(f"{directory} has the checkpoints of a single run, but this is a search. Use another --dir.")
    if not is_search and (directory / TUNER_FILE).exists():
        raise ConfigError(f"{directory} has the trials of a search, but this is a single run. Use another --dir.")


def create_tuner(
    experiment: Experiment, directory: Location, conditions: list[StopCondition], saving: SaveSettings, fit: bool
) -> Tuner:
    """Return the Tuner that starts or resumes `experiment` in `directory`.

    Raises:
        ConfigError: Tune has no equivalent of `saving`, or the search space has changed.
    """
    if isinstance(saving.every, timedelta):
        raise ConfigError("A search cannot save by time. Set --every to a number of iterations, or to auto.")
    if saving.keep_every not in (None, saving.every):
        raise ConfigError(
            "A search keeps either the newest checkpoints or all. Set --keep-every to the value of --every."
        )
    checkpoint_config = _CheckpointConfig(
        checkpoint_frequency=saving.every or 0,
        checkpoint_at_end=True,
        num_to_keep=None if saving.keep_every else saving.keep_best or saving.keep_last,
        checkpoint_score_attribute=saving.metric and _get_reported_name(saving.metric),
        checkpoint_score_order=saving.mode,
    )
    run_config = compat.RunConfig(
        name=directory.name,
        storage_path=directory.parent.path,
        storage_filesystem=None if directory.is_local else directory.filesystem,
        stop=MetricStopper(conditions),
        checkpoint_config=checkpoint_config,
        failure_config=_FailureConfig(max_failures=experiment.options.max_failures),
        verbose=1,
    )
    return Tuner.start_or_resume(
        experiment.algorithm_class,
        run_config=run_config,
        param_space=experiment.param_space or experiment.config,
        tune_config=tune.TuneConfig(num_samples=experiment.options.sample_count),
        # As overrides, they are exempt from scaling down. Others may be inside a value that the grid replaces.
        overrides={key: value for key, value in experiment.overrides.items() if key.startswith("num_")} or None,
        fit=fit,
    )


def run_search(tuner: Tuner, console: Console) -> None:
    """Run the trials, and print the outcome of each. Raises `RestoreError` if any has failed."""
    results = tuner.fit()
    for index in range(len(results)):
        result = results[index]
        metrics = Metrics(result.metrics or {})
        mean_return = metrics.get_mean_return()
        outcome = f"iteration {metrics.get_value(ITERATION) or 0:.0f}"
        outcome += ", failed" if result.error else "" if mean_return is None else f", return {mean_return:.2f}"
        console.print(sanitize_text(f"{result.path}: {outcome}"))
    if results.num_errors:
        raise RestoreError(
            f"{results.num_errors} of {len(results)} trials failed. Their directories have the errors, in error.txt. "
            "Run the same command to resume them."
        )


def _get_reported_name(metric: str) -> str:
    """Tune ranks checkpoints by the exact name."""
    name = normalize_metric_name(metric)
    if "env_runners/episode_" not in name:
        return metric
    return name if _HAS_RUNNER_SECTION else name.replace("env_runners/", "").replace("_return_", "_reward_")

"""The training loop of `rllib-restore run`. Import it after `require_supported_ray`."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rllib_restore_fix import compat
from rllib_restore_fix.cli.checkpoint_summary import read_stored_result
from rllib_restore_fix.cli.progress import TrainingProgress
from rllib_restore_fix.console import log_safely, sanitize_text, suppress_log_warnings
from rllib_restore_fix.errors import format_suggestion
from rllib_restore_fix.formats.discovery import parse_checkpoint_number
from rllib_restore_fix.manager.stop_conditions import ITERATION, STEPS, Metrics, StopCondition, is_common_metric
from rllib_restore_fix.state.core.run_context import get_run_metadata
from rllib_restore_fix.state.core.stack import get_stack
from rllib_restore_fix.tune.directory_logs import DirectoryLogs, warn_on_failure
from rllib_restore_fix.tune.result_log import PROGRESS_FILE, RESULT_FILE, has_unrelated_logs

if TYPE_CHECKING:
    from rich.console import Console

    from rllib_restore_fix.algorithms import FullStateAlgorithm
    from rllib_restore_fix.cli.experiment import Experiment
    from rllib_restore_fix.formats.discovery import VerifiedCheckpoint
    from rllib_restore_fix.manager.manager import CheckpointManager

_LOG_OWNER = "the run"


@dataclass
class TrainingRun:
    """One invocation of `run` on an experiment with a single trial."""

    experiment: Experiment
    manager: CheckpointManager
    conditions: list[StopCondition]
    fit: bool
    strict: bool
    console: Console

    def train_until_stopped(self) -> None:
        """Train until a condition is met or a signal arrives, resuming from the manager's newest valid checkpoint."""
        manager = self.manager
        with manager, contextlib.ExitStack() as exit_stack:
            checkpoint = manager._open_latest()
            stored_result = read_stored_result(checkpoint) if checkpoint else {}
            if checkpoint and (condition := self._find_met_condition(Metrics(stored_result))):
                self._print(f"{checkpoint.location} is at iteration {checkpoint.iteration} already, with {condition}.")
                return
            algorithm = self._build_algorithm(checkpoint)
            exit_stack.callback(algorithm.stop)
            exit_stack.callback(get_stack(compat.get_config(algorithm)).close_data_readers, algorithm)
            logs = self._open_logs(algorithm, exit_stack)
            exit_stack.callback(manager._save_final_state)  # It needs the readers' positions.
            condition = self._train_iterations(algorithm, logs, Metrics(stored_result))
        if condition:
            self._print(f"Finished iteration {algorithm.iteration} in {manager._directory}, with {condition}.")
        else:
            # It is before `algorithm.iteration` if the signal has also ended runners.
            saved_iteration = manager._latest and parse_checkpoint_number(manager._latest)
            self._print(f"Stopped at iteration {saved_iteration or 0}. Run the same command to resume.")

    def _print(self, text: str) -> None:
        self.console.print(sanitize_text(text))

    def _find_met_condition(self, metrics: Metrics) -> StopCondition | None:
        return next((condition for condition in self.conditions if condition.is_met(metrics)), None)

    def _build_algorithm(self, checkpoint: VerifiedCheckpoint | None) -> FullStateAlgorithm:
        experiment = self.experiment
        # These warnings concern RLlib's internals, which the user cannot change.
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        with suppress_log_warnings():
            algorithm = self.manager._build_algorithm(
                checkpoint, experiment.config, experiment.algorithm_class, experiment.overrides, self.fit, self.strict
            )
        metadata = get_run_metadata(algorithm)
        metadata.is_owned_by_command = True
        if algorithm.restore_report:
            self.console.print(str(algorithm.restore_report))
        for sentence in metadata.scaling_notices:
            self._print(sentence)
        return algorithm

    def _open_logs(self, algorithm: FullStateAlgorithm, exit_stack: contextlib.ExitStack) -> DirectoryLogs | None:
        """Return the logs, truncated at the iteration of `algorithm`, or None if they cannot be written."""
        directory = self.manager._directory
        with warn_on_failure("open the logs", _LOG_OWNER):
            if has_unrelated_logs(directory):
                message = (
                    f"Writing no logs, because {directory} has another program's {RESULT_FILE} or {PROGRESS_FILE}."
                )
                log_safely(logging.WARNING, message)
                return None
            logs = DirectoryLogs(directory, _LOG_OWNER, confirm_lock=self.manager._acquire_lock())
            exit_stack.callback(_close_logs, logs)
            logs.truncate_after(_remove_config(algorithm._last_result or {}) | {ITERATION: algorithm.iteration})
            # A checkpoint must not be durable before the rows of its iterations are.
            self.manager._before_save = lambda: _upload_logs(logs, only_if_overdue=False)
            return logs
        return None

    def _train_iterations(
        self, algorithm: FullStateAlgorithm, logs: DirectoryLogs | None, initial: Metrics
    ) -> StopCondition | None:
        """Return the condition that has ended training, or None if a signal has."""
        stack, ranking_metric = get_stack(compat.get_config(algorithm)), self.manager._retention.metric
        condition, is_first_iteration = None, True
        with TrainingProgress(self.console, self.conditions, initial) as progress:
            while not (condition or self.manager.should_stop):
                result = algorithm.train()
                metrics = Metrics({STEPS: stack.get_lifetime_steps(algorithm)} | result)
                if logs:
                    logs.append_result(_remove_config(result))
                # The manager looks its metric up by the exact name.
                is_saving = self.manager.save(
                    algorithm, {ranking_metric: metrics.get_value(ranking_metric)} if ranking_metric else result
                )
                if logs:
                    logs.write_pending_events()
                    if not is_saving:
                        _upload_logs(logs, only_if_overdue=True)
                progress.show_iteration(metrics)
                if is_first_iteration:
                    _warn_about_absent_metrics([*(each.metric for each in self.conditions), ranking_metric], metrics)
                condition, is_first_iteration = self._find_met_condition(metrics), False
        return condition


def _remove_config(result: Mapping[str, Any]) -> dict[str, Any]:
    """The config may have secrets, and each checkpoint has it."""
    return {key: value for key, value in result.items() if key != "config"}


def _upload_logs(logs: DirectoryLogs, only_if_overdue: bool) -> None:
    with warn_on_failure("upload the logs", _LOG_OWNER):
        logs.upload_files(only_if_overdue)


def _close_logs(logs: DirectoryLogs) -> None:
    with warn_on_failure("close the logs", _LOG_OWNER):
        logs.close()


def _warn_about_absent_metrics(names: list[str | None], metrics: Metrics) -> None:
    """It is no error, because a metric may appear only after the warm-up or an evaluation."""
    for name in dict.fromkeys(filter(None, names)):
        if metrics.get_value(name) is None and not is_common_metric(name):
            suggestion = format_suggestion(name, metrics.values)
            log_safely(logging.WARNING, f"The result has no metric {name!r} so far.{suggestion}")

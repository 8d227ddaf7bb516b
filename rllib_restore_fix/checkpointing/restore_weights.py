"""Restores weights, optimizers, filters and counters from a record, when the installed Ray cannot load the files."""

from __future__ import annotations

import functools
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from rllib_restore_fix import compat
from rllib_restore_fix.checkpointing.stock.foreign_state import ForeignState, read_foreign_state
from rllib_restore_fix.console import log_safely
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.report import RestoreReport, enforce_strict, redact_loss_reasons
from rllib_restore_fix.state.core.part import REPLAY_BUFFER, RestoreContext
from rllib_restore_fix.state.core.stack import get_stack
from rllib_restore_fix.state.core.workers import RUNNER_ROLES, WorkerId, call_on_workers, find_dead_workers
from rllib_restore_fix.state.policy_stack import values
from rllib_restore_fix.state.replay import restore as replay
from rllib_restore_fix.transfer.importing import DEAD_WORKER_REASON, get_policy_ids, plan_import

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
    from ray.rllib.evaluation.rollout_worker import RolloutWorker
    from ray.rllib.policy.policy_map import PolicyMap
    from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
    from ray.rllib.utils.replay_buffers.base import ReplayBufferInterface

    from rllib_restore_fix.checkpointing.plan import RestoreOptions
    from rllib_restore_fix.formats.records import CheckpointRecord
    from rllib_restore_fix.transfer.importing import ImportPlan

_ENV_STEPS_COUNTER = "num_env_steps_sampled"
_NOT_TRANSFERRED_REASON = "it cannot be transferred from this type of checkpoint"


@dataclass
class WeightsRestorePlan:
    """A validated import of each policy in a record. `prepare_weights_restore` creates it."""

    algorithm: Algorithm
    record: CheckpointRecord
    report: RestoreReport
    source_ids: dict[str, str]
    """Maps each of the algorithm's policy ids to the id of the saved policy that it receives."""
    imports: list[ImportPlan]
    restores_counters: bool
    restores_coefficients: bool
    foreign_state: ForeignState

    def apply(self) -> RestoreReport:
        """Apply the imports and the counters, and return the final report."""
        for policy_import in self.imports:
            policy_import.apply(self.algorithm, self.report)
        if self.foreign_state.stats is not None:
            cast("MetricsLogger", self.algorithm.metrics).stats = self.foreign_state.stats
            self.report.restored = sorted([*self.report.restored, "metrics"])
        if self.restores_counters:
            self._apply_counters()
            self.report.restored = sorted([*self.report.restored, "counters"])
        if self.foreign_state.buffer:
            buffer = cast("ReplayBufferInterface", self.algorithm.local_replay_buffer)
            replay.apply_buffer(self.algorithm, buffer, self.foreign_state.buffer, [])
            self.report.restored = sorted({*self.report.restored, REPLAY_BUFFER} - self.report.lost.keys())
        replay.restart_warm_up(self.algorithm)
        log_safely(logging.WARNING, self.report.format_one_line())
        return self.report

    def _apply_counters(self) -> None:
        algorithm, record = self.algorithm, self.record
        config, env_steps = compat.get_config(algorithm), record.counters.get(_ENV_STEPS_COUNTER, 0)
        algorithm._iteration = self.report.iteration
        if compat.get_stack_name(config) == compat.POLICY_STACK:
            algorithm._counters.clear()
            algorithm._counters.update({"num_agent_steps_sampled": env_steps} | record.counters)
            counters = {name: record.policies[source_id].counters for name, source_id in self.source_ids.items()}
            set_counters = functools.partial(_set_policy_counters, env_steps, counters, self.restores_coefficients)
        else:
            missing_steps = env_steps - get_stack(config).get_lifetime_steps(algorithm)
            compat.add_lifetime_steps(cast("MetricsLogger", algorithm.metrics), missing_steps)
            set_counters = functools.partial(_set_runner_counters, env_steps)
        for role in RUNNER_ROLES:
            call_on_workers(algorithm, role, set_counters)
        get_stack(config).finish_restore(algorithm)


def prepare_weights_restore(
    algorithm: Algorithm, record: CheckpointRecord, directory: Path, options: RestoreOptions
) -> WeightsRestorePlan:
    """Match the policies of `record` to those of `algorithm`, without modifying the algorithm.

    `directory` has the files of `record`.

    Raises:
        ConfigError: No policy ids match, or the weights are incompatible with the algorithm's networks.
        RestoreError: `options.strict` is true and some state cannot be restored.
    """
    skip = options.skip
    restores_counters = record.iteration is not None and "counters" not in skip
    report = RestoreReport(record.path, (record.iteration or 0) if restores_counters else algorithm.iteration)
    report.record_skipped_parts(skip)
    source_ids = _match_policy_ids(get_policy_ids(algorithm), record, report)
    imports = [
        plan_import(algorithm, record, source_id, policy_id, report, skip=skip)
        for policy_id, source_id in source_ids.items()
    ]
    foreign_state = _check_foreign_state(algorithm, record, directory, report, skip)
    losses = dict.fromkeys(["env", "rng"], _NOT_TRANSFERRED_REASON)
    if foreign_state.stats is None:
        losses["metrics"] = _NOT_TRANSFERRED_REASON
    if not restores_counters:
        losses["counters"] = "the checkpoint has none, so they are unchanged"
    elif "counters" in record.unreadable:
        losses["counters"] = f"the step counts cannot be read: {record.unreadable['counters']}"
    if replay.get_buffers(algorithm) and not foreign_state.buffer:
        losses[REPLAY_BUFFER] = f"{_NOT_TRANSFERRED_REASON}; it is refilled before learning resumes"
    for role in RUNNER_ROLES:
        losses |= dict.fromkeys(map(str, find_dead_workers(algorithm, role)), DEAD_WORKER_REASON)
    for name, reason in losses.items():
        report.lost.setdefault(name, reason)
    report.lost = redact_loss_reasons(report.lost)
    enforce_strict(report, options.strict)
    return WeightsRestorePlan(
        algorithm, record, report, source_ids, imports, restores_counters, "coefficients" not in skip, foreign_state
    )


def _check_foreign_state(
    algorithm: Algorithm, record: CheckpointRecord, directory: Path, report: RestoreReport, skip: Collection[str]
) -> ForeignState:
    """Return the saved metrics and replay buffer, without those that are skipped or that `algorithm` cannot receive."""
    state, buffer = read_foreign_state(directory, record, compat.get_config(algorithm)), algorithm.local_replay_buffer
    if "metrics" in skip or "counters" in skip:  # The metrics contain the step counts.
        state.stats = None
    context = RestoreContext(lost=report.lost)
    if (
        REPLAY_BUFFER in skip
        or buffer is None
        or not (state.buffer and replay.check_buffer(buffer, state.buffer, context))
    ):
        state.buffer = None
    return state


def _match_policy_ids(current_ids: list[str], record: CheckpointRecord, report: RestoreReport) -> dict[str, str]:
    saved_ids = list(record.policies)
    if len(current_ids) == len(saved_ids) == 1:
        return {current_ids[0]: saved_ids[0]}
    if not set(current_ids) & set(saved_ids):
        raise ConfigError(
            f"{record.path} has the policies {saved_ids}, but this config has {current_ids}. Use import_policy with "
            "policy_id and source_id to map them."
        )
    if unmatched_ids := set(current_ids) ^ set(saved_ids):
        report.lost["modules"] = f"{', '.join(sorted(unmatched_ids))}: in only one of checkpoint and config"
    return {policy_id: policy_id for policy_id in current_ids if policy_id in saved_ids}


def _set_policy_counters(
    env_steps: int,
    counters_by_policy: Mapping[str, Mapping[str, float]],
    with_coefficients: bool,
    worker: RolloutWorker,
    worker_id: WorkerId,
) -> None:
    worker.set_global_vars({"timestep": env_steps})
    policy_map = cast("PolicyMap", worker.policy_map)
    for policy_id in counters_by_policy.keys() & policy_map.keys():
        policy, counters = policy_map[policy_id], counters_by_policy[policy_id]
        policy.num_grad_updates = int(counters.get("num_grad_updates", 0))
        if with_coefficients and "current_kl_coeff" in counters:
            for attribute in ("kl_coeff", "kl_coeff_val"):
                # A configured coefficient of 0 disables the KL loss, and must stay 0.
                if hasattr(policy, attribute) and policy.config["kl_coeff"]:
                    values.set_value(policy, policy, attribute, counters["current_kl_coeff"])


def _set_runner_counters(env_steps: int, runner: SingleAgentEnvRunner, worker_id: WorkerId) -> None:
    from rllib_restore_fix.state.learner_stack.metrics import reset_step_baseline  # Older Ray cannot import it.

    runner.set_state({f"{_ENV_STEPS_COUNTER}_lifetime": env_steps})
    reset_step_baseline(runner, env_steps)

"""Imports one policy into an algorithm: validates it against the primary worker, then sends it to every worker."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from rllib_restore_fix import compat
from rllib_restore_fix.errors import ConfigError, format_suggestion
from rllib_restore_fix.formats.discovery import read_checkpoint
from rllib_restore_fix.formats.records import CheckpointRecord, FilterRecord, PolicyRecord, Slots, Statistics
from rllib_restore_fix.report import RestoreReport
from rllib_restore_fix.state.core.stack import get_stack
from rllib_restore_fix.state.core.workers import (
    ALGORITHM,
    EVAL_RUNNER,
    LEARNER,
    RUNNER,
    WorkerId,
    call_on_workers,
    get_local_worker,
    get_worker_ids,
)
from rllib_restore_fix.state.policy_stack.values import TF_POLICIES
from rllib_restore_fix.transfer import filters
from rllib_restore_fix.transfer.matching import match_weights
from rllib_restore_fix.transfer.model_settings import require_same_activations
from rllib_restore_fix.transfer.networks import Network, wrap_module, wrap_policy

if TYPE_CHECKING:
    from os import PathLike

    import numpy as np
    from fsspec import AbstractFileSystem
    from pyarrow.fs import FileSystem
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.rllib.core.learner.learner import Learner
    from ray.rllib.env.env_runner import EnvRunner
    from ray.rllib.policy.policy import Policy
    from ray.rllib.utils.filter import MeanStdFilter
    from ray.train._internal.session import _TrainingResult

    from rllib_restore_fix.storage.location import Location

    Worker = Algorithm | Learner | EnvRunner

logger = logging.getLogger("rllib_restore_fix")
DEAD_WORKER_REASON = "the worker is down, and receives the weights when it restarts"


def import_policy(
    algo: Algorithm,
    path: str | PathLike[str] | compat.Checkpoint | _TrainingResult | Location,
    policy_id: str | None = None,
    source_id: str | None = None,
    *,
    source_agent: Hashable | None = None,
    filesystem: FileSystem | AbstractFileSystem | None = None,
) -> RestoreReport:
    """Load one policy of a checkpoint or export into the learners and every runner of `algo`.

    The observation filter is imported too, and so is the optimizer state where it is compatible. Target networks are
    reset to the imported weights. Counters do not change. No code stored in the checkpoint is run.

    Args:
        algo: The algorithm to modify.
        path: A checkpoint or export of any supported Ray version, framework and API stack, or a directory of
            checkpoints, in which case the newest valid one is used.
        policy_id: The policy or module of `algo` to replace. Required if it has several and none is named `source_id`.
        source_id: The policy of the checkpoint to import. Required if it has several and none is named `policy_id`.
        source_agent: The agent whose filter to import. Required if the checkpoint has a filter for each agent and
            `source_id` differs from `policy_id`.
        filesystem: The pyarrow or fsspec filesystem of `path`. By default it is inferred from `path`.

    Returns:
        A report of the state that was imported, the state that was not, and the saved tensors that are unused.

    Raises:
        ConfigError: An id is missing or unknown, or the saved network or filter is incompatible with that of `algo`.
            `algo` is then unchanged.
        NoCheckpointError: There is no checkpoint at `path`.
        CorruptCheckpointError: The checkpoint fails verification.
    """
    record, policy_ids = read_checkpoint(path, filesystem), get_policy_ids(algo)
    if policy_id is None and source_id in policy_ids:
        policy_id = source_id
    elif policy_id is None and len(policy_ids) == 1:
        policy_id = policy_ids[0]
    if policy_id is None or policy_id not in policy_ids:
        problem = "several policies" if policy_id is None else f"no policy {policy_id!r}"
        raise ConfigError(
            f"The algorithm has {problem}.{format_suggestion(policy_id, policy_ids)} "
            f"Set policy_id to one of: {', '.join(policy_ids)}."
        )
    if source_id is None and policy_id in record.policies:
        source_id = policy_id
    source_id = record.resolve_policy_id(source_id, "source_id")
    report = RestoreReport(record.path, algo.iteration, imported_policy=policy_id)
    plan_import(algo, record, source_id, policy_id, report, source_agent=source_agent).apply(algo, report)
    if report.lost:
        logger.warning("%s", report.format_one_line())
    return report


@dataclass
class ImportPlan:
    """The validated state of one policy, ready to be sent to the workers. Keys are from `to_portable_keys`."""

    policy_id: str
    weights: dict[Any, np.ndarray]
    target_weights: dict[Any, np.ndarray]
    slots: dict[Any, Slots] | None
    """The optimizer state of each weight. An empty dict resets the optimizers, and None leaves them unchanged."""
    statistics: dict[Hashable, list[Statistics]] = field(default_factory=dict)
    """The filter statistics by agent id."""
    lost: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)

    def apply(self, algorithm: Algorithm, report: RestoreReport) -> None:
        """Write the state to every worker of `algorithm`, and add the unreachable workers to `report`."""
        stack = get_stack(compat.get_config(algorithm))
        stack.discard_requests_in_flight(algorithm)
        stack.wait_until_idle(algorithm)
        for role in (LEARNER, RUNNER, EVAL_RUNNER, ALGORITHM):
            results = call_on_workers(algorithm, role, self._apply_to_worker)
            for worker_id in set(get_worker_ids(algorithm, role)) - results.keys():
                report.lost[str(worker_id)] = DEAD_WORKER_REASON

    def _apply_to_worker(self, worker: Worker, worker_id: WorkerId) -> None:
        if network := _find_network(worker, worker_id, self.policy_id):
            if self.weights:
                network.set_weights(self.weights)
                network.reset_targets()
                network.set_weights(self.target_weights)
            if self.slots is not None:
                network.set_slots(self.slots)
        for agent_id, observation_filter in _get_filters(worker, worker_id, self.policy_id).items():
            if agent_id in self.statistics:
                filters.set_statistics(observation_filter, self.statistics[agent_id])
                if hasattr(worker, "filters"):
                    # After a stock restore, the filter that a RolloutWorker synchronizes is not the connector's.
                    worker.filters[self.policy_id] = observation_filter


def get_policy_ids(algorithm: Algorithm) -> list[str]:
    """Return the sorted ids of the policies or modules of `algorithm`.

    Raises:
        ConfigError: `algorithm` is the TensorFlow DreamerV3, which does not support imports.
    """
    config = compat.get_config(algorithm)
    if compat.get_stack_name(config) == compat.TF_DREAMER:
        raise ConfigError("This Ray's DreamerV3 can restore only its own checkpoints.")
    primary = get_stack(config).primary_worker
    return list(call_on_workers(algorithm, primary.role, _list_policy_ids, only=[primary])[primary])


def plan_import(
    algorithm: Algorithm,
    record: CheckpointRecord,
    source_id: str,
    policy_id: str,
    report: RestoreReport,
    *,
    skip: Collection[str] = ("target_networks",),
    source_agent: Hashable | None = None,
) -> ImportPlan:
    """Validate the import of one policy without modifying `algorithm`.

    Args:
        algorithm: The algorithm to import into.
        record: The parsed checkpoint.
        source_id: The policy of `record` to import.
        policy_id: The policy or module of `algorithm` to replace.
        report: Updated with the state that applying the plan restores and loses.
        skip: The names of the parts not to import.
        source_agent: The agent whose filter to import, if the policy has a filter for each agent.

    Raises:
        ConfigError: The saved network or filter is incompatible with that of `algorithm`.
    """
    config = compat.get_config(algorithm)
    source, primary = record.policies[source_id], get_stack(config).primary_worker
    label = f"The policy {source_id!r} of {record.path}"
    plan_network = functools.partial(_plan_network, source, policy_id, label, skip)
    plan = call_on_workers(algorithm, primary.role, plan_network, only=[primary])[primary]
    unreadable = record.get_unreadable_pieces(source_id)
    if "connectors" not in skip and "connectors" not in unreadable:
        saved = source.filters
        if source_agent is not None:
            saved = {None: _get_agent_filter(source, source_agent, label)}
        if len(saved) > 1 and source_id != policy_id:
            raise _make_ambiguous_filter_error(saved, label)
        _plan_filters(algorithm, plan, saved, label)
    for name in unreadable.keys() & {"weights", "optimizers", "connectors"} - set(skip):
        plan.lost[name] = f"it cannot be read: {unreadable[name]}"
    if source.config.get("normalize_actions", config.normalize_actions) != config.normalize_actions:
        plan.lost["action scaling"] = f"it was trained with normalize_actions={source.config['normalize_actions']}"
    parts = {
        "weights": plan.weights,
        "target_networks": plan.target_weights,
        "optimizers": plan.slots,
        "connectors": plan.statistics,
    }
    report.lost |= {name: f"{policy_id}: {reason}" for name, reason in plan.lost.items() if name not in report.lost}
    report.restored = sorted({*report.restored, *filter(parts.get, parts)} - report.lost.keys())
    report.unused += [f"{source_id}: {name}" for name in plan.unused]
    return plan


def _get_agent_filter(source: PolicyRecord, agent_id: Hashable, label: str) -> FilterRecord:
    if agent_id not in source.filters:
        raise ConfigError(f"{label} has no filter for the agent {agent_id!r}, only for {list(source.filters)}.")
    return source.filters[agent_id]


def _make_ambiguous_filter_error(agent_ids: Collection[Hashable], label: str) -> ConfigError:
    return ConfigError(f"{label} has a filter for each agent. Set source_agent to one of: {list(agent_ids)}.")


def _plan_network(
    source: PolicyRecord, policy_id: str, label: str, skip: Collection[str], worker: Worker, worker_id: WorkerId
) -> ImportPlan:
    """Match `source` with the network of the primary worker. Runs in that worker's process."""
    if "weights" in skip:
        return ImportPlan(policy_id, {}, {}, None)
    network = _find_network(worker, worker_id, policy_id)
    if network is None:
        if source.weights:
            raise ConfigError(f"{label} has weights, but the policy {policy_id!r} has no torch or TensorFlow model.")
        return ImportPlan(policy_id, {}, {}, None)
    if not source.weights and network.describe().weights:
        raise ConfigError(f"{label} has no weights, but the policy {policy_id!r} has a model. Select another policy.")
    description = network.describe()
    matched = match_weights(source, description, label)
    require_same_activations(source, description.weight_format, network.get_settings(), label)
    weights = network.to_portable_keys(matched.weights)
    targets, slots = network.to_portable_keys(matched.target_weights), network.to_portable_keys(matched.slots)
    plan = ImportPlan(policy_id, weights, {} if "target_networks" in skip else targets, slots, unused=matched.unused)
    if "optimizers" in skip:
        plan.slots = {}
    elif optimizer_names := network.find_optimizers_without_state(slots):
        plan.lost["optimizers"] = (
            f"the checkpoint has no compatible state for optimizer {', '.join(optimizer_names)}, which is reinitialized"
        )
    has_targets = description.target_names or hasattr(getattr(network, "policy", None), "target_model")
    if has_targets and not targets and "target_networks" not in skip:
        plan.lost["target_networks"] = "the checkpoint has no compatible ones; they are set from the online networks"
    if matched.missing:
        plan.lost["coefficients"] = f"RLlib's files do not contain {', '.join(matched.missing)}, which is unchanged"
    return plan


def _plan_filters(algorithm: Algorithm, plan: ImportPlan, saved: dict[Hashable, FilterRecord], label: str) -> None:
    """Add the statistics of the filters `saved` to `plan`, for each agent that uses the plan's policy."""
    if WorkerId(RUNNER, 0) in get_worker_ids(algorithm, RUNNER):
        current = _get_filters(get_local_worker(algorithm, RUNNER), WorkerId(RUNNER, 0), plan.policy_id)
    else:
        current = _get_filters(algorithm, WorkerId(ALGORITHM, 0), plan.policy_id)
    if current and None not in current:
        config = compat.get_config(algorithm)
        current = {agent_id: current[agent_id] for agent_id in current if _is_mapped(config, agent_id, plan.policy_id)}
        if not current:
            if saved:
                plan.lost["connectors"] = "no agent is mapped to this policy, so its filter is not imported"
            return
    if saved and not current:
        raise ConfigError(
            f"{label} was trained on filtered observations, but this config has no MeanStdFilter. Add one, as "
            "observation_filter on the Policy stack or in env_to_module_connector on the Learner stack."
        )
    if current and not saved:
        plan.lost["connectors"] = "the checkpoint has no filter, so the current statistics are unchanged"
        return
    for agent_id, current_filter in current.items():
        if len(saved) > 1 and agent_id not in saved:
            raise _make_ambiguous_filter_error(saved, label)
        saved_filter = saved.get(agent_id) or next(iter(saved.values()))
        plan.statistics[agent_id] = filters.reshape_statistics(current_filter, saved_filter, label)
        if (current_filter.clip or math.inf) != (saved_filter.clip or math.inf):
            plan.lost["filter clipping"] = f"clip was {saved_filter.clip}, and is now {current_filter.clip}"


def _is_mapped(config: AlgorithmConfig, agent_id: Hashable, policy_id: str) -> bool:
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

    return bool(config.policy_mapping_fn(agent_id, MultiAgentEpisode()) == policy_id)  # type: ignore[call-arg]


def _list_policy_ids(worker: Worker, worker_id: WorkerId) -> list[str]:
    if hasattr(worker, "policy_map"):
        return sorted(worker.policy_map.keys())
    return sorted(cast("Learner", worker).module.keys())


def _find_network(worker: Worker, worker_id: WorkerId, policy_id: str) -> Network | None:
    """Return the worker's copy of the network `policy_id`, or None if it has none."""
    if hasattr(worker, "policy_map"):
        policy = worker.policy_map[policy_id] if policy_id in worker.policy_map else None  # noqa: SIM401
        # A scripted policy has no model.
        has_model = getattr(policy, "model", None) is not None or hasattr(policy, "state_dict")
        return wrap_policy(cast("Policy", policy)) if has_model or isinstance(policy, TF_POLICIES) else None
    if worker_id.role == ALGORITHM:
        return None
    # Older Ray cannot import the Learner stack.
    from rllib_restore_fix.state.learner_stack.weights import get_modules

    module = get_modules(worker).get(policy_id)
    if module is None:
        return None
    return wrap_module(module, cast("Learner", worker) if worker_id.role == LEARNER else None, policy_id)


def _get_filters(worker: Worker, worker_id: WorkerId, policy_id: str) -> dict[Hashable, MeanStdFilter]:
    if hasattr(worker, "policy_map"):
        return filters.get_policy_filters(worker.policy_map[policy_id]) if policy_id in worker.policy_map else {}
    attribute = "env_to_module_connector" if worker_id.role == ALGORITHM else "_env_to_module"
    return filters.get_pipeline_filters(getattr(worker, attribute, None))

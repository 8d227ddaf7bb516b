"""The counters that drive schedules, exploration, warm-up and target updates, and the metrics' episode history."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

from rllib_restore_fix.state.core.attributes import select_attributes, set_attributes
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.policy_stack import values
from rllib_restore_fix.state.policy_stack.per_policy import make_worker_part

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.evaluation.rollout_worker import RolloutWorker
    from ray.rllib.policy.policy import Policy

_POLICY_ATTRIBUTES = ("global_timestep", "num_grad_updates", "global_step", "cur_iter")
_WORKER_ATTRIBUTES = ("global_vars", "weights_seq_no")
_ALGORITHM_ATTRIBUTES = (
    "_iteration", "_time_total", "_timesteps_total", "_episodes_total", "_counters", "_evaluation_weights_seq_number",
)  # fmt: skip
_METRICS_ATTRIBUTES = ("_episode_history", "_episodes_to_be_collected", "evaluation_metrics")


class WorkerCountersState(TypedDict):
    """The stored counters of one worker, by attribute name."""

    worker: dict[str, Any]
    policies: dict[str, dict[str, Any]]


def _capture_policy_counters(policy: Policy, context: SaveContext) -> dict[str, Any]:
    return {name: values.get_value(policy, policy, name) for name in select_attributes(policy, _POLICY_ATTRIBUTES)}


def _apply_policy_counters(policy: Policy, saved: dict[str, Any], context: RestoreContext) -> None:
    for name in saved.keys() & select_attributes(policy, _POLICY_ATTRIBUTES).keys():
        values.set_value(policy, policy, name, saved[name])


POLICY_COUNTERS: Part[Policy, dict[str, Any]] = Part("counters", _capture_policy_counters, _apply_policy_counters)
_ALL_POLICY_COUNTERS = make_worker_part(POLICY_COUNTERS)


def _capture_worker_counters(worker: RolloutWorker, context: SaveContext) -> WorkerCountersState:
    return {
        "worker": select_attributes(worker, _WORKER_ATTRIBUTES),
        "policies": _ALL_POLICY_COUNTERS.capture(worker, context) or {},
    }


def _apply_worker_counters(worker: RolloutWorker, saved: WorkerCountersState, context: RestoreContext) -> None:
    set_attributes(worker, saved["worker"])
    _ALL_POLICY_COUNTERS.apply(worker, saved["policies"], context)


def _make_attributes_part(part_name: str, attribute_names: tuple[str, ...]) -> Part[Algorithm, dict[str, Any]]:
    return Part(
        part_name,
        lambda algorithm, context: select_attributes(algorithm, attribute_names),
        lambda algorithm, saved, context: set_attributes(algorithm, saved),
    )


WORKER_COUNTERS: Part[RolloutWorker, WorkerCountersState] = Part(
    "counters", _capture_worker_counters, _apply_worker_counters, replicated=True
)
ALGORITHM_COUNTERS = _make_attributes_part("counters", _ALGORITHM_ATTRIBUTES)
ALGORITHM_METRICS = _make_attributes_part("metrics", _METRICS_ATTRIBUTES)

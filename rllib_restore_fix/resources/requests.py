"""The resources that a config requests, and whether the available resources can satisfy them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rllib_restore_fix.compat.config_view import ConfigView

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

Resources = dict[str, float]
"""Maps a resource name, such as "CPU", to an amount."""
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class AvailableResources:
    """The resources that an algorithm can use."""

    nodes: tuple[Resources, ...]
    """The free resources of each node."""
    local_gpus: float | None = None
    """The number of GPUs visible to a learner in this process. None under Tune, which schedules that process too."""


@dataclass(frozen=True)
class ResourceRequest:
    """A request for `count` identical actors."""

    description: str
    count: int
    resources_per_actor: Resources


def get_resource_requests(config: AlgorithmConfig | ConfigView, under_tune: bool) -> list[ResourceRequest]:
    """Return a request for each kind of actor that `config` starts. Under Tune, the main process is one of them."""
    view = ConfigView(config)
    learner_count, aggregator_count = view.num_learners, view.num_aggregator_actors_per_learner
    learner_gpus, learner_cpus = view.num_gpus_per_learner, view.num_cpus_per_learner
    if learner_cpus == "auto":
        learner_cpus = 0 if learner_gpus else 1
    # Tune puts a learner's aggregators in that learner's placement group bundle.
    bundled_count = aggregator_count if under_tune and learner_count else 0
    main_cpus = view.num_cpus_for_main_process
    main_resources = _make_resources(
        main_cpus if learner_count else max(main_cpus, learner_cpus),
        0 if learner_count else learner_gpus,
        view.custom_resources_for_main_process,
    )
    learner_resources = _make_resources(learner_cpus + bundled_count, learner_gpus, view.custom_resources_per_learner)
    requests = [
        ResourceRequest("main process", 1 if under_tune else 0, main_resources),
        ResourceRequest("learners", learner_count, learner_resources),
        ResourceRequest(
            "env runners",
            view.num_env_runners if view.is_online else 0,
            _get_runner_resources(view.get, "env_runner"),
        ),
        ResourceRequest(
            "evaluation runners",
            view.evaluation_num_env_runners,
            _get_runner_resources(view.get_evaluation_value, "env_runner"),
        ),
        ResourceRequest(
            "offline evaluation runners",
            view.num_offline_eval_runners,
            _get_runner_resources(view.get, "offline_eval_runner"),
        ),
        ResourceRequest("aggregators", (aggregator_count - bundled_count) * (learner_count or 1), {"CPU": 1}),
    ]
    if view.is_offline:
        options = view.map_batches_kwargs
        concurrency = options.get("concurrency") or max(2, learner_count)
        preprocessor_count = concurrency if isinstance(concurrency, int) else concurrency[0]
        preprocessor_resources = _make_resources(options.get("num_cpus", 1), options.get("num_gpus", 0), None)
        requests.append(ResourceRequest("data preprocessors", preprocessor_count, preprocessor_resources))
        requests.append(ResourceRequest("data readers", 1, {"CPU": 1}))
    return [request for request in requests if request.count and request.resources_per_actor]


def is_schedulable(config: AlgorithmConfig | ConfigView, available: AvailableResources) -> bool:
    """Return whether `available` satisfies all resource requests of `config`, including a local learner's GPUs."""
    view = ConfigView(config)
    if available.local_gpus is not None and not view.num_learners and view.num_gpus_per_learner > available.local_gpus:
        return False
    return can_schedule_requests(get_resource_requests(view, under_tune=available.local_gpus is None), available.nodes)


def can_schedule_requests(requests: list[ResourceRequest], nodes: tuple[Resources, ...]) -> bool:
    """Return whether a greedy assignment schedules every actor in `requests` on `nodes`."""

    def get_priority(request: ResourceRequest) -> tuple[int, float]:
        return -len(request.resources_per_actor.keys() - {"CPU"}), -sum(request.resources_per_actor.values())

    remaining_nodes = [dict(node) for node in nodes]
    # The most constrained requests come first, so that CPU-only actors do not fill the only nodes that suit them.
    for request in sorted(requests, key=get_priority):
        unscheduled_count, amounts = request.count, request.resources_per_actor.items()
        for node in remaining_nodes:
            capacities = (_compute_capacity(node.get(name, 0), name, amount) for name, amount in amounts)
            scheduled_count = min(unscheduled_count, *capacities)
            for name, amount in amounts:
                node[name] = node.get(name, 0) - scheduled_count * amount
            unscheduled_count -= scheduled_count
        if unscheduled_count:
            return False
    return True


def describe_resource_shortfall(config: AlgorithmConfig | ConfigView, available: AvailableResources) -> str:
    """Return a clause, starting with "needs", that compares the requests of `config` with `available`."""
    view = ConfigView(config)
    requests = get_resource_requests(view, under_tune=available.local_gpus is None)
    required: Resources = defaultdict(float)
    for request in requests:
        for name, amount in request.resources_per_actor.items():
            required[name] += amount * request.count
    clauses = []
    if requests:
        actors = "; ".join(
            f"{request.count:d} {request.description} with {_format_resources(request.resources_per_actor)}"
            for request in requests
        )
        free = {name: sum(node.get(name, 0) for node in available.nodes) for name in required}
        clauses.append(
            f"needs {_format_resources(required)} ({actors}), and the cluster has {_format_resources(free)} free"
        )
    if available.local_gpus is not None and not view.num_learners and view.num_gpus_per_learner:
        clauses.append(f"needs {view.num_gpus_per_learner:g} GPU in this process, which sees {available.local_gpus:g}")
    return "; ".join(clauses)


def _make_resources(cpus: float, gpus: float, custom_resources: Resources | None) -> Resources:
    amounts = {"CPU": cpus, "GPU": gpus, **(custom_resources or {})}
    return {name: amount for name, amount in amounts.items() if amount}


def _get_runner_resources(get_setting: Callable[[str], Any], actor_type: str) -> Resources:
    return _make_resources(
        get_setting(f"num_cpus_per_{actor_type}"),
        get_setting(f"num_gpus_per_{actor_type}"),
        get_setting(f"custom_resources_per_{actor_type}"),
    )


def _compute_capacity(free: float, name: str, amount: float) -> int:
    """Return how many actors that each take `amount` of the resource `name` can run on `free` units of it."""
    if name == "GPU" and amount < 1:
        # A fractional GPU cannot span two devices.
        device_count, remainder = math.floor(free + _TOLERANCE), (free + _TOLERANCE) % 1
        return device_count * _divide_amount(1, amount) + _divide_amount(remainder, amount)
    return _divide_amount(free, amount)


def _divide_amount(free: float, amount: float) -> int:
    return max(0, math.floor(free / amount + _TOLERANCE))


def _format_resources(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items())

"""Queries the Ray cluster for its available resources, after giving an autoscaler time to add nodes."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import ray
import torch
from ray.rllib.utils.tf_utils import get_gpu_devices

from rllib_restore_fix import compat
from rllib_restore_fix.config.fingerprint import get_public_name
from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.resources.autoscaler import is_autoscaled, wait_for_autoscaler
from rllib_restore_fix.resources.requests import (
    AvailableResources,
    ResourceRequest,
    Resources,
    describe_resource_shortfall,
    get_resource_requests,
    is_schedulable,
)
from rllib_restore_fix.resources.scaling import compute_scaled_settings, make_insufficient_resources_error

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

RELEASE_TIMEOUT_S = 3
"""How long to wait for recently stopped actors to release their resources."""


def get_available_resources(config: AlgorithmConfig, under_tune: bool = False) -> AvailableResources:
    """Return the resources that are free for the actors of `config`.

    Starts Ray if `config` needs a cluster. If too little is free, first waits for an autoscaler to add nodes and for
    stopped actors to release their resources.

    Args:
        config: The config whose requests determine what to wait for.
        under_tune: Whether Tune schedules the algorithm's main process too.

    Raises:
        RestoreError: Ray is connected through Ray Client, or would be once it is started.
    """
    _reject_ray_client()
    local_gpus = None if under_tune else _count_local_gpus(config)
    requests = get_resource_requests(config, under_tune)
    if not requests and not ray.is_initialized() and is_schedulable(config, AvailableResources((), local_gpus)):
        return AvailableResources((), local_gpus)
    if not ray.is_initialized():
        ray.init()
    group = ray.util.get_current_placement_group()
    if group is not None and ray.get_runtime_context().should_capture_child_tasks_in_placement_group:
        # This process occupies the first bundle, and its actors can be scheduled only in the others.
        return AvailableResources(tuple(group.bundle_specs[1:]), local_gpus)

    def query_cluster() -> AvailableResources:
        return AvailableResources(tuple(compat.get_available_resources_per_node()), local_gpus)

    if not is_schedulable(config, query_cluster()) and is_autoscaled():
        wait_for_autoscaler(requests)
    deadline = time.monotonic() + RELEASE_TIMEOUT_S
    while (
        not is_schedulable(config, available := query_cluster())
        and time.monotonic() < deadline
        and _is_requested_resource_in_use(available, requests)
    ):
        time.sleep(0.1)
    return available


def get_total_resources() -> AvailableResources:
    """Return the resources of all running nodes, including those in use, as available to a Tune trial."""
    return AvailableResources(tuple(node["Resources"] for node in ray.nodes() if node["Alive"]))


def scale_to_cluster(
    config: AlgorithmConfig, fit: bool, fixed_settings: Collection[str], under_tune: bool = False
) -> tuple[dict[str, Any], dict[str, str]]:
    """Modify `config` so that the cluster can schedule it.

    Args:
        config: The config to modify.
        fit: Whether to scale down. If false, a config that cannot be scheduled is an error.
        fixed_settings: The public names of the settings that must keep their values.
        under_tune: Whether Tune schedules the algorithm's main process too.

    Returns:
        The previous value of each changed attribute, and the reason for each change by the setting's public name.

    Raises:
        ConfigError: The config cannot be scheduled, and `fit` is false or scaling down does not suffice.
    """
    available = get_available_resources(config, under_tune)
    if not fit and not is_schedulable(config, available):
        raise make_insufficient_resources_error(
            config, available, "Use fit=True to scale it down, or lower it with overrides."
        )
    reason = f"scaled down: the config {describe_resource_shortfall(config, available)}"
    changes = compute_scaled_settings(config, available, fixed_settings)
    requested = {key: getattr(config, key) for key in changes}
    vars(config).update(changes)
    return requested, dict.fromkeys(map(get_public_name, changes), reason)


def _reject_ray_client() -> None:
    will_connect = not ray.is_initialized() and os.environ.get("RAY_ADDRESS", "").startswith("ray://")
    if will_connect or ray.util.client.ray.is_connected():
        raise RestoreError(
            "An algorithm cannot be built from a checkpoint through Ray Client (a ray:// address), which does not "
            "report the resources of each node. Submit the script with `ray job submit`, or run it on a cluster node."
        )


def _count_local_gpus(config: AlgorithmConfig) -> int:
    return int(torch.cuda.device_count()) if config.framework_str == "torch" else len(get_gpu_devices())


def _is_requested_resource_in_use(available: AvailableResources, requests: list[ResourceRequest]) -> bool:
    used: Resources = defaultdict(float)
    for node in get_total_resources().nodes:
        for name, amount in node.items():
            used[name] += amount
    for node in available.nodes:
        for name, amount in node.items():
            used[name] -= amount
    return any(used[name] > 0 for request in requests for name in request.resources_per_actor)

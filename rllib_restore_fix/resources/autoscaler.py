"""Determines whether an autoscaler manages the cluster, and waits for it to add nodes."""

from __future__ import annotations

import json
import logging
import re
import time
from typing import TYPE_CHECKING, NamedTuple

import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental.internal_kv import _internal_kv_get

if TYPE_CHECKING:
    from rllib_restore_fix.resources.requests import ResourceRequest

logger = logging.getLogger("rllib_restore_fix")
FIRST_REPORT_TIMEOUT_S = 60
"""How long to wait for an autoscaler's first report. A cluster that was started with `--no-monitor` never has one."""
IDLE_TIMEOUT_S = 20
"""How long to wait for an autoscaler that is not launching any node."""
TOTAL_TIMEOUT_S = 1800
# On a fixed cluster, autoscaler v1 only monitors, and names each node's type after the node's id.
_FIXED_NODE_TYPE = re.compile(r"node_[0-9a-f]{56}")
# The clusters for which `FIRST_REPORT_TIMEOUT_S` has expired.
_clusters_without_report: set[str] = set()


class AutoscalerStatus(NamedTuple):
    """What is known of the autoscaler. Until it has reported, `is_managed` can be false on a managed cluster."""

    has_reported: bool
    is_managed: bool
    pending_node_count: int


def is_autoscaled() -> bool:
    """Return whether an autoscaler manages the cluster, after waiting for its first report."""
    if _has_started_cluster():
        return False
    status = _read_status()
    if status.has_reported or _get_cluster_id() in _clusters_without_report:
        return status.is_managed
    logger.warning("Waiting up to %d s for the autoscaler's first report.", FIRST_REPORT_TIMEOUT_S)
    deadline = time.monotonic() + FIRST_REPORT_TIMEOUT_S
    while not (status := _read_status()).has_reported and time.monotonic() < deadline:
        time.sleep(0.2)
    if not status.has_reported:
        _clusters_without_report.add(_get_cluster_id())
    return status.is_managed


def wait_for_autoscaler(requests: list[ResourceRequest]) -> None:
    """Reserve resources for every requested actor, and wait until the autoscaler stops adding nodes.

    No API reports an autoscaler's limits.
    """
    logger.warning("Waiting for the autoscaler to add nodes.")
    groups = [
        ray.util.placement_group([request.resources_per_actor]) for request in requests for _ in range(request.count)
    ]
    try:
        pending = [group.ready() for group in groups]
        last_progress_time = time.monotonic()
        deadline = last_progress_time + TOTAL_TIMEOUT_S
        while pending and time.monotonic() < min(last_progress_time + IDLE_TIMEOUT_S, deadline):
            ready, pending = ray.wait(pending, num_returns=len(pending), timeout=1)
            if ready or _read_status().pending_node_count:
                last_progress_time = time.monotonic()
    finally:
        for group in groups:
            ray.util.remove_placement_group(group)


def _has_started_cluster() -> bool:
    """Return whether this process's `ray.init` started the cluster, which then has no autoscaler."""
    return bool(ray._private.worker.global_worker.node.is_head())


def _get_cluster_id() -> str:
    """Return the id of the driver's node, which unlike the cluster's address is not reused by a later cluster."""
    return str(ray.get_runtime_context().get_node_id())


def _read_status() -> AutoscalerStatus:
    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        is_managed = any(node.instance_id for node in [*status.active_nodes, *status.idle_nodes])
        # Here the nodes show whether the cluster is managed. The version is 0 until the autoscaler has run once.
        has_reported = not is_managed or status.stats.autoscaler_version != "0"
        return AutoscalerStatus(has_reported, is_managed, len(status.pending_launches) + len(status.pending_nodes))
    report = json.loads(_internal_kv_get("__autoscaling_status") or "{}").get("autoscaler_report") or {}
    pending_types = [*report.get("pending_launches", ()), *(node[1] for node in report.get("pending_nodes", ()))]
    # An early report can list the head node as pending or as failed, or list no node.
    node_types = [
        *report.get("active_nodes", ()),
        *pending_types,
        *(node[1] for node in report.get("failed_nodes", ())),
    ]
    is_managed = not all(map(_FIXED_NODE_TYPE.fullmatch, node_types))
    return AutoscalerStatus(bool(node_types), is_managed, len(pending_types))

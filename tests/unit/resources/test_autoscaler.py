"""The autoscaler's status is simulated here. `test_small_cluster.py` starts real autoscalers."""

import json
from types import SimpleNamespace

import pytest

from rllib_restore_fix.resources import autoscaler

FIXED_NODE_TYPE = "node_" + "0f" * 28


def make_status(**report):
    empty_report = {"active_nodes": {}, "pending_nodes": [], "pending_launches": {}, "failed_nodes": []}
    return json.dumps({"autoscaler_report": empty_report | report})


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    clock.monotonic = lambda: clock.seconds
    clock.sleep = lambda seconds: setattr(clock, "seconds", clock.seconds + seconds)
    monkeypatch.setattr(autoscaler, "time", clock)
    monkeypatch.setattr(autoscaler, "is_autoscaler_v2", lambda: False)
    monkeypatch.setattr(autoscaler, "_has_started_cluster", lambda: False)
    monkeypatch.setattr(autoscaler, "_get_cluster_id", lambda: "cluster")
    monkeypatch.setattr(autoscaler, "_clusters_without_report", set())
    return clock


@pytest.mark.parametrize("early_status", [None, json.dumps({"load_metrics_report": {}}), make_status()], ids=range(3))
@pytest.mark.parametrize(
    ("report", "is_managed"),
    [
        ({"active_nodes": {"head": 1}}, True),
        ({"active_nodes": {"node_large": 1}}, True),
        ({"pending_nodes": [["127.0.0.1", "head", "setting-up"]]}, True),
        ({"active_nodes": {FIXED_NODE_TYPE: 1}}, False),
        ({"failed_nodes": [["127.0.0.1", FIXED_NODE_TYPE]]}, False),
    ],
    ids=["active", "type_with_node_prefix", "pending", "fixed", "fixed_without_heartbeat"],
)
def test_first_report_decides(clock, monkeypatch, early_status, report, is_managed):
    status = make_status(**report)
    monkeypatch.setattr(autoscaler, "_internal_kv_get", lambda key: early_status if clock.seconds < 30 else status)
    assert autoscaler.is_autoscaled() == is_managed
    assert clock.seconds == pytest.approx(30, abs=1)


def test_cluster_without_a_monitor_is_waited_for_once(clock, monkeypatch):
    monkeypatch.setattr(autoscaler, "_internal_kv_get", lambda key: None)
    assert [autoscaler.is_autoscaled(), autoscaler.is_autoscaled()] == [False, False]
    assert clock.seconds == pytest.approx(autoscaler.FIRST_REPORT_TIMEOUT_S, abs=1)

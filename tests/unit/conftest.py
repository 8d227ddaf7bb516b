import os
from concurrent.futures import Future

import pytest
import ray

from rllib_restore_fix.storage import threads


def reject_ray_init(*args, **kwargs):
    pytest.fail("A unit test called ray.init, directly or through a Ray API. Move it to tests/integration.")


@pytest.fixture(scope="module", autouse=True)
def forbid_ray_init():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray, "init", reject_ray_init)
        yield


@pytest.fixture
def skip_fsync(monkeypatch):
    """Syncing protects only against a power failure. Even a process that is killed loses no written data."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


class InlineExecutor:
    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


@pytest.fixture
def run_tasks_inline(monkeypatch):
    """With threads, the number of states that a save passes varies, so a larger `kill_index` can be an earlier line."""
    monkeypatch.setattr(threads, "_get_executor", lambda pool, process_id: InlineExecutor())


def pytest_runtest_setup(item):
    if "cluster" in item.fixturenames:
        pytest.fail("A unit test requested the cluster fixture. Move it to tests/integration.")

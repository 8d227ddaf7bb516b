import os
import re
import tarfile
from pathlib import Path

import pytest
from loopback import confine_ray
from support import preloaded_interpreter
from support.installed import HAS_SEARCHERS, HAS_TENSORFLOW, IS_OLD_RAY, RAY_MINOR

pytest.register_assert_rewrite("support.old_checkpoints", "support.resuming", "support.tuning", "support.upgrading")
confine_ray()
# Ray's workers and the tests' child processes import the environments and scenarios from here.
os.environ["PYTHONPATH"] = str(Path(__file__).parent)
# RLlib orders string agent ids by their hashes.
os.environ["PYTHONHASHSEED"] = "0"
# Ray would start an idle worker for each of the cluster's CPUs, most of which no test uses.
os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
# Ray lowers its workers' scheduling priority, so a test that waits for one would be starved by concurrent tests.
os.environ.update(RAY_worker_niceness="0")
if os.environ.pop("PRELOAD_INTERPRETERS", None):
    preloaded_interpreter.start_server()


def pytest_ignore_collect(collection_path):
    """Skip a file whose markers exclude the installed Ray before importing it, because its imports can fail there."""
    if not collection_path.match("test_*.py"):
        return None
    source = collection_path.read_text()
    if IS_OLD_RAY:
        return not re.search(r"mark\.(any_ray|old_ray)\b", source) or None
    return bool(re.search(r"^pytestmark = .*mark\.old_ray\b", source, re.MULTILINE)) or None


def is_supported(item):
    markers = {marker.name for marker in item.iter_markers()}
    if "tensorflow" in markers and not HAS_TENSORFLOW:
        return False
    if "searchers" in markers and not HAS_SEARCHERS:
        return False
    return bool(markers & {"any_ray", "old_ray"}) if IS_OLD_RAY else "old_ray" not in markers


def assign_xdist_group(item):
    """Tests that share a module-scoped fixture run in one xdist worker. All others are distributed one by one."""
    definitions = item._fixtureinfo.name2fixturedefs.values()
    fixtures_of_module = [
        overrides[-1] for overrides in definitions if overrides[-1].func.__module__ == item.module.__name__
    ]
    if any(fixture.scope == "module" for fixture in fixtures_of_module) and not item.get_closest_marker("xdist_group"):
        item.add_marker(pytest.mark.xdist_group(item.module.__name__))


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in its own implementation of this hook.
def pytest_collection_modifyitems(config, items):
    """Deselect the tests that need another Ray version or a missing library, and group the others."""
    config.hook.pytest_deselected(items=[item for item in items if not is_supported(item)])
    items[:] = filter(is_supported, items)
    for item in items:
        assign_xdist_group(item)


@pytest.fixture(autouse=True)
def isolate_staging_directory(monkeypatch, tmp_path_factory):
    """Before Ray 2.10, Tune stages experiments in a directory per name, and would upload an earlier test's files."""
    if RAY_MINOR < 10:
        monkeypatch.setenv("RAY_AIR_LOCAL_CACHE_DIR", str(tmp_path_factory.mktemp("staging")))


@pytest.fixture(scope="session")
def cluster():
    """One Ray cluster for this process and the children that it passes the address to."""
    import ray

    ray.shutdown()  # An older Ray starts a cluster implicitly for any algorithm.
    context = ray.init(num_cpus=12, include_dashboard=False, log_to_driver=False, object_store_memory=300 << 20)
    yield context.address_info["gcs_address"]
    ray.shutdown()


@pytest.fixture(scope="session")
def fixtures(tmp_path_factory):
    """Contains a directory for each archive in `fixtures/`. Tests must not modify them."""
    directory = tmp_path_factory.mktemp("fixtures")
    for file in (Path(__file__).parent / "fixtures").glob("*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extractall(directory / file.name.removesuffix(".tar.xz"), filter="data")
    return directory

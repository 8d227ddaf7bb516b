"""The package's exports can be imported, listed and probed on every supported Ray."""

import subprocess
import sys

import pytest

import rllib_restore_fix
from rllib_restore_fix import ConfigError, NoCheckpointError, RestoreError, compat
from rllib_restore_fix.constants import ALGORITHM_NAMES

pytestmark = pytest.mark.any_ray


def run_import(statement):
    namespace = {}
    exec(statement, namespace)
    return namespace.keys() - {"__builtins__"}


@pytest.fixture
def ray_without_tqc(monkeypatch):
    """Make TQC unavailable, as it is before Ray 2.61."""
    monkeypatch.setitem(sys.modules, "ray.rllib.algorithms.tqc.tqc", None)


def test_star_import_provides_every_available_export():
    unavailable_names = set()
    for name in ALGORITHM_NAMES:
        try:
            compat.get_algorithm_class(name)
        except ConfigError:
            unavailable_names.add(f"Restorable{name}")
    imported_names = run_import("from rllib_restore_fix import *")
    assert imported_names == set(rllib_restore_fix._EXPORTED_NAMES) - unavailable_names
    assert imported_names >= rllib_restore_fix._LAZY_EXPORT_MODULES.keys() - unavailable_names


def test_star_import_omits_an_unavailable_algorithm(ray_without_tqc):
    imported_names = run_import("from rllib_restore_fix import *")
    assert "RestorablePPO" in imported_names
    assert "RestorableTQC" not in imported_names


def test_hasattr_is_false_for_an_unavailable_algorithm_or_unknown_name(ray_without_tqc):
    assert hasattr(rllib_restore_fix, "RestorablePPO")
    assert not hasattr(rllib_restore_fix, "RestorableTQC")
    assert not hasattr(rllib_restore_fix, "RestorablePOP")


@pytest.mark.parametrize(
    "statement",
    ["from rllib_restore_fix import RestorableTQC", "import rllib_restore_fix; rllib_restore_fix.RestorableTQC"],
)
def test_using_an_unavailable_algorithm_reports_the_cause(ray_without_tqc, statement):
    with pytest.raises(ConfigError, match=r"Ray .* TQC"):
        run_import(statement)


def test_a_missing_checkpoint_raises_the_exported_error(tmp_path):
    with pytest.raises(NoCheckpointError) as raised:
        rllib_restore_fix.read_checkpoint(tmp_path)
    assert isinstance(raised.value, RestoreError)


def test_importing_and_listing_the_package_imports_no_framework():
    code = (
        "import sys, rllib_restore_fix; assert 'RestorablePPO' in dir(rllib_restore_fix); "
        "print(sorted({'ray', 'torch', 'numpy'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"

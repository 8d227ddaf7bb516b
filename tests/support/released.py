"""Selects and compares the fixtures that `scripts/fixtures/make_format_fixtures` wrote."""

import json
import sys

import pytest

from support.commands import run_cli
from support.installed import IS_NEWEST_RAY, RAY
from support.paths import FIXTURES, ROOT

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
DEFAULT_PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
CURRENT_VERSIONS = f"ray{RAY}-python{PYTHON_VERSION}"
STACKS = ["policy_stack", "learner_stack"]
# Another processor rounds differently. A part that is not restored causes a difference 100 times larger.
TOLERANCE = 1e-5


def list_archives(kind, versions="*"):
    return sorted(file.name.removesuffix(".tar.xz") for file in FIXTURES.glob(f"{kind}-[0-9]-{versions}.tar.xz"))


def list_current_archives(kind):
    """Returns the archives of the running Ray and Python, or else the name of the missing one, which fails the test.

    They are required only on the newest Ray: "format" on every Python, and the others on that in `.python-version`.
    """
    missing_archive = f"{kind}-1-{CURRENT_VERSIONS}"
    if not IS_NEWEST_RAY or (kind != "format" and PYTHON_VERSION != DEFAULT_PYTHON_VERSION):
        skip = pytest.mark.skip(reason=f"The {kind} fixture is not required for {CURRENT_VERSIONS}.")
        missing_archive = pytest.param(missing_archive, marks=skip)
    return list_archives(kind, CURRENT_VERSIONS) or [missing_archive]


def get_fixture_directory(fixtures, archive):
    kind = archive.partition("-ray")[0].rpartition("-")[0]
    assert (fixtures / archive).is_dir(), (
        f"tests/fixtures/{archive}.tar.xz does not exist. Add it with scripts/fixtures/make_format_fixtures {kind}."
    )
    return fixtures / archive


def diff_checkpoints(first, second):
    return json.loads(run_cli("diff", first, second, "--json"))


def assert_same_training_state(expected, actual):
    differences = diff_checkpoints(expected, actual)
    largest_difference = max((change["largest"] for change in differences["tensors"].values()), default=0)
    assert largest_difference < TOLERANCE, differences
    assert not {"iteration", "env_steps"} & differences["counters"].keys(), differences["counters"]
    for change in differences["buffer"].values():
        assert change["steps"][0] == change["steps"][1], change


def assert_continues_exactly(algorithm, directory, output_directory):
    """Checks that `algorithm`, restored from `directory / "checkpoint"`, trains to `directory / "next"`."""
    assert algorithm.restore_report.exact, algorithm.restore_report
    for _ in range(2):
        algorithm.train()
    algorithm.save(output_directory / "next")
    assert_same_training_state(directory / "next", output_directory / "next")

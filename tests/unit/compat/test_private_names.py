"""RLlib has no public accessor for most of its state. These tests report a private name that Ray has dropped.

`private_names/ray-VERSION.txt` records which classes and modules define each private name that the package uses. To
rewrite it, run `python -m unit.compat.test_private_names` in `tests/` with that Ray's interpreter.
`other.txt` lists the names and string fragments that no Ray class defines, each with its origin.
"""

import ast
import functools
import re
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.version import Version
from support.installed import IS_NEWEST_RAY, RAY

RECORD_DIRECTORY = Path(__file__).parent / "private_names"
RECORD_FILE = RECORD_DIRECTORY / f"ray-{RAY}.txt"
PRIVATE_NAME = re.compile(r"_[a-z]\w+[a-z]")
LIBRARY_SOURCES = {
    "ray": (
        "rllib/**/*.py",
        "tune/**/*.py",
        "train/_internal/*.py",
        "air/**/*.py",
        "cloudpickle/*.py",
        "_private/state.py",
        "_private/worker.py",
    ),
    "gymnasium": ("**/*.py",),
}
EXCLUDED_DIRECTORIES = {"tests", "examples", "tuned_examples"}

pytestmark = pytest.mark.any_ray


def get_package_directory(name):
    return Path(find_spec(name).origin).parent


def iter_definitions(node, owner):
    """Yield `(name, owner)` for each function, variable and attribute of `self` that is defined under `node`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield child.name, owner
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id, owner
        elif (
            isinstance(child, ast.Attribute) and isinstance(child.ctx, ast.Store) and ast.unparse(child.value) == "self"
        ):
            yield child.attr, owner
        yield from iter_definitions(child, child.name if isinstance(child, ast.ClassDef) else owner)


@functools.cache
def find_used_names():
    """Return the private names that the package accesses or lists as strings.

    A name that the package also defines is included only if a record already lists it.
    """
    used, defined = set(), set()
    for file in get_package_directory("rllib_restore_fix").rglob("*.py"):
        module = ast.parse(file.read_text())
        defined.update(name for name, _ in iter_definitions(module, file.stem))
        for node in ast.walk(module):
            if isinstance(node, ast.Attribute):
                used.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                used.add(node.value)
    recorded = {name for file in RECORD_DIRECTORY.glob("ray-*.txt") for name in read_record(file)}
    return set(filter(PRIVATE_NAME.fullmatch, used - (defined - recorded)))


@functools.cache
def find_owners():
    """Return, for each used name, the classes and modules of the installed libraries that define it."""
    owners, used_names = defaultdict(set), find_used_names()
    for library, patterns in LIBRARY_SOURCES.items():
        root = get_package_directory(library)
        for file in (file for pattern in patterns for file in root.glob(pattern)):
            source = file.read_text()
            is_excluded = not EXCLUDED_DIRECTORIES.isdisjoint(file.relative_to(root).parts)
            if is_excluded or used_names.isdisjoint(re.findall(r"\b_\w+", source)):
                continue
            for name, owner in iter_definitions(ast.parse(source), file.stem):
                if name in used_names:
                    owners[name].add(owner)
    return dict(owners)


def read_record(file):
    return {name: set(owners) for name, *owners in map(str.split, file.read_text().splitlines())}


@pytest.mark.skipif(not (RECORD_FILE.exists() or IS_NEWEST_RAY), reason="This Ray has no record.")
def test_each_private_name_is_still_defined_by_the_same_classes():
    newest_file = max(RECORD_DIRECTORY.glob("ray-*.txt"), key=lambda file: Version(file.stem.removeprefix("ray-")))
    recorded = read_record(RECORD_FILE if RECORD_FILE.exists() else newest_file)
    names = recorded.keys() & find_used_names()
    assert len(names) > 30
    missing = {name: recorded[name] - find_owners().get(name, set()) for name in names}
    assert {name: owners for name, owners in missing.items() if owners} == {}


def test_each_private_name_is_defined_by_a_supported_ray():
    recorded = {name for file in RECORD_DIRECTORY.glob("*.txt") for name in read_record(file)}
    assert find_used_names() - recorded - find_owners().keys() == set()


if __name__ == "__main__":
    lines = [" ".join([name, *sorted(owners)]) + "\n" for name, owners in sorted(find_owners().items())]
    RECORD_FILE.write_text("".join(lines))

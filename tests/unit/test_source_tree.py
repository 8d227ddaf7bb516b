"""Properties of the package's source code."""

import ast

from support.paths import ROOT, TESTS

PACKAGE = ROOT / "rllib_restore_fix"
MAX_BARE_ANY_FRACTION = 0.08


def test_few_parameters_are_annotated_with_bare_any():
    annotations = [
        ast.unparse(node.annotation).strip("'")
        for file in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.arg) and node.annotation
    ]
    bare_any_count = annotations.count("Any") + annotations.count("Any | None")
    assert bare_any_count / len(annotations) < MAX_BARE_ANY_FRACTION


def test_each_unit_test_directory_has_the_path_of_a_subpackage():
    directories = {file.parent.relative_to(TESTS / "unit") for file in TESTS.glob("unit/**/test_*.py")}
    assert [directory for directory in directories if not (PACKAGE / directory / "__init__.py").exists()] == []

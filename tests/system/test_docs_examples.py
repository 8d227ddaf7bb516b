"""The Python examples of the README and the manual run as they are written."""

import re

import pytest
from support.paths import ROOT

from rllib_restore_fix import read_checkpoint

# An expression that is true after a page's examples.
ASSERTION_BY_PAGE = {
    "README.md": "(algorithm.iteration, algo.iteration, get_iteration('runs/tune')) == (10, 1, 4)",
    "docs/manager.md": "future.done() and get_iteration('runs/manager') == 2",
    "docs/resuming.md": "algo.restore_report.exact",
    "docs/tune.md": "get_iteration('runs/preemptible') == 2",
    "docs/overrides.md": "algo.iteration == 1",
    "docs/own-state.md": "SameCurriculum().checkpoint_state() == Curriculum().checkpoint_state()",
    "docs/audit.md": "report.exact",
    "docs/policy-stack.md": "algo.iteration == 1",
    "docs/old-checkpoints.md": "report.imported_policy in weights",
    "docs/inference.md": "reward < 0",
}


def read_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_examples(page):
    namespace = {}
    for code in read_examples(page):
        exec(code, namespace)
    return namespace


def test_every_page_with_examples_is_tested():
    pages = [file.relative_to(ROOT).as_posix() for file in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
    assert set(filter(read_examples, pages)) == ASSERTION_BY_PAGE.keys()


@pytest.mark.parametrize("page", ASSERTION_BY_PAGE)
def test_examples_of_a_page_run(cluster, tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    if page in ("docs/overrides.md", "docs/old-checkpoints.md", "docs/inference.md"):
        run_examples("docs/resuming.md")  # It saves "ckpt".
    helpers = {"get_iteration": lambda path: read_checkpoint(path).iteration}
    assert eval(ASSERTION_BY_PAGE[page], run_examples(page) | helpers)

"""The commands and links in the documentation are valid."""

import re
import shlex

from support.paths import ROOT

from rllib_restore_fix.cli.main import main

DOCS = ROOT / "docs"
PAGES = [DOCS.parent / "README.md", *DOCS.glob("*.md")]


def test_every_command_in_the_docs_parses():
    lines = [line for page in PAGES for line in re.findall(r"^rllib-restore (.*)", page.read_text(), re.MULTILINE)]
    commands = [shlex.split(line.removesuffix("&"), comments=True) for line in lines]
    for name, *arguments in commands:
        main.commands[name].make_context(name, arguments)
    assert {name for name, *_ in commands} == main.commands.keys()


def test_every_link_target_and_anchor_exists():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name}: {anchor}"

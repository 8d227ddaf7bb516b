"""Prints the support tables from the test results that `scripts/versions` wrote to a directory."""

import itertools
import re
import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from rllib_restore_fix.constants import ALGORITHM_NAMES

ALGORITHMS = {name.lower(): name for name in ALGORITHM_NAMES}
# In ascending precedence: a cell shows the highest outcome among its tests.
ABSENT, PASSED, STATE_EQUAL, EXACT, FAILED = OUTCOMES = ("-", "passed", "state-equal", "exact", "FAILED")
CORE_COLUMNS = {
    "Policy stack": r"test_resumes_bit_exactly_in_a_new_process\[policy-",
    "Learner stack": r"test_resumes_bit_exactly_in_a_new_process\[learner-(?!dreamerv3)",
    "DreamerV3": r"test_resumes_bit_exactly_in_a_new_process\[learner-dreamerv3|test_dreamer_restores_",
    "Smaller cluster": r"test_resumes_with_an_override_",
    "Tune kill": r"test_tune_resumes_",
}
UPGRADE_TEST = "test_continues_a_checkpoint_of_the_previous_minor"
TORCH_FILES = {
    "test_exact_resume": "Learner",
    "test_exact_resume_remote": "Learner",
    "test_offline": "Learner",
    "test_policy_exact_resume": "Policy",
}


def read_cases(directory, suites):
    """Return the test cases of `suites` by Ray version, oldest first, without runs on another Python."""
    cases = defaultdict(list)
    for file in directory.glob("*.xml"):
        version, _, suite = file.stem.partition("-")
        if suite in suites:
            cases[version] += ElementTree.parse(file).iter("testcase")
    return dict(sorted(cases.items(), key=lambda item: int(item[0].partition(".")[2])))


def get_outcome(case):
    if case.find("failure") is not None or case.find("error") is not None:
        return FAILED
    if case.find("skipped") is not None:
        return ABSENT
    if "bit_exactly" in case.get("name"):
        return EXACT
    return PASSED if re.match(f"{UPGRADE_TEST}|test_resumes_with_an_override", case.get("name")) else STATE_EQUAL


def combine_outcomes(cases):
    return max(map(get_outcome, cases), key=OUTCOMES.index, default=ABSENT)


def print_table(titles, rows):
    for row in (titles, ["---"] * len(titles), *rows):
        print("|", " | ".join(row), "|")
    print()


def print_core_table(cases_by_version):
    cells_by_version = {
        version: [
            combine_outcomes(case for case in cases if re.match(pattern, case.get("name")))
            for pattern in CORE_COLUMNS.values()
        ]
        for version, cases in cases_by_version.items()
    }
    rows = []
    for cells, group in itertools.groupby(cells_by_version, cells_by_version.get):
        versions = list(group)
        rows.append([" to ".join(dict.fromkeys([versions[0], versions[-1]])), str(len(versions)), *cells])
    print_table(["Ray", "Minors", *CORE_COLUMNS], rows)


def print_upgrade_table(cases_by_version):
    versions_by_loss = defaultdict(list)
    for version, cases in cases_by_version.items():
        for stack in ("policy", "learner"):
            selected = [case for case in cases if case.get("name").startswith(f"{UPGRADE_TEST}[{stack}-")]
            values = (item.get("value") for case in selected for item in case.iterfind(".//property[@name='lost']"))
            lost_parts = ", ".join(f"`{name}`" for name in sorted(set(" ".join(values).split()))) or "nothing"
            if selected:
                is_failure = combine_outcomes(selected) == FAILED
                versions_by_loss[stack.title(), FAILED if is_failure else lost_parts].append(version)
    rows = [
        [stack, loss, f"the other {len(versions)}" if loss == "nothing" else ", ".join(versions)]
        for (stack, loss), versions in sorted(versions_by_loss.items())
    ]
    print_table(["Stack", "Lost", "On an upgrade from the previous minor to"], rows)


def get_scenario_row(case):
    """Return the stack, framework and algorithm that `case` tests, or None if it tests no single algorithm."""
    file = case.get("classname").rpartition(".")[2]
    parameter = case.get("name").rstrip("]").partition("[")[2]
    if file in TORCH_FILES:
        row = TORCH_FILES[file], "torch", parameter.partition("_")[0]
    elif file == "test_policy_tensorflow":
        row = "Policy", "tf, tf2", parameter.partition("-")[2]
    else:
        return None
    return (*row[:2], ALGORITHMS[row[2]]) if row[2] in ALGORITHMS else None


def print_scenario_table(cases_by_version):
    rows = {row for cases in cases_by_version.values() for row in filter(None, map(get_scenario_row, cases))}
    algorithms_by_row = defaultdict(list)
    for row in sorted(rows):
        outcomes = tuple(
            combine_outcomes(case for case in cases if get_scenario_row(case) == row)
            for cases in cases_by_version.values()
        )
        algorithms_by_row[(*row[:2], outcomes)].append(row[2])
    print_table(
        ["Stack", "Framework", "Algorithms", *cases_by_version],
        [
            [stack, framework, ", ".join(algorithms), *outcomes]
            for (stack, framework, outcomes), algorithms in algorithms_by_row.items()
        ],
    )


if __name__ == "__main__":
    results_directory = Path(sys.argv[1])
    core_cases = read_cases(results_directory, ("core", "dreamer"))
    print_core_table(core_cases)
    print_upgrade_table(core_cases)
    print_scenario_table(read_cases(results_directory, ("scenarios", "extended")))

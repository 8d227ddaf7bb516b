"""Times a first save, the next save and a restore of the same transitions, in this package and in each baseline."""

import argparse
import dataclasses
import functools
import tempfile
from pathlib import Path

from benchmarks.processes import call_in_new_process

# isort: split
from benchmarks import baselines, interfaces
from benchmarks.workloads import WORKLOADS

PACKAGE = {
    "algo.save": interfaces.measure_algorithm,
    "Tune": interfaces.measure_tune,
    "run": interfaces.measure_command,
}
# Their results do not depend on the API stack.
LIBRARIES = {"Stable-Baselines3": baselines.measure_stable_baselines3, "TorchRL": baselines.measure_torchrl}
CONTENDERS = {"RLlib": baselines.measure_rllib} | LIBRARIES | PACKAGE


@functools.cache
def measure_contender(contender, workload, repeats):
    with tempfile.TemporaryDirectory() as directory:
        return call_in_new_process(CONTENDERS[contender], workload, Path(directory), repeats)


def format_cells(measurements, references):
    """Return the table cells. Each value is followed by the ratio of the best value in `references` to it."""
    if measurements is None:
        return ["out of memory", "", "", ""]
    columns = zip(*([*row.compute_medians(), row.size] for row in [measurements, *references]), strict=True)
    texts = [*(f"{value:.3f} s" for value in measurements.compute_medians()), f"{measurements.size / 1e6:,.1f} MB"]
    return [
        f"{text} ({min(reference_values) / value:.2f}x)" if reference_values else text
        for text, (value, *reference_values) in zip(texts, columns, strict=True)
    ]


def print_rows(workload, names, repeats):
    title, references = workload.title, []
    for name in names:
        if (name in LIBRARIES and not workload.steps) or (
            name in ("Tune", "run") and not workload.times_all_interfaces
        ):
            continue
        measurements = measure_contender(
            name, dataclasses.replace(workload, policy_stack=False) if name in LIBRARIES else workload, repeats
        )
        run_count = len(measurements.first_save) if measurements else repeats
        label = f"{name}, median of {run_count}" if run_count < repeats else name
        cells = format_cells(measurements, references if name in PACKAGE and workload.steps else [])
        print("|", " | ".join([title, label, *cells]), "|", flush=True)
        title = ""
        if measurements and (name == "RLlib" or (name in LIBRARIES and workload.has_images)):
            references.append(measurements)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["1M"], help="parts of the workloads' names; '' selects all")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--episodes", type=Path, help="a directory in which to cache the transitions between runs")
    arguments = parser.parse_args()
    print("| Workload | Contender | First save | Next save | Restore | Size |")
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for workload in WORKLOADS:
            if any(part in workload.title for part in arguments.only):
                workload = workload.cache_episodes(arguments.episodes or Path(temporary_directory))
                print_rows(workload, [name for name in CONTENDERS if name in arguments.contenders], arguments.repeats)


if __name__ == "__main__":
    main()

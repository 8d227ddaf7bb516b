"""Trains SAC on Pendulum, kills it with SIGKILL, and compares both restores with an uninterrupted run."""

import argparse
import hashlib
import json
import math
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from loopback import confine_ray

CONFIG = Path(__file__).parent.parent / "configs/sac_pendulum.yaml"
LABELS = {"uninterrupted": "uninterrupted", "stock": "stock restore", "full_state": "rllib_restore_fix"}


def train_and_log(role, directory, iterations):
    """Train in this child process, and append a row for each iteration to the log of `role`."""
    import numpy as np
    import ray
    import tree
    from ray.rllib.algorithms.sac import SAC

    from rllib_restore_fix import RestorableSAC, from_checkpoint
    from rllib_restore_fix.cli.config_file import read_experiment

    ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    config = read_experiment(CONFIG, {}).config
    if role == "full_state":
        algorithm = from_checkpoint(directory / "checkpoint")
    elif role == "stock":
        algorithm = SAC(config)
        algorithm.restore(str(directory / "checkpoint"))
    else:
        algorithm = RestorableSAC(config)
    while algorithm.iteration < iterations:
        result = algorithm.train()
        if role == "killed":
            algorithm.save(directory / "checkpoint")
        learner = result.get("learners", {}).get("default_policy", {})
        weights = b"".join(np.asarray(leaf).tobytes() for leaf in tree.flatten(algorithm.learner_group.get_weights()))
        row = {
            "iteration": algorithm.iteration,
            "return": float(result["env_runners"].get("episode_return_mean", math.nan)),
            "alpha": float(learner.get("alpha_value", math.nan)),
            "buffer": len(algorithm.local_replay_buffer),
            "weights": hashlib.sha256(weights).hexdigest()[:12],
        }
        with (directory / f"{role}.jsonl").open("a") as log:
            print(json.dumps(row), file=log)


def start_child(role, directory, iterations):
    command = [sys.executable, __file__, "--child", role, str(directory), "--iterations", str(iterations)]
    with (directory / f"{role}.log").open("w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


def read_rows(role, directory):
    log = directory / f"{role}.jsonl"
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def run_experiment(directory, iterations, kill_iteration):
    children = {role: start_child(role, directory, iterations) for role in ("uninterrupted", "killed")}
    try:
        while len(read_rows("killed", directory)) < kill_iteration and children["killed"].poll() is None:
            time.sleep(0.05)
        children["killed"].kill()
        if children.pop("killed").wait() != -signal.SIGKILL:
            sys.exit((directory / "killed.log").read_text())
        print(f"Killed with SIGKILL during iteration {len(read_rows('killed', directory)) + 1}. Resuming twice.")
        children |= {role: start_child(role, directory, iterations) for role in ("stock", "full_state")}
        for role, child in children.items():
            if child.wait():
                sys.exit((directory / f"{role}.log").read_text())
    finally:
        for child in children.values():
            child.kill()
    return {role: read_rows(role, directory) for role in LABELS}


def print_table(runs):
    from rich.console import Console
    from rich.table import Table

    resumed_iteration = runs["full_state"][0]["iteration"]
    table = Table(
        "run",
        f"buffer at {resumed_iteration}",
        f"alpha at {resumed_iteration}",
        "mean return after",
        "final weights",
        "bit-exact",
    )
    for role, label in LABELS.items():
        resumed_rows = [row for row in runs[role] if row["iteration"] >= resumed_iteration]
        returns = [row["return"] for row in resumed_rows if not math.isnan(row["return"])]
        is_exact = resumed_rows[-1]["weights"] == runs["uninterrupted"][-1]["weights"]
        table.add_row(
            label,
            f"{resumed_rows[0]['buffer']:,}",
            f"{resumed_rows[0]['alpha']:.3f}",
            f"{sum(returns) / len(returns):.0f}",
            resumed_rows[-1]["weights"],
            "yes" if is_exact else "no",
        )
    Console(width=100).print(table)


def plot_runs(runs, file):
    import matplotlib

    matplotlib.use("Agg")
    import matplotlib.pyplot as plt

    styles = {
        "uninterrupted": {"color": "0.75", "linewidth": 6},
        "stock": {"color": "tab:red"},
        "full_state": {"color": "tab:blue"},
    }
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
    titles = {
        "return": "Episode return",
        "alpha": "Entropy temperature",
        "buffer": "Steps in the replay buffer",
    }
    last_saved = runs["full_state"][0]["iteration"] - 1
    for axis, (key, title) in zip(axes, titles.items(), strict=True):
        for role, label in LABELS.items():
            curve = runs[role] if role == "uninterrupted" else [runs["uninterrupted"][last_saved - 1], *runs[role]]
            points = [(row["iteration"], row[key]) for row in curve if not math.isnan(row[key])]
            axis.plot(*zip(*points, strict=True), label=label, **styles[role])
        axis.axvline(last_saved, color="black", linestyle=":", label="SIGKILL")
        axis.set(title=title, xlabel="iteration")
    axes[-1].legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=110)
    print(f"Wrote {file}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=35)
    parser.add_argument("--plot", type=Path, default=Path("runs/demo.png"))
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return train_and_log(arguments.child[0], Path(arguments.child[1]), arguments.iterations)
    confine_ray()
    print("Training SAC on Pendulum twice: one run is killed, and the other is uninterrupted.")
    with tempfile.TemporaryDirectory() as directory:
        runs = run_experiment(Path(directory), arguments.iterations, kill_iteration=arguments.iterations * 3 // 5)
    print_table(runs)
    plot_runs(runs, arguments.plot)
    if runs["full_state"][-1]["weights"] != runs["uninterrupted"][-1]["weights"]:
        sys.exit("The resumed run differs from the uninterrupted one.")


if __name__ == "__main__":
    main()

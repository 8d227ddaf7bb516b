"""The tests that `scripts/versions` runs on every Ray minor. They share their runs, to start few processes."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import ray
from support.core_scenarios import SAC_STEPS_PER_ITERATION, SCENARIOS
from support.installed import IS_OLD_RAY
from support.processes import Batch, run_in_new_process
from support.resuming import run_from_checkpoint, run_with_save
from support.training import hash_weights, train_and_save, train_iterations
from support.tuning import (
    SignalAfter,
    add_tracing,
    assert_logs_have_each_iteration_once,
    compute_reference_hashes,
    list_trial_directories,
    make_run_config,
    read_column,
)

from rllib_restore_fix import Tuner, from_checkpoint
from rllib_restore_fix.audit.graph import find_differences
from rllib_restore_fix.state.core.stack import get_stack

pytestmark = [pytest.mark.any_ray, pytest.mark.slow, pytest.mark.timeout(180)]

make_sac_config = SCENARIOS["policy-sac" if IS_OLD_RAY else "learner-sac"]
# `scripts/versions` passes each minor's checkpoints to the next one.
OUTPUT_DIRECTORY, PREVIOUS_DIRECTORY = (os.environ.get(f"CORE_SET_{name}") for name in ("OUTPUT", "PREVIOUS"))


def resume_cases(directory):
    return Batch.run(lambda case: run_from_checkpoint(directory, case, "core_scenarios", skip=()), SCENARIOS)


@pytest.fixture(scope="module")
def runs(cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("core")
    originals = Batch.run(lambda case: run_with_save(directory, case, "core_scenarios"), SCENARIOS)
    if OUTPUT_DIRECTORY:
        shutil.copytree(directory, OUTPUT_DIRECTORY, dirs_exist_ok=True)
    return originals, run_in_new_process(resume_cases, directory, address=cluster)


@pytest.mark.parametrize("case", SCENARIOS)
def test_resumes_bit_exactly_in_a_new_process(runs, case):
    original, resumed = (batch[case] for batch in runs)
    assert len({iteration["weights"] for iteration in original.iterations}) == len(original.iterations)
    assert resumed.report.exact, resumed.report
    assert list(map(str, find_differences(original.graph, resumed.graph))) == []
    assert resumed.iterations == original.iterations


def read_progress(algorithm):
    steps = get_stack(algorithm.config).get_lifetime_steps(algorithm)
    return algorithm.iteration, steps, len(algorithm.local_replay_buffer or ())


def restore_without_cpus(directory):
    ray.init(num_cpus=0, include_dashboard=False, object_store_memory=100 << 20)
    algorithm = from_checkpoint(directory, overrides={"tau": 0.5})
    changes = {change.key: change.new for change in algorithm.restore_report.changes}
    weights = hash_weights(algorithm)
    algorithm.train()
    return changes, weights, read_progress(algorithm)


def test_resumes_with_an_override_on_a_smaller_cluster(cluster, tmp_path):
    config = make_sac_config().update_from_dict({"num_workers": 1})
    algorithm = train_and_save(config, tmp_path)
    expected_weights = hash_weights(algorithm)
    algorithm.stop()
    changes, weights, progress = run_in_new_process(restore_without_cpus, tmp_path)
    assert (changes["num_env_runners"], changes["tau"], weights) == (0, 0.5, expected_weights)
    assert progress == (4, 4 * SAC_STEPS_PER_ITERATION, 4 * SAC_STEPS_PER_ITERATION)


def run_experiment(directory):
    config = add_tracing(make_sac_config())
    run_config = make_run_config(directory / "run", 5, callbacks=[SignalAfter(3, directory / "killed")])
    (result,) = Tuner.start_or_resume("SAC", param_space=config, run_config=run_config).fit()
    assert result.error is None


def test_tune_resumes_bit_exactly_after_a_kill(cluster, tmp_path):
    run_in_new_process(run_experiment, tmp_path, address=cluster, expected_exit_code=-signal.SIGKILL)
    run_in_new_process(run_experiment, tmp_path, address=cluster)
    (trial,) = list_trial_directories(tmp_path / "run")
    assert read_column(trial, "weights") == compute_reference_hashes(make_sac_config(), 5)
    assert read_column(trial, "iterations_since_restore")[-1] < 5
    assert sorted(path.name for path in trial.glob("checkpoint_*"))[0] == "checkpoint_000000"
    assert_logs_have_each_iteration_once(trial, 5)


def list_previous_cases():
    manifests = Path(PREVIOUS_DIRECTORY).glob("*/full_state.json") if PREVIOUS_DIRECTORY else ()
    return sorted(manifest.parent.name for manifest in manifests)


@pytest.mark.parametrize("case", list_previous_cases())
def test_continues_a_checkpoint_of_the_previous_minor(cluster, case, record_property):
    directory = Path(PREVIOUS_DIRECTORY, case)
    saved = json.loads((directory / "full_state.json").read_text())["info"]
    algorithm = from_checkpoint(directory)
    report = algorithm.restore_report
    record_property("lost", " ".join(sorted(report.lost)))
    record_property("report", str(report))
    assert report.lost.keys() <= {"env", "metrics"}
    assert set(report.restored) >= set(saved["parts"]) - {"env", "metrics"}
    assert read_progress(algorithm)[:2] == (3, saved["env_steps"])
    weights = hash_weights(algorithm)
    assert train_iterations(algorithm, 1)[0]["weights"] != weights
    iteration, steps, _ = read_progress(algorithm)
    assert iteration == 4 and 0 < steps - saved["env_steps"] <= saved["env_steps"] / 2
    algorithm.stop()

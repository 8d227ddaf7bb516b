"""Checkpoints that `scripts/fixtures/make_format_fixtures` wrote. Every release must open each of them."""

import json
import shutil

import pytest
import torch
from support.commands import run_cli
from support.installed import IS_NEWEST_RAY
from support.processes import get_tensorflow_variables, run_in_new_process
from support.released import (
    CURRENT_VERSIONS,
    STACKS,
    assert_continues_exactly,
    assert_same_training_state,
    diff_checkpoints,
    get_fixture_directory,
    list_archives,
    list_current_archives,
)

from rllib_restore_fix import from_checkpoint
from rllib_restore_fix.cli.commands import diff
from rllib_restore_fix.formats.discovery import find_checkpoint


def parse_ray_version(archive):
    return tuple(map(int, archive.partition("ray")[2].partition("-")[0].split(".")))


def list_sac_cases(archives):
    return [
        (archive, stack)
        for archive in archives
        for stack in (["policy_stack"] if parse_ray_version(archive) == (2, 9) else STACKS)
    ]


CURRENT_ARCHIVES = list_current_archives("format") if IS_NEWEST_RAY else list_archives("format", CURRENT_VERSIONS)
OLDER_ARCHIVES = [
    archive
    for archive in list_archives("format")
    if CURRENT_VERSIONS not in archive and parse_ray_version(archive) <= parse_ray_version(CURRENT_VERSIONS)
]


@pytest.mark.any_ray
@pytest.mark.parametrize(("archive", "stack"), list_sac_cases(CURRENT_ARCHIVES))
def test_checkpoint_of_same_versions_resumes_exactly(cluster, fixtures, archive, stack, tmp_path):
    directory = get_fixture_directory(fixtures, archive) / stack
    assert_continues_exactly(from_checkpoint(directory / "checkpoint", strict=True), directory, tmp_path)


@pytest.mark.any_ray
@pytest.mark.parametrize(("archive", "stack"), list_sac_cases(OLDER_ARCHIVES))
def test_training_state_survives_change_of_ray_or_python(fixtures, archive, stack, tmp_path):
    original, upgraded = fixtures / archive / stack / "checkpoint", tmp_path / "upgraded"
    output = run_cli("upgrade", original, upgraded)
    lost_parts = {line.split(":")[1].strip() for line in output.splitlines() if line.startswith("  lost:")}
    is_same_ray = parse_ray_version(archive) == parse_ray_version(CURRENT_VERSIONS)
    assert lost_parts <= ({"env"} if is_same_ray else {"env", "metrics"}), output
    differences = diff_checkpoints(original, upgraded)
    assert (differences["tensors"], differences["buffer"]) == ({}, {})
    assert [key for key, values in differences["counters"].items() if "<absent>" not in values] == []
    assert [key for key in differences["state"] if key.startswith("default_policy") or "target" in key] == []
    algorithm = from_checkpoint(upgraded)
    assert algorithm.train()["training_iteration"] == 3
    algorithm.save(tmp_path / "trained")
    progress = diff_checkpoints(upgraded, tmp_path / "trained")
    assert progress["tensors"] and progress["counters"]["env_steps"] == [24, 36]
    assert progress["buffer"]["local_replay_buffer"]["steps"] == [24, 36]


@pytest.mark.skipif(CURRENT_VERSIONS != "ray2.61-python3.14", reason="The fixtures are those of Ray 2.61.")
def test_open_episodes_continue_after_a_change_of_python(fixtures, tmp_path):
    directory = fixtures / "format-1-ray2.61-python3.13/policy_stack"
    algorithm = from_checkpoint(directory / "checkpoint", strict=True)
    assert all("cannot be detected" in change.reason for change in algorithm.restore_report.changes)
    for _ in range(2):
        algorithm.train()
    algorithm.save(tmp_path)
    assert_same_training_state(directory / "next", tmp_path)


def restore_save_and_train(source, destination):
    algorithm = from_checkpoint(source)
    algorithm.save(destination)
    return algorithm.restore_report.lost, algorithm.train()["training_iteration"]


@pytest.mark.old_ray
@pytest.mark.tensorflow
@pytest.mark.parametrize("archive", CURRENT_ARCHIVES)
def test_tensorflow_dreamer_restores_all_but_rng(fixtures, archive, tmp_path):
    original, copy = get_fixture_directory(fixtures, archive) / "tf_dreamer/checkpoint", tmp_path / "copy"
    lost_parts, iteration = run_in_new_process(restore_save_and_train, original, copy, **get_tensorflow_variables())
    assert (lost_parts.keys(), iteration) == ({"tensorflow_rng"}, 3)
    differences = diff_checkpoints(original, copy)
    assert (differences["tensors"], differences["buffer"]) == ({}, {})


def fingerprint_open_episodes(directory):
    values, _ = find_checkpoint(directory).read_sidecar("env_runner.0", diff.PLAIN_CODEC)
    return diff._compute_fingerprint(values["env"]["sampling"])


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("archive", list_current_archives("encodings"))
def test_large_observations_and_long_open_episode_resume_exactly(fixtures, archive, stack, tmp_path):
    directory = get_fixture_directory(fixtures, archive) / stack
    algorithm = from_checkpoint(directory / "checkpoint", strict=True)
    algorithm.save(tmp_path / "copy")
    differences = diff_checkpoints(directory / "checkpoint", tmp_path / "copy")
    assert (differences["tensors"], differences["buffer"]) == ({}, {})
    assert fingerprint_open_episodes(tmp_path / "copy") == fingerprint_open_episodes(directory / "checkpoint")
    assert_continues_exactly(algorithm, directory, tmp_path)


@pytest.mark.parametrize("archive", list_current_archives("encodings"))
def test_pickled_cuda_tensors_load_on_available_device(fixtures, archive, tmp_path):
    directory = get_fixture_directory(fixtures, archive) / "cuda_tensors"
    algorithm = from_checkpoint(directory / "checkpoint", strict=True)
    device_type = "cuda" if torch.cuda.is_available() else "cpu"
    assert [
        (type(tensor), tensor.tolist(), tensor.requires_grad, tensor.device.type)
        for tensor in (algorithm.tensor, algorithm.parameter)
    ] == [(torch.Tensor, [1.0, 2.0], False, device_type), (torch.nn.Parameter, [3.0, 4.0], True, device_type)]
    assert_continues_exactly(algorithm, directory, tmp_path)


@pytest.mark.parametrize("archive", list_current_archives("interrupted-commit"))
def test_interrupted_commit_resumes_exactly_and_next_save_completes_it(fixtures, archive, tmp_path):
    directory = get_fixture_directory(fixtures, archive)
    checkpoint = shutil.copytree(directory / "checkpoint", tmp_path / "checkpoint")
    manifests = [checkpoint / "full_state.json", checkpoint / ".incoming/full_state.json"]
    assert [json.loads(manifest.read_bytes())["info"]["iteration"] for manifest in manifests] == [1, 2]
    run_cli("verify", checkpoint)

    algorithm = from_checkpoint(checkpoint, strict=True)
    assert algorithm.iteration == 2
    assert_continues_exactly(algorithm, directory, tmp_path)

    algorithm.save(checkpoint)
    run_cli("verify", checkpoint)
    assert_same_training_state(directory / "next", checkpoint)
    assert not (checkpoint / ".incoming").exists()
    assert (checkpoint / "notes.txt").read_text() == "A file of the user.\n"

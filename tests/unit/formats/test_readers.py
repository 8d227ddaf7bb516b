"""The readers of external checkpoints execute no code, and either return a result or raise RestoreError."""

import os
import pickle
import random
import shutil

import msgpack
import numpy as np
import pytest
from support.commands import run_cli

from rllib_restore_fix import RestoreError, read_weights
from rllib_restore_fix.formats.parsers import limits
from rllib_restore_fix.formats.parsers.object_stubs import load_pickle

POLICY = "ray-2.9/ppo_torch_filter/checkpoint/policies/default_policy"


class Marker:
    """Creates the directory `file` when it is unpickled."""

    def __init__(self, file):
        self.file = str(file)

    def __reduce__(self):
        return os.mkdir, (self.file,)


def write_policy_directory(directory, content, name="policy_state.pkl"):
    (directory / name).write_bytes(content)
    return directory


def test_reading_pickle_does_not_execute_its_code(tmp_path):
    marker, weights = tmp_path / "marker", {"_logits._model.0.weight": np.eye(2)}
    spec = {"config": {"env": Marker(marker)}, "policy_class": Marker(marker)}
    spec |= dict.fromkeys(("observation_space", "action_space"), Marker(marker))
    content = pickle.dumps({"weights": weights, "policy_spec": spec, "more": np.array([Marker(marker)])})
    directory = write_policy_directory(tmp_path, content)
    np.testing.assert_equal(read_weights(directory), {"default_policy": weights})
    run_cli("inspect", directory)
    run_cli("verify", directory)
    run_cli("export", directory, tmp_path / "out.safetensors")
    assert not marker.exists()
    with pytest.raises(FileExistsError):
        for _ in range(2):
            pickle.loads(content)
    assert marker.exists()


@pytest.mark.parametrize("protocol", range(2, 6))
def test_arrays_and_containers_round_trip(protocol):
    rng = np.random.default_rng(protocol)
    for _ in range(50):
        array = rng.normal(size=rng.integers(0, 4, rng.integers(0, 4))) * 100
        array = np.asarray(array).astype(rng.choice(["<f4", ">f8", "i1", "<i8", "?"]), order=rng.choice(["C", "F"]))
        value = {"a": [array, array.T, (np.float32(2), None)], 3: {"text": "é", "bytes": b"\xff"}}
        np.testing.assert_equal(load_pickle(pickle.dumps(value, protocol)), value)


def mutate_bytes(content, rng):
    start = rng.randrange(len(content))
    end = start + rng.choice([1, 1, 4, 64])
    replacement = rng.choice([b"", rng.randbytes(end - start), b"\xff" * (end - start), content[start:end] * 3, None])
    return content[:start] if replacement is None else content[:start] + replacement + content[end:]


@pytest.mark.parametrize(
    "name",
    [
        "ray-1.13/ppo_tf_filter/checkpoint_000002",
        "ray-1.13/a2c/exported_checkpoint",
        "ray-1.13/ppo_torch/exported_model",
        "ray-2.9/ppo_tf2/exported_model",
        "ray-2.9/ppo_torch_conv/exported_model",
        "ray-2.9/dqn_torch/msgpack",
        POLICY,
        "ray-2.40/ppo_filter/checkpoint",
        "safetensors",
    ],
)
def test_mutated_file_is_read_or_raises_restore_error(fixtures, tmp_path, name):
    if name == "safetensors":
        run_cli("export", fixtures / POLICY, tmp_path / "policy.safetensors")
    else:
        shutil.copytree(fixtures / name, tmp_path, dirs_exist_ok=True)
    rng, error_count = random.Random(name), 0
    files = sorted(file for file in tmp_path.rglob("*") if file.is_file() and file.stat().st_size)
    for _ in range(int(os.environ.get("MUTATIONS", 60))):
        file = rng.choice(files)
        content = file.read_bytes()
        file.write_bytes(mutate_bytes(content, rng))
        try:
            assert read_weights(tmp_path)
        except RestoreError:
            error_count += 1
        file.write_bytes(content)
    assert error_count


def make_exponential_list(levels):
    value = [0]
    for _ in range(levels):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"\x80\x04N" + b"\x85" * 10_000 + b".", "policy_state.pkl", "nested deeper than the limit"),
        (pickle.dumps(make_exponential_list(60)), "policy_state.pkl", "limit of 2,000,000 values"),
        (b"\x91" * 200 + msgpack.packb(0), "policy_state.msgpck", "nested deeper than the limit"),
        (b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little"), "policy_state.pkl", "truncated"),
    ],
    ids=["deep", "exponential", "deep msgpack", "invalid length"],
)
def test_file_over_limit_is_rejected(tmp_path, content, name, message):
    with pytest.raises(RestoreError, match=message):
        read_weights(write_policy_directory(tmp_path, content, name))


def test_oversized_file_is_rejected_before_it_is_read(tmp_path):
    with (tmp_path / "policy_state.pkl").open("wb") as stream:
        stream.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(RestoreError, match="larger than the limit"):
        read_weights(tmp_path)

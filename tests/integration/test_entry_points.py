"""Every save and restore method, with and without overrides in a subclass."""

from pathlib import Path

import pyarrow.fs
import pytest
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.sac import SAC
from support.scenarios import make_ppo_config, make_sac_config
from support.training import build_algorithm, hash_weights, train_iterations

from rllib_restore_fix import (
    ConfigError,
    CorruptCheckpointError,
    RestorablePPO,
    RestorableSAC,
    RestoreError,
    from_checkpoint,
    restorable,
)

pytestmark = pytest.mark.usefixtures("cluster")
SAVERS = ("save", "save_to_path", "save_checkpoint")
LOADERS = ("restore", "restore_from_path", "load_checkpoint", "from_checkpoint")


class WithCheckpointHooks(RestorableSAC):
    notes = ()

    def save_checkpoint(self, checkpoint_dir):
        super().save_checkpoint(checkpoint_dir)
        Path(checkpoint_dir, "note.txt").write_text(f"at {self.iteration}")

    def load_checkpoint(self, checkpoint_dir):
        super().load_checkpoint(checkpoint_dir)
        self.notes += (Path(checkpoint_dir, "note.txt").read_text(),)


class StockWithPathHooks(SAC):
    notes = ()

    def save_to_path(self, path=None, **kwargs):
        path = super().save_to_path(path, **kwargs)
        Path(path, "note.txt").write_text(f"at {self.iteration}")
        return path

    def restore_from_path(self, path, **kwargs):
        super().restore_from_path(path, **kwargs)
        self.notes += (Path(path, "note.txt").read_text(),)


class DictReturningSAC(RestorableSAC):
    def save_checkpoint(self, checkpoint_dir):
        return {"note": self.iteration}

    def load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]


class ExtendingGetState(RestorableSAC):
    level = 0

    def get_state(self, *args, **kwargs):
        return super().get_state(*args, **kwargs) | {"level": self.level}

    def set_state(self, state):
        super().set_state(state)
        self.level = state["level"]


def load_algorithm(cls, loader, path):
    if loader == "from_checkpoint":
        return cls.from_checkpoint(path)
    algorithm = cls(make_sac_config().debugging(seed=99))
    getattr(algorithm, loader)(path)
    return algorithm


def build_and_train(cls=RestorableSAC, config=None):
    algorithm = cls(config or make_sac_config())
    train_iterations(algorithm, 2)
    return algorithm


@pytest.mark.parametrize(
    ("cls", "saver"),
    [
        pytest.param(cls, saver, marks=[] if class_index == saver_index else pytest.mark.slow)
        for class_index, cls in enumerate([WithCheckpointHooks, restorable(StockWithPathHooks), RestorableSAC])
        for saver_index, saver in enumerate(SAVERS)
    ],
)
def test_every_save_and_restore_method_covers_the_full_state_and_runs_each_override_once(tmp_path, cls, saver):
    original = build_and_train(cls)
    getattr(original, saver)(str(tmp_path))
    expected = train_iterations(original, 1)
    for loader in LOADERS:
        restored = load_algorithm(cls, loader, str(tmp_path))
        assert restored.restore_report.exact
        assert train_iterations(restored, 1) == expected
        assert cls is RestorableSAC or restored.notes == ("at 2",)


def test_a_file_that_an_override_adds_is_checksummed_too(tmp_path):
    build_and_train(WithCheckpointHooks).save(tmp_path)
    (tmp_path / "note.txt").write_text("at 3")
    with pytest.raises(CorruptCheckpointError, match=r"note\.txt"):
        from_checkpoint(tmp_path)


def test_overrides_that_never_call_super_or_only_extend_get_state_still_restore_the_full_state(tmp_path):
    original = build_and_train(DictReturningSAC)
    original.save(tmp_path / "dict")
    expected = train_iterations(original, 1)
    restored = from_checkpoint(tmp_path / "dict")
    assert (type(restored), restored.note, train_iterations(restored, 1)) == (DictReturningSAC, 2, expected)
    # Overwriting a checkpoint removes its dict.
    RestorableSAC(make_sac_config()).save(tmp_path / "dict")
    assert not list((tmp_path / "dict").glob("_dict*"))

    original = ExtendingGetState(make_sac_config())
    original.level = 4
    original.save(tmp_path / "state")
    assert from_checkpoint(tmp_path / "state").level == 4


def test_every_path_type_is_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    original, name = build_and_train(), "my runs/実験 50%"
    result = original.save(name)
    subtree = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    original.save_to_path("elsewhere", filesystem=subtree)
    absolute = tmp_path / name
    for path in (name, Path(name), f"~/{name}/", absolute.as_uri(), result, result.checkpoint, "my runs"):
        assert hash_weights(from_checkpoint(path)) == hash_weights(original)
    assert hash_weights(from_checkpoint("elsewhere", filesystem=subtree)) == hash_weights(original)
    absolute.rename(tmp_path / "moved")
    assert from_checkpoint(ray.tune.Checkpoint(str(tmp_path / "moved"))).restore_report.exact


@pytest.mark.parametrize(
    "config",
    [make_sac_config, lambda: make_ppo_config().env_runners(num_env_runners=1).learners(num_learners=1)],
    ids=["local", "remote"],
)
def test_a_running_algorithm_rolls_back(tmp_path, config):
    algorithm = build_algorithm(config())
    algorithm.save(tmp_path / "untrained")
    first_results = train_iterations(algorithm, 2)
    algorithm.save(tmp_path / "trained")
    later_results = train_iterations(algorithm, 2)
    algorithm.restore(tmp_path / "trained")
    assert train_iterations(algorithm, 2) == later_results
    algorithm.restore(tmp_path / "untrained")
    assert train_iterations(algorithm, 2) == first_results
    algorithm.stop()


class SamplingOnLoad(DefaultCallbacks):
    def on_checkpoint_loaded(self, *, algorithm, **kwargs):
        import torch

        algorithm.steps_seen_on_load = len(algorithm.local_replay_buffer)
        torch.rand(3)


@pytest.mark.parametrize("loader", LOADERS)
def test_on_checkpoint_loaded_sees_the_buffer_and_does_not_change_the_rng_state(tmp_path, loader):
    original = build_and_train(config=make_sac_config().callbacks(SamplingOnLoad))
    original.save(tmp_path)
    expected = train_iterations(original, 1)
    restored = RestorableSAC.from_checkpoint(tmp_path) if loader == "from_checkpoint" else original
    if loader != "from_checkpoint":
        getattr(restored, loader)(tmp_path)
    assert restored.steps_seen_on_load == 48
    assert train_iterations(restored, 1) == expected


def test_the_class_comes_from_the_checkpoint_unless_a_subclass_is_named(tmp_path):
    build_and_train(WithCheckpointHooks).save(tmp_path)
    for loader in (from_checkpoint, RestorableSAC.from_checkpoint, Algorithm.from_checkpoint):
        assert type(loader(str(tmp_path))) is WithCheckpointHooks

    class Newer(WithCheckpointHooks):
        pass

    assert type(Newer.from_checkpoint(tmp_path)) is Newer
    with pytest.raises(ConfigError, match="contains a WithCheckpointHooks"):
        RestorablePPO.from_checkpoint(tmp_path)


def test_one_component_can_still_be_loaded_alone(tmp_path):
    original, other = build_and_train(), RestorableSAC(make_sac_config().debugging(seed=1))
    original.save(tmp_path)
    component = "learner_group/learner/rl_module/default_policy"
    other.restore_from_path(tmp_path / component, component=component)
    assert (hash_weights(other), other.iteration) == (hash_weights(original), 0)


def test_invalid_arguments_name_the_cause(tmp_path):
    with pytest.raises(RestoreError, match="does not exist"):
        from_checkpoint(tmp_path / "nothing")
    with pytest.raises(RestoreError, match="contains no checkpoint"):
        from_checkpoint(tmp_path)
    with pytest.raises(ConfigError, match="Did you mean 'replay_buffer'"):
        from_checkpoint(tmp_path, skip=["replaybuffer"])
    with pytest.raises(ConfigError, match="subclass of RLlib's Algorithm"):
        restorable("SAC")

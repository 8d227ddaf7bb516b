"""Environments and classes in the style of public RLlib projects continue exactly, or are known not to."""

import gzip
import random
import sys
import time
import traceback
import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from support import more_user_classes as classes
from support.processes import run_in_new_process
from support.user_state import Process

from rllib_restore_fix.state.user.set_layout import fill_set, read_set_layout

STEP_COUNT = 17
EXACT_ENVS = [
    "Trading", "Routing", "EventQueue", "GridWorld", "SetOrder", "LevelSwitcher", "TaskMixture", "SelfPlay",
    "SharedConfig", "Descriptors", "Caches", "ObjectKeys", "SpecialArrays", "Distributions", "Logging",
    "TensorBoardLogging", "InputFiles", "HiddenState", "SharedMemory", "IndirectReferences", "ClockSeed",
]  # fmt: skip


def build_process(name, directory):
    config = {"directory": str(directory), "curriculum": {"episodes": []}}
    return Process(gym.wrappers.TimeLimit(getattr(classes, name)(config), 100))


def run_steps(process, count=STEP_COUNT):
    (env,), observations = process.envs, []
    for index in range(count):
        observation, _, terminated, truncated, _ = env.step(index % 3 % 2)
        observations.append(np.asarray(observation).tolist())
        if terminated or truncated:
            env.reset()
    return observations


def start_process(name, directory):
    process = build_process(name, directory)
    process.envs[0].reset(seed=3)
    run_steps(process)
    return process


def save_and_continue(process):
    """Return the checkpoint and the observations that follow it."""
    saved = process.save()
    assert process.save_losses == {}
    return saved, run_steps(process)


def restore_exactly(process, saved, is_rollback=False):
    outcome = process.restore(saved, is_rollback)
    assert (outcome.lost, outcome.changes, outcome.resumes) == ({}, [], True)
    return process


@pytest.mark.parametrize("name", EXACT_ENVS)
def test_continues_exactly_after_each_of_two_restores(name, tmp_path):
    process = start_process(name, tmp_path)
    for _ in range(2):
        saved, expected = save_and_continue(process)
        process = restore_exactly(build_process(name, tmp_path), saved)
        assert run_steps(process) == expected


@pytest.mark.parametrize("name", EXACT_ENVS)
def test_continues_exactly_after_each_of_two_rollbacks(name, tmp_path):
    process = start_process(name, tmp_path)
    saved, expected = save_and_continue(process)
    for _ in range(2):
        assert run_steps(restore_exactly(process, saved, is_rollback=True)) == expected


def continue_each(checkpoints, directory):
    """Return the observations after the restore of each checkpoint, or the traceback of its failure."""
    results = {}
    for name, saved in checkpoints.items():
        try:
            results[name] = run_steps(restore_exactly(build_process(name, directory), saved))
        except Exception:
            results[name] = traceback.format_exc()
    return results


def test_continues_exactly_in_a_process_with_another_hash_seed(tmp_path):
    checkpoints, expected = {}, {}
    for name in EXACT_ENVS:
        checkpoints[name], expected[name] = save_and_continue(start_process(name, tmp_path))
    actual = run_in_new_process(continue_each, checkpoints, tmp_path, PYTHONHASHSEED="12345")
    assert {name: result for name, result in actual.items() if result != expected[name]} == {}


@pytest.mark.parametrize(("name", "attribute"), [("Machines", "processes: generator"), ("CsvRows", "lines: TextIO")])
def test_an_unreadable_iterator_that_outlasts_episodes_is_announced_at_the_save(name, attribute, tmp_path):
    process = start_process(name, tmp_path)
    restored = build_process(name, tmp_path)
    assert not restored.restore(process.save()).resumes
    assert attribute in process.save_losses["env"]
    restored.envs[0].reset()
    run_steps(restored)


def test_a_callback_continues_with_its_best_weights_and_its_average():
    def build():
        objects = {"module": torch.nn.Linear(3, 2), "callback": classes.BestWeightsCallback()}
        return Process(**objects), objects

    def run_updates(module, callback):
        for _ in range(3):
            module.weight.data *= -1.1
            callback.update(module)
        return module.weight.tolist()

    (process, objects), (restored_process, restored_objects) = build(), build()
    run_updates(**objects)
    restored_objects["module"].load_state_dict(objects["module"].state_dict())
    assert restored_process.restore(process.save()).lost == process.save_losses == {}
    assert run_updates(**restored_objects) == run_updates(**objects)


def test_a_connector_continues_with_its_counts():
    original, restored = classes.CountBonus(), classes.CountBonus()
    process, observations = Process(connector=original), np.random.default_rng(0).normal(0, 5, (2000, 3))
    for observation in observations:
        original.get_bonus(observation)
    assert Process(connector=restored).restore(process.save()).lost == {}
    assert list(map(restored.get_bonus, observations + 1)) == list(map(original.get_bonus, observations + 1))


@pytest.mark.parametrize("seed", range(40))
def test_a_rebuilt_set_has_the_layout_of_the_original(seed):
    rng, original, rebuilt = random.Random(seed), set(), {1, 2}
    for _ in range(rng.choice([0, 3, 10, 100, 3000])):
        original.add((rng.randrange(50), rng.randrange(50)) if seed % 2 else rng.randrange(5000))
        if rng.random() < seed / 45:
            original.pop()
    fill_set(rebuilt, tuple(original), read_set_layout(original))
    assert read_set_layout(rebuilt) == read_set_layout(original) is not None
    assert list(rebuilt) == list(original)


class Holder:
    """A callback to which a test adds attributes after construction."""


class Unpicklable:
    def __hash__(self):
        return 0

    def __reduce__(self):
        raise RuntimeError("not picklable")


class UnreadableFile(gzip.GzipFile):
    def writable(self):
        raise RuntimeError("not readable")


class UnreadableMapping(dict):
    def __getattribute__(self, name):
        raise RuntimeError("not readable")


@pytest.mark.parametrize(
    "make_value",
    [
        lambda path: Unpicklable(),
        lambda path: types.SimpleNamespace(count=1, child=[Unpicklable()]),
        lambda path: UnreadableFile(path, "wb"),
        lambda path: [UnreadableMapping()],
    ],
)
def test_an_exception_while_reading_an_attribute_costs_only_that_attribute(make_value, tmp_path):
    original, restored = Holder(), Holder()
    process = Process(callback=original)
    original.count, original.value = 3, make_value(tmp_path / "file")
    Process(callback=restored).restore(process.save())
    assert vars(restored) == {"count": 3}
    assert "Holder.value" in process.save_losses["user_state"]


def test_a_compressed_output_file_is_not_reopened_as_a_plain_file(tmp_path):
    original, restored = Holder(), Holder()
    process = Process(callback=original)
    with gzip.open(tmp_path / "log.gz", "wb") as original.log:
        Process(callback=restored).restore(process.save())
    assert not hasattr(restored, "log")


class LazyWriter:
    def __init__(self):
        self.is_open, self.count = False, 0

    def on_train_result(self, directory):
        if not self.is_open:
            self.writer = classes.SummaryWriter(str(directory))
            self.is_open = True
        self.count += 1
        self.writer.add_scalar("count", self.count)


def test_a_resource_behind_a_flag_is_created_again(tmp_path):
    original, restored = LazyWriter(), LazyWriter()
    process = Process(callback=original)
    original.on_train_result(tmp_path)
    Process(callback=restored).restore(process.save())
    restored.on_train_result(tmp_path)
    assert restored.count == 2
    assert "LazyWriter.writer" in process.save_losses["user_state"]


def test_an_unexpected_exception_does_not_fail_the_save(monkeypatch, tmp_path):
    process, restored = start_process("GridWorld", tmp_path), build_process("GridWorld", tmp_path)
    monkeypatch.setattr("rllib_restore_fix.state.user.process.find_changes", lambda *arguments: 1 / 0)
    assert not restored.restore(process.save()).resumes
    assert "ZeroDivisionError" in process.save_losses["env"]


def test_an_inner_environment_of_another_class_is_announced_at_the_save():
    wrapper = gym.Wrapper(classes.GridWorld({}))
    process = Process(wrapper)
    wrapper.env = classes.Caches({})
    process.save()
    assert "Caches has replaced the GridWorld" in process.save_losses["env"]


class Parameters(classes.UserEnv):
    def build(self):
        self.parameters = {"rate": self.config["rate"], "steps": 0}

    def advance(self, action):
        self.parameters["steps"] += 1
        return 0, 0, 0


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 records no source positions")
def test_an_edited_constant_takes_effect_in_a_dict_that_step_modifies():
    process, restored = Process(Parameters({"rate": 1})), Parameters({"rate": 2})
    process.envs[0].reset()
    run_steps(process)
    Process(restored).restore(process.save())
    assert restored.parameters == {"rate": 2, "steps": STEP_COUNT}


class NestedPort(classes.UserEnv):
    def build(self):
        self.status, self.episode_count = {"port": 0}, 0

    def start(self):
        import socket  # noqa: F401

        self.status["port"], self.episode_count = 4321, self.episode_count + 1


def test_a_port_inside_a_dict_is_not_restored_into_an_external_environment():
    process, restored = Process(NestedPort({})), NestedPort({})
    process.envs[0].reset()
    assert not Process(restored).restore(process.save()).resumes
    assert (restored.status, restored.episode_count) == ({"port": 0}, 1)


def test_a_rollback_removes_a_class_attribute_that_was_added_after_the_save():
    class Counting:
        pass

    process = Process(callback=Counting())
    saved, Counting.total = process.save(), 5
    process.restore(saved, is_rollback=True)
    assert not hasattr(Counting, "total")


def test_a_list_that_many_objects_share_is_restored_in_linear_time():
    def measure_seconds(count):
        original, restored = Holder(), Holder()
        process, shared = Process(callback=original), [[index] for index in range(count)]
        original.agents = [types.SimpleNamespace(world=shared) for _ in range(count)]
        start = time.process_time()
        Process(callback=restored).restore(process.save())
        assert restored.agents[0].world is restored.agents[-1].world
        return time.process_time() - start

    assert measure_seconds(8000) < 30 * measure_seconds(800) + 0.5

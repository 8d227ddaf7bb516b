"""Random object graphs keep their values and their aliasing through a save and a restore."""

import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from support.user_state import Process

SEEDS = range(150)
Pair = collections.namedtuple("Pair", "first second")


class Plain:
    pass


class Slotted:
    __slots__ = ("a", "b", "c")


@dataclasses.dataclass
class Record:
    a: object = None


OBJECT_TYPES = (Plain, Slotted, Record)


class GraphEditor:
    """Builds a graph from a seed, and then changes it as training would."""

    def __init__(self, seed):
        self.rng, self.roots = random.Random(seed), {"first": Plain(), "second": Plain()}
        self.objects = list(self.roots.values())
        self.apply_edits(25)

    def make_value(self, depth=0):
        rng = self.rng
        choice = rng.randrange(10 if depth < 3 else 5)
        if choice < 3:
            return rng.choice([None, True, rng.randrange(9), rng.random(), f"s{rng.randrange(9)}", b"x", np.float32(2)])
        if choice < 5:
            return rng.choice(self.objects)
        if choice == 5:
            return rng.choice([tuple, Pair._make])([self.make_value(depth + 1), self.make_value(depth + 1)])
        factories = [
            *OBJECT_TYPES, list, dict, set, collections.OrderedDict, lambda: collections.defaultdict(list),
            lambda: collections.deque(maxlen=3), lambda: np.arange(6.0), lambda: torch.zeros(3),
            lambda: random.Random(1),
            lambda: np.random.default_rng(2), lambda: bytearray(2), lambda: np.empty(2, object),
        ]  # fmt: skip
        self.objects.append(rng.choice(factories)())
        return self.objects[-1]

    def apply_edits(self, count):
        for _ in range(count):
            self.edit_object(self.rng.choice([*self.roots.values(), *self.objects]))

    def edit_object(self, target):
        rng = self.rng
        is_removal, name = rng.random() < 0.15, rng.choice("abc")
        if isinstance(target, OBJECT_TYPES):
            if is_removal and name in get_fields(target):
                delattr(target, name)
            else:
                setattr(target, name, self.make_value())
        elif isinstance(target, dict):
            key = rng.choice([name, name, rng.randrange(3)])
            target.pop(key, None)
            if not is_removal:
                target[key] = self.make_value()
        elif isinstance(target, list | collections.deque):
            if is_removal and target:
                target.pop()
            else:
                target.append(self.make_value())
        elif isinstance(target, set):
            target ^= {rng.randrange(5)}
        elif isinstance(target, random.Random | np.random.Generator):
            target.random()
        elif isinstance(target, np.ndarray) and target.dtype.hasobject:
            target[0] = rng.choice(list(self.roots.values()))
        else:
            target[rng.randrange(2)] = rng.randrange(99)


def get_fields(value):
    if isinstance(value, Slotted):
        return {name: getattr(value, name) for name in Slotted.__slots__ if hasattr(value, name)}
    return dict(sorted(vars(value).items()))


def describe_graph(value, numbers):
    """Number the mutable objects in order of discovery, so that equal descriptions mean equal aliasing."""
    if isinstance(value, tuple):
        return type(value), [describe_graph(item, numbers) for item in value]
    if value is None or isinstance(value, int | float | str | bytes | np.generic):
        return repr(value)
    if id(value) in numbers:
        return numbers[id(value)]
    numbers[id(value)] = len(numbers)
    if isinstance(value, (*OBJECT_TYPES, dict)):
        content = list((value if isinstance(value, dict) else get_fields(value)).items())
    elif isinstance(value, random.Random):
        content = [hash(value.getstate()[1])]
    elif isinstance(value, np.random.Generator):
        content = [str(value.bit_generator.state)]
    else:
        content = sorted(value) if isinstance(value, set) else value.tolist() if hasattr(value, "tolist") else value
    return type(value), getattr(value, "maxlen", None), [describe_graph(item, numbers) for item in content]


def describe_roots(editor):
    return describe_graph(tuple(editor.roots.values()), {})


def train_and_save(seed):
    editor = GraphEditor(seed)
    process = Process(**editor.roots)
    editor.apply_edits(40)
    return editor, process, process.save()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_restore_into_newly_built_objects_gives_the_same_graph_twice_over(seed):
    editor, _, saved = train_and_save(seed)
    for _ in range(2):
        restored = GraphEditor(seed)
        process = Process(**restored.roots)
        outcome = process.restore(saved)
        assert (outcome.lost, outcome.changes) == ({}, [])
        assert describe_roots(restored) == describe_roots(editor)
        saved = process.save()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rollback_undoes_every_later_change(seed):
    editor, process, saved = train_and_save(seed)
    expected = describe_roots(editor)
    editor.apply_edits(40)
    assert process.restore(saved, is_rollback=True).lost == {}
    assert describe_roots(editor) == expected

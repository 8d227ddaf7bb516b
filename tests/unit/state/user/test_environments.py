"""Environments continue their episodes exactly after a restore, or are known not to."""

import ctypes
import itertools
import logging
import random
import threading

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from support import simulator
from support.user_state import Process

STEP_COUNT = 23


class BaseEnv(gym.Env):
    """Subclasses implement `build`, `start` and `advance`, which returns a number that depends on their state."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, directory):
        self.directory = directory
        self.build()

    def build(self):
        pass

    def start(self):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.start()
        return np.zeros(1), {}

    def step(self, action):
        self.step_count += 1
        return np.float64([self.advance(action)]), 0.0, self.step_count == 10, False, {}


class Iterators(BaseEnv):
    def build(self):
        self.items = [1, 2, 3]
        self.short_cycle, self.long_cycle = itertools.cycle([1, 2, 3]), itertools.cycle(range(40))
        self.counter, self.growing = itertools.count(5, 2), iter(self.items)

    def start(self):
        self.rows = enumerate(zip(range(99), reversed(range(99)), strict=True))

    def advance(self, action):
        self.items.append(self.step_count)
        index, (first, second) = next(self.rows)
        values = next(self.short_cycle), next(self.long_cycle), next(self.counter), next(self.growing)
        return hash((index, first, second, values))


class Views(BaseEnv):
    def build(self):
        self.data = np.arange(40.0)

    def start(self):
        self.body = np.zeros(4)
        self.position, self.window = self.body[:2], self.data[::-1][3:9]

    def advance(self, action):
        self.position += 1
        self.window[0] += 1
        return self.body.sum() + self.data.sum()


class UnseededConstruction(BaseEnv):
    def build(self):
        rng = np.random.default_rng()
        self.maze, self.order = rng.random(5), list(range(30))
        random.SystemRandom().shuffle(self.order)
        self.network = torch.nn.Linear(1, 1)
        torch.nn.init.constant_(self.network.bias, rng.random())
        self.noise = np.random.RandomState()

    def advance(self, action):
        return self.maze.sum() + self.order[self.step_count] + self.network.bias.item() + self.noise.rand()


class ChildGenerators(BaseEnv):
    def build(self):
        self.opponent_space = gym.spaces.Dict(move=gym.spaces.Discrete(99))

    def start(self):
        self.child = self.np_random.spawn(1)[0]

    def advance(self, action):
        return self.child.random() + self.opponent_space.sample()["move"]


class Frames(BaseEnv):
    def build(self):
        self.prices = pd.DataFrame({"close": np.arange(50.0), "ticker": "A"})
        self.portfolio = pd.DataFrame({"shares": [0.0, 0.0]})

    def advance(self, action):
        self.portfolio.loc[0, "shares"] += self.prices["close"].iloc[self.step_count]
        return self.portfolio["shares"].sum()


class WritesThroughArray(Frames):
    def advance(self, action):
        self.portfolio["shares"].array[0] += 1
        return self.portfolio["shares"].sum()


class Resources(BaseEnv):
    def build(self):
        self.lock, self.logger = threading.Lock(), logging.getLogger(__name__)
        self.log = (self.directory / "run.log").open("a")
        (self.directory / "input.txt").write_text("".join(f"{number}\n" for number in range(99)))
        self.input = (self.directory / "input.txt").open()

    def start(self):
        self.episode_log = (self.directory / "episode.log").open("w")
        self.guard = {"lock": threading.RLock()}

    def advance(self, action):
        with self.lock, self.guard["lock"]:
            print(action, file=self.log)
            print(action, file=self.episode_log)
        return int(self.input.readline())


class Link:
    __slots__ = ("next", "value")


class LongChain(BaseEnv):
    def start(self):
        self.head = None
        for value in range(3000):
            link = Link()
            link.next, link.value, self.head = self.head, value, link

    def advance(self, action):
        self.head = self.head.next
        return self.head.value


class Closures(BaseEnv):
    def build(self):
        total = 0

        def accumulate(value):
            nonlocal total
            total += value
            return total

        self.accumulate = accumulate

    def start(self):
        offset = self.np_random.random()
        self.reward = lambda: self.step_count + offset

    def advance(self, action):
        return self.accumulate(self.reward())


class GeneratorFunction(BaseEnv):
    def generate_values(self):
        while True:
            yield self.np_random.random() + self.episode_count

    def build(self):
        self.episode_count = 0

    def start(self):
        self.episode_count += 1
        self.values = self.generate_values()

    def advance(self, action):
        return next(self.values)


class NativeHandle(BaseEnv):
    def build(self):
        self.handle = ctypes.pointer(ctypes.c_double())

    def start(self):
        self.handle[0] = self.np_random.random()

    def advance(self, action):
        self.handle[0] += action
        return self.handle[0]


class NativeHandleThatOutlastsEpisodes(NativeHandle):
    def start(self):
        pass


def run_steps(env, count):
    observations = []
    for index in range(count):
        observation, _, terminated, truncated, _ = env.step(index % 2)
        observations.append(np.asarray(observation).tolist())
        if terminated or truncated:
            env.reset()
    return observations


def save_and_restore(make_env):
    """Return the restored environment, the restore's outcome, the save's losses, and the original."""
    original = make_env()
    process = Process(original)
    original.reset(seed=3)
    run_steps(original, STEP_COUNT)
    saved, restored = process.save(), make_env()
    return restored, Process(restored).restore(saved), process.save_losses, original


def assert_continues_exactly(make_env):
    restored, outcome, save_losses, original = save_and_restore(make_env)
    assert (save_losses, outcome.lost, outcome.changes, outcome.resumes) == ({}, {}, [], True)
    assert run_steps(restored, STEP_COUNT) == run_steps(original, STEP_COUNT)


@pytest.mark.parametrize(
    "env_class",
    [
        Iterators, Views, UnseededConstruction, ChildGenerators, Frames, WritesThroughArray, Resources, LongChain,
        Closures, GeneratorFunction, NativeHandle,
    ],
)  # fmt: skip
def test_a_custom_environment_continues_exactly(env_class, tmp_path):
    assert_continues_exactly(lambda: gym.wrappers.NormalizeObservation(env_class(tmp_path)))


def test_a_table_that_is_filled_from_a_random_map_is_restored():
    restored, outcome, _, original = save_and_restore(lambda: gym.make("FrozenLake-v1", map_name=None))
    assert (outcome.lost, outcome.changes) == ({}, [])
    assert restored.unwrapped.P == original.unwrapped.P


def test_lunar_lander_continues_exactly_by_replay():
    assert_continues_exactly(
        lambda: gym.wrappers.FrameStackObservation(gym.make("LunarLander-v3", enable_wind=True), 3)
    )


def test_a_replay_that_gives_other_observations_starts_a_new_episode(tmp_path):
    _, outcome, _, _ = save_and_restore(lambda: gym.Wrapper(NativeHandleThatOutlastsEpisodes(tmp_path)))
    assert not outcome.resumes
    assert "the replay of NativeHandleThatOutlastsEpisodes's open episode gave other" in outcome.lost["env"]


def test_opaque_state_without_a_recorder_is_announced_at_the_save(tmp_path):
    _, outcome, save_losses, _ = save_and_restore(lambda: NativeHandle(tmp_path))
    assert not outcome.resumes
    assert "NativeHandle has state that cannot be read (handle: " in save_losses["env"]


def test_a_restore_appends_to_an_output_file_that_reset_opened(tmp_path):
    restored, _, _, original = save_and_restore(lambda: Resources(tmp_path))
    original.episode_log.close()
    run_steps(restored, 2)
    restored.episode_log.close()
    assert len((tmp_path / "episode.log").read_text().split()) >= STEP_COUNT % 10 + 2


def test_a_change_to_a_mujoco_model_is_restored():
    original, restored = gym.make("InvertedPendulum-v5"), gym.make("InvertedPendulum-v5")
    process = Process(original)
    original.reset(seed=0)
    original.unwrapped.model.body_mass[1] *= 3
    original.unwrapped.model.opt.gravity[2] = -3
    assert Process(restored).restore(process.save()).lost == {}
    assert restored.step(np.ones(1))[0].tolist() == original.step(np.ones(1))[0].tolist()


@pytest.mark.parametrize("client_class", simulator.CLIENTS)
def test_an_external_simulator_is_never_stepped_and_gets_a_new_episode(client_class):
    with simulator.run_simulator() as old_port, simulator.run_simulator() as new_port:
        ports = iter([old_port, new_port])
        restored, outcome, save_losses, original = save_and_restore(
            lambda: gym.Wrapper(client_class({"port": next(ports)}))
        )
        assert not outcome.resumes
        assert "depends on something outside this process" in save_losses["env"]
        assert simulator.request_once(new_port, "count") == 0
        assert (restored.env.port, getattr(restored.env, "local_port", 0)) == (new_port, 0)
        assert restored.env.finished_episodes == original.env.finished_episodes == 3
        restored.reset()
        assert run_steps(restored, 2) == [[1], [2]]
        assert simulator.request_once(old_port, "count") == STEP_COUNT

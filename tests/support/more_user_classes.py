"""Environments and classes in the style of public RLlib projects, including their sloppy habits."""

import collections
import copy
import csv
import dataclasses
import datetime
import enum
import functools
import heapq
import io
import itertools
import os
import queue
import random
import tempfile
import threading
import time
import types
import weakref
from fractions import Fraction
from typing import NamedTuple

import gymnasium as gym
import networkx as nx
import numpy as np
import pandas as pd
import scipy.sparse
import scipy.stats
import torch
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.connectors.connector_v2 import ConnectorV2
from tensorboardX import SummaryWriter

from support.scenarios import make_ppo_config


class UserEnv(gym.Env):
    """Subclasses implement `build`, `start` and `advance`, which returns three numbers that depend on their state."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config):
        self.config = config
        self.build()

    def build(self):
        pass

    def start(self):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.start()
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.t += 1
        observation = np.sin(np.array(self.advance(int(action)), np.float64)).astype(np.float32)
        return observation, float(observation[0]), self.t >= 7, False, {}


class OnlineScaler:
    def partial_fit(self, row):
        if not hasattr(self, "mean_"):
            self.mean_, self.n_samples_seen_ = row * 0, 0
        self.n_samples_seen_ += 1
        self.mean_ += (row - self.mean_) / self.n_samples_seen_
        return self


class Trading(UserEnv):
    def build(self):
        index = pd.date_range("2020-01-01", periods=300, freq="h", tz="UTC")
        self.df = pd.DataFrame({"close": np.cos(np.arange(300.0)) + 5, "held": 0}, index=index)
        self.df["sector"] = pd.Categorical(["a", "b", "c"] * 100)
        self.scaler, self.cash, self.fee = OnlineScaler(), 1000.0, float("nan")
        self.trades = pd.DataFrame(columns=["time", "price"])
        self.holdings = pd.Series(0.0, index=["a", "b", "c"])
        self.by_sector = self.df.groupby("sector", observed=True)

    def start(self):
        self.now = self.df.index[self.np_random.integers(200)]
        self.window = self.df.loc[self.now : self.now + pd.Timedelta(hours=20)]
        self.prices = iter(self.window.close.tolist())

    def advance(self, action):
        self.now += pd.Timedelta(hours=1)
        self.row = self.df.loc[self.now]
        self.df.at[self.now, "held"] += action
        self.holdings[self.row.sector] += 1
        self.trades.loc[len(self.trades)] = [self.now, self.row.close]
        self.cash -= next(self.prices)
        mean = self.scaler.partial_fit(np.array([self.row.close])).mean_[0]
        return self.cash + mean, self.by_sector["held"].sum().iloc[0] + self.holdings.max(), self.trades.price.sum()


class Routing(UserEnv):
    def build(self):
        self.graph = nx.relabel_nodes(nx.cycle_graph(8), lambda node: f"node{node}")
        nx.set_edge_attributes(self.graph, 1.0, "load")
        self.nodes, self.lock = self.graph.nodes, threading.Lock()

    def start(self):
        self.position = "node0"
        self.residual = self.graph.copy()
        self.open_view = nx.subgraph_view(self.graph, filter_node=lambda node: node != self.position)

    def advance(self, action):
        target = list(self.graph.neighbors(self.position))[action]
        self.graph[self.position][target]["load"] += self.np_random.random()
        self.graph.add_edge(target, f"node{self.np_random.integers(11)}", load=2.0)
        self.residual.remove_node(list(self.residual)[-1])
        self.position = target
        degree_sum = sum(degree for _, degree in self.open_view.degree)
        return self.graph.size("load"), len(self.nodes) + degree_sum, len(self.residual.edges)


class EventType(enum.Enum):
    ARRIVAL = enum.auto()
    DEPARTURE = enum.auto()


@dataclasses.dataclass(order=True)
class Event:
    time: float
    type: EventType = dataclasses.field(compare=False)
    callback: object = dataclasses.field(compare=False, default=None)


class Job:
    ids = itertools.count()

    def __init__(self, owner):
        self.id, self.owner = next(Job.ids), weakref.ref(owner)


class EventQueue(UserEnv):
    def build(self):
        self.events, self.now, self.waiting = [], 0.0, queue.PriorityQueue()
        self.handlers = {EventType.ARRIVAL: self.on_arrival, EventType.DEPARTURE: self.on_departure}
        self.counts, self.in_service = collections.Counter(), collections.deque(maxlen=3)
        self.date = datetime.datetime(2024, 1, 1)
        heapq.heappush(self.events, Event(0.0, EventType.ARRIVAL))

    def on_arrival(self):
        self.waiting.put(self.np_random.random())
        self.in_service.append(Job(self))
        heapq.heappush(self.events, Event(self.now + self.np_random.exponential(), EventType.ARRIVAL))
        callback = functools.partial(self.counts.update, ["served"])
        heapq.heappush(self.events, Event(self.now + 3, EventType.DEPARTURE, callback))

    def on_departure(self):
        self.date += datetime.timedelta(hours=self.waiting.get_nowait())

    def advance(self, action):
        event = heapq.heappop(self.events)
        self.now = event.time
        self.handlers[event.type]()
        if event.callback:
            event.callback()
        assert all(job.owner() is self for job in self.in_service)
        return self.now + self.date.hour, self.counts["served"] + self.waiting.qsize(), self.in_service[0].id


class Machines(UserEnv):
    """Processes are generators that outlast episodes, as in SimPy."""

    def build(self):
        self.output = 0
        self.processes = [self.run_machine(rate) for rate in (1, 2)]

    def run_machine(self, rate):
        wear = 0
        while True:
            wear += rate
            self.output += 1
            yield wear

    def advance(self, action):
        return next(self.processes[action]), self.output, 0


class GridWorld(UserEnv):
    MOVES = ((0, 1), (1, 0))

    def build(self):
        self.walls = frozenset({(1, 1), (2, 3)})
        self.item_names = {"key", "door", "coin", "gem", "map"}
        self.free = {(x, y) for x in range(9) for y in range(9)} - self.walls
        self.visits = collections.defaultdict(lambda: collections.defaultdict(int))
        self.grid = [["."] * 9 for _ in range(9)]

    def start(self):
        self.position, self.inventory = (0, 0), set()
        self.coins = {(int(x), int(y)) for x, y in self.np_random.integers(30, size=(40, 2))}

    def advance(self, action):
        x, y = self.position = tuple(a + b for a, b in zip(self.position, self.MOVES[action], strict=True))
        self.visits[x][y] += 1
        self.grid[x][y] = "x"
        self.inventory.add(sorted(self.item_names)[self.t % 5])
        self.free.discard(self.position)
        self.coins.discard(min(self.coins))
        return self.visits[x][y], len(self.free) + len(self.inventory), str(self.grid).count("x") + min(self.coins)[1]


class SetOrder(UserEnv):
    """Depends on the iteration order of sets from which members were removed."""

    def start(self):
        self.cells = {(int(x), int(y)) for x, y in self.np_random.integers(30, size=(60, 2))}
        self.cells -= set(sorted(self.cells)[:35])

    def advance(self, action):
        cell = list(self.cells)[self.np_random.integers(len(self.cells))]
        self.cells.remove(cell)
        self.cells.add((self.t, action + 40))
        return (*cell, self.cells.pop()[0])


class LevelSwitcher(gym.Wrapper):
    """Creates its inner environment again at each reset."""

    def __init__(self, config):
        self.level = 0
        super().__init__(gym.make("CartPole-v1", max_episode_steps=5))

    def reset(self, *, seed=None, options=None):
        self.level += 1
        self.env.close()
        self.env = gym.make("CartPole-v1", max_episode_steps=5 + self.level % 4)
        self.env.unwrapped.length = 0.1 * self.level
        return self.env.reset(seed=self.level)


class TaskMixture(UserEnv):
    """Has environments as attributes, and switches between them."""

    def build(self):
        self.tasks = {name: gym.make(name) for name in ("MountainCar-v0", "Acrobot-v1", "FrozenLake-v1")}

    def start(self):
        self.task = self.tasks[self.np_random.choice(list(self.tasks))]
        self.task.reset(seed=int(self.np_random.integers(99)))

    def advance(self, action):
        return np.sum(self.task.step(action)[0]), self.task._elapsed_steps, 0


class SelfPlay(UserEnv):
    def build(self):
        self.opponent = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(0.0), torch.nn.Linear(4, 2))
        self.optimizer = torch.optim.Adam(self.opponent.parameters(), lr=0.1)
        self.pool, self.memory = collections.deque(maxlen=3), torch.nn.GRUCell(2, 2)
        self.generator = torch.Generator().manual_seed(1)

    def start(self):
        self.pool.append(copy.deepcopy(self.opponent).eval())
        self.current = self.pool[self.np_random.integers(len(self.pool))]
        self.hidden = torch.zeros(2)

    def advance(self, action):
        noise = torch.rand(2, generator=self.generator)
        self.hidden = self.memory(noise, self.hidden)
        self.loss = self.opponent(noise).square().sum()
        self.optimizer.zero_grad()
        self.loss.backward()
        self.optimizer.step()
        self.distribution = torch.distributions.Categorical(logits=self.current(noise))
        return self.loss.item(), self.hidden.sum().item(), self.distribution.entropy().item()


class SharedConfig(UserEnv):
    """Modifies an object in `env_config`, which all environments of a process share."""

    def build(self):
        self.curriculum = self.config["curriculum"]

    def start(self):
        self.curriculum["episodes"].append(self.np_random.random())
        self.config["level"] = self.config.get("level", 0) + 1

    def advance(self, action):
        return sum(self.config["curriculum"]["episodes"]), self.config["level"], 0


class AttributeDict(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


class Proxy:
    def __init__(self, target):
        object.__setattr__(self, "_target", target)

    def __getattr__(self, name):
        return getattr(self._target, name)

    def __setattr__(self, name, value):
        setattr(self._target, name, value)


class Descriptors(UserEnv):
    def build(self):
        self.__secret, self._speed, self.write_count = 0, 0.0, 0
        self.state = AttributeDict(x=0, nested=AttributeDict(y=0))
        self.proxy = Proxy(types.SimpleNamespace(total=0))

    def __getattr__(self, name):
        if name.startswith("stat_"):
            return 0
        raise AttributeError(name)

    @property
    def speed(self):
        return self._speed

    @speed.setter
    def speed(self, value):
        self.write_count += 1
        self._speed = min(value, 50)

    @functools.cached_property
    def goal(self):
        return self.np_random.random()

    def start(self):
        self.__dict__.pop("goal", None)
        self.episode_proxy = Proxy(AttributeDict(total=0))

    def advance(self, action):
        self.__secret += 1
        self.speed += action
        self.state.x += 1
        self.state.nested.y += 2
        self.proxy.total += 1
        self.episode_proxy.total += 1
        self.stat_steps += 1
        totals = self.proxy.total + self.episode_proxy.total + self.stat_steps
        return self.goal + self.__secret, self.speed + self.write_count + totals, self.state.x + self.state.nested.y


@functools.cache
def compute_distance(x, y):
    return abs(x - y)


class Caches(UserEnv):
    def build(self):
        self.get_square = functools.lru_cache(maxsize=None)(self.compute_square)

    def compute_square(self, x):
        return x * x

    @functools.lru_cache(maxsize=4)  # noqa: B019
    def get_cube(self, x):
        return x**3

    def advance(self, action):
        return compute_distance(self.t, action), self.get_square(self.t), self.get_cube(self.t)


@dataclasses.dataclass(frozen=True, slots=True)
class Cell:
    name: str
    index: int


class Position(NamedTuple):
    x: int
    cell: Cell


class Unit:
    def __init__(self, name, world):
        self.name, self.world, self.health = name, world, 0

    def __hash__(self):
        return hash(self.name)

    def __eq__(self, other):
        return self.name == other.name


class ObjectKeys(UserEnv):
    def build(self):
        self.values = {Cell("a", 0): Fraction(1, 3)}
        self.markers = [object(), object()]
        self.marker_counts = dict.fromkeys(self.markers, 0)
        self.recent = collections.OrderedDict((key, 0) for key in "abc")
        self.plain = {"a": 0, "b": 0, "c": 0}

    def start(self):
        self.units = [Unit(name, self) for name in ("knight", "archer")]
        for unit, other in zip(self.units, self.units[::-1], strict=True):
            unit.enemies, unit.threat = {other}, {other: 1}

    def advance(self, action):
        cell = Cell("ab"[action], self.t % 3)
        self.values[cell] = self.values.get(cell, 0) + Fraction(1, 7)
        self.last = Position(self.t, cell)
        self.marker_counts[self.markers[action]] += 1
        self.recent.move_to_end(next(iter(self.recent)))
        key = next(iter(self.plain))
        self.plain[key] = self.plain.pop(key)
        self.units[0].threat[self.units[1]] += self.units[0] in self.units[1].enemies
        order = ord(next(iter(self.recent))) + 2 * ord(key)
        return self.values[cell], self.marker_counts[self.markers[0]] + order, self.units[0].threat[self.units[1]]


class SpecialArrays(UserEnv):
    def build(self):
        self.records = np.zeros(4, [("x", "f4"), ("name", "U3")]).view(np.recarray)
        self.masked = np.ma.masked_array(np.arange(9.0), mask=False)
        self.objects = np.array([{"count": 0}, {"count": 0}])
        self.first = self.objects[0]
        self.sparse = scipy.sparse.lil_matrix((8, 8))
        self.dates = np.array(["2020-01-01"], "datetime64[D]")
        self.fortran, self.raw = np.zeros((3, 2), order="F"), bytearray(2)

    def advance(self, action):
        self.records.x[action] += 1
        self.masked.mask[self.t] ^= True
        self.first["count"] += 1
        self.sparse[self.t, action] += 1
        self.dates += 1
        self.fortran.T[action] += 1
        self.raw[action] += 1
        total = self.objects[0]["count"] + self.dates.astype(int)[0] + self.fortran[0, 1] + self.raw[0]
        return self.records.x.sum() + self.masked.sum(), total, self.sparse.tocsr()[1].sum()


class SharedMemory(UserEnv):
    """Has tensors and arrays that are views of each other, and a `state_dict()` that was not copied."""

    def build(self):
        self.network = torch.nn.Linear(2, 2)

    def start(self):
        self.best_weights = self.network.state_dict()
        self.bias = self.network.bias.detach().numpy()
        self.body, self.cells = torch.zeros(2, 3), np.zeros(4)
        self.column, self.cell_tensor = self.body[:, 1], torch.from_numpy(self.cells)
        self.first_half, self.overlap = (block := torch.zeros(6))[:3], block[2:5]
        self.history = np.ma.masked_all(8)

    def advance(self, action):
        self.network.bias.data += 1
        self.column += 1
        self.cell_tensor += 2
        self.first_half += 1
        self.history[self.t] = action
        total = self.body.sum().item() + self.cells.sum() + self.overlap.sum().item()
        return self.best_weights["bias"].sum().item() + self.bias[0], total, self.history.count()


class Account:
    __slots__ = ("__balance", "owner")

    def __init__(self, owner):
        self.__balance, self.owner = 0, weakref.proxy(owner)

    def deposit(self):
        self.__balance += self.owner.t
        return self.__balance


class History(list):
    def __init__(self, limit):
        self.limit = limit

    def append(self, item):
        self[:] = [*self, item][-self.limit :]

    def extend(self, items):
        for item in items:
            self.append(item)


class IndirectReferences(UserEnv):
    """Has dict views, weak proxies, private slots and a list subclass."""

    def build(self):
        self.scores, self.account = {}, Account(self)
        self.names = self.scores.keys()

    def start(self):
        self.values, self.episode_account, self.history = self.scores.values(), Account(self), History(3)

    def communicate(self):
        self.scores[f"agent{len(self.scores)}"] = self.t

    def advance(self, action):
        self.communicate()
        self.history.append(self.t)
        balance = self.account.deposit() + self.episode_account.deposit()
        return len(self.names) + sum(self.values), balance, sum(self.history)


class ClockSeed(UserEnv):
    def build(self):
        self.base_seed = time.time_ns()

    def advance(self, action):
        return np.random.default_rng(self.base_seed + self.t).random(3)


class Distributions(UserEnv):
    def build(self):
        self.demand = scipy.stats.poisson(4)
        self.demand.random_state = np.random.RandomState(1)
        self.sampler, self.python_rng = scipy.stats.qmc.Sobol(1, seed=0), random.Random(2)
        self.draw = np.random.default_rng(4).normal

    def start(self):
        self.delay = scipy.stats.norm(self.np_random.random())

    def advance(self, action):
        delay = self.delay.rvs(random_state=self.np_random)
        return self.demand.rvs() + delay, self.sampler.random()[0, 0], self.python_rng.gauss(0, 1) + self.draw()


class Logging(UserEnv):
    def build(self):
        self.started_at, self.pid = time.time(), os.getpid()
        self.temporary_directory = tempfile.TemporaryDirectory(dir=self.config["directory"])
        self.output_directory = tempfile.mkdtemp(dir=self.config["directory"])
        self.file = open(os.path.join(self.output_directory, "steps.csv"), "w", newline="")  # noqa: SIM115
        self.csv_writer = csv.DictWriter(self.file, ["step"])
        self.text, self.total_steps = io.StringIO(), 0

    def start(self):
        self.episode_started_at = time.perf_counter()

    def advance(self, action):
        self.total_steps += 1
        self.csv_writer.writerow({"step": self.total_steps})
        self.text.write("step\n")
        with open(os.path.join(self.temporary_directory.name, "last"), "w") as file:
            print(time.time() - self.started_at, file=file)
        return self.total_steps, len(self.text.getvalue()), self.pid == os.getpid()


class TensorBoardLogging(UserEnv):
    def build(self):
        self.writer, self.total_steps = SummaryWriter(tempfile.mkdtemp(dir=self.config["directory"])), 0

    def advance(self, action):
        self.total_steps += 1
        self.writer.add_scalar("action", action, self.total_steps)
        return self.total_steps, 0, 0


class InputFiles(UserEnv):
    """Reads one row at each step, and modifies a memory-mapped table."""

    def build(self):
        path = os.path.join(self.config["directory"], "rows.csv")
        with open(path, "w") as file:
            file.write("".join(f"{row},{row * 2}\n" for row in range(500)))
        np.save(path + ".npy", np.arange(500.0)) if not os.path.exists(path + ".npy") else None
        self.table, self.lines = np.load(path + ".npy", mmap_mode="r"), open(path)  # noqa: SIM115

    def start(self):
        offset = self.np_random.integers(400)
        self.window = self.table[offset : offset + 9]

    def advance(self, action):
        return int(self.lines.readline().split(",")[1]), self.window[self.t], 0


class CsvRows(InputFiles):
    def build(self):
        super().build()
        self.reader = csv.reader(self.lines)

    def advance(self, action):
        return int(next(self.reader)[1]), 0, 0


class Registry:
    """A singleton with state, which the environments reach through a module global."""

    def __init__(self):
        self.total = 0

    def add(self, amount):
        self.total += amount
        return self.total


REGISTRY = Registry()


def count_calls(history=[]):  # noqa: B006
    history.append(1)
    count_calls.total = getattr(count_calls, "total", 0) + 2
    return len(history) + count_calls.total


GLOBAL_STEP = 0


class HiddenState(UserEnv):
    """Has state in a singleton, a default argument, a function attribute, a class attribute and a global."""

    def start(self):
        self.get_epsilon = lambda: 1 / GLOBAL_STEP

    def advance(self, action):
        global GLOBAL_STEP
        GLOBAL_STEP += 1
        type(self).step_total = getattr(type(self), "step_total", 0) + 1
        return REGISTRY.add(action), count_calls() + self.get_epsilon(), self.step_total


class BestWeightsCallback(DefaultCallbacks):
    """Keeps the best weights so far and an exponential moving average, which it mixes into the trained module."""

    def __init__(self):
        super().__init__()
        self.best_score, self.best_weights, self.average, self.history = -float("inf"), None, None, []

    def on_train_result(self, *, algorithm, result, **kwargs):
        self.update(algorithm.learner_group._learner.module["default_policy"])

    @torch.no_grad()
    def update(self, module):
        if self.average is None:
            self.average = copy.deepcopy(module).requires_grad_(False)
        score = sum(parameter.sum() for parameter in module.parameters())
        self.history.append({"score": score, "time": datetime.datetime.now()})
        if score > self.best_score:
            self.best_score, self.best_weights = score, copy.deepcopy(module.state_dict())
        for (name, parameter), average in zip(module.named_parameters(), self.average.parameters(), strict=True):
            average.lerp_(parameter, 0.3)
            parameter.lerp_((average + self.best_weights[name]) / 2, 0.1 / len(self.history))


class CountBonus(ConnectorV2):
    """Adds a count-based exploration bonus to the rewards."""

    def __init__(self, *arguments, **options):
        super().__init__()
        self.counts = collections.defaultdict(int)

    def get_bonus(self, observation):
        key = tuple(np.round(observation))
        self.counts[key] += 1
        return self.counts[key] ** -0.5

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=False):
            for index in range(len(episode)):
                reward = episode.get_rewards(index) + self.get_bonus(episode.get_observations(index))
                episode.set_rewards(new_data=reward, at_indices=index)
        return batch


SCENARIOS = {
    "event_queue": lambda: make_ppo_config(EventQueue).env_runners(num_envs_per_env_runner=2),
    "self_play": lambda: make_ppo_config(SelfPlay),
    "level_switcher": lambda: make_ppo_config(LevelSwitcher),
    "shared_config": lambda: make_ppo_config(SharedConfig, {"curriculum": {"episodes": []}}).env_runners(
        num_envs_per_env_runner=2
    ),
    "best_weights_and_count_bonus": lambda: (
        make_ppo_config(Routing).callbacks(BestWeightsCallback).update_from_dict({"_learner_connector": CountBonus})
    ),
}

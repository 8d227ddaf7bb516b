"""Environments written as users write them, for every supported Ray."""

import collections
import dataclasses
import random

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

TOTAL_ORDER_COUNT = 0


@dataclasses.dataclass
class Order:
    quantity: int
    due_step: int


class Inventory(gym.Env):
    """Nested objects, a class attribute, a module global, its own generator and the global ones."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = gym.spaces.Discrete(3)
    episode_count = 0

    def __init__(self, config=None):
        self.demand, self.orders = random.Random(4), collections.deque()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        Inventory.episode_count += 1
        self.stock, self.step_count = float(np.random.normal()), 0
        return self.observe(), {}

    def observe(self):
        return np.float32([self.stock / 9, len(self.orders), (self.episode_count + TOTAL_ORDER_COUNT) % 5])

    def step(self, action):
        global TOTAL_ORDER_COUNT
        TOTAL_ORDER_COUNT += 1
        self.step_count += 1
        self.orders.append(Order(int(action), self.step_count + 2))
        if len(self.orders) > 2:
            self.stock += self.orders.popleft().quantity
        self.stock -= self.demand.random() + random.random()
        return self.observe(), -abs(self.stock), False, self.step_count == 17, {}


class Duel(MultiAgentEnv):
    """RLlib's environment check steps it with unseeded actions while the algorithm is built."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = [0, 1]
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(-99, 99, (2,), np.float32))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(2))
        self.observation_space = gym.spaces.Dict(self.observation_spaces)
        self.action_space, self._agent_ids = gym.spaces.Dict(self.action_spaces), set(self.agents)
        self.scores, self.step_count = [0, 0], 0

    def reset(self, *, seed=None, options=None):
        self.scores[:], self.step_count = [0, 0], 0
        return self.observe(), {}

    def observe(self):
        return {agent: np.float32(self.scores) for agent in self.agents}

    def step(self, actions):
        self.step_count += 1
        for agent, action in actions.items():
            self.scores[agent] += int(action)
        rewards = {agent: float(self.scores[agent] > self.scores[1 - agent]) for agent in self.agents}
        return self.observe(), rewards, {"__all__": self.step_count == 7}, {"__all__": False}, {}

"""Small environments, each with one property that affects a restore."""

import socket
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv, make_multi_agent

from rllib_restore_fix import CheckpointAttributes


class PlainWalk(gym.Env):
    """A one-dimensional random walk without the state protocol."""

    def __init__(self, config=None):
        config = config or {}
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (config.get("size", 2),), np.float32)
        self.action_space = gym.spaces.Discrete(2) if config.get("discrete") else gym.spaces.Box(-1, 1, (1,))
        self.length, self.bonus = config.get("length", 13), config.get("bonus", 0.0)
        self.resets = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps, self.resets = self.np_random.normal(), 0, self.resets + 1
        return self.observe(), self.info()

    def step(self, action):
        self.position += float(np.sum(action)) - 0.3 + self.np_random.normal(scale=0.1)
        self.steps += 1
        reward = self.bonus - abs(self.position) + 0.01 * self.resets
        return self.observe(), reward, False, self.steps >= self.length, self.info()

    def observe(self):
        return np.resize([self.position, self.steps], self.observation_space.shape).astype(np.float32)

    def info(self):
        return {"steps": self.steps}


class ConnectedWalk(PlainWalk):
    """Holds a socket, as an environment that fronts a simulator does."""

    def __init__(self, config=None):
        super().__init__(config)
        self.connection = socket.socket()

    def close(self):
        self.connection.close()


class Walk(CheckpointAttributes, PlainWalk):
    checkpoint_attributes = ("position", "steps", "resets")


class NestedWalk(Walk):
    def __init__(self, config=None):
        super().__init__(config)
        box = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.observation_space = gym.spaces.Dict(
            {"where": box, "more": gym.spaces.Tuple((gym.spaces.Discrete(3), box))}
        )

    def observe(self):
        return {"where": np.float32([self.position]), "more": (self.steps % 3, np.float32([self.steps]))}


class Handle:
    """Can be copied, as replay buffers do, but not pickled."""

    def __init__(self):
        self.lock = threading.Lock()

    def __deepcopy__(self, memo):
        return self


class WalkWithHandles(Walk):
    def info(self):
        return {"steps": self.steps, "handle": Handle()}


class TakingTurns(CheckpointAttributes, MultiAgentEnv):
    """Two agents with string ids, one acting at a time."""

    checkpoint_attributes = ("total", "steps")

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["left", "right"]
        self.observation_spaces = dict.fromkeys(self.agents, gym.spaces.Box(-np.inf, np.inf, (2,), np.float32))
        self.action_spaces = dict.fromkeys(self.agents, gym.spaces.Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.total, self.steps = self.np_random.normal(), 0
        return {"left": np.float32([self.total, 0])}, {}

    def step(self, actions):
        self.total += sum(actions.values()) - 1
        self.steps += 1
        done = self.steps >= 11
        next_agents = self.agents if done else [self.agents[self.steps % 2]]
        observations = {agent: np.float32([self.total, self.steps]) for agent in next_agents}
        return (
            observations,
            dict.fromkeys(actions, -abs(self.total)),
            {"__all__": done},
            {"__all__": False},
            {},
        )


TwoPendulums = make_multi_agent(lambda config: gym.make("Pendulum-v1", max_episode_steps=17))
TwoCartPoles = make_multi_agent("CartPole-v1")


def make_wrapped_pendulum(config=None):
    env = gym.make("Pendulum-v1", max_episode_steps=23)
    env = gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))
    env = gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, 2))
    return gym.wrappers.TransformObservation(env, np.float32, gym.spaces.Box(-np.inf, np.inf, (6,), np.float32))


def make_wrapped_atari(config=None):
    from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack

    return wrap_atari_for_new_api_stack(gym.make("ale_py:ALE/Breakout-v5", frameskip=1), dim=42, framestack=2)


class Aim(CheckpointAttributes, gym.Env):
    """The reward is up to 1 per step for an action that equals the observation. SAC learns it quickly."""

    checkpoint_attributes = ("target", "steps")

    def __init__(self, config=None):
        self.observation_space = self.action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.steps = 1 - abs(float(action[0] - self.target[0])), self.steps + 1
        return self.observe(), reward, False, self.steps >= 10, {}

    def observe(self):
        self.target = self.np_random.uniform(-0.9, 0.9, 1).astype(np.float32)
        return self.target


class DrivingSimulator(gym.Env):
    """A fake driving simulator, with a top view and waypoints, external state, and a crash at the step `crash_at`."""

    def __init__(self, config):
        view, waypoints = gym.spaces.Box(0, 1, (200, 200, 5), np.float32), gym.spaces.Box(-1, 1, (12, 3), np.float32)
        self.observation_space = gym.spaces.Tuple((view, waypoints))
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self.crash_at, self.crashed, self.steps = config["crash_at"], Path(config["crash_marker"]), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.crash_at and not self.crashed.exists():
            self.crashed.touch()
            raise ConnectionError("the simulator closed the connection")
        return self.observe(), -float(np.abs(action).sum()), False, self.steps % 7 == 0, {}

    def observe(self):
        return np.full((200, 200, 5), self.np_random.random(), np.float32), np.zeros((12, 3), np.float32)

"""Brings back an environment with unreadable in-process state, such as Box2D's, by replaying its open episode."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator
from typing import Any, TypedDict

import gymnasium as gym
import numpy as np
import xxhash

from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.serialization.nested import iter_leaves

_SCALAR_TYPES = (bool, int, float, str, np.generic)
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)


class EpisodeLog(TypedDict):
    """What is needed to repeat an episode from its reset."""

    arguments: dict[str, Any]
    """The keyword arguments of `reset`."""
    attributes: list[dict[str, Any]]
    """The scalars and generator states of each environment inside the recorder, as they were before `reset`."""
    global_rng: tuple[Any, Any]
    actions: list[Any]
    digest: int
    """Of every observation and reward."""


class EpisodeRecorder(gym.Wrapper):  # type: ignore[type-arg]
    """Records the open episode of the environment that it wraps. It forwards all attributes, and changes nothing."""

    _OWN_ATTRIBUTES = ("env", "episode_log", "episode_digest")

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        vars(self).update(vars(gym.Wrapper(env)), episode_log=None, episode_digest=0)

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN_ATTRIBUTES or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.env, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.env,)

    def reset(self, **arguments: Any) -> Any:
        """Start a new log, and reset the environment."""
        if arguments.get("seed") is None:
            _ = self.env.np_random  # Created on first use, from entropy that a replay could not reproduce.
        self.episode_log: EpisodeLog | None = {
            "arguments": copy.deepcopy(arguments),
            "attributes": [_read_attributes(env) for env in _iter_envs(self.env)],
            "global_rng": (random.getstate(), np.random.get_state()),
            "actions": [],
            "digest": 0,
        }
        result = self.env.reset(**arguments)
        self.episode_digest = 0
        self._hash_value(result[0])
        return result

    def step(self, action: Any) -> Any:
        """Log `action`, and step the environment."""
        if self.episode_log is not None:
            self.episode_log["actions"].append(action if isinstance(action, _SCALAR_TYPES) else copy.deepcopy(action))
        result = self.env.step(action)
        self._hash_value(result[0])
        self._hash_value(result[1])
        return result

    def get_episode_log(self) -> EpisodeLog | None:
        """Return the log of the open episode, or None before the first reset."""
        return self.episode_log and {**self.episode_log, "digest": self.episode_digest}

    def replay_episode(self, log: EpisodeLog) -> str | None:
        """Repeat the episode in `log`. Return the reason if that did not reproduce its observations and rewards."""
        try:
            for env, attributes in zip(_iter_envs(self.env), log["attributes"], strict=False):
                _write_attributes(env, attributes)
            random.setstate(log["global_rng"][0])
            np.random.set_state(log["global_rng"][1])
            self.reset(**log["arguments"])
            for action in log["actions"]:
                self.step(copy.deepcopy(action))
        except Exception as error:
            return f"raised {describe_error(error)}"
        if self.episode_digest != log["digest"]:
            return "gave other observations"
        self.continue_log(log)
        return None

    def continue_log(self, log: EpisodeLog) -> None:
        """Go on recording the episode in `log`, which the environment is in."""
        self.episode_log, self.episode_digest = {**log, "actions": list(log["actions"]), "digest": 0}, log["digest"]

    def _hash_value(self, value: object) -> None:
        if type(value) is np.ndarray:
            self.episode_digest = xxhash.xxh3_64_intdigest(value.tobytes(), self.episode_digest)
        elif isinstance(value, dict | list | tuple):
            for _, leaf in iter_leaves(value):
                self._hash_value(leaf)
        else:
            self.episode_digest = xxhash.xxh3_64_intdigest(repr(value).encode(), self.episode_digest)


def _iter_envs(env: gym.Env[Any, Any]) -> Iterator[gym.Env[Any, Any]]:
    envs = [env]
    for each in envs:
        yield each
        envs += (value for value in vars(each).values() if isinstance(value, gym.Env) and value not in envs)


def _read_attributes(env: gym.Env[Any, Any]) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for name, value in vars(env).items():
        if isinstance(value, _SCALAR_TYPES):
            attributes[name] = value
        elif isinstance(value, _GENERATOR_TYPES):
            attributes[name] = copy.deepcopy(value)
    return attributes


def _write_attributes(env: gym.Env[Any, Any], attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        current = vars(env).get(name)
        # Generators are set in place, because other objects may refer to them.
        if isinstance(current, np.random.Generator) and isinstance(value, np.random.Generator):
            current.bit_generator.state = value.bit_generator.state
        elif isinstance(current, np.random.RandomState) and isinstance(value, np.random.RandomState):
            current.set_state(value.get_state())
        elif isinstance(current, random.Random) and isinstance(value, random.Random):
            current.setstate(value.getstate())
        else:
            vars(env)[name] = copy.deepcopy(value)

"""What the installed libraries have for the environment in an experiment file of an earlier Ray."""

import contextlib
import importlib
import math
import re
import warnings
from importlib.util import find_spec

import gymnasium as gym

from rllib_restore_fix import compat

_ATARI_PACKAGE, _TABULAR_PACKAGE = "ale_py", "gymnasium.envs.toy_text"
_OLD_EXAMPLES, _NEW_EXAMPLES = "ray.rllib.examples.env.", "ray.rllib.examples.envs.classes."


def find_current_env_name(name: str) -> str:
    """Return the successor of the environment `name` if the installed libraries lack it, and otherwise `name`."""
    if name.startswith(_OLD_EXAMPLES) and not compat.find_symbol(name):
        moved_name = name.replace(_OLD_EXAMPLES, _NEW_EXAMPLES)
        return moved_name if compat.find_symbol(moved_name) else name
    match = re.fullmatch(r"([\w/-]+)-v(\d+)", name)
    if not match:
        return name
    if name not in gym.registry and find_spec(_ATARI_PACKAGE):
        importlib.import_module(_ATARI_PACKAGE)
    spec = gym.registry.get(name)
    if spec and str(spec.entry_point).startswith(_ATARI_PACKAGE):
        return f"{_ATARI_PACKAGE}:{name}"  # Since Gymnasium 1.0, each process has to import the package.
    if spec and not _is_removed(spec):
        return name
    specs = [each for each in gym.registry.values() if each.id.rpartition("-v")[0] == match[1]]
    newer = [each for each in specs if (each.version or 0) > int(match[2]) and not _is_removed(each)]
    return min(newer, key=lambda each: each.version or 0).id if newer else name


def find_episode_limit(env: object) -> float | None:
    """Return the steps after which Gymnasium truncates an episode of `env`, or None if it does not create `env`."""
    with contextlib.suppress(gym.error.Error), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return gym.spec(str(env).rpartition(":")[2]).max_episode_steps or math.inf
    return None


def needs_preprocessor(env: object) -> bool:
    """Return whether `env` is the id of an Atari game, or of a Gymnasium environment with discrete observations."""
    name = find_current_env_name(env) if isinstance(env, str) else ""
    if name.startswith(f"{_ATARI_PACKAGE}:"):
        return True
    return name in gym.registry and str(gym.registry[name].entry_point).startswith(_TABULAR_PACKAGE)


def _is_removed(spec: gym.envs.registration.EnvSpec) -> bool:
    """Gymnasium keeps the ids of its old MuJoCo environments, with a function that raises."""
    return getattr(spec.entry_point, "__name__", "").startswith("_raise_")

"""One probe for each capability and class that differs between versions of Ray and Gymnasium."""

from __future__ import annotations

import importlib.util
import inspect
import pkgutil
from typing import TYPE_CHECKING, Any, cast

import ray

from rllib_restore_fix.compat.version import RAY_VERSION
from rllib_restore_fix.errors import ConfigError

if TYPE_CHECKING:
    from collections.abc import Callable

    from ray.rllib.algorithms.algorithm import Algorithm

HAS_LEARNER_STACK = RAY_VERSION >= (2, 39)
"""Whether the torch Learner stack is supported. Earlier releases have experimental ones with the same class names."""
CALLBACKS_CAN_REQUEST_SAVE = RAY_VERSION >= (2, 50)
"""Whether Tune reads `should_checkpoint` from a result after the callbacks have run, instead of before."""
RESTRICTS_IMPALA_LEARNER = (2, 41) <= RAY_VERSION < (2, 43)
"""Whether IMPALA's and APPO's validation rejects a local CPU learner and a single remote GPU learner as slow."""


def has_parameter(function: Callable[..., object], name: str) -> bool:
    """Return whether `function` declares the parameter `name`."""
    return name in inspect.signature(function).parameters


def find_symbol(*names: str) -> Any:
    """Return the first of `names` that the installed libraries define, or None if they define none.

    Args:
        *names: Objects of third-party libraries, as `module:name`. Do not pass this package's own names: an
            `ImportError` is interpreted as the library lacking the object.
    """
    for name in names:
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            continue
    return None


if TYPE_CHECKING:
    from gymnasium.vector import VectorWrapper as VectorWrapper
    from gymnasium.wrappers.utils import RunningMeanStd as RunningMeanStd
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode as MultiAgentEpisode
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode as SingleAgentEpisode
    from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

    LookbackBuffer = InfiniteLookbackBuffer
else:
    RunningMeanStd = find_symbol(
        "gymnasium.wrappers.utils:RunningMeanStd", "gymnasium.wrappers.normalize:RunningMeanStd"
    )
    VectorWrapper = find_symbol("gymnasium.vector:VectorWrapper", "gymnasium.vector:VectorEnvWrapper")
    LookbackBuffer = find_symbol(
        "ray.rllib.env.utils.infinite_lookback_buffer:InfiniteLookbackBuffer",
        "ray.rllib.env.utils:BufferWithInfiniteLookback",
    )
    SingleAgentEpisode = find_symbol(
        "ray.rllib.env.single_agent_episode:SingleAgentEpisode",
        "ray.rllib.utils.replay_buffers.episode_replay_buffer:_Episode",
    )
    # Like LookbackBuffer, this is None before Ray 2.9.
    MultiAgentEpisode = find_symbol("ray.rllib.env.multi_agent_episode:MultiAgentEpisode")


def can_seek_in_dataset(offline_data: Any) -> bool:
    """Return whether the caller can choose the weights with which `offline_data` is preprocessed."""
    return has_parameter(offline_data.sample, "module_state")


def has_joint_sac_critic() -> bool:
    """Return whether SAC's default critic has one MLP for the concatenated observation and action."""
    return not hasattr(find_symbol("ray.rllib.algorithms.sac.sac_catalog:SACCatalog"), "_build_qf_encoder_continuous")


def has_tensorflow_dreamer() -> bool:
    """Return whether RLlib's DreamerV3 is the TensorFlow implementation."""
    return importlib.util.find_spec("ray.rllib.algorithms.dreamerv3.tf") is not None


def get_algorithm_class(name: str) -> type[Algorithm]:
    """Return RLlib's algorithm class `name`, such as "PPO".

    Raises:
        ConfigError: The installed Ray lacks the algorithm, or one of its dependencies is not installed.
    """
    try:
        module = importlib.import_module(f"ray.rllib.algorithms.{name.lower()}.{name.lower()}")
    except ImportError as error:
        raise ConfigError(f"Ray {ray.__version__} cannot provide {name}: {error}.") from error
    # Older versions spell IMPALA "Impala".
    return cast("type[Algorithm]", getattr(module, name, None) or getattr(module, name.title()))

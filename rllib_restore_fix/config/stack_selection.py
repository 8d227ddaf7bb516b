"""Finds out which API stack and framework the settings of a file ask for."""

from collections.abc import Mapping
from typing import Any

from rllib_restore_fix import compat
from rllib_restore_fix.config.overrides import flatten_sections
from rllib_restore_fix.config.tensorflow import require_usable_tensorflow
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.serialization.nested import iter_leaves

_TENSORFLOW_NAMES = ("tf", "tf2", "tfe")
# Any value of these settings refers to the Policy stack.
_POLICY_STACK_SETTINGS = frozenset(
    "Q_model _fake_gpus exploration_config exploration_final_eps exploration_fraction hiddens "  # noqa: SIM905
    "minibatch_buffer_size model num_multi_gpu_tower_stacks observation_filter opt_type optimization optimizer "
    "policy_model policy_model_config preprocessor_pref prioritized_replay q_model_config replay_proportion "
    "schedule_max_timesteps vf_share_layers".split()
)


def split_stack_switches(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that select an API stack, by name, and `settings` without them."""
    switches, others = dict[str, Any](), dict[str, Any]()
    for key, value in settings.items():
        if (name := str(key).removeprefix("api_stack.")) in compat.STACK_SWITCHES:
            switches[name] = value
        elif isinstance(value, Mapping) and dict(flatten_sections({key: value}, ())).keys() != {key}:
            nested_switches, others[key] = split_stack_switches(value)
            switches |= nested_switches
        else:
            others[key] = value
    return switches, others


def resolve_stack_switches(switches: Mapping[str, object]) -> bool | None:
    """Return whether `switches` select the Learner stack, or None if there are none.

    Raises:
        ConfigError: One is not a boolean, or they disagree.
    """
    for name, value in switches.items():
        if not isinstance(value, int):
            raise ConfigError(f"{name} must be true or false, but is {value!r}.")
    selections = set(map(bool, switches.values()))
    if len(selections) > 1:
        raise ConfigError(f"{' and '.join(switches)} select different API stacks. Set them to the same value.")
    return selections.pop() if selections else None


def find_policy_stack_settings(settings: Mapping[str, Any]) -> list[str]:
    """Return the names of the entries of `settings` that were written for the Policy stack."""
    names = []
    for key, value in flatten_sections(settings, ()):
        for path, leaf in iter_leaves({key: value}):
            # The values of a grid search count as the setting's own.
            dotted_key = ".".join(str(name) for name in path if not (name == "grid_search" or isinstance(name, int)))
            if _is_policy_stack_value(dotted_key, leaf):
                names.append(key)
    return list(dict.fromkeys(names))


def _is_policy_stack_value(key: str, value: object) -> bool:
    if key == "framework":
        return value in _TENSORFLOW_NAMES
    if key == "use_pytorch":
        return value is False
    if key == "replay_buffer_config.type":
        return "ReplayBuffer" in str(value) and "Episode" not in str(value)
    if key == "input":
        return value == "dataset" or str(value).endswith((".json", ".zip"))
    if key == "evaluation_config.input":
        return value == "sampler"
    return key.partition(".")[0] in _POLICY_STACK_SETTINGS


def translate_framework(settings: Mapping[str, Any], allows_torch: bool) -> tuple[dict[str, Any], bool]:
    """Return `settings` with the old ways to select a framework as `framework`.

    Returns:
        The new settings, and whether torch has replaced a TensorFlow that RLlib cannot use here, which needs
        `allows_torch`.
    """
    settings = dict(settings)
    if "use_pytorch" in settings:
        settings.setdefault("framework", "torch" if settings["use_pytorch"] else "tf")
        del settings["use_pytorch"]
    if settings.get("framework") == "tfe" or (settings.get("framework") == "tf" and settings.pop("eager", False)):
        settings["framework"] = "tf2"
    try:
        require_usable_tensorflow(settings)
    except ConfigError:
        if allows_torch:
            return settings | {"framework": "torch"}, True
    return settings, False

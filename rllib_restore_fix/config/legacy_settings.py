"""Translates the settings in an experiment file of an earlier Ray to those of the installed one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rllib_restore_fix import compat
from rllib_restore_fix.config.aliases import RemovedSettingError, resolve_attribute_path
from rllib_restore_fix.config.legacy_environment import find_episode_limit
from rllib_restore_fix.config.overrides import (
    apply_overrides,
    flatten_sections,
    import_setting_value,
    parse_numbers,
    validate_config,
)
from rllib_restore_fix.errors import ConfigError

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

_BUFFER = "replay_buffer_config"
_WARM_UP_STEPS = "num_steps_sampled_before_learning_starts"
_UNIFORM_BUFFER, _PRIORITIZED_BUFFER = "MultiAgentReplayBuffer", "MultiAgentPrioritizedReplayBuffer"
# An entry applies only if the config lacks the old setting, and has the new one.
_RENAMED_SETTINGS = {
    "Q_model": "q_model_config",
    "policy_model": "policy_model_config",
    "vf_share_layers": "model.vf_share_layers",
    "sample_batch_size": "rollout_fragment_length",
    "timesteps_per_batch": "train_batch_size",
    "sgd_batchsize": "minibatch_size",
    "sgd_stepsize": "lr",
    "collect_metrics_timeout": "metrics_episode_collection_timeout_s",
    "min_sample_timesteps_per_reporting": "min_sample_timesteps_per_iteration",
    "min_train_timesteps_per_reporting": "min_train_timesteps_per_iteration",
    "max_sample_requests_in_flight_per_worker": "max_requests_in_flight_per_env_runner",
    "num_data_loader_buffers": "num_multi_gpu_tower_stacks",
    "synchronize_filters": "update_worker_filter_stats",
    "target_update_frequency": "target_network_update_freq",
    "exploration_final_eps": "exploration_config.final_epsilon",
    "worker_side_prioritization": f"{_BUFFER}.worker_side_prioritization",
    "prioritized_replay_eps": f"{_BUFFER}.prioritized_replay_eps",
}
_NETWORK_KEYS = {
    "hidden_activation": ["{}.fcnet_activation"],
    "hidden_layer_sizes": ["{}.fcnet_hiddens"],
    "custom_options": ["{}.custom_model_config"],
    "lstm_use_prev_action_reward": ["{}.lstm_use_prev_action", "{}.lstm_use_prev_reward"],
    "_use_default_native_models": [],
    "squash_to_range": [],
}
# The replacements of old keys inside dict-valued settings. A key without any has no effect.
_NESTED_KEYS: dict[str, dict[str, list[str]]] = {
    **dict.fromkeys(("model", "q_model_config", "policy_model_config"), _NETWORK_KEYS),
    _BUFFER: {
        "learning_starts": [_WARM_UP_STEPS],
        "min_size_for_sampling": [_WARM_UP_STEPS],
        "buffer_size": ["{}.capacity"],
        "prioritized_replay": [],
        "replay_batch_size": [],
        "no_local_replay_buffer": [],
        "_enable_replay_buffer_api": [],
    },
}
# Settings that RLlib has removed without a trace. Those that it marks as removed need no entry.
_REMOVED_SETTINGS = frozenset(
    "_disable_execution_plan_api _use_trajectory_view_api after_train_step beta_annealing_fraction "  # noqa: SIM905
    "custom_preprocessor eager enable_connectors env_task_fn final_prioritized_replay_beta gpu horizon "
    "input_evaluation memory memory_per_worker monitor no_done_at_end no_eager_on_workers object_store_memory "
    "object_store_memory_per_worker parameter_noise per_worker_exploration placement_strategy "
    "prioritized_replay_beta_annealing_timesteps record_env replay_mode sample_async shuffle_sequences soft_horizon "
    "soft_q softmax_temp straggler_mitigation use_exec_api use_state_preprocessor vtrace_drop_last_ts "
    "_tf_policy_handles_more_than_one_loss".split()
)
# DQN's epsilon schedule until Ray 0.8, with the defaults of that time.
_EPSILON_SCHEDULE = {"schedule_max_timesteps": 100_000, "exploration_fraction": 0.1}


@dataclass
class TranslatedSettings:
    """The result of `translate_settings`."""

    settings: dict[str, Any] = field(default_factory=dict)
    """What `apply_overrides` accepts, unless a key is unknown."""
    dropped_keys: list[str] = field(default_factory=list)
    """The settings that no longer have any effect."""
    notes: list[str] = field(default_factory=list)
    """A sentence for each value that was replaced."""

    def add_setting(self, old_key: str, key: str, value: object) -> None:
        """Set `key`, which the file calls `old_key`. Raises `ConfigError` if it already has another value."""
        if self.settings.setdefault(key, value) is not value and self.settings[key] != value:
            raise ConfigError(f"{old_key!r} sets {key}, which the file also sets to another value. Remove one.")


def translate_settings(config: AlgorithmConfig, settings: Mapping[str, Any], env: object) -> TranslatedSettings:
    """Return `settings` under the names that `config`, which is on its final API stack, accepts.

    Args:
        config: The config that the settings are for. It is not modified.
        settings: The settings of a file, under current or old names.
        env: The environment, on which the effect of `horizon` depends.
    """
    items, result = dict[str, Any](), TranslatedSettings()
    for key, value in flatten_sections(settings, ()):
        if key in items and items[key] != value:
            raise ConfigError(f"{key!r} is set twice, with different values. Remove one.")
        items[key] = value
    _translate_combined_settings(config, items)
    result.notes = list(_replace_unsupported_values(config, items, env))
    for old_key, value in items.items():
        key = old_key
        if not has_setting(config, key):
            if has_setting(config, _RENAMED_SETTINGS.get(key, key)):
                key = _RENAMED_SETTINGS[key]
            elif _is_removed(config, key):
                result.dropped_keys.append(key)
                continue
        if key in _NESTED_KEYS and isinstance(value, Mapping):
            value = _translate_nested_keys(key, value, result)
        elif key == "evaluation_config" and isinstance(value, Mapping):
            nested = translate_settings(config, value, value.get("env", env))
            value = nested.settings
            result.dropped_keys += [f"{key}.{name}" for name in nested.dropped_keys]
        elif key == "policy_mapping_fn" and isinstance(value, Mapping) and "type" in value:
            value = _construct_callable(key, dict(value))
        result.add_setting(old_key, key, value)
    _drop_unused_priority_settings(result)
    # A dotted key takes precedence over the same key inside a dict, as the top-level `vf_share_layers` did.
    result.settings = dict(sorted(result.settings.items(), key=lambda item: "." in item[0]))
    return result


def has_setting(config: AlgorithmConfig, key: str) -> bool:
    """Return whether `key` names a setting that `config` has and RLlib reads."""
    try:
        resolve_attribute_path(config, key)
    except ConfigError:
        return False
    return True


def _is_removed(config: AlgorithmConfig, key: str) -> bool:
    try:
        resolve_attribute_path(config, key)
    except RemovedSettingError:
        return True
    except ConfigError:
        pass
    return key in _REMOVED_SETTINGS or key in _RENAMED_SETTINGS


def _replace_unsupported_values(config: AlgorithmConfig, items: dict[str, Any], env: object) -> Iterator[str]:
    """Replace the entries of `items` that RLlib used to apply itself or now rejects, and yield a note for each."""
    horizon, n_step, fragment_length = (
        parse_numbers(items.get(key)) for key in ("horizon", "n_step", "rollout_fragment_length")
    )
    is_hard_limit = isinstance(horizon, int | float) and not items.get("soft_horizon")
    if is_hard_limit and not has_setting(config, "horizon") and horizon < (find_episode_limit(env) or 0):
        del items["horizon"]
        items["env_config.max_episode_steps"] = int(horizon)  # RLlib passes it to `gymnasium.make`.
        yield "horizon is now env_config.max_episode_steps."
    if isinstance(n_step, int) and isinstance(fragment_length, int) and fragment_length < n_step:
        items["rollout_fragment_length"] = n_step
        yield f"Raised rollout_fragment_length to n_step, {n_step}, as RLlib used to."
    if items.get("vtrace") is False and _accepts_vtrace(config, True) and not _accepts_vtrace(config, False):
        del items["vtrace"]
        yield "Using V-trace, because RLlib no longer supports `vtrace: false`."


def _accepts_vtrace(config: AlgorithmConfig, is_enabled: bool) -> bool:
    try:
        validate_config(apply_overrides(config, {"vtrace": is_enabled})[0])
    except ConfigError:
        return False
    return True


def _translate_combined_settings(config: AlgorithmConfig, items: dict[str, Any]) -> None:
    """Replace the entries of `items` whose translation depends on their value or on other entries."""
    if has_setting(config, _BUFFER) and isinstance(items.get("prioritized_replay"), bool):
        is_policy_stack = compat.get_stack_name(config) == compat.POLICY_STACK
        uniform, prioritized = (
            (_UNIFORM_BUFFER, _PRIORITIZED_BUFFER)
            if is_policy_stack
            else ("EpisodeReplayBuffer", "PrioritizedEpisodeReplayBuffer")
        )
        if _get_buffer_type(items) is None:
            items[f"{_BUFFER}.type"] = prioritized if items.pop("prioritized_replay") else uniform
    if names := [name for name in _EPSILON_SCHEDULE if name in items and not has_setting(config, name)]:
        steps, fraction = (parse_numbers(items.pop(name, default)) for name, default in _EPSILON_SCHEDULE.items())
        if not (isinstance(steps, int | float) and isinstance(fraction, int | float)):
            raise ConfigError(f"{' and '.join(names)} must be numeric.")
        items["exploration_config.epsilon_timesteps"] = int(steps * fraction)


def _translate_nested_keys(setting: str, values: Mapping[str, Any], result: TranslatedSettings) -> dict[str, Any]:
    """Return `values` without its old keys, whose replacements are added to `result`."""
    replacements = _NESTED_KEYS[setting]
    for key in filter(replacements.__contains__, values):
        for template in replacements[key]:
            result.add_setting(f"{setting}.{key}", template.format(setting), values[key])
        if not replacements[key]:
            result.dropped_keys.append(f"{setting}.{key}")
    return {key: value for key, value in values.items() if key not in replacements}


def _get_buffer_type(settings: Mapping[str, Any]) -> object:
    options = settings.get(_BUFFER)
    return settings.get(f"{_BUFFER}.type") or (options.get("type") if isinstance(options, Mapping) else None)


def _drop_unused_priority_settings(result: TranslatedSettings) -> None:
    """Old files keep these settings when they select one of RLlib's buffers without priorities."""
    if _get_buffer_type(result.settings) not in (_UNIFORM_BUFFER, "ReplayBuffer", "EpisodeReplayBuffer"):
        return
    for settings, prefix in ((result.settings, ""), (result.settings.get(_BUFFER), f"{_BUFFER}.")):
        for key in list(settings) if isinstance(settings, dict) else ():
            if str(key).removeprefix(f"{_BUFFER}.").startswith("prioritized_replay_"):
                del settings[key]  # type: ignore[union-attr]
                result.dropped_keys.append(prefix + key)


def _construct_callable(setting: str, arguments: dict[str, Any]) -> object:
    """Return an instance of the class `arguments["type"]`, which is how RLlib's files specify a function."""
    name = str(arguments.pop("type"))
    try:
        return import_setting_value(name, setting)(**arguments)
    except TypeError as error:
        raise ConfigError(f"{setting}: cannot construct {name}: {error}") from error

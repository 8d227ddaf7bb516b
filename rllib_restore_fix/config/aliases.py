"""Maps every name of a setting, deprecated or current, to the config attribute that stores it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rllib_restore_fix import compat
from rllib_restore_fix.config.fingerprint import is_deprecated_value
from rllib_restore_fix.errors import ConfigError, format_suggestion

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

_ALIASES = {
    **{old: new for new, old in compat.OLD_SETTING_NAMES.items()},
    "num_workers": "num_env_runners",
    "num_cpus_for_driver": "num_cpus_for_main_process",
    "recreate_failed_env_runners": "restart_failed_env_runners",
    "mini_batch_size_per_learner": "minibatch_size",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "buffer_size": "replay_buffer_config.capacity",
    "timesteps_per_iteration": "min_sample_timesteps_per_iteration",
    "min_iter_time_s": "min_time_s_per_iteration",
    "min_time_s_per_reporting": "min_time_s_per_iteration",
    "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
    "evaluation_num_episodes": "evaluation_duration",
    "callbacks": "callbacks_class",
    "create_env_on_driver": "create_env_on_local_worker",
    "custom_eval_function": "custom_evaluation_function",
    "framework": "framework_str",
    "input": "input_",
    "lambda": "lambda_",
}
# Maps the Policy stack's name of a setting to the Learner stack's.
_LEARNER_STACK_NAMES = {
    "num_gpus": "num_gpus_per_learner",
    "model": "_model_config",
    "optimization.actor_learning_rate": "actor_lr",
    "optimization.critic_learning_rate": "critic_lr",
    "optimization.entropy_learning_rate": "alpha_lr",
    "replay_buffer_config.prioritized_replay_alpha": "replay_buffer_config.alpha",
    "replay_buffer_config.prioritized_replay_beta": "replay_buffer_config.beta",
}
SCHEDULE_SETTINGS = {"lr": "lr_schedule", "entropy_coeff": "entropy_coeff_schedule"}
"""Maps a setting to the separate setting in which the Policy stack stores its schedule."""
_STACK_ALIASES = {
    compat.LEARNER_STACK: {
        **_LEARNER_STACK_NAMES,
        **{schedule: name for name, schedule in SCHEDULE_SETTINGS.items()},
        "model_config_dict": "_model_config",
        "prioritized_replay_alpha": "replay_buffer_config.alpha",
        "prioritized_replay_beta": "replay_buffer_config.beta",
    },
    compat.POLICY_STACK: {
        **{new: old for old, new in _LEARNER_STACK_NAMES.items()},
        **dict.fromkeys(("model_config", "model_config_dict"), "model"),
        **{f"prioritized_replay_{n}": f"replay_buffer_config.prioritized_replay_{n}" for n in ("alpha", "beta", "eps")},
        "num_gpus_per_learner_worker": "num_gpus",
        "train_batch_size_per_learner": "train_batch_size",
    },
    compat.TF_DREAMER: {"num_gpus": "num_gpus_per_learner"},
}
POLICY_STACK_ONLY_SETTINGS = {
    "observation_filter": "a MeanStdFilter in env_to_module_connector",
    "preprocessor_pref": "env_to_module_connector",
    "optimizer": "a Learner's configure_optimizers_for_module",
    "exploration_config": "epsilon, or the RLModule's forward_exploration",
    "q_model_config": "model_config",
    "policy_model_config": "model_config",
}
"""Maps each setting that the Learner stack ignores to its replacement."""
# The config's builder methods. Users may group settings under these names, as they do in code.
SECTION_NAMES = frozenset(
    "api_stack debugging env_runners environment evaluation experimental fault_tolerance learners multi_agent "  # noqa: SIM905
    "multiagent offline_data reporting resources rl_module rollouts training".split()
)


class RemovedSettingError(ConfigError):
    """RLlib knows the setting, but no longer reads it."""


def get_aliases(config: AlgorithmConfig) -> dict[str, str]:
    """Return a dict from each alias of a setting to the name that `config` uses for that setting."""
    aliases = _ALIASES | _STACK_ALIASES[compat.get_stack_name(config)]
    aliases = compat.SETTING_NAMES | {key: compat.SETTING_NAMES.get(name, name) for key, name in aliases.items()}
    return {key: name for key, name in aliases.items() if key != name}


def resolve_attribute_path(config: AlgorithmConfig, key: str) -> list[str]:
    """Return the attribute of `config` that the dotted `key` refers to, followed by the keys inside its value.

    Raises:
        ConfigError: `config` has no such setting, or RLlib no longer reads it.
    """
    aliases = get_aliases(config)
    name, *nested_keys = aliases.get(key, key).split(".")
    if name in SECTION_NAMES and nested_keys:
        return resolve_attribute_path(config, ".".join(nested_keys))
    name, *nested_keys = [*aliases.get(name, name).split("."), *nested_keys]
    settings = vars(config)
    for attribute in (f"_{name}", name):
        if attribute in settings and (attribute == name or name not in settings):
            if _is_deprecated(config, attribute):
                raise RemovedSettingError(f"RLlib no longer uses the setting {key!r}. Remove it.")
            return [attribute, *nested_keys]
    valid_names = [attribute.lstrip("_") for attribute in settings] + list(aliases)
    raise ConfigError(f"{type(config).__name__} has no setting {key!r}.{format_suggestion(name, valid_names)}")


def _is_deprecated(config: AlgorithmConfig, attribute: str) -> bool:
    if not is_deprecated_value(attribute, vars(config)[attribute]):
        return False
    # A user may have chosen -1, so the default must be -1 too.
    return is_deprecated_value(attribute, vars(type(config)()).get(attribute))

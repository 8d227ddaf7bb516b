"""Reads any config by the setting names of the newest Ray's Learner stack."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rllib_restore_fix import compat

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

# The Policy stack trains in the main process, regardless of the config's learner settings.
_POLICY_STACK_NAMES = {"num_gpus_per_learner": "num_gpus"}
_POLICY_STACK_VALUES = {"num_learners": 0, "num_cpus_per_learner": 0, "custom_resources_per_learner": {}}
# The values of settings that older Ray versions lack.
_DEFAULT_VALUES = {
    "num_aggregator_actors_per_learner": 0,
    "num_offline_eval_runners": 0,
    "num_cpus_per_offline_eval_runner": 0,
    "num_gpus_per_offline_eval_runner": 0,
    "custom_resources_per_offline_eval_runner": {},
    "custom_resources_per_learner": {},
    "custom_resources_for_main_process": {},
    "minibatch_size": None,
    "is_online": True,
    "is_offline": False,
}


class ConfigView:
    """A read-only view of a config, whose attributes have the same names on every Ray version and API stack.

    Attributes:
        config: The underlying config.
        is_policy_stack: Whether the config selects the Policy stack.
    """

    def __init__(self, config: AlgorithmConfig | ConfigView) -> None:
        self.config: AlgorithmConfig = config.config if isinstance(config, ConfigView) else config
        self.is_policy_stack: bool = compat.get_stack_name(self.config) == compat.POLICY_STACK

    def get_attribute_name(self, name: str) -> str:
        """Return the attribute of the underlying config that stores the setting `name`."""
        if self.is_policy_stack:
            name = _POLICY_STACK_NAMES.get(name, name)
        name = compat.SETTING_NAMES.get(name, name)
        # Newer versions store some settings in a private attribute behind a property. Older ones have no underscore.
        return name[1:] if name.startswith("_") and name[1:] in vars(self.config) else name

    def __getattr__(self, name: str) -> Any:
        if self.is_policy_stack and name in _POLICY_STACK_VALUES:
            return _POLICY_STACK_VALUES[name]
        if self.is_policy_stack and name == "is_online":
            return True  # This stack reads offline data in its runners too.
        if self.is_policy_stack and name == "num_gpus_per_learner" and self.config._fake_gpus:
            return 0
        if name in _DEFAULT_VALUES:
            return getattr(self.config, self.get_attribute_name(name), _DEFAULT_VALUES[name])
        if name in ("total_train_batch_size", "train_batch_size_per_learner") and not hasattr(self.config, name):
            name = "train_batch_size"
        return getattr(self.config, self.get_attribute_name(name))

    def get(self, name: str) -> Any:
        """Return the value of the setting `name`."""
        return getattr(self, name)

    def get_evaluation_value(self, name: str) -> Any:
        """Return the value of the setting `name` for evaluation runners, which `evaluation_config` may override."""
        overrides: dict[str, Any] = self.config.evaluation_config or {}
        return overrides.get(self.get_attribute_name(name), self.get(name))

    def translate_changes(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return `changes` by attribute name, without settings that the config lacks or that already have the value."""
        return {
            self.get_attribute_name(name): value
            for name, value in changes.items()
            if self.get_attribute_name(name) in vars(self.config) and value != self.get(name)
        }

    def copy_with_changes(self, changes: Mapping[str, Any]) -> ConfigView:
        """Return a view of a shallow copy of the config, with the settings in `changes` replaced."""
        config = copy.copy(self.config)
        vars(config).update(self.translate_changes(changes))
        return ConfigView(config)

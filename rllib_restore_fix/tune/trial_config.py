"""Applies overrides to a trial's config, which Tune stores as a dict, and scales it to the cluster."""

from __future__ import annotations

import copy
import logging
from typing import TYPE_CHECKING, Any

from ray.rllib.algorithms.algorithm import Algorithm

from rllib_restore_fix import compat
from rllib_restore_fix.algorithms import FITTED_FROM
from rllib_restore_fix.config.fingerprint import get_public_name
from rllib_restore_fix.config.overrides import Overrides, apply_overrides, validate_config
from rllib_restore_fix.config.tensorflow import require_usable_tensorflow
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.resources.autoscaler import is_autoscaled
from rllib_restore_fix.resources.cluster import get_available_resources, get_total_resources
from rllib_restore_fix.resources.requests import (
    AvailableResources,
    ResourceRequest,
    can_schedule_requests,
    describe_resource_shortfall,
    is_schedulable,
)
from rllib_restore_fix.resources.scaling import compute_scaled_settings, make_insufficient_resources_error
from rllib_restore_fix.state.core.stack import get_stack

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.tune import PlacementGroupFactory
    from ray.tune.experiment import Trial

logger = logging.getLogger("rllib_restore_fix")


def validate_trial_config(algorithm_class: type[Algorithm], config: dict[str, Any]) -> None:
    """Raise `ConfigError` if the API stack or the framework of `config` is not supported."""
    algorithm_config = _build_algorithm_config(algorithm_class, config)
    get_stack(algorithm_config)
    require_usable_tensorflow(algorithm_config)


def undo_scaling(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with the values that it had before it was scaled down to the previous cluster."""
    return _replace_settings(_get_settings(config), config.get(FITTED_FROM, {}))


def override_trial_config(
    algorithm_class: type[Algorithm], config: dict[str, Any], overrides: Overrides
) -> tuple[dict[str, Any], set[str]]:
    """Return `config` with `overrides` applied, and the names of the overridden settings.

    Raises:
        ConfigError: An override is unknown, or the resulting config is invalid.
    """
    if not overrides:
        return config, set()
    overridden, names = apply_overrides(_build_algorithm_config(algorithm_class, config), overrides)
    validate_config(overridden)
    values = {attribute: value for attribute, value in vars(overridden).items() if get_public_name(attribute) in names}
    return _replace_settings(config, values), names


class TrialScaler:
    """Scales trials down to the cluster's resources. If `is_enabled` is false, it raises for those that exceed them."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._available: AvailableResources | None = None

    def scale_config(
        self, trial: Trial, config: dict[str, Any], fixed_settings: set[str]
    ) -> tuple[dict[str, Any], PlacementGroupFactory]:
        """Return a schedulable version of `config`, with `fixed_settings` unchanged, and its resource request.

        Raises:
            ConfigError: The trial cannot be scheduled on this cluster.
        """
        algorithm_class = trial.get_trainable_cls()
        requested = _build_algorithm_config(algorithm_class, config)
        resources = algorithm_class.default_resource_request(copy.deepcopy(config))
        available = self._get_available_resources(requested)
        if _can_schedule_placement_group(resources, available):
            return config, resources
        if not self._is_enabled:
            raise make_insufficient_resources_error(
                requested, available, "Use fit=True to scale it down, or lower it with overrides."
            )
        try:
            changes = compute_scaled_settings(requested, available, fixed_settings)
        except ConfigError:
            # Other jobs leave too little for even the smallest config. Tune queues the trial until they release it.
            changes = compute_scaled_settings(requested, get_total_resources(), fixed_settings)
        if changes:
            old_values = {key: getattr(requested, key) for key in changes}
            summary = ", ".join(f"{get_public_name(key)}: {old_values[key]!r} → {changes[key]!r}" for key in changes)
            shortfall = describe_resource_shortfall(requested, available)
            logger.warning("Trial %s %s. Scaled down: %s.", trial, shortfall, summary)
            config = _replace_settings(config, changes) | {FITTED_FROM: old_values}
        resources = algorithm_class.default_resource_request(copy.deepcopy(config))
        if not _can_schedule_placement_group(resources, available):
            # `tune.with_resources` has fixed a request for the previous cluster, so use RLlib's own calculation.
            compute_request = Algorithm.default_resource_request.__func__  # type: ignore[attr-defined]
            resources = compute_request(algorithm_class, copy.deepcopy(config))
        return config, resources

    def can_schedule(self, resources: PlacementGroupFactory) -> bool:
        """Return whether `resources` fit the cluster that `scale_config` has measured."""
        return _can_schedule_placement_group(resources, self._available or get_total_resources())

    def _get_available_resources(self, config: AlgorithmConfig) -> AvailableResources:
        # Measured once, before the first trial starts: trials can run one at a time, so each may use all of it.
        if self._available is None:
            self._available = get_available_resources(config, under_tune=True)
        elif not is_schedulable(config, self._available) and is_autoscaled():
            get_available_resources(config, under_tune=True)  # Waits for the autoscaler to add nodes.
            self._available = get_total_resources()
        return self._available


def _get_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != FITTED_FROM}


def _build_algorithm_config(algorithm_class: type[Algorithm], config: dict[str, Any]) -> AlgorithmConfig:
    return algorithm_class.get_default_config().update_from_dict(copy.deepcopy(_get_settings(config)))


def _replace_settings(config: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Set each attribute in `values` under the keys that `config` already uses for it, which a scheduler may mutate."""
    config = dict(config)
    for attribute, value in values.items():
        keys = [key for key in config if compat.get_config_attribute(key).lstrip("_") == attribute.lstrip("_")]
        config |= dict.fromkeys(keys or [attribute], value)
    return config


def _can_schedule_placement_group(resources: PlacementGroupFactory, available: AvailableResources) -> bool:
    bundles = [resources.required_resources] if resources.strategy == "STRICT_PACK" else resources.bundles
    requests = [ResourceRequest("bundle", 1, bundle) for bundle in bundles if bundle]
    return can_schedule_requests(requests, available.nodes)

"""Builds the algorithm of a run: from a checkpoint, or anew."""

import logging
from typing import cast

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_restore_fix.algorithms import FullStateAlgorithm, restorable
from rllib_restore_fix.config.overrides import Overrides, apply_overrides
from rllib_restore_fix.console import log_safely
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.formats.discovery import VerifiedCheckpoint
from rllib_restore_fix.resources.cluster import scale_to_cluster
from rllib_restore_fix.state.core.run_context import get_run_metadata


def build_algorithm(
    checkpoint: VerifiedCheckpoint | None,
    config: AlgorithmConfig,
    algorithm_class: type[Algorithm] | None,
    overrides: Overrides,
    fit: bool,
    strict: bool,
) -> FullStateAlgorithm:
    """Restore `checkpoint`, or build a new algorithm if it is None. See `CheckpointManager.restore_or_create`."""
    if not isinstance(config, AlgorithmConfig):
        raise ConfigError(f"config must be an AlgorithmConfig, such as PPOConfig(), but is a {type(config).__name__}.")
    algorithm_class = algorithm_class or config.algo_class
    if algorithm_class is None:
        raise ConfigError("config does not name its algorithm. Pass algorithm_class=.")
    cls = cast("type[FullStateAlgorithm]", restorable(algorithm_class))
    if checkpoint:
        return cls.from_checkpoint(
            checkpoint,  # type: ignore[arg-type]
            config=config,
            overrides=_add_seed(overrides, config),
            fit=fit,
            strict=strict,
        )
    config, fixed_settings = apply_overrides(config, overrides)
    requested, reasons = scale_to_cluster(config, fit, fixed_settings)
    notices = [
        f"{key.lstrip('_')}: {value!r} → {getattr(config, key)!r} ({reason})"
        for (key, value), reason in zip(requested.items(), reasons.values(), strict=True)
    ]
    for notice in notices:
        log_safely(logging.WARNING, notice)
    algorithm = cls(config)
    metadata = get_run_metadata(algorithm)
    metadata.requested, metadata.scaling_notices = requested, notices
    return algorithm


def _add_seed(overrides: Overrides, config: AlgorithmConfig) -> Overrides:
    """Return `overrides` with the config's seed, because a changed seed resets the RNG state only as an override."""
    return overrides if callable(overrides) else {"seed": config.seed, **(overrides or {})}

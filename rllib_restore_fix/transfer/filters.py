"""Copies recorded statistics into an observation filter."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import tree

from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.formats.records import FilterRecord, Statistics
from rllib_restore_fix.state.policy_stack.connectors import get_filter_connector

if TYPE_CHECKING:
    from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
    from ray.rllib.policy.policy import Policy
    from ray.rllib.utils.filter import MeanStdFilter, RunningStat


def reshape_statistics(current: MeanStdFilter, saved: FilterRecord, label: str) -> list[Statistics]:
    """Return the statistics of `saved` in the shapes of the filter `current`.

    The shapes can differ because one API stack flattens an observation before its filter, and the other may not.

    Raises:
        ConfigError: The filters differ in size, `demean` or `destd`. `label` names the saved policy in the message.
    """
    shapes = [stats.mean_array.shape for stats in tree.flatten(current.running_stats)]
    saved_shapes = [stats.mean.shape for stats in saved.statistics]
    if [int(np.prod(shape)) for shape in shapes] != [int(np.prod(shape)) for shape in saved_shapes]:
        raise ConfigError(
            f"{label} has a filter for observations of shape {saved_shapes}, but the current filter expects {shapes}. "
            "Use the observation space that it was trained with."
        )
    if (current.demean, current.destd) != (saved.demean, saved.destd):
        raise ConfigError(
            f"{label} has a filter with demean={saved.demean} and destd={saved.destd}, but the current filter has "
            f"demean={current.demean} and destd={current.destd}. Use the saved values."
        )
    return [
        Statistics(stats.count, stats.mean.reshape(shape), stats.squares.reshape(shape))
        for stats, shape in zip(saved.statistics, shapes, strict=True)
    ]


def get_running_stats_fields(stats: Statistics, template: RunningStat) -> dict[str, Any]:
    """Return the attributes of a `RunningStat` that contains `stats` and has no unsynchronized updates.

    The attribute names differ between Ray versions, and are taken from `template`.
    """
    fields = {name: value * 0 for name, value in vars(template).items() if "delta" in name}
    squares_name = next(name for name in ("sum_sq_diff_array", "std_array") if name in vars(template))
    return fields | {
        "num_pushes": stats.count,
        "mean_array": stats.mean.astype(float),
        squares_name: stats.squares.astype(float),
    }


def set_statistics(observation_filter: MeanStdFilter, statistics: list[Statistics]) -> None:
    """Replace the statistics of `observation_filter`, and discard its unsynchronized updates."""
    for running_stat, stats in zip(tree.flatten(observation_filter.running_stats), statistics, strict=True):
        vars(running_stat).update(get_running_stats_fields(stats, running_stat))
    observation_filter.reset_buffer()


def get_policy_filters(policy: Policy) -> dict[Hashable, MeanStdFilter]:
    """Return the observation filter of `policy` under the key None, or an empty dict if it has none."""
    connector = get_filter_connector(policy)
    return {None: connector.filter} if connector else {}


def get_pipeline_filters(pipeline: ConnectorPipelineV2 | None) -> dict[Hashable, MeanStdFilter]:
    """Return the observation filters of `pipeline` by agent id. A single agent's is under the key None."""
    for connector in getattr(pipeline, "connectors", ()):
        if hasattr(connector, "_init_new_filters"):
            connector.get_state()  # The filters are created on first use.
            return dict(connector._filters)
    return {}

"""Detects which items a stock buffer has added, extended or evicted since the previous save, without reading them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from rllib_restore_fix.state.environments.episode_history import make_version_getter
from rllib_restore_fix.state.replay.incremental.runs import Runs


class ChangeTracker(Protocol):
    """Compares a buffer with its state at the previous call."""

    def update_runs(self, attributes: Mapping[str, Any], items: Sequence[Any], runs: Runs, /) -> None:
        """Evict from `runs`, or mark as unsaved, the `items` that changed. `attributes` are those of the buffer."""


class EpisodeChangeTracker:
    """For episode buffers, in which RLlib appends episodes, extends unfinished ones and evicts the oldest."""

    def __init__(self) -> None:
        self.evicted_count = 0
        self.version_hashes = np.empty(0, np.int64)

    def update_runs(self, attributes: Mapping[str, Any], episodes: Sequence[Any], runs: Runs) -> None:
        """See `ChangeTracker.update_runs`."""
        versions = map(make_version_getter(episodes[0]), episodes) if episodes else ()
        hashes = np.fromiter(map(hash, versions), np.int64, len(episodes))
        evicted_count = attributes["_num_episodes_evicted"]
        newly_evicted = evicted_count - self.evicted_count
        if newly_evicted < 0:
            newly_evicted = len(self.version_hashes)
        runs.evict_items(newly_evicted)
        previous_hashes = self.version_hashes[newly_evicted:][: len(hashes)]
        runs.mark_changed(np.flatnonzero(previous_hashes != hashes[: len(previous_hashes)]))
        self.evicted_count, self.version_hashes = evicted_count, hashes


class RingChangeTracker:
    """For ring buffers, in which RLlib overwrites batches in order and wraps around after `capacity` steps."""

    def __init__(self) -> None:
        self.storage: Sequence[Any] | None = None
        self.next_index = self.total_steps = self.steps_since_wrap = 0

    def update_runs(self, attributes: Mapping[str, Any], batches: Sequence[Any], runs: Runs) -> None:
        """See `ChangeTracker.update_runs`."""
        next_index, total_steps = attributes["_next_idx"], attributes["_num_timesteps_added"]
        steps_since_wrap = attributes["_num_timesteps_added_wrap"]
        new_steps = total_steps - self.total_steps
        if batches is not self.storage or not 0 <= new_steps < attributes["capacity"]:
            runs.mark_changed(slice(None))
        elif steps_since_wrap == self.steps_since_wrap + new_steps:
            runs.mark_changed(slice(self.next_index, next_index))
        else:
            runs.mark_changed(slice(self.next_index, None))
            runs.mark_changed(slice(next_index))
        self.storage, self.next_index = batches, next_index
        self.total_steps, self.steps_since_wrap = total_steps, steps_since_wrap

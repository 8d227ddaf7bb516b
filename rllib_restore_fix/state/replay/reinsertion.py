"""Reinserts saved data into a buffer of another capacity or class, preserving the newest steps and their priorities."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ray.rllib.utils.replay_buffers import PrioritizedReplayBuffer, ReplayBuffer

from rllib_restore_fix.compat import SingleAgentEpisode
from rllib_restore_fix.state.codec.segment_tree import fill_tree, get_used_leaves
from rllib_restore_fix.state.core.attributes import get_attributes, select_attributes, set_attributes

if TYPE_CHECKING:
    from collections.abc import Hashable, Iterator

    from ray.rllib.execution.segment_tree import SegmentTree
    from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer

_PRESERVED_EPISODE_BUFFER_ATTRIBUTES = (
    "rng", "metrics", "sampled_timesteps", "_num_timesteps_added", "_max_priority", "_module_to_max_priority",
)  # fmt: skip
_PRESERVED_RING_BUFFER_ATTRIBUTES = ("_num_timesteps_added", "_num_timesteps_sampled", "_max_priority")


def reinsert_episodes(
    buffer: EpisodeReplayBuffer, buffer_config: dict[str, Any], saved: dict[str, Any], saved_alpha: float | None
) -> None:
    """Replace the contents of an episode buffer by the newest saved episodes that its capacity allows.

    Args:
        buffer: The buffer to modify.
        buffer_config: The current `replay_buffer_config`.
        saved: The saved buffer's attributes. The episodes are removed from it.
        saved_alpha: The saved buffer's priority exponent, or None if it was not prioritized.
    """
    options = {key: value for key, value in buffer_config.items() if key != "type"}
    rebuilt = type(buffer)(**options | select_attributes(buffer, ("capacity", "batch_size_B", "batch_length_T")))
    priorities = {key: sum_tree[leaf] for key, leaf, sum_tree, _ in _iter_prioritized_steps(saved)}

    episodes, step_count = saved["episodes"], 0
    newest_first: list[Any] = []
    while episodes and step_count < rebuilt.capacity:
        episode, remaining_capacity = episodes.pop(), rebuilt.capacity - step_count
        if len(episode) > remaining_capacity:
            if newest_first or not (isinstance(episode, SingleAgentEpisode) and hasattr(episode, "slice")):
                break
            episode = episode.slice(slice(len(episode) - remaining_capacity, None), len_lookback_buffer=0)
        newest_first.append(episode)
        step_count += len(episode)
    while newest_first:
        # One at a time to limit peak memory, because `add` copies its argument.
        rebuilt.add([newest_first.pop()])

    attributes = get_attributes(rebuilt)
    if saved_alpha and priorities:
        _transfer_priorities(attributes, priorities, getattr(rebuilt, "_alpha", saved_alpha) / saved_alpha)
    set_attributes(buffer, attributes)
    preserved = [name for name in _PRESERVED_EPISODE_BUFFER_ATTRIBUTES if name in saved and name in attributes]
    set_attributes(buffer, {name: saved[name] for name in preserved})


def reinsert_batches(buffer: ReplayBuffer, saved: dict[str, Any], saved_alpha: float | None) -> None:
    """Replace the contents of a Policy stack ring buffer by the newest saved batches that its capacity allows.

    Args:
        buffer: The buffer to modify.
        saved: The saved buffer's attributes.
        saved_alpha: The saved buffer's priority exponent. If None, that of `buffer` is assumed.
    """
    options = {"alpha": buffer._alpha} if hasattr(buffer, "_alpha") else {}
    stock_class: type[ReplayBuffer] = PrioritizedReplayBuffer if options else ReplayBuffer
    set_attributes(buffer, get_attributes(stock_class(buffer.capacity, buffer.storage_unit, **options)))
    batches, oldest_index, sum_tree = saved["_storage"], saved["_next_idx"], saved.get("_it_sum")
    newest_first, remaining_capacity = [], buffer.capacity
    for index in reversed([*range(oldest_index, len(batches)), *range(min(oldest_index, len(batches)))]):
        remaining_capacity -= batches[index].count
        if remaining_capacity < 0:
            break
        newest_first.append(index)
    for index in reversed(newest_first):
        weight = sum_tree[index] ** (1 / (saved_alpha or options["alpha"])) if sum_tree and options else None
        buffer._add_single_batch(batches[index], weight=weight)
    preserved = [name for name in _PRESERVED_RING_BUFFER_ATTRIBUTES if name in saved and hasattr(buffer, name)]
    set_attributes(buffer, {name: saved[name] for name in preserved})


def _iter_prioritized_steps(attributes: dict[str, Any]) -> Iterator[tuple[Hashable, int, SegmentTree, SegmentTree]]:
    """Yield for each prioritized step a buffer-independent key, its leaf index, its sum tree and its min tree."""
    episode_ids = {index: episode_id for episode_id, index in attributes["episode_id_to_index"].items()}
    start_steps = {episode.id_: getattr(episode, "t_started", 0) for episode in attributes["episodes"]}
    if "_module_to_sum_segment" in attributes:
        for module_id, leaf_to_step in attributes["_module_to_tree_idx_to_sample_idx"].items():
            sum_tree = attributes["_module_to_sum_segment"][module_id]
            min_tree = attributes["_module_to_min_segment"][module_id]
            for leaf, step_index in leaf_to_step.items():
                episode_index, agent_id, step = attributes["_module_to_indices"][module_id][step_index][:3]
                yield (episode_ids[episode_index], agent_id, step), leaf, sum_tree, min_tree
    elif "_sum_segment" in attributes:
        for episode_index, step, leaf in attributes["_indices"]:
            episode_id = episode_ids[episode_index]
            key = episode_id, start_steps[episode_id] + step
            yield key, leaf, attributes["_sum_segment"], attributes["_min_segment"]


def _transfer_priorities(attributes: dict[str, Any], priorities: dict[Hashable, float], exponent: float) -> None:
    """Set each step's leaves in the trees in `attributes` to its entry in `priorities`, raised to `exponent`."""
    leaves_by_trees: dict[tuple[SegmentTree, SegmentTree], list[float]] = {}
    for key, leaf, sum_tree, min_tree in _iter_prioritized_steps(attributes):
        if (sum_tree, min_tree) not in leaves_by_trees:
            leaves_by_trees[sum_tree, min_tree] = get_used_leaves(sum_tree)
        if key in priorities:
            leaves_by_trees[sum_tree, min_tree][leaf] = priorities[key] ** exponent
    for trees, leaves in leaves_by_trees.items():
        for tree in trees:
            fill_tree(tree, leaves)

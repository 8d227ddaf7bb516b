"""Applies saved data to replay buffers, and repeats the warm-up for buffers that were not restored."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from ray.rllib.execution.segment_tree import SumSegmentTree
from ray.rllib.utils.replay_buffers.base import ReplayBufferInterface

from rllib_restore_fix.compat import get_config
from rllib_restore_fix.compat.config_view import ConfigView
from rllib_restore_fix.state.core.attributes import select_attributes, set_attributes
from rllib_restore_fix.state.core.part import REPLAY_BUFFER, RestoreContext
from rllib_restore_fix.state.core.run_context import get_run_metadata
from rllib_restore_fix.state.core.stack import get_stack
from rllib_restore_fix.state.replay.incremental.buffer import (
    BATCHES_ATTRIBUTE,
    CHILDREN_ATTRIBUTE,
    EPISODES_ATTRIBUTE,
    STRUCTURE_ATTRIBUTES,
    BufferFiles,
    SavedBuffer,
)
from rllib_restore_fix.state.replay.reinsertion import reinsert_batches, reinsert_episodes

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.utils.replay_buffers import MultiAgentReplayBuffer, ReplayBuffer
    from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer

    from rllib_restore_fix.report import Change

_WARM_UP_SETTING = "num_steps_sampled_before_learning_starts"
# Matches no class, which forces reinsertion.
_UNKNOWN_CLASS_NAME = "buffer"


def get_buffers(algorithm: Algorithm) -> dict[str, ReplayBufferInterface]:
    """Return the replay buffers by attribute name. DreamerV3 and subclasses have others than `local_replay_buffer`."""
    return {name: value for name, value in vars(algorithm).items() if isinstance(value, ReplayBufferInterface)}


def seed_buffers(algorithm: Algorithm, seed: int | None) -> None:
    """Seed each buffer's generator unless `seed` is None. RLlib does not, so its seeded runs differ."""
    for index, buffer in enumerate(get_buffers(algorithm).values()):
        if seed is not None and hasattr(buffer, "rng"):
            buffer.rng = np.random.default_rng([seed, index])


def convert_stock_buffer(state: dict[str, Any], config: dict[str, Any]) -> SavedBuffer:
    """Convert the `state` that `store_buffer_in_checkpoints` wrote, given the stored algorithm `config`.

    RLlib does not store the buffer's class, so the result is always reinserted into the current buffer.
    """
    if CHILDREN_ATTRIBUTE in state:
        children = {name: convert_stock_buffer(child, config) for name, child in state[CHILDREN_ATTRIBUTE].items()}
        return SavedBuffer(_UNKNOWN_CLASS_NAME, {}, {"_num_added": state["num_added"]}, children)
    attributes = {
        BATCHES_ATTRIBUTE: state["_storage"],
        "_next_idx": state["_next_idx"],
        "_num_timesteps_added": state["added_count"],
        "_num_timesteps_sampled": state["sampled_count"],
    }
    if "sum_segment_tree" in state:
        tree = SumSegmentTree(len(state["sum_segment_tree"]) // 2)
        tree.set_state(state["sum_segment_tree"])
        attributes |= {"_it_sum": tree, "_max_priority": state["max_priority"]}
    structure = {"_alpha": config["replay_buffer_config"].get("prioritized_replay_alpha")}
    return SavedBuffer(_UNKNOWN_CLASS_NAME, structure, attributes)


def _has_same_structure(buffer: ReplayBufferInterface, saved: SavedBuffer) -> bool:
    is_same_class = saved.class_name == type(buffer).__name__
    return is_same_class and saved.structure == select_attributes(buffer, STRUCTURE_ATTRIBUTES)


def check_buffer(buffer: ReplayBufferInterface, saved: SavedBuffer, context: RestoreContext) -> bool:
    """Return whether `saved` can be applied to `buffer`, and record in `context` the data that would be dropped."""
    if _has_same_structure(buffer, saved):
        return True
    if EPISODES_ATTRIBUTE in saved.attributes:
        can_reinsert, step_count = hasattr(buffer, EPISODES_ATTRIBUTE), saved.attributes["_num_timesteps"]
    else:
        rings = saved.children.values() if saved.children else [saved]
        storages = [ring.attributes.get(BATCHES_ATTRIBUTE) for ring in rings]
        has_same_nesting = hasattr(buffer, CHILDREN_ATTRIBUTE) == (saved.children is not None)
        can_reinsert = has_same_nesting and hasattr(buffer, BATCHES_ATTRIBUTE) and None not in storages
        step_count = max(sum(batch.count for batch in storage or ()) for storage in storages)
    if not can_reinsert:
        context.record_loss(
            REPLAY_BUFFER,
            f"cannot convert the saved {saved.class_name} to replay_buffer_config.type={type(buffer).__name__}: "
            "their storage formats differ",
        )
        return False
    capacity = cast("ReplayBuffer | EpisodeReplayBuffer", buffer).capacity
    if step_count > capacity:
        context.record_loss(
            REPLAY_BUFFER,
            f"about {step_count - capacity:,} of the oldest steps are dropped, because they exceed "
            f"replay_buffer_config.capacity={capacity}",
        )
    return True


def apply_buffer(
    algorithm: Algorithm, buffer: ReplayBufferInterface, saved: SavedBuffer, changes: list[Change]
) -> BufferFiles:
    """Replace the contents of `buffer` by `saved`, which `check_buffer` has accepted.

    Args:
        algorithm: Provides `replay_buffer_config` when episodes are reinserted.
        buffer: The buffer to modify.
        saved: The loaded data.
        changes: The changed settings, which take precedence over saved attributes of the same name.

    Returns:
        The chunks that the next save of `buffer` can reuse.
    """
    has_same_structure = _has_same_structure(buffer, saved)
    files = saved.files if has_same_structure and saved.files else BufferFiles()
    if saved.children is not None:
        children = getattr(buffer, CHILDREN_ATTRIBUTE)
        children.clear()
        for name, child in saved.children.items():
            files.children[name] = apply_buffer(algorithm, children[name], child, changes)
    saved_alpha = saved.structure.get("_alpha")
    if has_same_structure:
        # A custom buffer stores its constructor's arguments as attributes.
        overridden = {change.key.removeprefix("replay_buffer_config.") for change in changes if "." in change.key}
        attributes = {name: value for name, value in saved.attributes.items() if name.lstrip("_") not in overridden}
        set_attributes(buffer, attributes)
    elif saved.children is not None:
        cast("MultiAgentReplayBuffer", buffer)._num_added = saved.attributes["_num_added"]
    elif BATCHES_ATTRIBUTE in saved.attributes:
        reinsert_batches(cast("ReplayBuffer", buffer), saved.attributes, saved_alpha)
    else:
        buffer_config = get_config(algorithm).replay_buffer_config  # type: ignore[attr-defined]
        reinsert_episodes(cast("EpisodeReplayBuffer", buffer), buffer_config, saved.attributes, saved_alpha)
    return files


def restart_warm_up(algorithm: Algorithm) -> None:
    """Postpone learning until the buffer is warm again.

    RLlib counts the warm-up from step 0, and would otherwise train on an almost empty buffer.
    """
    config, buffer, metadata = get_config(algorithm), algorithm.local_replay_buffer, get_run_metadata(algorithm)
    warm_up_steps = getattr(config, _WARM_UP_SETTING, None)
    metadata.learning_resumes_at = 0
    if warm_up_steps is not None and buffer is not None:
        missing_steps = max(warm_up_steps, ConfigView(config).total_train_batch_size) - len(buffer)
        if missing_steps > 0:
            lifetime_steps = get_stack(config).get_lifetime_steps(algorithm, config.count_steps_by)
            metadata.learning_resumes_at = lifetime_steps + missing_steps


@contextlib.contextmanager
def delay_learning(algorithm: Algorithm) -> Iterator[None]:
    """Apply the delay from `restart_warm_up` inside the block only, so that the config keeps the user's value."""
    config, resume_step = get_config(algorithm), get_run_metadata(algorithm).learning_resumes_at
    if not resume_step:
        yield
        return
    configured_steps = config[_WARM_UP_SETTING]
    config[_WARM_UP_SETTING] = max(configured_steps, resume_step)
    try:
        yield
    finally:
        config[_WARM_UP_SETTING] = configured_steps
    if get_stack(config).get_lifetime_steps(algorithm, config.count_steps_by) >= resume_step:
        get_run_metadata(algorithm).learning_resumes_at = 0

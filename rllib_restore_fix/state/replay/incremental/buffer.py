"""Saves and loads one replay buffer.

Only RLlib's own classes add and evict items predictably. Other buffers are encoded in full.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sized
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypedDict, cast

from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rllib_restore_fix.state.core.attributes import get_attributes, select_attributes
from rllib_restore_fix.state.replay.incremental.changes import ChangeTracker, EpisodeChangeTracker, RingChangeTracker
from rllib_restore_fix.state.replay.incremental.items import ItemLayout, ItemStore
from rllib_restore_fix.state.replay.incremental.priorities import PriorityLayout, PriorityStore
from rllib_restore_fix.state.replay.incremental.runs import Runs
from rllib_restore_fix.state.replay.incremental.tables import SamplingTableStore, TableSetLayout

if TYPE_CHECKING:
    from ray.rllib.utils.replay_buffers import PrioritizedReplayBuffer
    from ray.rllib.utils.replay_buffers.base import ReplayBufferInterface
    from typing_extensions import NotRequired

    from rllib_restore_fix.storage.chunks import ChunkReader, ChunkWriter

STRUCTURE_ATTRIBUTES = ("capacity", "_alpha")
"""Saved data must be reinserted into a buffer in which one of these differs."""
CHILDREN_ATTRIBUTE = "replay_buffers"
"""Where a multi-agent buffer of the Policy stack has its child buffers, by policy id."""
EPISODES_ATTRIBUTE, BATCHES_ATTRIBUTE = "episodes", "_storage"
_CONFIG_ATTRIBUTES = (
    *STRUCTURE_ATTRIBUTES, "batch_size_B", "batch_length_T", "_metrics_num_episodes_for_smoothing", "storage_unit",
    "underlying_buffer_config", "underlying_buffer_call_args", "replay_mode", "replay_sequence_override",
    "replay_sequence_length", "replay_burn_in", "replay_zero_init_states", "prioritized_replay_eps", "replay_ratio",
)  # fmt: skip
_TIMER_ATTRIBUTES = ("add_batch_timer", "replay_timer", "update_priorities_timer")
_UNSAVED_ATTRIBUTES = frozenset((*_CONFIG_ATTRIBUTES, *_TIMER_ATTRIBUTES))
_RING_BUFFER_CLASS_NAMES = ("ReplayBuffer", "PrioritizedReplayBuffer")


class BufferIndex(TypedDict):
    """The stored form of a buffer: its small attributes, and the layout of the data that is in chunks."""

    kind: str
    """The name of the buffer's class."""
    structure: dict[str, float]
    """The values of `STRUCTURE_ATTRIBUTES`."""
    items: NotRequired[tuple[str, ItemLayout, bool]]
    """The attribute that contains the items, their layout, and whether changes are tracked."""
    tables: NotRequired[dict[str | None, TableSetLayout]]
    priorities: NotRequired[PriorityLayout]
    children: NotRequired[dict[str, BufferIndex]]
    attributes: dict[str, Any]


@dataclass
class SavedBuffer:
    """The loaded data of one buffer, not yet applied."""

    class_name: str
    structure: dict[str, float]
    attributes: dict[str, Any]
    children: dict[str, SavedBuffer] | None = None
    files: BufferFiles | None = None
    """The chunks that the data was loaded from, which the next save can reuse."""


def _is_tracked(buffer: ReplayBufferInterface) -> bool:
    cls = type(buffer)
    is_stock = cls.__module__.startswith("ray.rllib.utils.replay_buffers.")
    return is_stock and (cls.__name__ in _RING_BUFFER_CLASS_NAMES or cls.__name__.endswith("EpisodeReplayBuffer"))


def _find_items_attribute(attributes: dict[str, Any]) -> str | None:
    """Return the name of the attribute that contains episodes or batches, judged by its first item."""
    episodes, batches = attributes.get(EPISODES_ATTRIBUTE), attributes.get(BATCHES_ATTRIBUTE)
    if isinstance(episodes, deque) and all(isinstance(episode, Sized) for episode in islice(episodes, 1)):
        return EPISODES_ATTRIBUTE
    if type(batches) is list and all(isinstance(batch, SampleBatch | MultiAgentBatch) for batch in batches[:1]):
        return BATCHES_ATTRIBUTE
    return None


class BufferFiles:
    """The chunks that contain one buffer's data as of the previous save or load."""

    def __init__(self) -> None:
        self.item_stores = {EPISODES_ATTRIBUTE: ItemStore(len), BATCHES_ATTRIBUTE: ItemStore(attrgetter("count"))}
        self.change_trackers: dict[str, ChangeTracker] = {
            EPISODES_ATTRIBUTE: EpisodeChangeTracker(),
            BATCHES_ATTRIBUTE: RingChangeTracker(),
        }
        self.table_store, self.priority_store = SamplingTableStore(), PriorityStore()
        self.children: dict[str, BufferFiles] = defaultdict(BufferFiles)

    def save(self, buffer: ReplayBufferInterface, writer: ChunkWriter, detect_edits: bool = True) -> BufferIndex:
        """Write the changed data of `buffer` to `writer`, reuse the other chunks, and return the index for `load`.

        If `detect_edits` is false, only the buffer's own methods may have changed its items since the previous save.
        """
        attributes: dict[str, Any] = {
            name: dict(value) if isinstance(value, defaultdict) else value
            for name, value in get_attributes(buffer).items()
        }
        structure = select_attributes(buffer, STRUCTURE_ATTRIBUTES)
        index: BufferIndex = {"kind": type(buffer).__name__, "structure": structure, "attributes": {}}
        is_tracked, items_attribute = _is_tracked(buffer), _find_items_attribute(attributes)
        if items_attribute:
            items, store = attributes.pop(items_attribute), self.item_stores[items_attribute]
            if items_attribute == EPISODES_ATTRIBUTE:
                items = list(items)
            if is_tracked:
                self.change_trackers[items_attribute].update_runs(attributes, items, store.runs)
            else:
                store.runs.mark_changed(slice(None))
            index["items"] = items_attribute, store.save_items(items, writer, is_tracked, detect_edits), is_tracked
        if is_tracked and items_attribute == EPISODES_ATTRIBUTE:
            index["tables"] = self.table_store.save_tables(buffer, attributes, writer)
        elif is_tracked and "_it_sum" in attributes:
            ring = cast("PrioritizedReplayBuffer", buffer)
            try:
                sum_tree = attributes.pop("_it_sum")
                index["priorities"] = self.priority_store.save_priorities(sum_tree, None, len(ring), writer)
            finally:
                ring._it_sum = self.priority_store.tree or ring._it_sum
            del attributes["_it_min"]
        if isinstance(attributes.get(CHILDREN_ATTRIBUTE), dict):
            children = attributes.pop(CHILDREN_ATTRIBUTE).items()
            index["children"] = {key: self.children[key].save(child, writer, detect_edits) for key, child in children}
        index["attributes"] = {name: value for name, value in attributes.items() if name not in _UNSAVED_ATTRIBUTES}
        return index

    @classmethod
    def load(cls, index: BufferIndex, reader: ChunkReader) -> SavedBuffer:
        """Read the chunks that `index` refers to from `reader`, and return the buffer's data."""
        files, attributes = cls(), index["attributes"]
        saved = SavedBuffer(index["kind"], index["structure"], attributes, files=files)
        if "items" in index:
            items_attribute, layout, is_tracked = index["items"]
            items = files.item_stores[items_attribute].load_items(layout, reader)
            attributes[items_attribute] = deque(items) if items_attribute == EPISODES_ATTRIBUTE else items
            if is_tracked:
                # Sets the tracker's baseline. The loaded runs are current, so it gets a temporary `Runs` to modify.
                files.change_trackers[items_attribute].update_runs(attributes | saved.structure, items, Runs())
        if "tables" in index:
            files.table_store.load_tables(attributes, index["tables"], reader)
        if "priorities" in index:
            sum_tree, min_tree, _ = files.priority_store.load_priorities(index["priorities"], reader)
            attributes["_it_sum"], attributes["_it_min"] = sum_tree, min_tree
        if "children" in index:
            saved.children = {key: cls.load(child, reader) for key, child in index["children"].items()}
        return saved

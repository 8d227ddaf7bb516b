"""Stores an episode buffer's sampling tables: one set for all steps, and in a multi-agent buffer one per module."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from rllib_restore_fix.state.replay.incremental.index import IntegerPool, StepIndex, StepIndexLayout
from rllib_restore_fix.state.replay.incremental.priorities import PriorityLayout, PriorityStore

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ray.rllib.execution.segment_tree import SumSegmentTree
    from ray.rllib.utils.replay_buffers.base import ReplayBufferInterface

    from rllib_restore_fix.storage.chunks import ChunkReader, ChunkWriter

# RLlib's attribute names without their prefix, which is "_" or "_module_to_".
_STEPS, _SUM_TREE, _MIN_TREE, _FREE_LEAVES = "indices", "sum_segment", "min_segment", "free_nodes"
_LEAF_TO_STEP = "tree_idx_to_sample_idx"
_PRIORITY_TABLES = (_SUM_TREE, _MIN_TREE, _FREE_LEAVES, _LEAF_TO_STEP)
_STEP_TO_LEAF_ATTRIBUTE = "_sample_idx_to_tree_idx"


class TableSetLayout(TypedDict):
    """The stored form of one set of sampling tables."""

    steps: StepIndexLayout
    priorities: PriorityLayout | None


class _TableSet:
    """A view of one set of tables in a buffer's `attributes`. `module_id` is None for the set of all steps."""

    def __init__(self, attributes: dict[str, Any], module_id: str | None) -> None:
        self.attributes, self.module_id = attributes, module_id

    def __contains__(self, name: str) -> bool:
        if self.module_id is None:
            return f"_{name}" in self.attributes
        return self.module_id in self.attributes.get(f"_module_to_{name}", ())

    def __getitem__(self, name: str) -> Any:
        if self.module_id is None:
            return self.attributes[f"_{name}"]
        return self.attributes[f"_module_to_{name}"][self.module_id]

    def __setitem__(self, name: str, table: object) -> None:
        if self.module_id is None:
            self.attributes[f"_{name}"] = table
        else:
            self.attributes[f"_module_to_{name}"][self.module_id] = table

    def extract_table(self, name: str) -> Any:
        """Return the table `name` and replace it by None. Deleting the key would change the order of the modules."""
        table, self[name] = self[name], None
        return table


def _iter_table_sets(attributes: dict[str, Any]) -> Iterator[_TableSet]:
    module_ids = [None, *attributes.get(f"_module_to_{_STEPS}", ())]
    return (_TableSet(attributes, module_id) for module_id in module_ids)


class SamplingTableStore:
    """The stored step indices and priorities of one episode buffer, by module id or None."""

    def __init__(self) -> None:
        self.step_indices: dict[str | None, StepIndex] = {}
        self.priority_stores: dict[str | None, PriorityStore] = defaultdict(PriorityStore)

    def save_tables(
        self, buffer: ReplayBufferInterface, attributes: dict[str, Any], writer: ChunkWriter
    ) -> dict[str | None, TableSetLayout]:
        """Move the tables from `attributes`, a copy of those of `buffer`, into chunks. Return their layouts."""
        layouts: dict[str | None, TableSetLayout] = {}
        if _STEP_TO_LEAF_ATTRIBUTE in attributes:
            step_count = len(attributes[f"_{_STEPS}"])
            attributes[_STEP_TO_LEAF_ATTRIBUTE] = _select_stale_entries(attributes[_STEP_TO_LEAF_ATTRIBUTE], step_count)
        attributes["episode_id_to_index"] = None
        for tables in _iter_table_sets(attributes):
            module_id, steps = tables.module_id, tables.extract_table(_STEPS)
            step_index = self.step_indices.setdefault(module_id, StepIndex(has_agents=module_id is not None))
            step_layout = step_index.save_steps(steps, attributes["_num_episodes_evicted"], writer)
            layouts[module_id] = {"steps": step_layout, "priorities": None}
            if all(name in tables for name in _PRIORITY_TABLES):
                sum_tree, _, free_leaves, _ = map(tables.extract_table, _PRIORITY_TABLES)
                store = self.priority_stores[module_id]
                try:
                    layouts[module_id]["priorities"] = store.save_priorities(sum_tree, free_leaves, len(steps), writer)
                finally:
                    _set_sum_tree(buffer, module_id, sum_tree if store.tree is None else store.tree)
        return layouts

    def load_tables(
        self, attributes: dict[str, Any], layouts: dict[str | None, TableSetLayout], reader: ChunkReader
    ) -> None:
        """Insert the stored tables into `attributes`, and recompute the tables that derive from them."""
        episodes = enumerate(attributes["episodes"], attributes["_num_episodes_evicted"])
        attributes["episode_id_to_index"] = {episode.id_: index for index, episode in episodes}
        integers = IntegerPool(attributes["_num_timesteps"])
        for tables in _iter_table_sets(attributes):
            module_id, layout = tables.module_id, layouts[tables.module_id]
            self.step_indices[module_id] = StepIndex(has_agents=module_id is not None)
            steps = tables[_STEPS] = self.step_indices[module_id].load_steps(layout["steps"], reader, integers)
            if not layout["priorities"]:
                continue
            loaded = self.priority_stores[module_id].load_priorities(layout["priorities"], reader)
            tables[_SUM_TREE], tables[_MIN_TREE], tables[_FREE_LEAVES] = loaded
            leaves, indices = list(map(itemgetter(-1), steps)), integers.convert_to_list(np.arange(len(steps)))
            tables[_LEAF_TO_STEP] = dict(zip(leaves, indices, strict=True))
            if module_id is None and _STEP_TO_LEAF_ATTRIBUTE in attributes:
                stale_entries = attributes[_STEP_TO_LEAF_ATTRIBUTE].items()
                attributes[_STEP_TO_LEAF_ATTRIBUTE] = dict(chain(zip(indices, leaves, strict=True), stale_entries))


def _set_sum_tree(buffer: ReplayBufferInterface, module_id: str | None, tree: SumSegmentTree) -> None:
    if module_id is None:
        setattr(buffer, f"_{_SUM_TREE}", tree)
    else:
        getattr(buffer, f"_module_to_{_SUM_TREE}")[module_id] = tree


def _select_stale_entries(step_to_leaf: dict[int, int], step_count: int) -> dict[int, int]:
    """Return the entries with keys from `step_count` on, which RLlib does not delete when the step index shrinks."""
    stale_entries: dict[int, int] = {}
    index = step_count
    while len(stale_entries) < len(step_to_leaf) - step_count:
        if index in step_to_leaf:
            stale_entries[index] = step_to_leaf[index]
        index += 1
    return stale_entries

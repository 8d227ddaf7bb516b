"""Stores an episode buffer's step index, a list with one tuple for each step.

RLlib only appends to the list and removes the steps of evicted episodes, so stored blocks never need modification.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any, TypedDict, cast

import numpy as np

from rllib_restore_fix.storage.chunks import Chunk, ChunkReader, ChunkWriter

BLOCK_ROWS = 1 << 17
_SAMPLES_PER_BLOCK = 8
_DELTAS_KEY = "steps"


class StepIndexLayout(TypedDict):
    """The stored form of a step index."""

    chunks: list[str]
    first: int
    """The number of the first episode that is not evicted. Stored steps of earlier episodes are ignored."""
    agents: list[Hashable] | dict[Hashable, int] | None
    """The agent ids in the order of their numbers. An empty dict if there are none yet, None without agents."""


@dataclass
class _Block:
    columns: np.ndarray
    """One row for each tuple element. Row 0 contains the episode numbers, counted from the start of the run."""
    oldest_episode: int
    chunk: Chunk | None = None

    @classmethod
    def from_columns(cls, columns: np.ndarray, chunk: Chunk | None = None) -> _Block:
        return cls(columns, int(columns[0].min()), chunk)

    def select_steps(self, first_episode: int) -> np.ndarray:
        """Return `columns` without the steps of episodes before `first_episode`."""
        if self.oldest_episode >= first_episode:
            return self.columns
        return self.columns[:, self.columns[0] >= first_episode]


class IntegerPool:
    """One shared int object for each value up to `maximum`, so that tables do not allocate their own for each step."""

    def __init__(self, maximum: int) -> None:
        self._integers = np.arange(maximum + 1).astype(object)

    def convert_to_list(self, values: np.ndarray) -> list[int]:
        """Return `values.tolist()`, with the shared objects where possible."""
        integers = self._integers.take(values, mode="clip")
        is_outside = (values < 0) | (values >= len(self._integers))
        integers[is_outside] = values[is_outside]
        return cast("list[int]", integers.tolist())


class StepIndex:
    """The blocks that contain one step index. With `has_agents`, element 1 of each tuple is an agent id."""

    def __init__(self, has_agents: bool) -> None:
        self.agent_numbers: dict[Hashable, int] | None = {} if has_agents else None
        """The integer that is stored for each agent id."""
        self.blocks: list[_Block] = []

    def save_steps(self, steps: list[tuple[Any, ...]], evicted_count: int, writer: ChunkWriter) -> StepIndexLayout:
        """Write the `steps` that no block contains yet. `evicted_count` is the number of evicted episodes."""
        retained = [block.select_steps(evicted_count) for block in self.blocks]
        cached_count = sum(columns.shape[1] for columns in retained)
        if not self._is_prefix(retained, steps):
            self.blocks, retained, cached_count = [], [], 0
        self.blocks = [block for block, columns in zip(self.blocks, retained, strict=True) if columns.size]
        for start in range(cached_count, len(steps), BLOCK_ROWS):
            self._append_block(self._convert_to_columns(steps[start : start + BLOCK_ROWS]))
        for block in self.blocks:
            if not (block.chunk and writer.reuse_chunk(block.chunk)):
                # The values mostly increment or repeat, so delta encoding compresses far better.
                block.chunk = writer.write_chunk({_DELTAS_KEY: _narrow_dtype(np.diff(block.columns, prepend=0))})
        return {
            "chunks": [block.chunk.name for block in self.blocks if block.chunk],
            # Blocks that were all built in this call contain exactly `steps`, so none are filtered on load.
            "first": evicted_count if cached_count else 0,
            "agents": self.agent_numbers and list(self.agent_numbers),
        }

    def load_steps(self, layout: StepIndexLayout, reader: ChunkReader, integers: IntegerPool) -> list[tuple[Any, ...]]:
        """Return the steps that `layout` describes, and record their blocks for the next save."""
        chunks, agent_ids = list(map(Chunk, layout["chunks"])), list(layout["agents"] or ())
        if self.agent_numbers is not None:
            self.agent_numbers = {agent_id: number for number, agent_id in enumerate(agent_ids)}
        self.blocks = [
            _Block.from_columns(np.cumsum(content[_DELTAS_KEY], 1, np.int64), chunk)
            for content, chunk in zip(reader.read_chunks(chunks), chunks, strict=True)
        ]
        steps: list[tuple[Any, ...]] = []
        for block in self.blocks:
            retained = block.select_steps(layout["first"])
            # The steps of one episode share one int object, as in the list that RLlib built.
            episode_numbers = np.arange(block.oldest_episode, block.columns[0].max() + 1).astype(object)
            columns = [episode_numbers[retained[0] - block.oldest_episode].tolist()]
            columns += map(integers.convert_to_list, retained[1:])
            if self.agent_numbers is not None:
                columns[1] = map(agent_ids.__getitem__, columns[1])
            steps += zip(*columns, strict=True)
        return steps

    def _is_prefix(self, cached: list[np.ndarray], steps: list[tuple[Any, ...]]) -> bool:
        """Return whether `steps` starts with the `cached` steps, judged by samples. It does unless it was replaced."""
        start = 0
        for columns in cached:
            count = columns.shape[1]
            if start + count > len(steps):
                return False
            if count:
                offsets = np.linspace(0, count - 1, _SAMPLES_PER_BLOCK, dtype=int)
                samples = self._convert_to_columns([steps[start + offset] for offset in offsets])
                if not np.array_equal(samples, columns[:, offsets]):
                    return False
            start += count
        return True

    def _convert_to_columns(self, steps: list[tuple[Any, ...]]) -> np.ndarray:
        width, agent_numbers = len(steps[0]), self.agent_numbers
        if agent_numbers is None:
            return np.fromiter(chain.from_iterable(steps), np.int64, width * len(steps)).reshape(-1, width).T.copy()
        columns: list[Any] = [map(itemgetter(index), steps) for index in range(width)]
        columns[1] = [agent_numbers.setdefault(agent_id, len(agent_numbers)) for agent_id in columns[1]]
        return np.stack([np.fromiter(column, np.int64, len(steps)) for column in columns])

    def _append_block(self, columns: np.ndarray) -> None:
        # Merging blocks of similar size keeps both the block count and the rewrites of each step logarithmic.
        while self.blocks and (previous_count := self.blocks[-1].columns.shape[1]) <= 2 * columns.shape[1]:
            if previous_count + columns.shape[1] > BLOCK_ROWS:
                break
            columns = np.concatenate([self.blocks.pop().columns, columns], axis=1)
        self.blocks.append(_Block.from_columns(columns))


def _narrow_dtype(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.int32) if np.abs(numbers).max() < 1 << 31 else numbers

"""Saves a runner's episode history incrementally.

Until an episode ends, the runner keeps every chunk of it that it has returned, often one chunk for each step.
"""

from collections.abc import Hashable
from operator import attrgetter
from typing import Any

from ray.rllib.env.env_runner import EnvRunner

from rllib_restore_fix.compat import MultiAgentEpisode, SingleAgentEpisode
from rllib_restore_fix.serialization.bundle import Bundle
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.state.core.attributes import select_attributes
from rllib_restore_fix.state.core.part import SaveContext
from rllib_restore_fix.storage.segments import split_into_segments

HISTORY_ATTRIBUTE = "_ongoing_episodes_for_metrics"
"""The runner attribute that maps the id of each open episode to its chunks."""


def make_version_getter(episode: "SingleAgentEpisode | MultiAgentEpisode") -> "attrgetter[Hashable]":
    """Return a function of episodes of this class whose result changes when the episode grows or ends."""
    return attrgetter("id_", "env_t" if hasattr(episode, "env_t") else "t", "is_terminated", "is_truncated")


def capture_sampling_state(runner: EnvRunner, names: tuple[str, ...], context: SaveContext) -> dict[str, Any]:
    """Return the attributes `names` of `runner`, with references to the episode chunks that are already stored."""
    attributes, stored_segments = select_attributes(runner, names), context.stored_segments
    histories = attributes.get(HISTORY_ATTRIBUTE, {})
    sample_chunk = next((chunks[-1] for chunks in histories.values() if chunks), None)
    if stored_segments is not None and sample_chunk is not None:
        get_version, chunk_size = make_version_getter(sample_chunk), Bundle.encode({"": sample_chunk}, CODEC).nbytes

        def compute_digest(chunks: list[Any]) -> Hashable:
            if context.detect_edits:
                return Bundle.encode({"": chunks}, CODEC).compute_digest()
            return hash(tuple(map(get_version, chunks)))

        attributes[HISTORY_ATTRIBUTE] = {
            episode_id: split_into_segments(chunks, get_version, compute_digest, chunk_size, stored_segments)
            for episode_id, chunks in histories.items()
        }
    return attributes

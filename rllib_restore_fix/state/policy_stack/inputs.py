"""A worker's position in its offline data."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING, Any, TypedDict, cast

from ray.rllib.evaluation.sampler import SamplerInput
from ray.rllib.offline import DatasetReader, InputReader, JsonReader, MixedInput, ShuffledInput

from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ray.rllib.evaluation.rollout_worker import RolloutWorker

_SUPPORTED_READERS = (ShuffledInput, MixedInput, SamplerInput, DatasetReader, JsonReader)


class ReaderState(TypedDict):
    """The stored state of one input reader."""

    kind: str
    """The name of its class."""
    position: Any
    """A `ShuffledInput`'s batches, a `DatasetReader`'s row count, a `JsonReader`'s file index and offset, or None."""


class CountingIterator:
    """Wraps a `DatasetReader`'s infinite row iterator, which does not expose its position."""

    def __init__(self, rows: Iterator[dict[str, Any]]) -> None:
        self.rows, self.row_count = rows, 0

    def __iter__(self) -> CountingIterator:
        return self

    def __next__(self) -> dict[str, Any]:
        self.row_count += 1
        return next(self.rows)


def get_readers(worker: RolloutWorker) -> list[InputReader]:
    """Return the input reader of `worker` and those nested in it."""
    readers = [worker.input_reader]
    for reader in readers:  # Breadth first: the loop also visits the readers that it appends.
        readers += [reader.child] if isinstance(reader, ShuffledInput) else getattr(reader, "choices", [])
    return [reader for reader in readers if reader is not None]


def is_policy_server(reader: InputReader) -> bool:
    """Return whether `reader` is a `PolicyServerInput`, which not every Ray has."""
    return hasattr(reader, "samples_queue")


def _get_position(reader: InputReader) -> object:
    if isinstance(reader, ShuffledInput):
        return reader.buffer
    if isinstance(reader, DatasetReader):
        return reader._iter and cast(CountingIterator, reader._iter).row_count
    if isinstance(reader, JsonReader) and reader.cur_file:
        # The file is identified by index instead of path, so that the dataset can be moved.
        stems = [path.removesuffix(".zip").removesuffix(".json") for path in map(str, reader.files)]
        current_stem = str(reader.cur_file.name).removesuffix(".json")
        return max(range(len(stems)), key=lambda index: current_stem.endswith(stems[index])), reader.cur_file.tell()
    return None


def _capture_positions(worker: RolloutWorker, context: SaveContext) -> list[ReaderState] | None:
    readers = get_readers(worker)
    if all(isinstance(reader, SamplerInput) for reader in readers):
        return None
    return [{"kind": type(reader).__name__, "position": _get_position(reader)} for reader in readers]


def _get_restart_reason(worker: RolloutWorker, saved: list[ReaderState], context: RestoreContext) -> str | None:
    class_names = [type(reader).__name__ for reader in get_readers(worker)]
    if {"input_", "input_config"} & context.changed_settings or class_names != [state["kind"] for state in saved]:
        return "the input changed"
    return None if context.is_same_worker else "the number of runners changed"


def _check_positions(worker: RolloutWorker, saved: list[ReaderState], context: RestoreContext) -> None:
    for reader in get_readers(worker):
        if is_policy_server(reader):
            context.record_loss("requests_in_flight", "the clients' open episodes and queued samples are dropped")
        elif isinstance(reader, _SUPPORTED_READERS):
            if reason := _get_restart_reason(worker, saved, context):
                context.record_loss("dataset_position", f"the dataset is read from its start, because {reason}")
        elif not hasattr(reader, "checkpoint_state"):
            context.record_loss(
                "dataset_position", f"the position of {type(reader).__name__} is unknown: it has no checkpoint_state()"
            )


def _apply_positions(worker: RolloutWorker, saved: list[ReaderState], context: RestoreContext) -> None:
    if _get_restart_reason(worker, saved, context):
        return
    for reader, state in zip(get_readers(worker), saved, strict=True):
        position = state["position"]
        if isinstance(reader, ShuffledInput):
            reader.buffer = position
        elif isinstance(reader, DatasetReader) and reader._iter:
            # Every epoch is shuffled with the same seed, so only the offset within an epoch matters.
            rows = cast(CountingIterator, reader._iter)
            for _ in islice(rows, (position - rows.row_count) % reader.count):
                pass
            rows.row_count = position
        elif isinstance(reader, JsonReader):
            if reader.cur_file:
                reader.cur_file.close()
            reader.cur_file = position and reader._try_open_file(reader.files[position[0]])
            if position:
                reader.cur_file.seek(position[1])


DATASET_POSITION: Part[RolloutWorker, list[ReaderState]] = Part(
    "dataset_position", _capture_positions, _apply_positions, _check_positions
)

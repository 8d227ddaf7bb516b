"""An offline algorithm's position in its dataset. Ray Data cannot seek, so a restore reads and discards batches."""

from __future__ import annotations

import functools
from itertools import islice
from typing import TYPE_CHECKING, Any, TypedDict, cast

from rllib_restore_fix import compat
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.core.run_context import get_run_metadata
from rllib_restore_fix.state.core.workers import LEARNER, WorkerId, call_on_workers

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ray.data import DataIterator
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.core.learner.learner import Learner
    from ray.rllib.core.learner.learner_group import LearnerGroup
    from ray.rllib.offline.offline_data import OfflineData
    from typing_extensions import NotRequired

# A batch count refers to another position if one of these changes.
_POSITION_SETTINGS = (
    "input_", "num_learners", "dataset_num_iters_per_learner", "train_batch_size", "train_batch_size_per_learner",
)  # fmt: skip


class DatasetPosition(TypedDict):
    """The stored position. Ray versions that cannot restore it store only `batches`, as 0."""

    batches: int
    """The number of batches that each learner has consumed."""
    iterator_options: NotRequired[dict[str, Any] | None]
    """The keyword arguments of the learners' iterators, or None if the algorithm iterates over the data itself."""
    weights: NotRequired[dict[str, Any] | None]
    """The module weights with which the data is preprocessed."""


def has_offline_data(algorithm: Algorithm) -> bool:
    """Return whether `algorithm` trains on a dataset."""
    return getattr(algorithm, "offline_data", None) is not None


def _get_offline_data(algorithm: Algorithm) -> OfflineData:
    return cast("OfflineData", algorithm.offline_data)


def record_preprocessing_weights(algorithm: Algorithm) -> None:
    """Record the weights at the first sample. RLlib computes MARWIL's advantages with them for the entire run."""
    if has_offline_data(algorithm) and not _get_offline_data(algorithm).data_is_mapped:
        get_run_metadata(algorithm).offline_weights = cast("LearnerGroup", algorithm.learner_group).get_weights()


def close_iterators(algorithm: Algorithm) -> None:
    """Release the dataset iterators of `algorithm` and its learners. RLlib recreates them at the next sample."""
    _get_offline_data(algorithm).batch_iterators = None
    call_on_workers(algorithm, LEARNER, _close_learner_iterator)


def _close_learner_iterator(learner: Learner, worker_id: WorkerId) -> None:
    learner.iterator = None  # type: ignore[assignment]


def _capture_position(algorithm: Algorithm, context: SaveContext) -> DatasetPosition | None:
    if not has_offline_data(algorithm):
        return None
    if not compat.can_seek_in_dataset(algorithm.offline_data):
        context.record_loss(
            "dataset_position", "the dataset is read from its start, because this Ray version cannot resume a position"
        )
        return {"batches": 0}
    update_count, iterator_options = next(iter(call_on_workers(algorithm, LEARNER, _get_learner_progress).values()))
    return {
        "batches": update_count * (compat.get_config(algorithm).dataset_num_iters_per_learner or 1),
        "iterator_options": iterator_options,
        "weights": get_run_metadata(algorithm).offline_weights,
    }


def _get_learner_progress(learner: Learner, worker_id: WorkerId) -> tuple[int, dict[str, Any] | None]:
    return learner._weights_seq_no, learner.iterator._kwargs if learner.iterator else None


def _get_changed_position_settings(context: RestoreContext) -> list[str]:
    return [key for key in _POSITION_SETTINGS if key in context.changed_settings]


def _check_position(algorithm: Algorithm, saved: DatasetPosition, context: RestoreContext) -> None:
    if keys := _get_changed_position_settings(context):
        context.record_loss(
            "dataset_position", f"the dataset is read from its start, because {', '.join(keys)} changed"
        )


def _apply_position(algorithm: Algorithm, saved: DatasetPosition, context: RestoreContext) -> None:
    offline_data, config = _get_offline_data(algorithm), compat.get_config(algorithm)
    if compat.can_seek_in_dataset(offline_data):
        close_iterators(algorithm)
    if not saved["batches"] or _get_changed_position_settings(context):
        return
    get_run_metadata(algorithm).offline_weights = saved["weights"]
    sample_data = functools.partial(
        offline_data.sample,
        config.train_batch_size_per_learner,
        num_shards=config.num_learners,
        module_state=cast("dict[str, Any]", saved["weights"]),
    )
    if saved["iterator_options"] is not None:
        iterators = sample_data(return_iterator=True)
        advance = functools.partial(_advance_learner_iterator, iterators, saved["iterator_options"], saved["batches"])
        call_on_workers(algorithm, LEARNER, advance)
        return

    def start_epoch() -> Iterator[object]:
        offline_data.batch_iterators = None
        yield sample_data()
        yield from iter(functools.partial(next, offline_data.batch_iterators, None), None)

    _skip_batches(start_epoch, saved["batches"])


def _advance_learner_iterator(
    data_iterators: list[DataIterator], options: dict[str, Any], batch_count: int, learner: Learner, worker_id: WorkerId
) -> None:
    training_data_class = compat.find_symbol("ray.rllib.core.learner.training_data:TrainingData")
    iterator: Any = learner._create_iterator_if_necessary(
        training_data=training_data_class(data_iterators=[data_iterators[worker_id.index]]),
        minibatch_size=learner.config.train_batch_size_per_learner,
        num_iters=learner.config.dataset_num_iters_per_learner,
        **options,
    )

    def start_epoch() -> Iterator[object]:
        iterator._epoch_iterator = iter(iterator._batched_iterable)
        return iterator._epoch_iterator

    _skip_batches(start_epoch, batch_count)


def _skip_batches(start_epoch: Callable[[], Iterator[object]], batch_count: int) -> None:
    """Advance by `batch_count` batches, reading at most two epochs: one to measure its length, and the partial last."""
    epoch_length = sum(1 for _ in islice(start_epoch(), batch_count))
    if 0 < epoch_length < batch_count:
        for _ in islice(start_epoch(), batch_count % epoch_length or epoch_length):
            pass


DATASET_POSITION: Part[Algorithm, DatasetPosition] = Part(
    "dataset_position", _capture_position, _apply_position, _check_position
)

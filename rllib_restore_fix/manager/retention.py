"""Ranks the checkpoints of a run directory, and deletes those that are no longer kept."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

from rllib_restore_fix.checkpointing.snapshot import RUN_SIDECAR
from rllib_restore_fix.errors import ConfigError, CorruptCheckpointError
from rllib_restore_fix.formats.discovery import list_checkpoints, parse_checkpoint_number
from rllib_restore_fix.manager.save_policy import is_count
from rllib_restore_fix.manager.stop_conditions import flatten_result
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.storage.commit import delete_checkpoint
from rllib_restore_fix.storage.location import Location
from rllib_restore_fix.storage.stored_checkpoint import StoredCheckpoint, has_full_state


def convert_to_score(value: Any) -> float | None:
    """Return `value` as a float, or None if it is not a finite number."""
    with contextlib.suppress(TypeError, ValueError):
        return float(value) if math.isfinite(value) else None
    return None


@dataclass
class RetentionPolicy:
    """Which checkpoints to keep. The fields are the arguments of `CheckpointManager`."""

    keep_last: int
    keep_best: int
    keep_every: int | None
    metric: str | None
    mode: str
    _scores: dict[str, float | None] = field(default_factory=dict)
    """By the name of the checkpoint."""

    def __post_init__(self) -> None:
        for name, value, minimum in (
            ("keep_last", self.keep_last, 1),
            ("keep_best", self.keep_best, 0),
            ("keep_every", 1 if self.keep_every is None else self.keep_every, 1),
        ):
            if not is_count(value, minimum):
                raise ConfigError(f"{name} must be an integer of at least {minimum}, but is {value!r}.")
        if self.mode not in ("max", "min"):
            raise ConfigError(f'mode must be "max" or "min", but is {self.mode!r}.')
        if self.keep_best and not self.metric:
            raise ConfigError('keep_best needs a metric, such as metric="env_runners/episode_return_mean".')

    def is_milestone(self, iteration: int) -> bool:
        """Return whether `keep_every` keeps the checkpoint of `iteration`."""
        return self.keep_every is not None and iteration % self.keep_every == 0

    def rank_checkpoints(self, checkpoints: list[Location]) -> list[Location]:
        """Return those of `checkpoints` that have a score, best first. Equal ones keep their order."""
        sign = -1 if self.mode == "max" else 1
        scores = {each: score for each in checkpoints if (score := self._get_score(each)) is not None}
        return sorted(scores, key=lambda checkpoint: sign * scores[checkpoint])

    def delete_old_checkpoints(self, newest: Location) -> None:
        """Delete the checkpoints beside `newest`, which has just been saved, that no rule keeps."""
        self._scores.pop(newest.name, None)
        numbers = {each: parse_checkpoint_number(each) for each in list_checkpoints(newest.parent.cache_listing())}
        # A higher number is a corrupt checkpoint that was skipped, or is from before a rollback. It stays, and does
        # not count. Nor do stock checkpoints, which have no list of their files.
        newest_number = parse_checkpoint_number(newest) or 0
        candidates = {
            checkpoint: number
            for checkpoint, number in numbers.items()
            if number is not None and number <= newest_number and has_full_state(checkpoint)
        }
        best = self.rank_checkpoints(list(candidates))[: self.keep_best] if self.keep_best else []
        for checkpoint, number in list(candidates.items())[self.keep_last :]:
            if checkpoint not in best and not self.is_milestone(number):
                delete_checkpoint(checkpoint)
                self._scores.pop(checkpoint.name, None)

    def _get_score(self, checkpoint: Location) -> float | None:
        if checkpoint.name not in self._scores:
            self._scores[checkpoint.name] = self._read_score(checkpoint) if self.metric else None
        return self._scores[checkpoint.name]

    def _read_score(self, checkpoint: Location) -> float | None:
        with contextlib.suppress(CorruptCheckpointError):
            stored = StoredCheckpoint(checkpoint)
            info = stored.manifest.info if stored.manifest else {}
            if self.metric in info.get("scores", {}):
                return info["scores"][self.metric]
            if info:
                # It was saved without this metric, by another manager or by `Algorithm.save`.
                last_result = stored.read_sidecar(RUN_SIDECAR, CODEC)[0]["last_result"]
                return convert_to_score(flatten_result(last_result).get(self.metric or ""))
        return None

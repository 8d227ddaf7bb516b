"""The result of an audit."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from rllib_restore_fix.console import sanitize_text

EXACT: Final = "exact"
NOT_REPEATABLE: Final = "not repeatable"
LOST_STATE: Final = "lost state"
_MAX_VALUE_LENGTH = 60


class Iteration(NamedTuple):
    """The observable outcome of one training iteration, without timings.

    Attributes:
        number: The algorithm's iteration count after it.
        steps: The lifetime step count after it.
        weights: A digest of all weights after it.
        mean_return: The mean episode return, or None if no episode has ended.
    """

    number: int
    steps: int
    weights: str
    mean_return: float | None


class Loss(NamedTuple):
    """A value that the restore did not reproduce. Secrets are redacted in every field.

    Attributes:
        path: The worker and the attributes that lead to the value, such as "env_runner.0._callbacks[0].episodes".
        saved: A description of the value at the save.
        restored: A description of the value after the restore.
        fix: How to include the value in checkpoints.
    """

    path: str
    saved: str
    restored: str
    fix: str


@dataclass(repr=False)
class AuditReport:
    """The result of `audit_resume`. It is true if the resume was exact, and prints as a readable summary.

    Attributes:
        lost: The values that differ between the saved and the restored algorithm.
        causes: The likely reasons why two uninterrupted runs differ. Empty if they do not.
        uninterrupted: The iterations of the run that neither saved nor restored.
        before_save: The iterations of the interrupted run up to the save.
        after_restore: Its iterations after the restore in a new process.
    """

    lost: list[Loss]
    causes: list[str]
    uninterrupted: list[Iteration]
    before_save: list[Iteration]
    after_restore: list[Iteration]

    @property
    def verdict(self) -> Literal["exact", "not repeatable", "lost state"]:
        """The outcome: "lost state" if `lost` has entries, else "not repeatable" if `causes` has, else "exact"."""
        if self.lost:
            return LOST_STATE
        return NOT_REPEATABLE if self.causes else EXACT

    @property
    def exact(self) -> bool:
        """Whether no state was lost and the resumed run was bit-identical to the uninterrupted one."""
        return self.verdict == EXACT

    def __bool__(self) -> bool:
        return self.exact

    def __repr__(self) -> str:
        return "\n".join(map(sanitize_text, self._format_lines()))

    def _format_lines(self) -> list[str]:
        lines = [self._format_headline()]
        losses_by_fix: dict[str, dict[str, list[Loss]]] = defaultdict(lambda: defaultdict(list))
        for loss in self.lost:
            losses_by_fix[loss.fix][_get_top_level_path(loss.path)].append(loss)
        for fix, groups in losses_by_fix.items():
            lines += ["", *map(_format_loss_group, groups.values()), f"  Fix: {fix}"]
        if self.causes:
            lines += ["", "Two runs differ even without a restore. Likely causes:"]
            lines += [f"  - {cause}" for cause in self.causes]
        return lines

    def _format_headline(self) -> str:
        save_iteration = len(self.before_save)
        if self.verdict == LOST_STATE:
            return f"Lost state: the restore at iteration {save_iteration} changed these values (saved → restored)."
        if self.verdict == NOT_REPEATABLE:
            return f"Not repeatable, though the restore at iteration {save_iteration} lost no attribute."
        return (
            f"Exact: restored at iteration {save_iteration}, and the next {len(self.after_restore)} iteration(s) "
            "are bit-identical to the uninterrupted run."
        )


def _get_top_level_path(path: str) -> str:
    """Return the worker and first attribute of `path`. A buffer's or optimizer's many losses are grouped by it."""
    match = re.match(r"\w+\.\d+\.[^.\[]+", path)
    return match[0] if match else path


def _format_loss_group(losses: list[Loss]) -> str:
    first = losses[0]
    line = f"  {first.path}: {_truncate_value(first.saved)} → {_truncate_value(first.restored)}"
    if len(losses) > 1:
        line += f" (and {len(losses) - 1:,} more in {_get_top_level_path(first.path).rpartition('.')[2]})"
    return line


def _truncate_value(value: str) -> str:
    return value if len(value) <= _MAX_VALUE_LENGTH else value[:_MAX_VALUE_LENGTH] + "…"

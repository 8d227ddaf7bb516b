"""The options of a restore, and the interface of a prepared restore."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from rllib_restore_fix.errors import ConfigError, format_suggestion
from rllib_restore_fix.report import RestoreReport
from rllib_restore_fix.state.core.part import PART_NAMES


@dataclass(frozen=True)
class RestoreOptions:
    """What the caller of a restore requested."""

    skip: frozenset[str] = frozenset()
    """The names of the parts not to restore."""
    strict: bool = False
    """Whether any other loss is an error."""
    change_reasons: Mapping[str, str] = field(default_factory=dict)
    """For each setting that was changed on purpose, the reason to show in the report."""


class RestorePlan(Protocol):
    """A restore that has been validated against an algorithm, but has not modified it yet."""

    report: RestoreReport
    """The changes and the losses that are known so far. `apply` completes it."""

    def apply(self) -> RestoreReport:
        """Modify the algorithm and its workers, and return the final report. Call it at most once."""


def validate_skipped_parts(skip: str | Collection[str]) -> frozenset[str]:
    """Return the part names in `skip`. Raises `ConfigError` if one is unknown."""
    names = frozenset([skip] if isinstance(skip, str) else skip)
    unknown_names = names - set(PART_NAMES)
    if unknown_names:
        name = min(unknown_names, key=str)
        raise ConfigError(
            f"Cannot skip {name!r}.{format_suggestion(name, PART_NAMES)} The parts are {', '.join(PART_NAMES)}."
        )
    return names

"""The report of what a restore restored, what it could not restore, and which settings changed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.redaction import redact, redact_known_secrets, redact_text

_SKIPPED_REASON = "skipped on request"


@dataclass(frozen=True)
class Change:
    """A setting whose value differs from the checkpoint's. Secrets in the values are redacted.

    Attributes:
        key: The name of the setting, with dots between nested keys.
        old: The fingerprint of the saved value. Plain values are their own fingerprint.
        new: The fingerprint of the current value.
        reason: Why the value differs.
        takes_effect: False if the saved state takes precedence, so that the change does not affect training.
    """

    key: str
    old: Any
    new: Any
    reason: str
    takes_effect: bool = True

    def __post_init__(self) -> None:
        setting_name = self.key.rpartition(".")[2]
        object.__setattr__(self, "old", redact(self.old, setting_name))
        object.__setattr__(self, "new", redact(self.new, setting_name))

    def __str__(self) -> str:
        return f"{self.key}: {self.old!r} → {self.new!r} ({self.reason})"


@dataclass
class RestoreReport:
    """The outcome of a restore or of `import_policy`. Credentials in it are redacted.

    Attributes:
        path: The location of the checkpoint.
        iteration: The training iteration after the restore.
        restored: The names of the parts that were restored completely.
        lost: Maps the name of each part or worker that was not restored to the reason.
        changes: The settings that differ from the checkpoint's.
        devices: The torch device that each learner and runner reports, by role.
        unused: Imported tensors that have no counterpart here and affect no output, such as target networks.
        skipped: The keys of `lost` that the caller passed in `skip`.
        stored_code: The functions and classes that run from the checkpoint's copy, because the current program has
            no definition of them. They do not affect `exact`.
        corruption: A sentence that names each corrupt file which was repaired, or because of which a newer
            checkpoint was skipped. It does not affect `exact`.
        imported_policy: The id of the policy that `import_policy` replaced, or None after a restore.
    """

    path: str
    iteration: int
    restored: list[str] = field(default_factory=list)
    lost: dict[str, str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    devices: dict[str, list[str]] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    stored_code: list[str] = field(default_factory=list)
    corruption: list[str] = field(default_factory=list)
    imported_policy: str | None = None

    def __post_init__(self) -> None:
        self.path = redact_text(self.path)
        self.lost = redact_loss_reasons(self.lost)

    @property
    def exact(self) -> bool:
        """Whether training continues exactly as if it had never been interrupted. An import never does."""
        is_complete = self.imported_policy is None and not self.lost
        return is_complete and not any(change.takes_effect for change in self.changes)

    def record_skipped_parts(self, part_names: Collection[str]) -> None:
        """Add the parts that the caller skipped to `skipped` and `lost`."""
        self.skipped = sorted(part_names)
        self.lost |= dict.fromkeys(self.skipped, _SKIPPED_REASON)

    def format_one_line(self) -> str:
        """Return the outcome, the losses and the changes as a single line for a log."""
        clauses = [self._format_headline()]
        if self.lost:
            clauses.append(f"Lost: {format_losses(self.lost)}.")
        if self.changes:
            clauses.append(f"Changed: {'; '.join(map(str, self.changes))}.")
        if self.stored_code:
            clauses.append(f"Stored code: {', '.join(self.stored_code)}.")
        return sanitize_text(" ".join(clauses))

    def __str__(self) -> str:
        lines = [self._format_headline(), f"  restored: {', '.join(self.restored)}"]
        lines += [f"  lost: {name}: {reason}" for name, reason in self.lost.items()]
        if self.unused:
            lines.append(f"  unused: {', '.join(self.unused)}")
        lines += [f"  changed: {change}" for change in self.changes]
        if self.stored_code:
            lines.append(f"  stored code: {', '.join(self.stored_code)}")
        lines += [f"  corrupt: {sentence}" for sentence in self.corruption]
        lines += [f"  {role} on: {', '.join(sorted(set(devices)))}" for role, devices in self.devices.items()]
        return "\n".join(map(sanitize_text, lines))

    def _format_headline(self) -> str:
        if self.imported_policy is not None:
            return f"Imported the policy {self.imported_policy!r} from {self.path}."
        return f"Restored iteration {self.iteration} from {self.path}, {'' if self.exact else 'not '}exactly."


def format_losses(losses: Mapping[str, str]) -> str:
    """Return "name (reason); ..." for a mapping from names to reasons."""
    return "; ".join(f"{name} ({reason})" for name, reason in losses.items())


def redact_loss_reasons(losses: Mapping[str, str], settings: Mapping[str, object] | None = None) -> dict[str, str]:
    """Return `losses` without URI credentials or the secrets in `settings`. A reason may quote a user's exception."""
    return {name: redact_known_secrets(reason, settings) for name, reason in losses.items()}


def enforce_strict(report: RestoreReport, strict: bool) -> None:
    """Raise `RestoreError` if `strict` is true and `report` has a loss other than a skipped part."""
    losses = {name: reason for name, reason in report.lost.items() if name not in report.skipped}
    if strict and losses:
        raise RestoreError(f"strict=True, and {report.path} would lose: {format_losses(losses)}.")

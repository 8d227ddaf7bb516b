"""Converts the differences between a saved algorithm and its restored copy into losses, each with a fix."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING

from rllib_restore_fix.audit.graph import ABSENT, Difference, ParentAttribute, find_differences
from rllib_restore_fix.audit.report import Loss
from rllib_restore_fix.redaction import is_secret_key, redact, redact_text

if TYPE_CHECKING:
    from rllib_restore_fix.audit.subprocess_main import RunResult, RunSpec

_MOVE_STATE_HINT = (
    "store it in an attribute of an environment, wrapper, callback, connector, module, Learner or Algorithm"
)


def find_lost_state(
    spec: RunSpec, saving_run: RunResult, resumed_run: RunResult, control_run: RunResult | None, ignore: Collection[str]
) -> list[Loss]:
    """Return the state that differs between the save and the restore, with secrets redacted.

    Args:
        spec: The input that the runs share.
        saving_run: The run that saved the checkpoint.
        resumed_run: The run that restored it.
        control_run: An uninterrupted run with the same iterations as `saving_run`, if there is one.
        ignore: The attributes to exclude, as "name" or "Class.name".
    """
    # What differs between two runs that train identically is not state: clock readings, port numbers and the like.
    unstable_paths = set()
    if control_run:
        unstable_paths = {difference.path for difference in find_differences(saving_run.graph, control_run.graph)}
    differences = [
        difference
        for difference in find_differences(saving_run.graph, resumed_run.graph)
        if difference.path not in unstable_paths and not _is_ignored(difference, ignore)
    ]
    differences.sort(key=lambda difference: difference.parent is None)
    attributes_by_class: dict[str, dict[str, None]] = defaultdict(dict)
    for parent in filter(None, (difference.parent for difference in differences)):
        attributes_by_class[parent.class_name] |= dict.fromkeys([*(parent.declared_attributes or ()), parent.attribute])
    reported = redact_text("; ".join(f"{part}: {reason}" for part, reason in resumed_run.reported_losses.items()))
    losses = [
        _create_loss(difference, _suggest_fix(spec, difference.parent, attributes_by_class, reported))
        for difference in differences
    ]
    if control_run and not losses and resumed_run.iterations_after != saving_run.iterations_after:
        pairs = zip(saving_run.iterations_after, resumed_run.iterations_after, strict=True)
        expected, actual = next((expected, actual) for expected, actual in pairs if expected != actual)
        fix = f"look for a file, an environment variable or a simulator's internal state; {_MOVE_STATE_HINT}"
        if reported:
            fix += f". {reported}"
        losses.append(Loss("<outside the algorithm>", str(expected), str(actual), fix))
    return losses


def _is_ignored(difference: Difference, ignore: Collection[str]) -> bool:
    path_segments = difference.path.replace("[", ".").split(".")
    names = [ignore] if isinstance(ignore, str) else ignore
    return any(name in path_segments or name == str(difference.parent) for name in names)


def _create_loss(difference: Difference, fix: str) -> Loss:
    """Redact both values if an attribute or key in the path names a secret, and otherwise the credentials in them."""
    secret_key = next(filter(is_secret_key, re.split(r"[.\[\]]", difference.path)), None)
    saved, restored = (
        value if value == ABSENT else redact(value, secret_key) for value in (difference.before, difference.after)
    )
    return Loss(redact_text(difference.path), saved, restored, fix)


def _suggest_fix(
    spec: RunSpec, parent: ParentAttribute | None, attributes_by_class: dict[str, dict[str, None]], reported: str
) -> str:
    """Return the fix for a value under `parent`. `reported` lists the losses that the restore itself reported."""
    if spec.is_stock:
        return f"train with rllib_restore_fix.restorable({spec.algorithm_class.__name__}), and audit that"
    if parent is None:
        return reported or _MOVE_STATE_HINT
    if reported and parent.has_protocol and parent.attribute in (parent.declared_attributes or ()):
        # The attribute is already declared, so saving or loading its value failed.
        return reported
    attributes = tuple(attributes_by_class[parent.class_name])
    if parent.has_protocol and parent.declared_attributes is None:
        fix = (
            f"in {parent.class_name}, add {', '.join(attributes)} to checkpoint_state() and restore_checkpoint_state()"
        )
        # The methods may include the attribute already and have failed, which the restore reports.
        return f"{fix}. The restore also reported: {reported}" if reported else fix
    declaration = f"checkpoint_attributes = {attributes!r}".replace("'", '"')
    if parent.has_protocol:
        return f"in {parent.class_name}, write: {declaration}"
    fix = f"in {parent.class_name}, save {', '.join(attributes)} in checkpoint_state() and restore_checkpoint_state()"
    return f"{fix}. The restore also reported: {reported}" if reported else fix

"""Finds the settings whose current value takes precedence over the checkpoint's state."""

from collections.abc import Mapping

from rllib_restore_fix.checkpointing.snapshot import Snapshot
from rllib_restore_fix.config.fingerprint import find_differences
from rllib_restore_fix.config.overrides import is_code_setting
from rllib_restore_fix.report import Change

OVERRIDDEN = "overridden"
_CONFIGURED = "set in this algorithm's config"
_SEED_IGNORED = "the saved RNG state is resumed; override the seed in from_checkpoint to reseed"
_NOT_COMPARABLE = "another Python compiled the saved function, so an edit cannot be detected"


def find_changes(
    current_settings: Mapping[str, object], snapshot: Snapshot, reasons: Mapping[str, str], has_other_python: bool
) -> tuple[frozenset[str], list[Change]]:
    """Compare the fingerprints `current_settings` with those in `snapshot`.

    A value that the saved run started with is not a change, even if training has modified it since, unless `reasons`
    lists its key.

    Returns:
        The keys whose current value takes precedence, and the changes for the report.
    """
    changed_keys, changes = set(), []
    for key, value in current_settings.items():
        saved_value = snapshot.settings.get(key, value)
        if value == saved_value or (value == snapshot.built_settings.get(key) and key not in reasons):
            continue
        if key == "seed" and key not in reasons:
            changes.append(Change(key, saved_value, value, _SEED_IGNORED, takes_effect=False))
            continue
        if has_other_python and key not in reasons and _names_same_function(key, saved_value, value):
            changes.append(Change(key, saved_value, value, _NOT_COMPARABLE))
            continue
        changed_keys.add(key)
        reason = reasons.get(key, _CONFIGURED)
        changes += [Change(*difference, reason) for difference in find_differences(saved_value, value, key)]
    return frozenset(changed_keys), changes


def _names_same_function(key: str, first: object, second: object) -> bool:
    """Return whether two fingerprints of a code setting differ only in the digest of the bytecode."""
    return is_code_setting(key) and str(first).partition(" #")[0] == str(second).partition(" #")[0]

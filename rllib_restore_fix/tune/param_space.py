"""Determines what the `param_space` argument of a restore changes in the existing trials."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ray.tune.search.sample import Domain

from rllib_restore_fix.config.fingerprint import compute_fingerprint
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.serialization.nested import Children, KeyPath, get_container_items, iter_leaves
from rllib_restore_fix.tune.internals.trials import is_placeholder

if TYPE_CHECKING:
    from ray.tune.experiment import Trial

_ABSENT = object()


def apply_changes(config: dict[Any, Any], changes: dict[KeyPath, Any]) -> dict[Any, Any]:
    """Return a copy of the nested dict `config` with each key path in `changes` set to its value."""
    config = dict(config)
    for (key, *remaining_keys), value in changes.items():
        if remaining_keys:
            child = config.get(key)
            config[key] = apply_changes(child if isinstance(child, dict) else {}, {tuple(remaining_keys): value})
        else:
            config[key] = value
    return config


def find_changed_constants(old_space: dict[str, Any], new_space: dict[str, Any]) -> dict[KeyPath, Any]:
    """Return the constants of `new_space` that differ from those of `old_space`, by key path.

    Raises:
        ConfigError: A key was removed or a distribution was changed, which cannot be applied to existing trials.
    """
    old_values, new_values = _flatten_config(old_space), _flatten_config(new_space)
    for path in old_values.keys() - new_values.keys():
        if not any(path == other[: len(path)] or other == path[: len(other)] for other in new_values):
            raise ConfigError(
                f"param_space no longer has {_format_path(path)}. Keep the key, with the value that it should have."
            )
    changes: dict[KeyPath, Any] = {}
    for path, new_value in new_values.items():
        old_value = old_values.get(path, _ABSENT)
        if _has_placeholder(old_value):
            # Stock Tune did not store the object, so the trials take the one that is provided now.
            if not _is_searched(new_value):
                changes[path] = new_value
        elif old_value is _ABSENT or not has_same_fingerprint(old_value, new_value):
            if _is_searched(new_value) or _is_searched(old_value):
                raise ConfigError(
                    f"param_space changes how {_format_path(path)} is searched, which a restore cannot do. "
                    "Set one value for all trials with overrides=, or start a new experiment."
                )
            changes[path] = new_value
    return changes


def has_same_fingerprint(first: object, second: object) -> bool:
    """Return whether two values are equivalent, comparing functions by their code and the globals that they read."""
    return bool(compute_fingerprint(first, with_globals=True) == compute_fingerprint(second, with_globals=True))


def reject_changes_to_mutated_settings(
    trial: Trial, old_space: dict[str, Any], changes: dict[KeyPath, Any], mutable_settings: dict[str, Any]
) -> None:
    """Raise `ConfigError` if `changes` contains one of `mutable_settings` that the scheduler has mutated in `trial`."""
    for path in changes.keys() & _flatten_config(mutable_settings).keys():
        current_value, old_value = _flatten_config(trial.config).get(path), _flatten_config(old_space).get(path)
        if compute_fingerprint(current_value) != compute_fingerprint(old_value):
            raise ConfigError(
                f"param_space changes {_format_path(path)}, which the scheduler has mutated in trial {trial}. "
                "Keep the old value, or set one value for all trials with overrides=."
            )


def resolve_placeholders(config: dict[str, Any], reference_config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with its placeholders replaced by the values in another trial's `reference_config`.

    After a restore without a `param_space`, Tune generates trials with placeholders for classes and functions.
    """
    reference_values = _flatten_config(reference_config)
    changes = {
        path: reference_values[path]
        for path, value in _flatten_config(config).items()
        if path in reference_values and _has_placeholder(value)
    }
    return apply_changes(config, changes)


def _flatten_config(config: dict[str, Any]) -> dict[KeyPath, Any]:
    """Return the settings by key path. Lists, empty dicts and `grid_search` dicts each count as one setting."""

    def get_settings(value: object) -> Children | None:
        return value.items() if isinstance(value, dict) and value and "grid_search" not in value else None

    return {path: value for path, value in iter_leaves(config, get_settings) if path}


def _has_match(value: object, predicate: Callable[[object], bool]) -> bool:
    """Return whether `predicate` is true for `value` or for anything nested in it, containers included."""
    leaves = iter_leaves(value, lambda item: None if predicate(item) else get_container_items(item))
    return any(predicate(leaf) for _, leaf in leaves)


def _is_searched(value: object) -> bool:
    return _has_match(
        value, lambda item: isinstance(item, Domain) or (isinstance(item, dict) and "grid_search" in item)
    )


def _has_placeholder(value: object) -> bool:
    return _has_match(value, is_placeholder) or _has_match(getattr(value, "categories", None), is_placeholder)


def _format_path(path: KeyPath) -> str:
    return ".".join(map(str, path))

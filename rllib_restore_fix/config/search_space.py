"""Finds the searched values in nested settings, and converts a grid over them to Tune's `param_space`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from rllib_restore_fix.config.fingerprint import compute_fingerprint
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.serialization.nested import Children, KeyPath, iter_leaves

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

GRID_KEY = "grid_search"
Point = Mapping[KeyPath, object]
"""One value for each axis of a grid."""


def find_grid_axes(settings: Mapping[str, Any]) -> dict[KeyPath, list[Any]]:
    """Return the values of each `grid_search` in `settings`. Raises `ConfigError` if one is not a list of values."""

    def get_children(value: object) -> Children | None:
        if isinstance(value, Mapping):
            return None if GRID_KEY in value else value.items()
        return enumerate(value) if isinstance(value, list) else None

    axes = {}
    for path, value in iter_leaves(settings, get_children):
        if isinstance(value, Mapping):
            if not (path and len(value) == 1 and isinstance(value[GRID_KEY], list | tuple | range) and value[GRID_KEY]):
                name = path[-1] if path else "a setting"
                raise ConfigError(f"{name} must have the form {{grid_search: [first, second, ...]}}.")
            axes[path] = list(value[GRID_KEY])
    return axes


def replace_values(settings: Any, values: Point) -> Any:
    """Return a copy of the nested dicts and lists `settings` with `values` at their paths."""
    if () in values:
        return values[()]
    copy = list(settings) if isinstance(settings, list) else dict(settings)
    for key in {path[0] for path in values}:
        nested_values = {path[1:]: value for path, value in values.items() if path[0] == key}
        copy[key] = replace_values(settings[key], nested_values)  # type: ignore[call-overload]
    return copy


def build_param_space(
    axes: Mapping[KeyPath, list[Any]], build_config: Callable[[Point], AlgorithmConfig]
) -> dict[str, Any] | None:
    """Return the config as a dict with a `grid_search` for each axis, or None if no axis changes the config.

    The keys of a file may be aliases, so each axis is found by comparing the configs of its values.

    Raises:
        ConfigError: A value is invalid, or an axis changes several settings.
    """
    first_point = {path: values[0] for path, values in axes.items()}
    base = build_config(first_point).to_dict()
    grids: dict[KeyPath, object] = {}
    for path, values in axes.items():
        variants = [base, *(build_config(first_point | {path: value}).to_dict() for value in values[1:])]
        changed_path = _find_changed_path(variants, path[-1])
        if changed_path is None:
            continue
        if any(changed_path[: len(other)] == other[: len(changed_path)] for other in grids):
            raise ConfigError(f"{path[-1]} and another grid_search both change {changed_path[0]}. Merge them into one.")
        for key in changed_path:
            variants = [variant[key] for variant in variants]
        grids[changed_path] = {GRID_KEY: variants}
    return replace_values(base, grids) if grids else None


def _find_changed_path(variants: list[Any], axis_name: object, path: KeyPath = ()) -> KeyPath | None:
    """Return the longest path below which are all differences between `variants`, or None if they are equal."""

    def has_difference(values: list[Any]) -> bool:
        return any(compute_fingerprint(value) != compute_fingerprint(values[0]) for value in values)

    if all(isinstance(variant, dict) and variant.keys() == variants[0].keys() for variant in variants):
        keys = [key for key in variants[0] if has_difference([variant[key] for variant in variants])]
    elif isinstance(axis_name, int) and all(type(each) is list and len(each) == len(variants[0]) for each in variants):
        keys = [index for index, items in enumerate(zip(*variants, strict=True)) if has_difference(list(items))]
    else:
        return path
    if len(keys) == 1:
        return _find_changed_path([variant[keys[0]] for variant in variants], axis_name, (*path, keys[0]))
    if keys and not path:
        raise ConfigError(f"A grid_search can change one setting, but {axis_name} changes {' and '.join(keys)}.")
    return path if keys else None

"""Parses the values that all layouts share, in each representation that Ray has used for them."""

import math
import re
from typing import Any, TypeGuard

import numpy as np

from rllib_restore_fix.constants import ALGORITHM_NAMES
from rllib_restore_fix.formats.parsers.limits import STRUCTURE_ERRORS
from rllib_restore_fix.formats.parsers.object_stubs import PICKLED_FUNCTION, ObjectStub, get_fields
from rllib_restore_fix.formats.parsers.plain_data import convert_to_array
from rllib_restore_fix.formats.records import UNNAMED, FilterRecord, OptimizerRecord, Space, Statistics
from rllib_restore_fix.serialization.nested import iter_leaves

_SPACE_ARRAYS = {
    "Box": ("low", "high"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
    "Discrete": ("n", "start"),
}
_INTEGER_DTYPE = re.compile(r"[<|=]?[iu][1248]")
_NOT_SERIALIZABLE = "__not_serializable__"
_ADAM_SLOTS = {"Adam": "exp_avg", "Adam_1": "exp_avg_sq"}
_DEFAULT_BETA_2 = 0.999
_SATURATED_STEP_COUNT = 100_000


def split_settings_and_code(config: object, prefix: str = "") -> tuple[dict[str, Any], dict[str, str]]:
    """Return the plain-data settings of `config`, and the class or function names of the rest by dotted key."""
    settings: dict[str, Any] = {}
    code: dict[str, str] = {}
    for key, value in get_fields(config).items():
        is_config = isinstance(value, ObjectStub) and value.short_name.endswith("Config") and not value.is_code
        if isinstance(value, dict) or is_config:
            settings[key], nested_code = split_settings_and_code(value, f"{prefix}{key}.")
            code |= nested_code
        elif name := _find_code_name(value):
            code[f"{prefix}{key}"] = name
        else:
            settings[key] = value
    return settings, code


def _find_code_name(value: object) -> str | None:
    if isinstance(value, list | tuple | dict):
        return next(filter(None, map(_find_code_name, value.values() if isinstance(value, dict) else value)), None)
    if isinstance(value, str) and value == _NOT_SERIALIZABLE:
        return PICKLED_FUNCTION
    return value.name if isinstance(value, ObjectStub) else None


def infer_algorithm_name(*classes: object) -> str | None:
    """Infer the algorithm's name from algorithm, config, policy or module classes, preferring RLlib's names."""
    names = [(cls.name if isinstance(cls, ObjectStub) else cls).rpartition(".")[2] for cls in classes if _has_name(cls)]
    stems = [re.sub(r"^(Restorable|Default)|(TF\d?|Tf|Torch)?(Trainer|Config|Policy|RLModule).*", "", n) for n in names]
    builtin_names = [name for stem in stems for name in ALGORITHM_NAMES if name.lower() == stem.lower()]
    return next(filter(None, [*builtin_names, *stems]), None)


def _has_name(cls: object) -> TypeGuard[str | ObjectStub]:
    return isinstance(cls, str) or (isinstance(cls, ObjectStub) and cls.name != PICKLED_FUNCTION)


def parse_space(value: object) -> Space | None:
    """Return the space before preprocessing, or None if it is not of a standard Gymnasium type."""
    try:
        return _parse_standard_space(value)
    except STRUCTURE_ERRORS:  # A custom class may have the name of a standard one.
        return None


def _parse_standard_space(value: object) -> Space | None:
    fields = get_fields(value)
    if "original_space" in fields or isinstance(fields.get("space"), dict):
        return parse_space(fields.get("original_space") or fields["space"])
    kind = value.short_name if isinstance(value, ObjectStub) else str(fields.get("space")).title().replace("-", "")
    if kind in ("Dict", "Tuple"):
        spaces = fields["spaces"]
        subspaces = {
            key: parse_space(subspace) for key, subspace in (spaces.items() if kind == "Dict" else enumerate(spaces))
        }
        return {"kind": kind, "spaces": subspaces} if all(subspaces.values()) else None
    if kind not in _SPACE_ARRAYS:
        return None
    arrays = {name: convert_to_array(fields[name]) for name in _SPACE_ARRAYS[kind] if name in fields}
    # A space's dtype is that of its arrays, but a `Discrete` has scalars, which are parsed as Python integers.
    if kind == "Discrete" and isinstance(dtype := fields.get("dtype"), str) and _INTEGER_DTYPE.fullmatch(dtype):
        arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    return {"kind": kind} | arrays


def parse_filter(value: object) -> FilterRecord | None:
    """Parse a mean-std filter, or the state of a connector that has one. Return None for any other value."""
    fields = get_fields(value)
    stats = fields.get("running_stats", fields.get("rs"))
    if stats is None:
        return None
    clip = fields.get("clip", fields.get("clip_by_value"))
    return FilterRecord(
        _collect_statistics(stats),
        demean=bool(fields.get("demean", fields.get("de_mean_to_zero"))),
        destd=bool(fields.get("destd", fields.get("de_std_to_one"))),
        clip=float(clip) if clip and clip != math.inf else None,
    )


def _collect_statistics(stats: Any) -> list[Statistics]:
    if isinstance(stats, list | tuple):
        return [leaf for item in stats for leaf in _collect_statistics(item)]
    fields = get_fields(stats)
    if not {"num_pushes", "_n"} & fields.keys():
        return _collect_statistics([stats[key] for key in sorted(stats)])
    return [parse_statistics(fields)]


def parse_statistics(fields: dict[str, Any]) -> Statistics:
    """Parse the attributes of a `RunningStat`, under the names of any Ray version."""

    def get_first_field(*names: str) -> Any:
        return next(fields[name] for name in names if name in fields)

    # Despite its name, `std_array` contains the sum of squared differences.
    mean, squares = get_first_field("mean_array", "_M"), get_first_field("sum_sq_diff_array", "std_array", "_S")
    return Statistics(int(get_first_field("num_pushes", "_n")), convert_to_array(mean), convert_to_array(squares))


def select_arrays(state: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return the arrays and numbers in `state` as arrays, omitting other values."""
    return {
        name: convert_to_array(value) for name, value in state.items() if isinstance(value, np.ndarray | float | int)
    }


def parse_weights(state: object) -> dict[str, np.ndarray]:
    """Parse the result of `get_weights` or `get_state`, which a custom policy or module may give any type.

    Raises:
        ValueError: `state` is not empty, but has no numbers outside of objects.
    """
    if isinstance(state, np.ndarray | list | tuple):
        items = [state] if isinstance(state, np.ndarray) else state
        state = {f"{UNNAMED}{index}": item for index, item in enumerate(items)}
    if state is None or state == {}:
        return {}
    fields = state if isinstance(state, dict) else {}
    if not any(isinstance(value, np.ndarray) for value in fields.values()):
        fields = {".".join(map(str, path)): leaf for path, leaf in iter_leaves(fields) if path}
    if weights := select_arrays({str(name): value for name, value in fields.items()}):
        return weights
    raise ValueError(f"the weights are a {getattr(state, 'name', type(state).__name__)} without arrays")


def select_integers(state: object) -> dict[str, int]:
    """Return the integers in `state` that have string keys."""
    return {key: value for key, value in get_fields(state).items() if isinstance(key, str) and type(value) is int}


def parse_torch_optimizer(state: dict[str, Any]) -> OptimizerRecord:
    """Parse the `state_dict` of a torch optimizer."""
    groups = state["param_groups"]
    order = [index for group in groups for index in group["params"]]
    slots = {
        position: select_arrays(state["state"][index])
        for position, index in enumerate(order)
        if index in state["state"]
    }
    options = {key: value for key, value in split_settings_and_code(groups[0])[0].items() if key != "params"}
    return OptimizerRecord(slots, len(order), options)


def strip_variable_scope(variables: dict[str, Any], scope: str) -> dict[str, np.ndarray]:
    """Remove the policy id `scope`, which TensorFlow prefixes once to variable names and twice to slot names."""
    prefix = re.compile(f"^({re.escape(scope)}(_wk\\d+)?/)+")
    return {prefix.sub("", name).removesuffix(":0"): array for name, array in select_arrays(variables).items()}


def parse_graph_optimizers(variables: dict[str, np.ndarray]) -> dict[str, OptimizerRecord]:
    """Parse the state of TensorFlow 1's Adam optimizer from `variables`."""
    if "beta2_power" not in variables:
        return {}
    # Adam stores only beta2 ** (step + 1). After that underflows to 0, the step count has no effect.
    power = float(variables["beta2_power"])
    step = round(math.log(power, _DEFAULT_BETA_2)) - 1 if power > 0 else _SATURATED_STEP_COUNT
    slots: dict[str, Any] = {}
    for name, array in variables.items():
        weight, _, slot = name.rpartition("/")
        if slot in _ADAM_SLOTS:
            slots.setdefault(weight, {"step": np.asarray(float(step))})[_ADAM_SLOTS[slot]] = array
    return {"0": OptimizerRecord(slots)}

"""The fields of users' classes and functions: class attributes, closure cells and the module globals they use."""

import types
from collections.abc import Callable, Iterable, Iterator, Mapping

from rllib_restore_fix.state.user.bytecode import get_operands, get_referenced_names
from rllib_restore_fix.state.user.fields import Fields
from rllib_restore_fix.state.user.origins import Origin, get_module_origin, iter_methods, unwrap_function

# Stored field names and prefixes. The walk follows `REFERENCES`, but a restore never assigns it.
REFERENCES, GLOBAL_PREFIX, _CELL_PREFIX = "<code>", "global ", "closure "
_DEFINITION_TYPES = (type, types.FunctionType, types.ModuleType)


def read_code_fields(definition: type | types.FunctionType) -> Fields:
    """Return the variables that `definition` owns or uses."""
    if isinstance(definition, type):
        fields: Fields = {name: value for name, value in vars(definition).items() if _is_class_data(name, value)}
        return fields | {REFERENCES: (*definition.__bases__, *iter_methods(definition))}
    fields = {name: namespace[key] for name, namespace, key in _iter_globals(definition) if key in namespace}
    for name, cell in _iter_cells(definition):
        if cell != types.CellType():
            fields[name] = cell.cell_contents
    defaults = (*(definition.__defaults__ or ()), *(definition.__kwdefaults__ or {}).values())
    attributes = {name: value for name, value in vars(definition).items() if not name.startswith("_")}
    return fields | attributes | {REFERENCES: (unwrap_function(definition), *defaults)}


def write_code_fields(
    definition: type | types.FunctionType, fields: Mapping[str, object], deleted: Iterable[str]
) -> None:
    """Assign `fields` to the variables of `definition`, and remove those of its attributes that are in `deleted`.

    Variables that its code no longer uses are skipped.
    """
    for name in vars(definition).keys() & set(deleted):
        delattr(definition, name)
    setters: dict[str, Callable[[object], None]] = {}
    if isinstance(definition, types.FunctionType):
        for name, namespace, key in _iter_globals(definition):
            setters[name] = lambda value, namespace=namespace, key=key: namespace.update({key: value})  # type: ignore[misc]
        for name, cell in _iter_cells(definition):
            setters[name] = lambda value, cell=cell: setattr(cell, "cell_contents", value)  # type: ignore[misc]
    for name, value in fields.items():
        if name in setters:
            setters[name](value)
        elif name.isidentifier():
            setattr(definition, name, value)


def is_definition(value: object) -> bool:
    """Return whether `value` is code with a name of its own, which is never restored into a global."""
    return issubclass(type(value), _DEFINITION_TYPES) and "<" not in getattr(value, "__qualname__", "")


def _is_class_data(name: str, value: object) -> bool:
    is_reserved = name.startswith("__") or (name[0] == name[-1] == "_") or name.startswith(("_abc_", "_is_protocol"))
    return not is_reserved and not hasattr(type(value), "__get__")


def _iter_globals(function: types.FunctionType) -> Iterator[tuple[str, dict[str, object], str]]:
    """Yield the field name, namespace and key of each global, and of each attribute of the user's other modules."""
    for key in get_operands(function.__code__, "LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
        if key.startswith("__"):
            continue
        yield GLOBAL_PREFIX + key, function.__globals__, key
        module = function.__globals__.get(key)
        if isinstance(module, types.ModuleType) and get_module_origin(module.__name__) is Origin.PROJECT:
            for member in sorted(get_referenced_names(function.__code__) & vars(module).keys()):
                if not member.startswith("__"):
                    yield f"{GLOBAL_PREFIX}{key}.{member}", vars(module), member


def _iter_cells(function: types.FunctionType) -> Iterator[tuple[str, types.CellType]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if not name.startswith("__"):
            yield _CELL_PREFIX + name, cell

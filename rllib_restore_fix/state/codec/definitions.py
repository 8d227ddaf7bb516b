"""Finds the current program's definition of a function or class that was pickled by value."""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import ray
from ray.cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_CLASS

SCRIPT_MODULE = "__main__"
# A class that cloudpickle rebuilt may have lost its module name, and then has that of `types.new_class`.
UNKNOWN_MODULES = (None, "types")
_VARIADIC_PARAMETERS = {inspect.CO_VARARGS: "*", inspect.CO_VARKEYWORDS: "**"}

Definition: TypeAlias = types.FunctionType | type

STORED_DEFINITIONS: weakref.WeakSet[Definition] = weakref.WeakSet()
"""The functions and classes in this process whose code is a checkpoint's, because the program has none."""
REBUILT_DEFINITIONS: weakref.WeakSet[Definition] = weakref.WeakSet()
"""Those that were created while unpickling, with either stored or current code."""


@dataclass(frozen=True)
class CodeSignature:
    """The properties that identify a code object across edits and Python versions."""

    name: str
    qualified_name: str | None
    """None for code that Python 3.10 compiled."""
    parameters: tuple[str, ...]
    free_variables: tuple[str, ...]
    first_line: int
    content: object
    """Equal for two code objects with the same behavior. None for the code of another Python version."""

    @classmethod
    def from_code(cls, code: types.CodeType) -> CodeSignature:
        """Return the signature of `code`."""
        parameters = _get_parameters(code.co_varnames, code.co_argcount + code.co_kwonlyargcount, code.co_flags)
        qualified_name = getattr(code, "co_qualname", None)
        return cls(code.co_name, qualified_name, parameters, code.co_freevars, code.co_firstlineno, _get_content(code))

    @classmethod
    def from_constructor_arguments(cls, *arguments: Any) -> CodeSignature:
        """Return the signature for the arguments of `types.CodeType` in any Python from 3.8 on."""
        parameters = _get_parameters(arguments[9], arguments[0] + arguments[2], arguments[5])
        qualified_name, first_line = arguments[12:14] if isinstance(arguments[12], str) else (None, arguments[12])
        return cls(arguments[11], qualified_name, parameters, arguments[-2], first_line, None)


@dataclass
class CurrentCode:
    """A code object of the current program."""

    code: types.CodeType
    namespace: dict[str, Any]
    """The globals with which it runs."""
    parent: types.CodeType | None = None
    """The code of the enclosing scope, if that is available."""
    functions: list[types.FunctionType] = field(default_factory=list)
    """The functions that the program has created from it."""

    def get_only_function(self, qualified_name: str) -> types.FunctionType | None:
        """Return the program's function if the definition runs only once, so that its defaults are not state."""
        if "<" in qualified_name or len(self.functions) != 1:
            return None
        return None if self.parent and _is_defined_in_loop(self.code, self.parent) else self.functions[0]


class Program:
    """An index of the current program's definitions, built on demand.

    Args:
        roots: The objects in use, such as a config. They decide between classes of one name, and provide the
            definitions in a Ray worker, which does not run the script.
    """

    def __init__(self, roots: Sequence[object] = ()) -> None:
        self._roots = roots
        self._indices: dict[str, dict[str, list[CurrentCode]]] = {}

    def find_function(self, stored: CodeSignature, stored_globals: dict[str, Any]) -> CurrentCode | None:
        """Return the only code object that corresponds to `stored`, or None."""
        if stored.qualified_name is None:
            return None
        candidates = self._get_index(stored_globals.get("__name__", "")).get(stored.qualified_name, [])
        is_top_level = "<" not in stored.qualified_name
        # Of several definitions with one name, the script's own control flow has chosen one.
        if is_top_level and len(executed := [candidate for candidate in candidates if candidate.functions]) == 1:
            is_redefined = any(
                _get_content(other.code) == stored.content for other in candidates if not other.functions
            )
            if not is_redefined and executed[0].get_only_function(stored.qualified_name):
                return executed[0]
        signatures = [
            (candidate, CodeSignature.from_code(candidate.code))
            for candidate in candidates
            if candidate.code.co_freevars == stored.free_variables
        ]
        for candidate, signature in signatures:
            if (signature.content, signature.parameters) == (stored.content, stored.parameters):
                return candidate
        # Without the enclosing scope, another definition with the same name may exist. In another script, a lambda or
        # a nested function has the same name only by coincidence.
        if not all(candidate.parent for candidate in candidates) or not (is_top_level or is_same_file(stored_globals)):
            return None
        matches = [candidate for candidate, signature in signatures if signature.parameters == stored.parameters]
        if not matches and len(signatures) == 1:
            # The parameters were edited. Only a function that the program has created provides their defaults.
            candidate, signature = signatures[0]
            if candidate.functions and (stored.name != "<lambda>" or signature.first_line == stored.first_line):
                return candidate
        return matches[0] if len(matches) == 1 else None

    def find_nested_name(self, module_name: str, name: str) -> str | None:
        """Return the qualified name of the only nested function that is named `name`, or None."""
        names = [key for key in self._get_index(module_name) if key.endswith(f".<locals>.{name}")]
        return names[0] if len(names) == 1 else None

    def find_class_body(self, module_name: str, qualified_name: str) -> CurrentCode | None:
        """Return the code of the only `class` statement with `qualified_name`, or None."""
        candidates = self._get_index(module_name).get(qualified_name, [])
        return candidates[0] if len(candidates) == 1 else None

    def find_class(
        self, module_name: str | None, name: str, qualified_name: str | None, bases: Sequence[Any]
    ) -> type | None:
        """Return the script's class for a stored class, or None. Stock pickles have no `qualified_name`."""
        if module_name != SCRIPT_MODULE and module_name not in UNKNOWN_MODULES:
            return None
        base_classes = tuple(typing.get_origin(base) or base for base in bases)
        base_classes = tuple(base for base in base_classes if isinstance(base, type)) or (object,)
        if is_ray_worker():
            candidates = [cls for cls in self._list_worker_classes() if cls.__name__ == name]
        else:
            candidates = self._find_script_classes(name, qualified_name, base_classes)
        if module_name != SCRIPT_MODULE:
            candidates = [cls for cls in candidates if any(base in cls.__mro__ for base in base_classes)]
        if qualified_name and (len(candidates) > 1 or "." in qualified_name):
            candidates = [cls for cls in candidates if get_qualified_name(cls) == qualified_name]
        return candidates[0] if len(candidates) == 1 else None

    @functools.cached_property
    def _root_classes(self) -> list[type]:
        """The script's classes that `roots` reference."""

        def should_enter(definition: Definition) -> bool:
            # RLlib's factories, such as `make_multi_agent`, create classes that close over those of the script.
            if isinstance(definition, type):
                return _is_script_class(definition) or "<locals>" in get_qualified_name(definition)
            return _is_script_function(definition) or "<locals>" in definition.__qualname__

        return list(filter(_is_script_class, iter_definitions(self._roots, should_enter)))

    def _list_worker_classes(self) -> list[type]:
        """Return the script's classes that this worker has received. Tune also sends outdated ones, in old results."""
        names = {cls.__name__ for cls in self._root_classes}
        received = filter(_is_script_class, list(_DYNAMIC_CLASS_TRACKER_BY_CLASS))
        return [*self._root_classes, *(cls for cls in received if cls.__name__ not in names)]

    def _find_script_classes(self, name: str, qualified_name: str | None, bases: tuple[type, ...]) -> list[type]:
        namespace = vars(sys.modules[SCRIPT_MODULE])
        if qualified_name in (None, name) and _is_script_class(top_level := namespace.get(name)):
            return [top_level]
        outer_classes = [value for value in list(namespace.values()) if _is_script_class(value)]
        if inner_classes := {vars(cls)[name] for cls in outer_classes if _is_script_class(vars(cls).get(name))}:
            return list(inner_classes)
        if root_classes := [cls for cls in self._root_classes if cls.__name__ == name]:
            return root_classes
        subclasses: list[type] = type.__subclasses__(bases[0])
        local_classes = [cls for cls in subclasses if cls.__name__ == name and _is_script_class(cls)]
        # A copy that stock cloudpickle loaded has lost its qualified name, so no body is found for it. A body with free
        # variables belongs to a factory, whose arguments may differ from those of the stored class.
        return [
            cls
            for cls in local_classes
            if "<locals>" in cls.__qualname__
            and (body := self.find_class_body(SCRIPT_MODULE, cls.__qualname__))
            and not _has_closure_data(cls)
            and set(body.code.co_freevars) <= _get_free_variables(cls)
        ]

    def _get_index(self, module_name: str) -> dict[str, list[CurrentCode]]:
        if module_name in self._indices:
            return self._indices[module_name]
        index: dict[str, list[CurrentCode]] = {}
        functions: Iterable[types.FunctionType]
        if module_name == SCRIPT_MODULE and is_ray_worker():
            functions = _iter_functions([*self._roots, *self._list_worker_classes()], module_name, in_instances=True)
        elif module := sys.modules.get(module_name):
            functions = _iter_functions(list(vars(module).values()), module_name, in_instances=False)
            if module_code := _get_module_code(module):
                _add_nested_code(index, module_code, "", vars(module))
        else:
            return index  # Importing the module could run a script.
        for function in functions:
            code = function.__code__
            qualified_name = getattr(code, "co_qualname", function.__qualname__)
            if qualified_name.rpartition(".")[2] == code.co_name:  # On Python 3.10, false after `functools.wraps`.
                _add_code(index, code, qualified_name, function.__globals__, None).functions.append(function)
        self._indices[module_name] = index
        return index


def is_ray_worker() -> bool:
    """Return whether Ray started this process, so that `__main__` is not the user's script."""
    return bool(ray._private.worker.global_worker.mode == ray.WORKER_MODE)


def is_same_file(stored_globals: dict[str, Any]) -> bool:
    """Return whether a stored function is from an importable module, or from a script with this script's file name."""
    if stored_globals.get("__name__") != SCRIPT_MODULE or is_ray_worker():
        return True
    paths = (stored_globals.get("__file__"), getattr(sys.modules[SCRIPT_MODULE], "__file__", None))
    return len({str(path).replace("\\", "/").rpartition("/")[2] for path in paths}) == 1


def get_methods(cls: type) -> list[types.FunctionType]:
    """Return the functions that `cls` itself defines, including static methods, class methods and getters."""
    return [method for method in map(_unwrap_descriptor, vars(cls).values()) if isinstance(method, types.FunctionType)]


def get_qualified_name(cls: type) -> str:
    """Return the qualified name of `cls`. After cloudpickle has rebuilt a class, only its methods have it."""
    owners = (method.__qualname__.rpartition(".")[0] for method in get_methods(cls))
    return next((owner for owner in owners if owner.endswith(f".{cls.__name__}")), cls.__qualname__)


def get_module_name(cls: type) -> str:
    """Return the name of the module that defined `cls`, also if cloudpickle has lost it."""
    if cls.__module__ not in UNKNOWN_MODULES:
        return cls.__module__
    # cloudpickle omits the name if it equals that of a base class.
    method_modules = (method.__module__ for method in get_methods(cls))
    return next(method_modules, None) or get_module_name(cls.__mro__[1])


def get_global_names(code: types.CodeType) -> set[str]:
    """Return a superset of the global names that `code` and its nested code use."""
    return set(code.co_names).union(*map(get_global_names, list_nested_code(code)))


def list_nested_code(code: types.CodeType) -> list[types.CodeType]:
    """Return the code of the functions and classes that are defined directly in `code`."""
    return [constant for constant in code.co_consts if type(constant) is types.CodeType]


def iter_definitions(roots: Iterable[object], should_enter: Callable[[Definition], bool]) -> Iterator[Definition]:
    """Yield the functions and classes that `roots` reference, also through those for which `should_enter` is true."""
    pending = list(roots)
    visited: dict[int, object] = {}
    while pending:
        value = pending.pop()
        # `type`, because `isinstance` runs the `__class__` property of a proxy.
        if id(value) in visited or issubclass(type(value), types.ModuleType | types.FrameType | str | int | float):
            continue
        visited[id(value)] = value
        if not issubclass(type(value), types.FunctionType | type):
            pending += [type(value), *gc.get_referents(value)]
            continue
        definition = typing.cast(Definition, value)
        yield definition
        if not should_enter(definition):
            continue
        if isinstance(definition, type):
            pending += [*definition.__bases__, *vars(definition).values()]
        else:
            pending += [definition.__closure__, definition.__defaults__, definition.__kwdefaults__, vars(definition)]
            pending += map(definition.__globals__.get, get_global_names(definition.__code__))


def _iter_functions(roots: list[object], module_name: str, in_instances: bool) -> Iterator[types.FunctionType]:
    """Yield the current program's functions in the module `module_name` that `roots` reference."""

    def is_in_module(value: object) -> bool:
        if type(value) is types.FunctionType:
            return value.__globals__.get("__name__") == module_name and value not in STORED_DEFINITIONS
        is_class = issubclass(type(value), type)
        return is_class and get_module_name(typing.cast(type, value)) == module_name and value not in STORED_DEFINITIONS

    if in_instances:
        values: Iterable[object] = filter(is_in_module, iter_definitions(roots, is_in_module))
    else:
        # A global instance, such as a `ResultGrid`, may contain functions that stock cloudpickle loaded.
        found: dict[int, object] = {}
        while roots:
            value = _unwrap_descriptor(roots.pop())
            if type(value) is types.FunctionType and "__wrapped__" in vars(value):
                roots.append(inspect.unwrap(value))
            if id(value) not in found and is_in_module(value):
                found[id(value)] = value
                roots += vars(value).values() if isinstance(value, type) else ()
        values = (value for value in found.values() if value not in REBUILT_DEFINITIONS)
    return (value for value in values if isinstance(value, types.FunctionType))


def _add_code(
    index: dict[str, list[CurrentCode]],
    code: types.CodeType,
    qualified_name: str,
    namespace: dict[str, Any],
    parent: types.CodeType | None,
) -> CurrentCode:
    entries = index.setdefault(qualified_name, [])
    identity = (code.co_firstlineno, _get_content(code))
    entry = next(
        (other for other in entries if (other.code.co_firstlineno, _get_content(other.code)) == identity), None
    )
    if entry is None:
        entries.append(entry := CurrentCode(code, namespace))
        separator = ".<locals>." if code.co_flags & inspect.CO_NEWLOCALS and not _is_comprehension(code) else "."
        _add_nested_code(index, code, qualified_name + separator, namespace)
    entry.parent = entry.parent or parent
    return entry


def _add_nested_code(
    index: dict[str, list[CurrentCode]], parent: types.CodeType, prefix: str, namespace: dict[str, Any]
) -> None:
    for code in list_nested_code(parent):
        _add_code(index, code, getattr(code, "co_qualname", prefix + code.co_name), namespace, parent)


def _is_comprehension(code: types.CodeType) -> bool:
    return code.co_name.startswith("<") and code.co_name != "<lambda>"


def _get_module_code(module: types.ModuleType) -> types.CodeType | None:
    """Return the top-level code of `module`: the running code if it is executing, and otherwise that of its file."""
    path = getattr(module, "__file__", None)
    for top_frame in sys._current_frames().values():
        frame: types.FrameType | None = top_frame
        while frame:
            code = frame.f_code
            if frame.f_globals is vars(module) and (code.co_name, code.co_filename) == ("<module>", path):
                return code
            frame = frame.f_back
    try:
        return typing.cast("types.CodeType | None", module.__loader__.get_code(module.__name__))  # type: ignore[union-attr]
    except (AttributeError, ImportError, OSError, SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=1024)
def _is_defined_in_loop(code: types.CodeType, parent: types.CodeType) -> bool:
    instructions = list(dis.get_instructions(parent))
    offsets = [instruction.offset for instruction in instructions if instruction.argval == code]
    return any(
        jump.argval <= offset < jump.offset
        for jump in instructions
        # From Python 3.12 on, an exception handler also jumps backward, but without checking for interrupts.
        if "JUMP" in jump.opname and "NO_INTERRUPT" not in jump.opname
        for offset in offsets
    )


def _get_parameters(variable_names: tuple[str, ...], named_count: int, flags: int) -> tuple[str, ...]:
    return (*variable_names[:named_count], *(name for flag, name in _VARIADIC_PARAMETERS.items() if flags & flag))


def _get_content(code: types.CodeType) -> object:
    constants = tuple(
        _get_content(constant) if type(constant) is types.CodeType else (type(constant), constant)
        for constant in code.co_consts
    )
    return code.co_code, code.co_names, constants


def _unwrap_descriptor(value: Any) -> object:
    if type(value) in (staticmethod, classmethod):
        return value.__func__
    return value.fget if type(value) is property else value


def _is_script_function(value: object) -> bool:
    return type(value) is types.FunctionType and value.__globals__.get("__name__") == SCRIPT_MODULE


def _is_script_class(value: object) -> typing.TypeGuard[type]:
    is_class = issubclass(type(value), type)
    return is_class and get_module_name(typing.cast(type, value)) == SCRIPT_MODULE and value not in REBUILT_DEFINITIONS


def _get_free_variables(cls: type) -> set[str]:
    return {name for method in get_methods(cls) for name in method.__code__.co_freevars}


def _has_closure_data(cls: type) -> bool:
    """Return whether a method of `cls` closes over a variable of a factory function, other than a class or module."""
    methods = (method for method in get_methods(cls) if "<locals>" in method.__qualname__)
    not_generated = (method for method in methods if method.__code__.co_filename != "<string>")
    cells = (cell for method in not_generated for cell in method.__closure__ or () if cell != types.CellType())
    return any(not isinstance(cell.cell_contents, type | types.ModuleType) for cell in cells)

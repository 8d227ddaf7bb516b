"""Replaces the code in a pickle with the current program's, and tracks the stored code that remains."""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import dataclasses
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ray import cloudpickle
from ray.cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID

from rllib_restore_fix.state.codec.definitions import (
    REBUILT_DEFINITIONS,
    SCRIPT_MODULE,
    STORED_DEFINITIONS,
    CodeSignature,
    CurrentCode,
    Definition,
    Program,
    get_global_names,
    get_methods,
    get_module_name,
    get_qualified_name,
    is_ray_worker,
    is_same_file,
    iter_definitions,
    list_nested_code,
)

ExportedDefinitions: TypeAlias = dict[CodeSignature | str, tuple[bytes, bool]]
"""Maps a stored function, or the name of a class, to the driver's pickled definition and whether it is stored code."""

_active_session: contextvars.ContextVar[CodeSession | None] = contextvars.ContextVar("code_session", default=None)


class RejectedCodeError(pickle.UnpicklingError):
    """A pickle needs a function that another Python compiled, and the current program has no definition of it."""


@dataclass
class CodeSession:
    """The state that all pickles of one worker's restore share. It can be pickled until it has been activated."""

    driver_definitions: ExportedDefinitions = field(default_factory=dict)
    """In a remote worker, the definitions of the script that the worker may not have received otherwise."""
    stored: list[Definition] = field(default_factory=list)
    """The stored definitions that the unpickled values reference."""
    script_functions: dict[CodeSignature, types.FunctionType] = field(default_factory=dict)
    """The function that was used for each stored function of the script."""
    script_classes: dict[str, type] = field(default_factory=dict)
    """The script's classes that replaced stored ones, by qualified name."""
    program: Program | None = None

    @contextlib.contextmanager
    def activate(self, roots: Sequence[object]) -> Iterator[None]:
        """Make the unpicklers in the block use this session. `roots` are as for `Program`."""
        self.program = self.program or Program(roots)
        token = _active_session.set(self)
        try:
            yield
        finally:
            _active_session.reset(token)

    def export_definitions(self) -> ExportedDefinitions:
        """Return `script_classes` and `script_functions`, without closure values, for `driver_definitions`."""
        definitions: dict[CodeSignature | str, tuple[Definition, bool]] = {}
        definitions |= {name: (cls, False) for name, cls in self.script_classes.items()}
        for signature, function in self.script_functions.items():
            template = _create_function(function.__code__, function.__globals__)
            if function not in REBUILT_DEFINITIONS:
                template.__defaults__, template.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
            definitions[signature] = template, function in STORED_DEFINITIONS
        exported = {}
        for key, (definition, is_stored) in definitions.items():
            # If a global cannot be pickled, the worker runs the stored copy and reports it.
            with contextlib.suppress(Exception):
                exported[key] = cloudpickle.dumps(definition), is_stored
        return exported


def discard_stored_code(value: object) -> None:
    """Remove the functions in the unpickled `value`, which will not be used, from the active session's report."""
    if (session := _active_session.get()) and session.stored:
        unused = {definition for definition in _iter_rebuilt([value]) if not isinstance(definition, type)}
        session.stored = [definition for definition in session.stored if definition not in unused]


def list_stored_code(*roots: object) -> list[str]:
    """Return the sorted names of the stored functions and classes that `roots` reference."""
    if not STORED_DEFINITIONS:
        return []
    stored = [definition for definition in _iter_rebuilt(roots) if definition in STORED_DEFINITIONS]
    class_names = {_format_name(definition) for definition in stored if isinstance(definition, type)}
    member_prefixes = tuple(f"{name}." for name in class_names)
    return sorted({name for name in map(_format_name, stored) if not name.startswith(member_prefixes)})


@dataclass
class _PendingFunction:
    """A function that was created for a stored one, and has yet to receive its state."""

    signature: CodeSignature
    stored_globals: dict[str, Any]
    current: CurrentCode | None


class CodeResolver:
    """Provides the replacements for cloudpickle's constructors of functions and classes, for one unpickler.

    Args:
        rejection_reason: If not None, another Python compiled the stored code, which therefore must not be loaded.
        rebuilds_loaded_classes: Whether a class that this process has already loaded may be an outdated copy.
    """

    def __init__(self, rejection_reason: str | None, rebuilds_loaded_classes: bool) -> None:
        self._rejection_reason, self._rebuilds_loaded_classes = rejection_reason, rebuilds_loaded_classes
        self._session = _active_session.get() or CodeSession()
        self._program = self._session.program or Program()
        self._pending_functions: dict[types.FunctionType, _PendingFunction] = {}
        self._pending_classes: set[type] = set()
        self._script_functions: dict[types.FunctionType, CodeSignature] = {}
        self._added_globals: list[tuple[dict[str, Any], str]] = []
        self._unloadable_functions: set[types.FunctionType] = set()
        self._has_rebuilt_definitions = False

    def wrap_constructor(self, name: str, constructor: Callable[..., Any]) -> Callable[..., Any]:
        """Return the replacement for cloudpickle's global `name`, or `constructor` itself if it has none."""
        replacements: dict[str, Callable[..., Any]] = {
            "_builtin_type": self._get_builtin_type,
            "_make_function": self._make_function,
            "_function_setstate": self._set_function_state,
            "_make_skeleton_class": self._make_class,
            "_make_skeleton_enum": self._make_enum,
            "_class_setstate": self._set_class_state,
        }
        if name not in replacements:
            return constructor
        return lambda *arguments: replacements[name](constructor, *arguments)

    def finish_load(self, value: object) -> None:
        """Record the stored code that `value` references. The state of a replaced class may have contained more.

        Raises:
            RejectedCodeError: `value` references a function whose stored code could not be loaded.
        """
        if not (self._has_rebuilt_definitions or self._script_functions):
            return
        referenced = set(_iter_rebuilt([value]))
        functions = [definition for definition in referenced if not isinstance(definition, type)]
        is_rejected = not self._unloadable_functions.isdisjoint(referenced)
        used_names = {name for function in functions for name in get_global_names(function.__code__)}
        for namespace, name in self._added_globals:
            if is_rejected or name not in used_names:
                namespace.pop(name, None)
        if is_rejected:
            raise RejectedCodeError(self._rejection_reason)
        self._session.stored += [definition for definition in referenced if definition in STORED_DEFINITIONS]
        for function in self._script_functions.keys() & functions:
            self._session.script_functions[self._script_functions[function]] = function

    def _get_builtin_type(self, get_type: Callable[[str], type], name: str) -> Callable[..., object]:
        # Even constructing a code object from the bytecode of another Python can crash the interpreter.
        is_unloadable = name == "CodeType" and self._rejection_reason
        return CodeSignature.from_constructor_arguments if is_unloadable else get_type(name)

    def _make_function(
        self, _: object, code: types.CodeType | CodeSignature, stored_globals: dict[str, Any], *unused: object
    ) -> types.FunctionType:
        signature = code if isinstance(code, CodeSignature) else CodeSignature.from_code(code)
        is_from_script = stored_globals.get("__name__") == SCRIPT_MODULE
        current = self._program.find_function(signature, stored_globals)
        is_stored = current is None
        if is_stored and is_from_script and signature in self._session.driver_definitions:
            pickled, is_stored = self._session.driver_definitions[signature]
            template = pickle.loads(pickled)
            has_defaults = (template.__defaults__ or template.__kwdefaults__) and not template.__closure__
            current = CurrentCode(template.__code__, template.__globals__, functions=[template] if has_defaults else [])

        function = current and current.get_only_function(signature.qualified_name or "<unknown>")
        if not function:
            if current:
                function = _create_function(current.code, current.namespace)
            else:
                function = self._create_stored_function(code, stored_globals)
            self._pending_functions[function] = _PendingFunction(signature, stored_globals, current)
            self._mark_rebuilt(function, is_stored)
        if is_from_script:
            self._script_functions[function] = signature
        return function

    def _create_stored_function(
        self, code: types.CodeType | CodeSignature, stored_globals: dict[str, Any]
    ) -> types.FunctionType:
        is_running_script = (
            stored_globals.get("__name__") == SCRIPT_MODULE and not is_ray_worker() and is_same_file(stored_globals)
        )
        namespace = vars(sys.modules[SCRIPT_MODULE]) if is_running_script else stored_globals
        if isinstance(code, types.CodeType):
            return _create_function(code, namespace)
        function = _create_function(_raise_unloadable.__code__.replace(co_freevars=code.free_variables), namespace)
        self._unloadable_functions.add(function)
        return function

    def _set_function_state(
        self, _: object, function: types.FunctionType, state: tuple[dict[str, Any], dict[str, Any]]
    ) -> None:
        pending = self._pending_functions.pop(function, None)
        if pending is None:
            return  # It is the program's own function.
        attributes, slots = state[0], dict(state[1])
        stored_values, cells = slots.pop("__globals__"), slots.pop("__closure__")
        slots.pop("_cloudpickle_submodules")
        if pending.current is None and pending.signature.qualified_name is None:
            self._resolve_by_qualified_name(function, pending, slots["__qualname__"])
        vars(function).update(attributes)
        for name, value in slots.items():
            setattr(function, name, value)
        if pending.current and pending.current.functions:
            _update_defaults(function, pending.signature, pending.current)
        for cell, stored_cell in zip(function.__closure__ or (), cells or (), strict=False):
            with contextlib.suppress(ValueError):  # The stored cell is empty.
                cell.cell_contents = stored_cell.cell_contents

        namespace = function.__globals__
        is_private = namespace is pending.stored_globals
        for name in (stored_values.keys() & get_global_names(function.__code__)) - namespace.keys():
            if is_private:
                namespace[name] = stored_values[name]
            elif not hasattr(builtins, name):
                namespace[name] = stored_values[name]
                self._added_globals.append((namespace, name))

    def _resolve_by_qualified_name(self, function: types.FunctionType, pending: _PendingFunction, name: str) -> None:
        """Replace the code of a function from Python 3.10, whose qualified name is only in its state."""
        qualified_name: str | None = name
        if name.rpartition(".")[2] != pending.signature.name:
            # `functools.wraps` has given a wrapper the name of another function.
            module_name = pending.stored_globals.get("__name__", "")
            qualified_name = self._program.find_nested_name(module_name, pending.signature.name)
        pending.signature = signature = dataclasses.replace(pending.signature, qualified_name=qualified_name)
        current = self._program.find_function(signature, pending.stored_globals)
        if current is None or current.code.co_freevars != signature.free_variables:
            return
        function.__code__, pending.current = current.code, current
        for global_name in get_global_names(current.code) & current.namespace.keys():
            function.__globals__[global_name] = current.namespace[global_name]
        STORED_DEFINITIONS.discard(function)
        self._unloadable_functions.discard(function)

    def _make_class(self, make_skeleton: Callable[..., type], *arguments: Any) -> type:
        _, name, bases, namespace, tracker_id, _ = arguments
        current = self._find_class(namespace.get("__module__"), name, namespace.get("__qualname__"), bases)
        return self._choose_class(current, tracker_id, lambda: make_skeleton(*arguments))

    def _make_enum(self, make_skeleton: Callable[..., type], *arguments: Any) -> type:
        bases, name, qualified_name, _, module_name, tracker_id, _ = arguments
        current = self._find_class(module_name, name, qualified_name, bases)
        return self._choose_class(current, tracker_id, lambda: make_skeleton(*arguments))

    def _find_class(
        self, module_name: str | None, name: str, qualified_name: str | None, bases: Sequence[object]
    ) -> type | None:
        cls, key = self._program.find_class(module_name, name, qualified_name, bases), qualified_name or name
        if cls:
            self._session.script_classes[key] = cls
        elif module_name == SCRIPT_MODULE and key in self._session.driver_definitions:
            cls = pickle.loads(self._session.driver_definitions[key][0])
        return cls

    def _choose_class(self, current: type | None, tracker_id: str, make_skeleton: Callable[[], type]) -> type:
        loaded: type | None = _DYNAMIC_CLASS_TRACKER_BY_ID.get(tracker_id)
        if current:
            return current
        if loaded and not (self._rebuilds_loaded_classes or loaded in REBUILT_DEFINITIONS):
            return loaded  # This process, or its driver, wrote the pickle.
        cls = make_skeleton()
        self._pending_classes.add(cls)
        self._mark_rebuilt(cls, is_stored=False)
        return cls

    def _set_class_state(self, set_state: Callable[[type, object], object], cls: type, state: object) -> type:
        if cls not in self._pending_classes:
            return cls
        set_state(cls, state)
        module_name = get_module_name(cls)
        body = self._program.find_class_body(module_name, get_qualified_name(cls))
        if body and "<locals>" in get_qualified_name(cls):
            _add_new_methods(cls, body)
        elif module_name == SCRIPT_MODULE or module_name not in sys.modules:
            STORED_DEFINITIONS.add(cls)
        for method in get_methods(cls):
            # Generated by `dataclasses`, so the program has no source for it, and its class is reported if necessary.
            if method.__code__.co_filename == "<string>" or method.__globals__.get("__name__") == "dataclasses":
                STORED_DEFINITIONS.discard(method)
        return cls

    def _mark_rebuilt(self, definition: Definition, is_stored: bool) -> None:
        self._has_rebuilt_definitions = True
        REBUILT_DEFINITIONS.add(definition)
        if is_stored:
            STORED_DEFINITIONS.add(definition)


def _iter_rebuilt(roots: Iterable[object]) -> Iterator[Definition]:
    """Yield the definitions that `roots` reference, directly or through definitions that an unpickler created."""
    return iter_definitions(roots, REBUILT_DEFINITIONS.__contains__)


def _create_function(code: types.CodeType, namespace: dict[str, Any]) -> types.FunctionType:
    namespace.setdefault("__builtins__", vars(builtins))
    return types.FunctionType(code, namespace, closure=tuple(types.CellType() for _ in code.co_freevars))


def _update_defaults(function: types.FunctionType, stored: CodeSignature, current: CurrentCode) -> None:
    """Give `function` the defaults of the program's function, unless they may be state, as in `index=index`."""
    has_new_parameters = CodeSignature.from_code(function.__code__).parameters != stored.parameters
    if has_new_parameters or current.get_only_function(stored.qualified_name or function.__qualname__):
        source = current.functions[0]
        function.__defaults__, function.__kwdefaults__ = source.__defaults__, source.__kwdefaults__


def _add_new_methods(cls: type, body: CurrentCode) -> None:
    """Add the methods that only the current body of the local class `cls` has, because its other methods call them."""
    for code in list_nested_code(body.code):
        if code.co_varnames[:1] == ("self",) and not code.co_freevars and code.co_name not in vars(cls):
            setattr(cls, code.co_name, _create_function(code, body.namespace))


def _format_name(definition: Definition) -> str:
    if isinstance(definition, type):
        return f"{get_module_name(definition)}.{get_qualified_name(definition)}"
    name = f"{definition.__module__}.{definition.__qualname__}"
    return f"{name} (line {definition.__code__.co_firstlineno})" if definition.__name__ == "<lambda>" else name


def is_unloadable(function: types.FunctionType) -> bool:
    """Return whether `function` replaces a stored one whose bytecode was rejected."""
    return function.__code__.co_name == _raise_unloadable.__name__


def _raise_unloadable(*arguments: object, **keywords: object) -> None:
    raise RuntimeError("This function was compiled by another Python version, and the program does not define it.")

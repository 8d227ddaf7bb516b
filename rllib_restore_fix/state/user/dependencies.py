"""Finds out from an environment's code whether it may depend on something outside this process.

Plain attributes do not show that an environment is self-contained: it may reach its simulator through a module global,
a client id, or a request at each step.
"""

import functools
import inspect
import re
import types
from collections.abc import Iterator
from typing import NamedTuple

from rllib_restore_fix.state.user.bytecode import get_operands, get_referenced_names, get_statements, iter_code
from rllib_restore_fix.state.user.kinds import CONNECTION_MODULES, Kind, get_type_kind, is_resource_module
from rllib_restore_fix.state.user.origins import (
    Origin,
    get_module_origin,
    is_custom,
    iter_methods,
    unwrap_function,
)

_CONNECTION_MODULE = re.compile(rf"({CONNECTION_MODULES})(\..*)?")
_CONNECTION_CALLS = frozenset(
    {"sendall", "recv", "recv_into", "urlopen", "communicate", "get_actor", "popen", "mkfifo"}
)
# A function of an unknown extension module with such a name keeps the simulation in the module's own globals.
_SIMULATOR_FUNCTION = re.compile(r".*(step|reset|connect|simulat).*", re.IGNORECASE)
_LAUNCH_NAMES = frozenset({"Popen", "Process", "connect", "create_connection", "launch", "socket", "start"})
_OPAQUE_MODULES = re.compile(r"(_?ctypes|cffi|itertools|Box2D)(\..*)?")
# Only a large library reaches this count, and `_CONNECTION_MODULE` lists the common ones that open connections.
_MAX_FUNCTION_COUNT = 2000


class Dependencies(NamedTuple):
    """What the code that runs in `reset` and `step` refers to."""

    external: str | None
    """The first name that leads out of this process."""
    may_create_opaque_state: bool
    launch_conditions: frozenset[str]
    """The attributes that decide whether a simulator is started or connected."""


@functools.lru_cache(maxsize=256)
def find_dependencies(
    classes: tuple[type, ...], functions: tuple[types.FunctionType, ...], excluded_names: frozenset[str]
) -> Dependencies:
    """Follow the code of an environment from `reset` and `step`, through globals and by method name.

    Args:
        classes: The classes of the layer and of the objects in its attributes.
        functions: The functions in its attributes.
        excluded_names: Globals that are not followed.
    """
    search = _Search(excluded_names)
    for value in (*classes, *functions):
        search.add_value(value, "")
    search.run()
    conditions = (
        statement.tested
        for function in search.functions
        if function.__name__ != "step" and not search.launch_names.isdisjoint(get_referenced_names(function.__code__))
        for statement in get_statements(function.__code__)
    )
    return Dependencies(next(iter(search.external), None), search.may_be_opaque, frozenset().union(*conditions))


class _Search:
    def __init__(self, excluded_names: frozenset[str]) -> None:
        self.excluded_names = excluded_names
        self.functions: dict[types.FunctionType, None] = {}
        self.methods: dict[types.FunctionType, None] = {}
        self.called_names = {"reset", "step", "observe", "__call__"}
        self.launch_names = set(_LAUNCH_NAMES)
        self.external: list[str] = []
        self.connection_calls: set[str] = set()
        self.may_be_opaque = False

    def run(self) -> None:
        scanned_count = 0
        while scanned_count < _MAX_FUNCTION_COUNT:
            self.functions |= {method: None for method in self.methods if method.__name__ in self.called_names}
            pending = list(self.functions)[scanned_count:]
            if not pending:
                break
            scanned_count += len(pending)
            for function in pending:
                self._scan_function(function)
        # Agents communicate too. A function that the user has defined is judged by its code, not by its name.
        own_names = {
            function.__name__
            for function in self.functions
            if function.__name__ not in get_referenced_names(function.__code__)
        }
        self.external += sorted(f"{name}()" for name in self.connection_calls - own_names)
        for method in self.methods:
            # A constructor may download a dataset, but a process that it starts is taken to be the simulator.
            if method.__name__ == "__init__" and "Popen" in get_referenced_names(method.__code__) - self.excluded_names:
                self.external.append("subprocess.Popen")

    def add_value(self, value: object, name: str) -> None:
        function = unwrap_function(value.__func__ if isinstance(value, types.MethodType) else value)
        is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        module_name = (
            value.__name__ if isinstance(value, types.ModuleType) else (value if is_named else type(value)).__module__
        )
        self._add_module_name(module_name or "")
        if is_resource_module(module_name or "") or isinstance(value, types.ModuleType):
            return
        if function is not None:
            if is_custom(function):
                self.functions[function] = None
        elif isinstance(value, types.BuiltinFunctionType):
            is_unknown = module_name and get_module_origin(module_name) in (Origin.INSTALLED, Origin.PROJECT)
            if is_unknown and _SIMULATOR_FUNCTION.fullmatch(name):
                self.external.append(f"{module_name}.{name}")
        elif isinstance(value, type) or get_type_kind(type(value)) is Kind.OBJECT:
            for base in filter(is_custom, (value if isinstance(value, type) else type(value)).__mro__[:-1]):
                self.methods |= dict.fromkeys(iter_methods(base))

    def _add_module_name(self, module_name: str) -> None:
        if _CONNECTION_MODULE.fullmatch(module_name) and not module_name.startswith("multiprocessing.synchronize"):
            self.external.append(module_name)
        self.may_be_opaque |= bool(_OPAQUE_MODULES.fullmatch(module_name))

    def _scan_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        names = get_referenced_names(code) - self.excluded_names
        self.called_names.update(name for name in names if "render" not in name and name != "__init__")
        self.connection_calls |= names & _CONNECTION_CALLS.intersection(
            get_operands(code, "LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "IMPORT_FROM")
        )
        if not names.isdisjoint(_LAUNCH_NAMES):
            self.launch_names.add(function.__name__)
        self.may_be_opaque |= any(nested.co_flags & inspect.CO_GENERATOR for nested in iter_code(code))
        for module_name in get_operands(code, "IMPORT_NAME"):
            if module_name not in self.excluded_names:
                self._add_module_name(module_name)
        for name, value in self._iter_variables(function, names):
            self.add_value(value, name)

    def _iter_variables(self, function: types.FunctionType, names: frozenset[str]) -> Iterator[tuple[str, object]]:
        global_names = [name for name in get_operands(function.__code__, "LOAD_GLOBAL") if name in names]
        variables = [(name, function.__globals__.get(name)) for name in global_names if "render" not in name]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        variables += [(name, cell.cell_contents) for name, cell in cells if cell != types.CellType()]
        visited_modules = set()
        for name, value in variables:
            yield name, value
            if isinstance(value, types.ModuleType) and value not in visited_modules:
                visited_modules.add(value)
                if get_module_origin(value.__name__) in (Origin.INSTALLED, Origin.PROJECT):
                    variables += [(member, vars(value)[member]) for member in sorted(names & vars(value).keys())]

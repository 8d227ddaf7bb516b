"""Tells users' code from library code."""

import enum
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar, cast

from rllib_restore_fix.state.core.attributes import get_defining_module

# Their module globals and class attributes are never training state, and their calls never reach a simulator.
_LIBRARIES = frozenset({
    "ale_py", "cloudpickle", "cv2", "gymnasium", "jax", "keras", "matplotlib", "mujoco", "networkx", "numba", "numpy",
    "pandas", "PIL", "pyarrow", "pygame", "scipy", "shapely", "sklearn", "tensorflow", "tensorflow_probability",
    "tf_keras", "torch", "tree",
})  # fmt: skip
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_INSTALL_DIRECTORIES = ("site-packages", "dist-packages")
# Their `Deprecated` decorator does not set `__wrapped__`. Ray 2.7 applies it to `TorchPolicy`.
_DEPRECATION_MODULES = ("ray.rllib.utils.deprecation", "ray._common.deprecation")


def cache_results(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`functools.cache` with the signature of `function`. mypy does not accept a class as hashable."""
    return cast("Callable[_Parameters, _Result]", functools.cache(function))


class Origin(enum.Enum):
    """Where a class or function is defined."""

    FRAMEWORK = enum.auto()
    """Ray, without its examples, or this package. Other parts save its state."""
    LIBRARY = enum.auto()
    """The standard library, or a well-known numerical or graphics library."""
    INSTALLED = enum.auto()
    """Any other installed package."""
    PROJECT = enum.auto()
    """A script, or a module outside the installation directories."""


@functools.cache
def get_module_origin(module_name: str) -> Origin:
    """Return the origin of the module `module_name`, which need not be imported."""
    package = module_name.partition(".")[0]
    if package == "__main__" or module_name.startswith("ray.rllib.examples"):
        return Origin.PROJECT
    if package in ("ray", "rllib_restore_fix"):
        return Origin.FRAMEWORK
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return Origin.LIBRARY
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return Origin.INSTALLED if any(name in file for name in _INSTALL_DIRECTORIES) else Origin.PROJECT


def get_module_name(definition: type | types.FunctionType) -> str:
    """Return the name of the module whose code `definition` is."""
    if isinstance(definition, type):
        # Ray's actor subclass copies the module name of the class that it wraps.
        return "ray.actor" if "__ray_actor_class__" in vars(definition) else str(get_defining_module(definition))
    return str(definition.__globals__.get("__name__") or definition.__module__)


def get_package_name(definition: type | types.FunctionType) -> str:
    """Return the top-level package of `definition`."""
    return get_module_name(definition).partition(".")[0]


def get_origin(definition: type | types.FunctionType) -> Origin:
    """Return the origin of a class or function."""
    return get_module_origin(get_module_name(definition))


def is_custom(definition: type | types.FunctionType) -> bool:
    """Return whether `definition` belongs to the user, or to a package that this one knows nothing about."""
    return get_origin(definition) in (Origin.PROJECT, Origin.INSTALLED)


def iter_methods(cls: type) -> Iterator[types.FunctionType]:
    """Yield the Python functions that `cls` itself defines, including those inside properties and decorators."""
    for member in list(vars(cls).values()):
        candidates = (member.fget, member.fset) if isinstance(member, property) else (member,)
        for candidate in candidates:
            if isinstance(candidate, functools.cached_property):
                candidate = candidate.func
            function = unwrap_function(candidate)
            if function is not None:
                yield function


def unwrap_function(value: object) -> types.FunctionType | None:
    """Return the function inside any decorators, or None if `value` is not a function."""
    wrapper_types = (types.FunctionType, staticmethod, classmethod, functools._lru_cache_wrapper)
    while isinstance(value, wrapper_types) and hasattr(value, "__wrapped__"):
        value = value.__wrapped__
    if not isinstance(value, types.FunctionType):
        return None
    if value.__module__ in _DEPRECATION_MODULES:
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        return next(filter(None, map(unwrap_function, cells)), value)
    return value

"""Pickles this package's subclasses so that RLlib's files also load where the package is not installed."""

import pydoc
from collections.abc import Callable

WRAPPED_CLASS = "_restorable_wraps"
"""The attribute through which a class from `restorable` or `restorable_policy` refers to the original class."""


def unwrap_class(cls: type) -> type:
    """Return the user's or RLlib's class, without the subclasses that Ray and this package derive from it."""
    bases = (base for base in cls.__mro__ if "__ray_actor_class__" not in vars(base))
    original = next(base for base in bases if not base.__module__.startswith("ray.tune"))
    return unwrap_class(vars(original)[WRAPPED_CLASS]) if WRAPPED_CLASS in vars(original) else original


def make_portable_class(wrapper_name: str, plain_class: object) -> object:
    """Return an object that unpickles as `rllib_restore_fix.<wrapper_name>(plain_class)`.

    Where this package is not installed, it unpickles as `plain_class`.
    """
    names = [f"rllib_restore_fix.{wrapper_name}", "copy.copy"]
    wrapper = _PickledCall(next, _PickledCall(filter, None, _PickledCall(map, pydoc.locate, names)))
    return _PickledCall(wrapper, plain_class)


class _PickledCall:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.function, self.arguments

    def __call__(self) -> None:
        raise TypeError("_PickledCall is callable only because pickle requires a callable from __reduce__.")

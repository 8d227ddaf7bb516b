"""The state protocol: the two methods through which users' objects add their state to a checkpoint.

Checkpoints name `CheckpointAttributes` in pickles, so it must stay in this module.
"""

from typing import Any, ClassVar, Protocol


class StateProtocol(Protocol):
    """An object whose state is saved with each checkpoint. It need not inherit from this class."""

    def checkpoint_state(self) -> Any:
        """Return the object's state as a picklable value."""

    def restore_checkpoint_state(self, state: Any) -> None:
        """Set the object's state to a value that `checkpoint_state` returned."""


class CheckpointAttributes:
    """Implements the state protocol for the attributes named in `checkpoint_attributes`.

    Mix it into an environment, wrapper, callback, connector, RLModule, Learner or Algorithm.

    Attributes:
        checkpoint_attributes: The names of the attributes to save, in addition to those that base classes list.

    Raises:
        TypeError: A subclass sets `checkpoint_attributes` to a string instead of a tuple.
    """

    checkpoint_attributes: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(cls.checkpoint_attributes, str):
            raise TypeError(
                f"{cls.__name__}.checkpoint_attributes must be a tuple of names: "
                f"write ({cls.checkpoint_attributes!r},)."
            )

    def checkpoint_state(self) -> dict[str, Any]:
        """Return the values of those `checkpoint_attributes` that are set, by name."""
        # Environments often create their attributes in reset(), which may not have run yet.
        names = collect_declared_names(type(self), "checkpoint_attributes")
        return {name: getattr(self, name) for name in names if hasattr(self, name)}

    def restore_checkpoint_state(self, state: dict[str, Any]) -> None:
        """Set each attribute in `state`. Parameters, networks and optimizers are restored in place."""
        for name, value in state.items():
            setattr(self, name, _restore_in_place(getattr(self, name, None), value))


def _restore_in_place(current: Any, saved: Any) -> Any:
    """Return `saved`, or `current` with the state of `saved` if an optimizer may refer to it."""
    if type(current) is not type(saved):
        return saved
    if hasattr(current, "load_state_dict"):
        current.load_state_dict(saved.state_dict())
        if hasattr(current, "named_modules"):
            for module, saved_module in zip(current.modules(), saved.modules(), strict=True):
                vars(module).update({name: value for name, value in vars(saved_module).items() if name[0] != "_"})
                for name in module._non_persistent_buffers_set:
                    module._buffers[name] = saved_module._buffers.get(name)
        return current
    is_trained = getattr(current, "requires_grad", False) or type(current).__name__ == "Parameter"
    if is_trained and current.is_leaf and current.shape == saved.shape:
        current.data.copy_(saved.data)
        return current
    if type(saved) is dict:
        saved.update({key: _restore_in_place(current[key], saved[key]) for key in current.keys() & saved.keys()})
    elif type(saved) is list:
        saved[: len(current)] = map(_restore_in_place, current, saved[:])
    return saved


def collect_declared_names(cls: type, declaration: str) -> tuple[str, ...]:
    """Return the names in the class attribute `declaration` of `cls` and of all its bases."""
    values = (vars(base).get(declaration, ()) for base in reversed(cls.__mro__))
    return tuple(dict.fromkeys(name for value in values for name in ([value] if isinstance(value, str) else value)))


def has_protocol(obj: object) -> bool:
    """Return whether the class of `obj` defines at least one method of the state protocol."""
    # The class is checked, because some wrappers forward unknown attributes to the wrapped object.
    return is_protocol_class(type(obj))


def is_protocol_class(cls: type) -> bool:
    """Return whether `cls` defines at least one method of the state protocol."""
    return hasattr(cls, "checkpoint_state") or hasattr(cls, "restore_checkpoint_state")

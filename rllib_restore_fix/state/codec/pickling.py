"""Pickles arbitrary values so that they load without CUDA, and unpickles them with errors that name the class."""

import contextlib
import contextvars
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, TypeVar, cast

import torch
from ray import cloudpickle

from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.serialization.columns import UnavailableValue
from rllib_restore_fix.state.codec.code_resolution import CodeResolver
from rllib_restore_fix.state.codec.code_resolution import RejectedCodeError as RejectedCodeError
from rllib_restore_fix.state.codec.definitions import get_module_name, get_qualified_name

ValueT = TypeVar("ValueT")

RENAMED_GLOBALS = {
    ("rllib_restore_fix.state.pickling", "tensor_on"): ("rllib_restore_fix.state.codec.pickling", "rebuild_tensor"),
    ("rllib_restore_fix.foreign.upgrade.sac_catalog", "JointCriticCatalog"): (
        "rllib_restore_fix.upgrade.sac_catalog",
        "JointCriticCatalog",
    ),
}
"""Maps the `(module, name)` in pickles of earlier releases to the current one."""

# The cloudpickle functions that load a function, a class and an enum that were pickled by value.
_FUNCTION_CONSTRUCTOR, _CLASS_CONSTRUCTOR = "_make_function", "_make_skeleton_class"
_ENUM_CONSTRUCTOR = "_make_skeleton_enum"

_code_rejection_reason: contextvars.ContextVar[str | None] = contextvars.ContextVar(
    "code_rejection_reason", default=None
)


@contextlib.contextmanager
def reject_pickled_code(reason: str | None) -> Iterator[None]:
    """Make `loads` raise `RejectedCodeError(reason)` for a stored function that the current program does not define.

    The bytecode of another Python version would crash the interpreter. If `reason` is None, nothing is rejected.
    """
    token = _code_rejection_reason.set(reason)
    try:
        yield
    finally:
        _code_rejection_reason.reset(token)


def may_contain_code(pickled: bytes) -> bool:
    """Return whether `pickled` may contain a function that was pickled by value, without unpickling it."""
    return _FUNCTION_CONSTRUCTOR.encode() in pickled


def dumps(value: object) -> bytes:
    """Pickle `value` with cloudpickle, storing CUDA tensors so that they also load without a GPU."""
    stream = io.BytesIO()
    PortablePickler(stream).dump(value)
    return stream.getvalue()


def loads(pickled: bytes) -> Any:
    """Unpickle `pickled`. Raises `ImportError`, with the name, if a class or function cannot be imported."""
    return CheckpointUnpickler(io.BytesIO(pickled)).load()


def loads_with_placeholders(pickled: bytes) -> Any:
    """Like `loads`, with an `UnavailableValue` for each missing class or function that is only referenced."""
    try:
        return _PlaceholderUnpickler(io.BytesIO(pickled)).load()
    except Exception:
        # A placeholder was called. `loads` raises the error that names the missing class.
        return loads(pickled)


def update_code(value: ValueT) -> ValueT:
    """Return a copy of `value`, which stock cloudpickle loaded, that has the current program's code.

    Returns `value` itself if it contains nothing that is pickled by value.
    """
    pickled = dumps(value)
    if not any(name.encode() in pickled for name in (_FUNCTION_CONSTRUCTOR, _CLASS_CONSTRUCTOR, _ENUM_CONSTRUCTOR)):
        return value
    return cast(ValueT, _UpdatingUnpickler(io.BytesIO(pickled)).load())


def rebuild_tensor(device: str, tensor: torch.Tensor, requires_grad: bool, is_parameter: bool) -> torch.Tensor:
    """Move an unpickled CPU tensor to `device`, if that exists. Pickles refer to this function by name."""
    if (torch.device(device).index or 0) < torch.cuda.device_count():
        tensor = tensor.to(device)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


class PortablePickler(cloudpickle.CloudPickler):
    """Stores CUDA tensors so that they load without a GPU, and classes with the names that identify them."""

    def __init__(
        self,
        file: IO[bytes],
        protocol: int | None = None,
        buffer_callback: Callable[[pickle.PickleBuffer], object] | None = None,
    ) -> None:
        super().__init__(file, protocol, buffer_callback)

    def reducer_override(self, obj: object) -> Any:
        """Return how to rebuild `obj`, or `NotImplemented` for the default."""
        if isinstance(obj, torch.Tensor) and obj.is_cuda:
            is_parameter = isinstance(obj, torch.nn.Parameter)
            return rebuild_tensor, (str(obj.device), obj.detach().cpu(), obj.requires_grad, is_parameter)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and reduced[0].__name__ == _CLASS_CONSTRUCTOR:
            # The initial namespace of the class, which is all that an unpickler has when it must choose the class.
            reduced[1][3].update(__module__=get_module_name(obj), __qualname__=get_qualified_name(obj))
        return reduced


class CheckpointUnpickler(pickle.Unpickler):
    """Resolves renamed globals, and prefers the current program's code to a copy that was pickled by value."""

    _rebuilds_loaded_classes = False

    def __init__(self, stream: IO[bytes], buffers: Iterable[Any] | None = None) -> None:
        super().__init__(stream, buffers=buffers)
        self._code_resolver = CodeResolver(_code_rejection_reason.get(), self._rebuilds_loaded_classes)

    def load(self) -> Any:
        """Return the unpickled value. Raises `RejectedCodeError` as `reject_pickled_code` describes."""
        value = super().load()
        self._code_resolver.finish_load(value)
        return value

    def find_class(self, module: str, name: str) -> Any:
        """Return the global `name` of `module`. Raises `ImportError`, with both names, if it cannot be imported."""
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            # Plain pickle loads a tensor through this function. Some in stock checkpoints are tagged with a GPU.
            return lambda content: torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
        try:
            value = super().find_class(*RENAMED_GLOBALS.get((module, name), (module, name)))
        except (ImportError, AttributeError) as error:
            raise ImportError(f"{module}.{name} cannot be imported ({describe_error(error)})") from error
        return self._code_resolver.wrap_constructor(name, value) if "cloudpickle" in module else value


class _UpdatingUnpickler(CheckpointUnpickler):
    _rebuilds_loaded_classes = True


class _PlaceholderUnpickler(CheckpointUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except ImportError as error:
            return UnavailableValue(str(error))

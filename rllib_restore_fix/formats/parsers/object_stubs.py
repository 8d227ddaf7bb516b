"""Loads a pickle without executing it. Containers and arrays are rebuilt; other objects become `ObjectStub`s."""

import contextlib
import io
import re
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Literal, cast

import numpy as np

from rllib_restore_fix.formats.parsers.limits import STRUCTURE_ERRORS, UnsupportedFormat, require_shape, require_size
from rllib_restore_fix.formats.parsers.pickle_machine import PERSISTENT_ID, Call, Name, parse_pickle

REPLAY_BUFFER_KEY = "local_replay_buffer"
"""The value under this key is skipped: it can contain millions of values, none of which a policy needs."""
PICKLED_FUNCTION = "<pickled>.function"
_MAPPING_CLASSES = {"dict", "OrderedDict", "defaultdict"}
# Keras returns a model's weights in its own list classes.
_LIST_CLASSES = {"list", "set", "frozenset", "deque", "CallableList", "ListWrapper"}
_CODE_CONSTRUCTOR = re.compile(
    r"cloudpickle.*\.(_make_(function|skel|cell|empty)|_fill_function|_builtin_type|subimport)"
)
_STORAGE_DTYPES = {
    "Float": "<f4", "Double": "<f8", "Half": "<f2", "Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1",
    "Byte": "u1", "Bool": "?",
}  # fmt: skip
_UNSUPPORTED_STORAGE_TYPES = {"BFloat16", "ComplexFloat", "ComplexDouble", "QInt8", "QInt32", "QUInt8"}


@dataclass(eq=False)
class ObjectStub:
    """A placeholder for an instance, or with `is_code` for a class or function, that was not unpickled."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = field(default=None, repr=False)
    is_code: bool = False

    @property
    def short_name(self) -> str:
        """The name without its module."""
        return self.name.rpartition(".")[2]


def get_fields(value: object) -> dict[Any, Any]:
    """Return the attributes of a stub, or `value` if it is a dict, as msgpack stores objects. Otherwise return {}."""
    state = value.state if isinstance(value, ObjectStub) else value
    return state if isinstance(state, dict) else {}


def build_array(
    content: bytes, dtype: object, shape: int | Sequence[int], order: Literal["C", "F"] = "C"
) -> np.ndarray:
    """Return a C-contiguous array in native byte order. Raises `ValueError` unless `dtype` is a numeric type code."""
    if not (isinstance(dtype, str) and re.fullmatch(r"[<>|=]?(\?|[biufc]\d\d?)", dtype)):
        raise ValueError("an array's dtype is not numeric")
    array = np.frombuffer(content, dtype).reshape(shape, order=order)
    return array.astype(array.dtype.newbyteorder("="), order="C")


def load_pickle(content: bytes) -> Any:
    """Return the value in a pickle, with stubs in place of objects."""
    return _ValueBuilder(None).build_value(parse_pickle(io.BytesIO(content)))


def load_torch_archive(content: bytes) -> Any:
    """Return the value in a zip archive that `torch.save` wrote, with tensors as arrays."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    require_size(sum(entry.file_size for entry in archive.infolist()))
    (pickle_name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    builder = _ValueBuilder(lambda key: archive.read(f"{pickle_name.removesuffix('.pkl')}/{key}"))
    return builder.build_value(parse_pickle(io.BytesIO(archive.read(pickle_name))))


def _get_storage_dtype(name: str) -> str:
    storage_type = name.removeprefix("torch.").removesuffix("Storage")
    if storage_type in _UNSUPPORTED_STORAGE_TYPES:
        raise UnsupportedFormat(f"contains a tensor of type {storage_type}")
    return _STORAGE_DTYPES[storage_type]


def _read_legacy_storage(stream: BinaryIO) -> np.ndarray:
    """Read a tensor's storage as plain pickle encodes it: five nested pickles, an 8-byte length, and the data."""
    description = [parse_pickle(stream) for _ in range(5)][3]
    return build_array(stream.read()[8:], _get_storage_dtype(description.arguments[1].text), -1)


def _get_code_name(node: object) -> str:
    """Return the name of a class or function, which cloudpickle may have stored by value."""
    for _ in range(2):
        node = (
            node.arguments[0]
            if isinstance(node, Call) and _get_global_name(node.function).endswith("_setstate")
            else node
        )
    if isinstance(node, Call) and _get_global_name(node.function).endswith("_make_skeleton_class"):
        return f"<pickled>.{node.arguments[1]:s}"
    return _get_global_name(node) or PICKLED_FUNCTION


def _make_hashable(key: object) -> object:
    """Return `key`, or a stub if it is not hashable here, as a `frozenset` is not once it has become a list."""
    try:
        hash(key)
    except TypeError:
        return ObjectStub(type(key).__name__, (key,))
    return key


def _get_global_name(node: object) -> str:
    return node.text if isinstance(node, Name) else ""


def _is_array_state(state: object) -> bool:
    """A subclass of `ndarray` may pickle another state."""
    return isinstance(state, tuple) and len(state) == 5


class _ValueBuilder:
    """Converts the graph that `parse_pickle` returns to values, within the reader's limits."""

    def __init__(self, read_storage: Callable[[str], bytes] | None) -> None:
        self.read_storage = read_storage
        self.value_count = self.max_depth = self.array_bytes = 0
        self.built: dict[int, tuple[Any, int, int]] = {}
        """By node id: the value, its value count and its height. Each further reference adds these to the totals."""

    def build_value(self, node: object, depth: int = 0) -> Any:
        is_leaf = not isinstance(node, Call | tuple)
        if is_leaf or id(node) in self.built:
            value, count, height = (node, 1, 0) if is_leaf else self.built[id(node)]
            self._count_values(count, depth + height)
            return ObjectStub(value.text, is_code=True) if isinstance(value, Name) else value
        self.built[id(node)] = ObjectStub("a circular reference"), 1, 0
        previous_count, previous_max_depth, self.max_depth = self.value_count, self.max_depth, 0
        self._count_values(1, depth)
        if isinstance(node, Call):
            value = self._build_call(node, depth)
        else:
            value = self._build_each(cast("tuple[object, ...]", node), depth)
        if isinstance(value, np.ndarray):
            self._count_array_bytes(value.nbytes)
        self.built[id(node)] = value, self.value_count - previous_count, self.max_depth - depth
        self.max_depth = max(previous_max_depth, self.max_depth)
        return value

    def _count_values(self, value_count: int, depth: int) -> None:
        self.value_count, self.max_depth = self.value_count + value_count, max(self.max_depth, depth)
        require_shape(depth, self.value_count)

    def _count_array_bytes(self, byte_count: int) -> None:
        self.array_bytes += byte_count
        require_size(self.array_bytes)

    def _build_each(self, nodes: Iterable[object], depth: int) -> tuple[Any, ...]:
        return tuple([self.build_value(node, depth + 1) for node in nodes])

    def _build_call(self, call: Call, depth: int) -> Any:
        name = _get_code_name(call.function)
        if _CODE_CONSTRUCTOR.search(name):
            # Do not descend: a function references all of its module's globals.
            return ObjectStub(_get_code_name(call), is_code=True)
        short_name, arguments = name.rpartition(".")[2], self._build_each(call.arguments, depth)
        if short_name in _MAPPING_CLASSES:
            initial_items = arguments[0] if arguments and isinstance(arguments[0], list) else ()
            keys = self._build_each(call.pairs[::2], depth)
            nodes = [
                None if isinstance(key, str) and key == REPLAY_BUFFER_KEY else node
                for key, node in zip(keys, call.pairs[1::2], strict=True)
            ]
            items = [*initial_items, *zip(keys, self._build_each(nodes, depth), strict=True)]
            with contextlib.suppress(*STRUCTURE_ERRORS):
                return {_make_hashable(key): item for key, item in items}
        elif short_name in _LIST_CLASSES:
            items = list(self._build_each(call.items, depth))
            with contextlib.suppress(*STRUCTURE_ERRORS):
                return [*(arguments[0] if arguments else ()), *items]
        if isinstance(call.function, Call) and _get_global_name(call.function.function) == "functools.partial":
            # TensorFlow pickles a variable this way. A partial's state is its function, arguments and keywords.
            partial_state = self.build_value(call.function.state, depth + 1)
            with contextlib.suppress(*STRUCTURE_ERRORS):
                function, _, keywords, _ = partial_state
                return ObjectStub(function.name, arguments, keywords)
        state = self.build_value(call.state, depth + 1)
        value = self._build_supported_call(name, short_name, arguments, state)
        return ObjectStub(name, arguments, state) if value is None else value

    def _build_supported_call(self, name: str, short_name: str, arguments: tuple[Any, ...], state: Any) -> object:
        """Return the result of a NumPy, torch or bytes constructor, or None for any other call."""
        match name.partition(".")[0], short_name, arguments:
            case "numpy", "dtype", (str(code), *_) if code[0] in "biufc":
                return state[1] + code
            case "numpy", "_reconstruct", _ if _is_array_state(state) and isinstance(state[2], str):
                return build_array(state[4], state[2], state[1], "F" if state[3] else "C")
            case "numpy", "_reconstruct", _ if _is_array_state(state) and isinstance(state[4], list):
                return state[4] if state[1] else state[4][0]
            case "numpy", "_frombuffer", (content, str(dtype), shape, order, *axes):
                array = build_array(content, dtype, shape, "C" if order == "K" else order)
                return np.ascontiguousarray(array.transpose(axes[0])) if axes and axes[0] else array
            case "numpy", "scalar", (str(dtype), content):
                return build_array(content, dtype, ()).item()
            case "__builtin__", "bytes", ():
                return b""
            case "_codecs", "encode", (str(text), "latin1"):
                return text.encode("latin1")
            case "torch", "_load_from_bytes", (bytes(content),):
                return _read_legacy_storage(io.BytesIO(content))
            case _, _, (str(), ObjectStub() as storage, str(key), *_) if name == PERSISTENT_ID and self.read_storage:
                return build_array(self.read_storage(key), _get_storage_dtype(storage.name), -1)
            case "torch", "_rebuild_tensor_v2", (np.ndarray() as storage, offset, shape, strides, *_):
                size = storage.itemsize
                # NumPy checks that the view lies inside the storage.
                view = np.ndarray(shape, storage.dtype, storage.data, offset * size, [int(s) * size for s in strides])
                require_size(self.array_bytes + view.nbytes)
                return view.copy()
            case "torch", "_rebuild_parameter" | "_rebuild_parameter_with_state", (np.ndarray() as tensor, *_):
                return tensor
        return None

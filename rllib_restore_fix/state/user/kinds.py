"""Classifies objects by how their state can be saved."""

import collections
import datetime
import decimal
import enum
import fractions
import functools
import io
import itertools
import pathlib
import random
import re
import sys
import types
import uuid
import weakref
from collections.abc import Iterator

import numpy as np
import torch

from rllib_restore_fix.state.user.origins import Origin, cache_results, get_origin


class Kind(enum.Enum):
    """How an object is saved."""

    ATOM = enum.auto()
    """Immutable, and compared by value: a number, a string, a date, a module."""
    COMPOSITE = enum.auto()
    """Immutable, but refers to other objects: a tuple, a bound method, a partial."""
    OBJECT = enum.auto()
    """All of its state is in its attributes."""
    CONTAINER = enum.auto()
    """A mutable collection or array, which is compared with its content after construction."""
    STATEFUL = enum.auto()
    """A tensor, a random generator or a read position. Always saved, since construction may not reproduce it."""
    CODE = enum.auto()
    """A class or function. Its state is its class attributes, closure cells and module globals."""
    CONSTANT = enum.auto()
    """Never changes, and is compared by identity."""
    PICKLED = enum.auto()
    """Accessible only through pickle, so it is replaced if it has changed."""
    ITERATOR = enum.auto()
    RESOURCE = enum.auto()
    """Holds no training state: a logger, a lock, an output file, a render window."""
    OPAQUE = enum.auto()
    """In-process state that cannot be read: a C handle, a running generator function."""
    EXTERNAL = enum.auto()
    """Leads out of the process or thread: a socket, a subprocess, a thread, an actor."""


_ATOM_TYPES = (
    type(None), bool, int, float, complex, str, bytes, range, slice, type(...), np.number, np.bool_, np.character,
    np.datetime64, np.dtype, np.ufunc, torch.dtype, torch.device, enum.Enum, pathlib.PurePath, re.Pattern, uuid.UUID,
    decimal.Decimal, fractions.Fraction, datetime.date, datetime.time, datetime.timedelta, types.ModuleType,
)  # fmt: skip
DICT_VIEW_METHODS: dict[type, str] = {
    type(getattr(mapping, name)()): name
    for mapping in (dict[str, str](), collections.OrderedDict[str, str]())
    for name in ("keys", "values", "items")
}
"""The name of the method that returns each type of dict view."""
_COMPOSITE_TYPES = (
    tuple, frozenset, types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType, functools.partial,
    weakref.ref, *weakref.ProxyTypes, *DICT_VIEW_METHODS,
)  # fmt: skip
_CONTAINER_TYPES = (list, dict, set, collections.deque, bytearray, np.ndarray)
_STATEFUL_TYPES = (
    torch.Tensor, torch.Generator, random.Random, np.random.RandomState, np.random.BitGenerator,
    np.random.SeedSequence,
)  # fmt: skip
_HEAP_TYPE_FLAG, _IMMUTABLE_TYPE_FLAG = 1 << 9, 1 << 8

CONNECTION_MODULES = (
    "_?socket|ssl|subprocess|multiprocessing|concurrent|asyncio|selectors|mmap|http|urllib3|urllib.request|xmlrpc"
    "|requests|httpx|aiohttp|grpc|zmq|websockets?|socketio|redis|pika|paho|serial|paramiko|pexpect|docker|rpyc|py4j"
    "|matlab|traci|libsumo|pybullet(_utils)?|carla|airsim|rospy|rclpy|mlagents_envs|pyrep|opendssdirect|pyenergyplus"
)
"""A pattern for the modules through which code reaches another process, or a simulator that keeps global state."""
_RESOURCE_MODULES = (
    "logging|loguru|structlog|tqdm|rich|wandb|mlflow|comet_ml|neptune|tensorboardX?|torch.utils.tensorboard|matplotlib"
    "|pygame|pyglet|glfw|OpenGL|tkinter|cv2|imageio|moviepy|filelock|tempfile|contextvars|_contextvars"
    "|tensorflow|tensorflow_probability|keras|tf_keras|gymnasium.envs.mujoco.mujoco_rendering|mujoco.rendering"
    "|mujoco.renderer|mujoco.viewer|ray.util.metrics|_pytest"
)
# Matched against "module.Class" of each base class, in order. Matching by name avoids importing the libraries.
_KINDS_BY_BASE_CLASS = [
    (re.compile(pattern), kind)
    for pattern, kind in (
        (r"tensorflow\..*\.BaseResourceVariable|mujoco\..*MjData", Kind.STATEFUL),
        (r"mujoco\..*MjModel", Kind.CONTAINER),
        (r"pygame\..*(Rect|Vector[23]|Color|Sprite|Group)", None),
        (r"_thread\.(lock|RLock|_local)|threading\._RLock|_csv\.writer|csv\.DictWriter", Kind.RESOURCE),
        (r"multiprocessing\.synchronize\..*|gymnasium\..*\.(EnvSpec|VideoRecorder)", Kind.RESOURCE),
        (rf"({_RESOURCE_MODULES})\..*", Kind.RESOURCE),
        (
            r"ray\..*\.(Algorithm|Learner|EnvRunner|Policy|(EnvRunner|Learner)Group|WorkerSet|MetricsLogger)",
            Kind.RESOURCE,
        ),
        (r"ray\..*\.(AlgorithmConfig|RemoteFunction|ActorClass)|ray(\..*)?\.ObjectRef", Kind.CONSTANT),
        (
            r"functools\._lru_cache_wrapper|typing\.(_Final|TypeVar)|builtins\.(property|mappingproxy|ellipsis)",
            Kind.CONSTANT,
        ),
        # Serialization schemas are immutable, but cannot be pickled.
        (r"google\.(protobuf|_upb)\..*\.(\w*Descriptor(Pool)?|EnumTypeWrapper)|_struct\.Struct", Kind.CONSTANT),
        (rf"({CONNECTION_MODULES})\..*|threading\.Thread|ray\.actor\.ActorHandle|sqlite3\..*", Kind.EXTERNAL),
        (r"_?ctypes\..*|_cffi_backend\..*", Kind.OPAQUE),
        # Their pickles are incomplete, or build a new object.
        (r"torch\..*\.(Module|Optimizer)|.*\.EzPickle|gymnasium\..*\.(Env|Space)|types\.SimpleNamespace", Kind.OBJECT),
    )
]


def get_kind(value: object) -> Kind:
    """Return how `value` is saved. Whether a `PICKLED` value can really be pickled is not checked."""
    kind = get_type_kind(type(value))
    attributes = vars(value) if kind is Kind.OBJECT and type(value).__dictoffset__ else {}
    if type(attributes.get("this")).__name__ == "SwigPyObject":
        return Kind.PICKLED
    if type(value) is types.GeneratorType and value.gi_frame is None:
        return Kind.ITERATOR
    if kind is Kind.RESOURCE and issubclass(type(value), io.IOBase):
        return _get_file_kind(value)  # type: ignore[arg-type]
    return kind


@cache_results
def get_type_kind(cls: type) -> Kind:
    """Return the kind of most instances of `cls`."""
    if issubclass(cls, _ATOM_TYPES):
        return Kind.ATOM
    if issubclass(cls, type | types.FunctionType):
        return Kind.CODE
    if issubclass(cls, _COMPOSITE_TYPES):
        return Kind.COMPOSITE
    if issubclass(cls, _STATEFUL_TYPES):
        return Kind.CONSTANT if issubclass(cls, random.SystemRandom) else Kind.STATEFUL
    base_names = [f"{base.__module__}.{base.__name__}" for base in cls.__mro__]
    kind = next((kind for pattern, kind in _KINDS_BY_BASE_CLASS if any(map(pattern.fullmatch, base_names))), None)
    if kind is not None:
        return kind
    if issubclass(cls, _CONTAINER_TYPES):
        return Kind.CONTAINER
    if issubclass(cls, io.IOBase):
        return Kind.PICKLED if issubclass(cls, io.StringIO | io.BytesIO) else Kind.RESOURCE
    if cls is np.random.Generator:
        return Kind.OBJECT
    if all(map(_is_python_class, cls.__mro__[:-1])):
        return Kind.PICKLED if _has_custom_pickling(cls) and get_origin(cls) is not Origin.PROJECT else Kind.OBJECT
    if cls is types.GeneratorType:
        return Kind.OPAQUE
    return Kind.ITERATOR if issubclass(cls, Iterator) or cls is itertools.chain else Kind.PICKLED


def _is_python_class(cls: type) -> bool:
    is_mutable_heap_type = cls.__flags__ & (_HEAP_TYPE_FLAG | _IMMUTABLE_TYPE_FLAG) == _HEAP_TYPE_FLAG
    has_native_allocator = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return cls.__module__ == "typing" or (is_mutable_heap_type and not has_native_allocator)


def _has_custom_pickling(cls: type) -> bool:
    return any({"__reduce__", "__reduce_ex__", "__getstate__"} & vars(base).keys() for base in cls.__mro__[:-1])


def _get_file_kind(file: io.IOBase) -> Kind:
    """Only a file that is read has state, which is its position."""
    if file.closed or file is sys.__stdin__ or file.writable() or not file.readable():
        return Kind.RESOURCE
    if not file.seekable():
        return Kind.EXTERNAL
    try:
        file.tell()
    except OSError:  # A text file that is being iterated.
        return Kind.OPAQUE
    return Kind.STATEFUL


def is_resource_module(module_name: str) -> bool:
    """Return whether the module is for logging, telemetry or rendering."""
    return bool(re.fullmatch(rf"({_RESOURCE_MODULES})(\..*)?", module_name))

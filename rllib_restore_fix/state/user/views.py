"""Keeps arrays and tensors that share memory connected, such as a slice, or a `state_dict()` that was not copied."""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np
import torch

Buffer = np.ndarray | torch.Tensor


class View(NamedTuple):
    """The position of an array or tensor in the memory of `base`. Its values are stored as a plain tuple."""

    base: object
    dtype: Any
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]
    """In bytes, like `offset`."""


class ViewIndex:
    """Selects, for each block of memory, the one array or tensor whose content is stored or restored."""

    def __init__(self, existing: Iterable[object], new: Iterable[object]) -> None:
        """Index the objects that a restore finds in its own process, and the `new` ones that it unpickles."""
        self._bases: dict[int, Buffer] = {}
        for value in filter(_is_buffer, existing):
            self._add_base(cast(Buffer, value))
        buffers = cast("list[Buffer]", list(filter(_is_buffer, new)))
        for value in sorted(buffers, key=_can_be_view):
            self._add_base(value)
        # Several views of memory that nothing else refers to.
        addresses = set()
        for value in buffers:
            address, owner = _get_memory(value)
            if address in addresses and address not in self._bases:
                is_tensor = isinstance(owner, torch.Tensor)
                self._add_base(_get_whole_storage(cast(torch.Tensor, owner)) if is_tensor else owner)
            addresses.add(address)

    def find_view(self, value: object) -> View | None:
        """Return the position of `value` in another array or tensor, or None if it is stored on its own."""
        if not (_is_buffer(value) and _can_be_view(value)):
            return None
        buffer = cast(Buffer, value)
        address = _get_memory(buffer)[0]
        base = self._bases.get(address)
        if base is None or base is buffer:
            return None
        if isinstance(buffer, np.ndarray):
            return View(base, buffer.dtype, buffer.shape, _get_address(buffer) - address, buffer.strides)
        strides = tuple(stride * buffer.element_size() for stride in buffer.stride())
        return View(base, buffer.dtype, tuple(buffer.shape), _get_address(buffer) - address, strides)

    def _add_base(self, value: Buffer) -> None:
        address, owner = _get_memory(value)
        size = owner.untyped_storage().nbytes() if isinstance(owner, torch.Tensor) else owner.nbytes
        is_contiguous = value.is_contiguous() if isinstance(value, torch.Tensor) else value.flags.forc
        if is_contiguous and value.nbytes == size and _get_address(value) == address:
            self._bases.setdefault(address, value)


def create_view(view: View) -> Buffer:
    """Return the array or tensor that `view` describes."""
    base = cast(Buffer, view.base)
    if isinstance(view.dtype, torch.dtype):
        tensor = base.detach() if isinstance(base, torch.Tensor) else torch.from_numpy(base.ravel("K").view(np.uint8))
        flat = tensor.reshape(-1).view(view.dtype)
        strides = [stride // flat.element_size() for stride in view.strides]
        return flat.as_strided(view.shape, strides, view.offset // flat.element_size())
    array = base.detach().numpy() if isinstance(base, torch.Tensor) else base
    return np.ndarray(view.shape, view.dtype, array, view.offset, view.strides)


def _is_buffer(value: object) -> bool:
    if issubclass(type(value), np.ndarray):
        return bool(cast(np.ndarray, value).size) and not cast(np.ndarray, value).dtype.hasobject
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    tensor = cast(torch.Tensor, value)
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested) and tensor.numel() > 0


def _can_be_view(value: object) -> bool:
    """Return whether `value` has no state beside its memory."""
    return type(value) in (np.ndarray, np.memmap) or (type(value) is torch.Tensor and not value.requires_grad)


def _get_memory(value: Buffer) -> tuple[int, Buffer]:
    """Return the address of the block of memory that `value` is part of, and the object that owns the block."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | torch.Tensor):
        value = value.base
    return value.untyped_storage().data_ptr() if isinstance(value, torch.Tensor) else _get_address(value), value


def _get_address(value: Buffer) -> int:
    return value.data_ptr() if isinstance(value, torch.Tensor) else int(value.__array_interface__["data"][0])


def _get_whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)

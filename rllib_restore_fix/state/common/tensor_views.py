"""Lets RLlib's `get_state` methods return views of tensors, where they would otherwise copy every one."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch.overrides import TorchFunctionMode

from rllib_restore_fix.state.user.origins import is_custom

_MIN_VIEW_ELEMENTS = 1 << 14
_STATE_METHODS = frozenset({
    "get_state", "get_weights", "__getstate__", "_get_optimizer_state", "save_to_path", "export_checkpoint",
})  # fmt: skip


class _Float32View(np.ndarray):
    """An array whose conversion to its own dtype, which RLlib's `convert_to_numpy` always requests, copies nothing."""

    def astype(self, dtype: Any, *arguments: Any, **options: Any) -> Any:
        array = self.view(np.ndarray)
        return (
            array if dtype is np.float32 and not (arguments or options) else array.astype(dtype, *arguments, **options)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.view(np.ndarray).__reduce_ex__(protocol)


class _ViewMode(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        is_large = type(result) is np.ndarray and result.dtype == np.float32 and result.size >= _MIN_VIEW_ELEMENTS
        return result.view(_Float32View) if is_large else result


def has_stock_state_methods(objects: Iterable[object]) -> bool:
    """Return whether none of `objects` overrides how its state is read or written. An override could modify a view."""
    classes = {base for each in objects for base in type(each).__mro__}
    return all(_STATE_METHODS.isdisjoint(vars(cls)) for cls in classes if is_custom(cls))


def allow_tensor_views(objects: Iterable[object]) -> contextlib.AbstractContextManager[object]:
    """Return a context in which the `get_state` of `objects` may return views. Pass its leaves to `unwrap_view`."""
    return _ViewMode() if has_stock_state_methods(objects) else contextlib.nullcontext()


def unwrap_view(value: object) -> object:
    """Return `value` as a plain array if it is a view from `allow_tensor_views`, and otherwise unchanged."""
    return value.view(np.ndarray) if type(value) is _Float32View else value

"""The weights of every RLModule, including target networks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID

from rllib_restore_fix.state.common.modules import check_module_ids, get_space_shapes, require_same_shapes
from rllib_restore_fix.state.common.tensor_views import allow_tensor_views, unwrap_view
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext

if TYPE_CHECKING:
    from collections.abc import Mapping

    from ray.rllib.core.rl_module.rl_module import RLModule
    from typing_extensions import NotRequired

    from rllib_restore_fix.state.core.workers import Worker

# RLlib stores this setting among the weights.
_SETTING_TENSOR_SUFFIX = "log_std_clip_param_const"


class ModuleWeights(TypedDict):
    """The stored weights of one module. A stock checkpoint has only `state`."""

    state: dict[str, Any]
    """The result of `RLModule.get_state`."""
    wide: NotRequired[dict[str, torch.Tensor]]
    """The tensors with elements wider than 32 bits, which `get_state` narrows."""
    spaces: NotRequired[dict[str, str]]
    is_stateful: NotRequired[bool | None]
    """Cached on first use. DreamerV3 consumes random numbers to compute it."""


def get_root_module(worker: Worker) -> RLModule | None:
    """Return the module of `worker`, which may be a `MultiRLModule`. An aggregator's is in a private attribute."""
    return getattr(worker, "module", getattr(worker, "_module", None))


def get_modules(worker: Worker) -> dict[str, RLModule]:
    """Return the RLModules of `worker` by module id, without their distributed-training wrappers."""
    module = get_root_module(worker)
    # The class of a `MultiRLModule` has another name in the older versions on which DreamerV3 uses this.
    if (children := getattr(module, "_rl_modules", None)) is not None:
        return {module_id: child.unwrapped() for module_id, child in children.items()}
    return {} if module is None else {DEFAULT_MODULE_ID: module}


def get_device(worker: Worker) -> torch.device | str:
    """Return the torch device of `worker`. Runners have none in Ray versions in which they cannot use a GPU."""
    return getattr(worker, "_device", None) or "cpu"


def _get_tensors(module: RLModule) -> dict[str, torch.Tensor]:
    return dict(module.state_dict()) if isinstance(module, torch.nn.Module) else {}


def _read_state(module: RLModule) -> dict[str, Any]:
    """Return `module.get_state()`. Its arrays may be views of the module's tensors."""
    with allow_tensor_views([module]):
        return {name: unwrap_view(value) for name, value in (module.get_state() or {}).items()}


def _get_array_shapes(state: Mapping[str, object]) -> dict[str, Any]:
    return {name: np.shape(value) for name, value in state.items() if isinstance(value, np.ndarray | torch.Tensor)}


def _capture_weights(worker: Worker, context: SaveContext) -> dict[str, ModuleWeights]:
    return {
        module_id: {
            "state": _read_state(module),
            "wide": {name: tensor for name, tensor in _get_tensors(module).items() if tensor.element_size() > 4},
            "spaces": get_space_shapes(module),
            "is_stateful": getattr(module, "_is_stateful", None),
        }
        for module_id, module in get_modules(worker).items()
    }


def _check_weights(worker: Worker, saved: dict[str, ModuleWeights], context: RestoreContext) -> None:
    modules = get_modules(worker)
    check_module_ids(modules, saved, context)
    for module_id in saved.keys() & modules.keys():
        module, weights = modules[module_id], saved[module_id]
        saved_shapes, current_shapes = _get_array_shapes(weights["state"]), _get_array_shapes(_read_state(module))
        if module.inference_only:
            saved_shapes = {name: shape for name, shape in saved_shapes.items() if name in current_shapes}
        if "spaces" in weights:
            saved_shapes, current_shapes = weights["spaces"] | saved_shapes, get_space_shapes(module) | current_shapes
        require_same_shapes(module_id, saved_shapes, current_shapes)


def _apply_weights(worker: Worker, saved: dict[str, ModuleWeights], context: RestoreContext) -> None:
    for module_id, module in get_modules(worker).items():
        if module_id not in saved:
            continue
        weights, tensors = saved[module_id], _get_tensors(module).items()
        settings = {name: tensor.clone() for name, tensor in tensors if name.endswith(_SETTING_TENSOR_SUFFIX)}
        module.set_state(weights["state"] | settings)
        if weights.get("wide"):
            module.load_state_dict(weights["wide"], strict=False)  # type: ignore[attr-defined]
        if context.is_same_worker and "is_stateful" in weights and hasattr(module, "_is_stateful"):
            module._is_stateful = weights["is_stateful"]  # type: ignore[assignment]


WEIGHTS: Part[Worker, dict[str, ModuleWeights]] = Part(
    "weights", _capture_weights, _apply_weights, _check_weights, replicated=True
)

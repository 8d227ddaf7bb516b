"""The module's and the optimizers' variables, set in place because a runner may share the learner's module."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID

from rllib_restore_fix.state.common.modules import require_same_shapes
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.policy_stack import values
from rllib_restore_fix.storage.location import write_directory

if TYPE_CHECKING:
    from ray.rllib.core.learner.tf.tf_learner import TfLearner

    from rllib_restore_fix.state.core.workers import Worker

STOCK_FILES_KEY = "stock files"
"""The only key of a part's state in a stock checkpoint. It has RLlib's files, which only built objects can read."""

Variables = dict[str, np.ndarray]
"""The result of `values.index_by_position`."""
StockState = dict[str, dict[str, bytes]]
"""Maps `STOCK_FILES` to the file contents by relative path."""


def get_module(worker: Worker) -> Any:
    """Return the Keras RLModule of `worker`, or None if it has none."""
    module: Any = getattr(worker, "module", None)
    return module[DEFAULT_POLICY_ID] if hasattr(module, "_rl_modules") else module


def _capture_weights(worker: Worker, context: SaveContext) -> Variables | None:
    module = get_module(worker)
    return None if module is None else values.index_by_position(values.read_variables(None, module.weights))


def _check_weights(worker: Worker, saved: Variables | StockState, context: RestoreContext) -> None:
    if (module := get_module(worker)) is not None and STOCK_FILES_KEY not in saved:
        saved_shapes = {name: array.shape for name, array in cast(Variables, saved).items()}
        current_shapes = values.index_by_position(tuple(variable.shape) for variable in module.weights)
        require_same_shapes(DEFAULT_POLICY_ID, saved_shapes, current_shapes)


def _apply_weights(worker: Worker, saved: Variables | StockState, context: RestoreContext) -> None:
    if (module := get_module(worker)) is None:
        return
    if STOCK_FILES_KEY not in saved:
        values.write_variables(None, zip(module.weights, saved.values(), strict=True))
        return
    with tempfile.TemporaryDirectory() as directory:
        write_directory(Path(directory), cast(StockState, saved)[STOCK_FILES_KEY])
        module.load_state(directory)


def _capture_optimizers(learner: TfLearner, context: SaveContext) -> dict[str, Variables]:
    return {
        name: values.index_by_position(values.read_variables(None, optimizer.variables()))
        for name, optimizer in learner._named_optimizers.items()
    }


def _apply_optimizers(learner: TfLearner, saved: dict[str, Variables] | StockState, context: RestoreContext) -> None:
    if STOCK_FILES_KEY not in saved:
        for name, optimizer in learner._named_optimizers.items():
            values.write_variables(None, zip(optimizer.variables(), saved[name].values(), strict=True))
        return
    with tempfile.TemporaryDirectory() as directory:
        write_directory(Path(directory), cast(StockState, saved)[STOCK_FILES_KEY])
        for name, optimizer in learner._named_optimizers.items():
            learner._load_optimizer_state(Path(directory), optimizer, name)


WEIGHTS: Part[Worker, Variables | StockState] = Part(
    "weights", _capture_weights, _apply_weights, _check_weights, replicated=True
)
OPTIMIZERS: Part[TfLearner, dict[str, Variables] | StockState] = Part(
    "optimizers", _capture_optimizers, _apply_optimizers, replicated=True
)

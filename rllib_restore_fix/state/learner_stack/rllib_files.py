"""Writes RLlib's own files, so that the directory is also a valid stock checkpoint."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from ray.rllib.algorithms.algorithm import Algorithm

from rllib_restore_fix import compat
from rllib_restore_fix.serialization.nested import map_leaves
from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.state.codec.portable_class import make_portable_class, unwrap_class
from rllib_restore_fix.state.common.tensor_views import allow_tensor_views, has_stock_state_methods, unwrap_view
from rllib_restore_fix.state.core.workers import LEARNER, PRIMARY_LEARNER, WorkerId, call_on_workers, get_local_worker
from rllib_restore_fix.state.learner_stack.weights import get_modules, get_root_module
from rllib_restore_fix.storage.location import LOCAL, read_directory, write_directory
from rllib_restore_fix.storage.rllib_paths import CONSTRUCTOR_FILE, LEARNER_DIRECTORY

if TYPE_CHECKING:
    from ray.rllib.core.learner.learner import Learner
    from ray.rllib.core.learner.learner_group import LearnerGroup

    from rllib_restore_fix.storage.array_copies import ArrayCopies

_MODEL_COMPONENTS = {"rl_module", "optimizer"}


def write_rllib_files(algorithm: Algorithm, directory: Path, copies: ArrayCopies | None, **options: Any) -> None:
    """Write the files of a stock checkpoint into `directory`. See `Stack.write_rllib_files`.

    The state is collected here instead of by RLlib, so that no tensor is on a GPU and no remote error is ignored.
    """
    provided_state = options.pop("state", None)
    options = compat.get_save_options(compat.get_config(algorithm), options)
    if compat.has_parameter(Algorithm.save_to_path, "filesystem"):
        options = options | {"filesystem": LOCAL}
    state = provided_state or algorithm.get_state(not_components="learner_group") | {"learner_group": {}}
    Algorithm.save_to_path(algorithm, directory, state=map_leaves(_move_to_cpu, state), **options)
    constructor = {
        "class": make_portable_class("restorable", unwrap_class(type(algorithm))),
        "ctor_args_and_kwargs": algorithm.get_ctor_args_and_kwargs(),
    }
    (directory / CONSTRUCTOR_FILE).write_bytes(pickling.dumps(constructor))
    if provided_state:
        return
    if cast("LearnerGroup", algorithm.learner_group).is_local:
        _write_learner_files(get_local_worker(algorithm, LEARNER), directory / LEARNER_DIRECTORY, options, copies)
        return
    files = call_on_workers(algorithm, LEARNER, functools.partial(_serialize_learner, options), only=[PRIMARY_LEARNER])
    write_directory(directory / LEARNER_DIRECTORY, files[PRIMARY_LEARNER])


def _write_learner_files(
    learner: Learner, directory: Path, options: dict[str, Any], copies: ArrayCopies | None = None
) -> None:
    components = [learner, get_root_module(learner), *get_modules(learner).values()]
    with allow_tensor_views(components):
        state = map_leaves(unwrap_view, map_leaves(_move_to_cpu, learner.get_state()))
    if copies and has_stock_state_methods(components) and not options.get("use_msgpack"):
        # Other components, such as connectors, may read their state while they write it.
        state |= {key: map_leaves(copies.defer_array, state[key]) for key in state.keys() & _MODEL_COMPONENTS}
    learner.save_to_path(directory, state=state, **options)


def _serialize_learner(options: dict[str, Any], learner: Learner, worker_id: WorkerId) -> dict[str, bytes]:
    """Return the contents of the learner's files by relative path. Its node may not share the driver's filesystem."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        _write_learner_files(learner, Path(temporary_directory), options)
        return read_directory(Path(temporary_directory))


def _move_to_cpu(value: object) -> object:
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value

"""Decides whether any code of the user can reach an algorithm's stored episodes, and so could edit them."""

import functools
import inspect

from ray.rllib.algorithms.algorithm import Algorithm

from rllib_restore_fix import compat
from rllib_restore_fix.checkpointing.user_state import get_process_state
from rllib_restore_fix.serialization.nested import iter_leaves
from rllib_restore_fix.state.core.run_context import RunMetadata
from rllib_restore_fix.state.core.stack import get_stack
from rllib_restore_fix.state.core.workers import ALGORITHM
from rllib_restore_fix.state.user.origins import is_custom
from rllib_restore_fix.state.user.process import ProcessState
from rllib_restore_fix.state.user.worker_objects import has_custom_code


def is_reachable_by_user(algorithm: Algorithm, metadata: RunMetadata) -> bool:
    """Return False only if Tune or `rllib-restore run` owns `algorithm`, and its process runs no code of the user."""
    # Only Tune passes a storage context to a trainable.
    if not (metadata.is_owned_by_command or algorithm._storage):
        return True
    config = compat.get_config(algorithm)
    # An environment counts only in the processes that have an instance of it.
    settings = {key: value for key, value in vars(config).items() if key != "env"}
    if any(_is_custom_value(value) for _, value in iter_leaves(settings)):
        return True
    return runs_custom_code(get_process_state(get_stack(config), algorithm, ALGORITHM))


def runs_custom_code(process: ProcessState) -> bool:
    """Return whether a worker, callback, connector, module or environment in `process` has code of the user."""
    return has_custom_code(process.list_objects()[0].roots)


def _is_custom_value(value: object) -> bool:
    if isinstance(value, functools.partial) or inspect.ismethod(value):
        return True
    return is_custom(value if isinstance(value, type) or inspect.isfunction(value) else type(value))

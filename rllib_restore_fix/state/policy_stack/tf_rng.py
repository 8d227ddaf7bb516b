"""Reports and reseeds TensorFlow's random ops, whose state is inside their kernels and cannot be read or set."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rllib_restore_fix.compat import get_config
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.policy_stack.values import tf

if TYPE_CHECKING:
    from rllib_restore_fix.state.core.workers import Worker


def _capture_marker(worker: Worker, context: SaveContext) -> bool | None:
    return True if get_config(worker).framework_str in ("tf", "tf2") else None


def _record_rng_loss(worker: Worker, saved: bool, context: RestoreContext) -> None:
    context.record_loss(
        "tensorflow_rng", "TensorFlow cannot save the state of its random ops, so they produce a different sequence"
    )


def _reseed_tensorflow(worker: Worker, context: RestoreContext) -> None:
    # A new process would otherwise repeat the random numbers of the run's first iteration.
    if context.has_own_process and get_config(worker).framework_str == "tf2" and context.is_seeded:
        tf.random.set_seed(context.seed)


TENSORFLOW_RNG: Part[Worker, bool] = Part(
    "tensorflow_rng",
    _capture_marker,
    apply=lambda worker, saved, context: _reseed_tensorflow(worker, context),
    check=_record_rng_loss,
    fallback=_reseed_tensorflow,
)

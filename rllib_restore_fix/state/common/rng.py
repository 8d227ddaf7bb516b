"""The state of a process's global random number generators: Python's, NumPy's and torch's."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
import ray
import torch

from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.core.workers import Worker


class RngState(TypedDict):
    """The stored state of the part "rng"."""

    python: tuple[Any, ...]
    numpy: Any
    """The dict from `np.random.get_state(legacy=False)`."""
    torch: torch.Tensor
    cuda: list[torch.Tensor]
    """One state for each device. Empty if CUDA is not initialized."""


def capture_rng_state() -> RngState:
    """Return the state of this process's global generators."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def apply_rng_state(rng_state: RngState) -> None:
    """Set this process's global generators. States of CUDA devices that this process lacks are ignored."""
    random.setstate(rng_state["python"])
    np.random.set_state(rng_state["numpy"])
    torch.set_rng_state(rng_state["torch"])
    torch.cuda.set_rng_state_all(rng_state["cuda"][: torch.cuda.device_count()])


@contextlib.contextmanager
def preserve_rng_state() -> Iterator[RngState]:
    """Yield the state of the global generators, and set them back to it when the block exits."""
    rng_state = capture_rng_state()
    try:
        yield rng_state
    finally:
        apply_rng_state(rng_state)


def auto_init_ray() -> None:
    """Trigger Ray's automatic `ray.init`, if it is still pending, without changing the global generators.

    `ray.init` draws port numbers from `random`, so call this before code that would trigger it during training.
    Only older versions need this, because later ones trigger it while they build an algorithm.
    """
    if not ray.is_initialized():
        with preserve_rng_state():
            ray.get_runtime_context()


def _capture_part(worker: Worker, context: SaveContext) -> RngState | None:
    return capture_rng_state() if context.has_own_process else None


def _apply_part(worker: Worker, rng_state: RngState, context: RestoreContext) -> None:
    if not context.is_same_worker or "seed" in context.changed_settings:
        _reseed_generators(worker, context)
    elif context.has_own_process:
        apply_rng_state(rng_state)


def _reseed_generators(worker: Worker, context: RestoreContext) -> None:
    # A new seeded process would otherwise repeat the random numbers of the run's first iteration.
    if context.has_own_process and context.is_seeded:
        random.seed(context.seed)
        np.random.seed(context.seed)
        torch.manual_seed(context.seed)


# Local learners and runners share the algorithm's process, so the algorithm's part covers them.
RNG: Part[Worker, RngState] = Part("rng", _capture_part, _apply_part, fallback=_reseed_generators)

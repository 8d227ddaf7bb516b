"""The interface between the save and restore engine and one of RLlib's API stacks."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, cast

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_restore_fix import compat
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.state.core.part import Part
from rllib_restore_fix.state.core.workers import Worker, WorkerId
from rllib_restore_fix.state.user.process import WorkerObjects
from rllib_restore_fix.storage.array_copies import ArrayCopies

_DISPLAY_NAMES = {
    compat.LEARNER_STACK: "Learner stack",
    compat.POLICY_STACK: "Policy stack",
    compat.TF_DREAMER: "TensorFlow DreamerV3 stack",
}


class Stack:
    """The parts of one API stack, and the hooks that the engine calls. Instances have no state."""

    parts: ClassVar[dict[str, tuple[Part[Any, Any], ...]]]
    """The parts of each role, in the order in which they are applied."""
    primary_worker: ClassVar[WorkerId]
    """The worker whose weights are trained."""

    @contextlib.contextmanager
    def wrap_setup(self, algorithm: Algorithm) -> Iterator[None]:
        """Return a context manager that surrounds RLlib's `Algorithm.setup`."""
        yield

    def prepare_step(self, algorithm: Algorithm) -> None:
        """Run before each `Algorithm.step`."""

    def wait_until_idle(self, algorithm: Algorithm) -> None:
        """Block until no background thread is modifying the algorithm's state."""

    def discard_requests_in_flight(self, algorithm: Algorithm) -> None:
        """Drop pending asynchronous requests to actors, whose results must not arrive after a restore."""

    def finish_restore(self, algorithm: Algorithm) -> None:
        """Reconcile the workers with each other, once each has received its state."""

    def close_data_readers(self, algorithm: Algorithm) -> None:
        """Close the offline data iterators before the process exits."""

    def get_lifetime_steps(self, algorithm: Algorithm, unit: str = "env_steps") -> int:
        """Return the number of steps sampled so far. `unit` is "env_steps" or "agent_steps"."""
        return int(algorithm._counters.get(f"num_{unit}_sampled", 0))

    def get_devices(self, worker: Worker, worker_id: WorkerId, /) -> dict[str, str]:
        """Return the device that `worker` actually uses, for each role that it performs."""
        raise NotImplementedError

    def list_networks(self, worker: Worker, /) -> list[object]:
        """Return the RLModules or models of `worker`, if they can be torch modules."""
        return []

    def list_user_objects(self, worker: Worker, role: str, /) -> WorkerObjects:
        """Return the objects of `worker` that hold user state, and those that user state may refer to."""
        raise NotImplementedError

    def write_rllib_files(
        self, algorithm: Algorithm, directory: Path, copies: ArrayCopies | None, **options: Any
    ) -> None:
        """Write the files of a stock checkpoint into `directory`. `options` are those of `save_to_path`.

        Large arrays may be passed through `copies.defer_array`, so that a background thread writes them.
        """
        raise NotImplementedError

    def load_custom_components(self, algorithm: Algorithm, directory: Path) -> None:
        """Restore the components that a subclass added to `get_checkpointable_components`."""


def get_stack(config: AlgorithmConfig | None) -> Stack:
    """Return the `Stack` that `config` selects. The type admits None only because `Algorithm.config` does."""
    # Imported on demand, because each stack uses classes that only some Ray versions have.
    stack_name = compat.get_stack_name(cast(AlgorithmConfig, config))
    if stack_name == compat.LEARNER_STACK:
        from rllib_restore_fix.state.learner_stack import stack as learner_stack

        return learner_stack.STACK
    if stack_name == compat.POLICY_STACK:
        from rllib_restore_fix.state.policy_stack import stack as policy_stack

        return policy_stack.STACK
    from rllib_restore_fix.state.tf_dreamer import stack as tf_dreamer

    return tf_dreamer.STACK


def require_same_stack(path: str, saved_stack: str, config: AlgorithmConfig) -> None:
    """Raise `ConfigError` unless `config` selects `saved_stack`, which wrote the checkpoint at `path`."""
    current_stack = compat.get_stack_name(config)
    if saved_stack != current_stack:
        raise ConfigError(
            f"{path} was written by RLlib's {_DISPLAY_NAMES.get(saved_stack, saved_stack)}, but this config selects "
            f"its {_DISPLAY_NAMES[current_stack]}, whose networks differ. Keep the api_stack settings that it was "
            "trained with, or transfer its weights with import_policy or `rllib-restore upgrade`."
        )

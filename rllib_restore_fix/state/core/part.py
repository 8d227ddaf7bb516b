"""The interface between the save and restore engine and each kind of state."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from rllib_restore_fix.storage.segments import SegmentKey

if TYPE_CHECKING:
    from rllib_restore_fix.state.user.restore import WorkerRestore

REPLAY_BUFFER = "replay_buffer"
PART_NAMES = (
    "coefficients", "connectors", "counters", "dataset_position", "env", "exploration", "metrics", "modules",
    "optimizers", "policy_state", "queues", "recording", REPLAY_BUFFER, "rng", "swapped_out_policies",
    "target_networks", "tensorflow_rng", "user_state", "weights",
)  # fmt: skip

WorkerT = TypeVar("WorkerT")
StateT = TypeVar("StateT")


@dataclass
class Context:
    """What a part needs during both a save and a restore."""

    has_own_process: bool = False
    """Whether the worker is the main object of its process, as the algorithm and remote workers are."""
    lost: dict[str, str] = field(default_factory=dict)
    """Maps each name of state that is not saved or not restored to the reason."""

    def record_loss(self, name: str, reason: str) -> None:
        """Record that the state `name` is not saved or not restored. The first reason is kept."""
        self.lost.setdefault(name, reason)


@dataclass
class SaveContext(Context):
    """The argument of `Part.capture`."""

    built_env_config_fingerprint: object = None
    """The fingerprint of the `env_config` that the algorithm was built with."""
    stored_segments: dict[Hashable, SegmentKey] | None = None
    """The keys of the episode segments that the checkpoint already contains."""
    detect_edits: bool = True
    """Whether user code can reach the episodes, so that stored ones must be compared with those in memory."""


@dataclass
class RestoreContext(Context):
    """The argument of `Part.check`, `Part.apply` and `Part.fallback`."""

    is_same_worker: bool = True
    """Whether this worker saved the state. If not, the topology changed and another worker's state is used."""
    changed_settings: frozenset[str] = frozenset()
    """The config keys that the user gave a new value, which takes precedence over the saved state."""
    env_steps: int = 0
    seed: int = 0
    """A seed that is distinct for each worker, for those whose generators must be reseeded."""
    is_seeded: bool = False
    built_env_config: dict[str, Any] | None = None
    """The `env_config` that the algorithm was built with."""
    dropped_modules: frozenset[str] = frozenset()
    """The module ids that the saved run was built with, and the current config lacks."""
    new_modules: frozenset[str] = frozenset()
    """The module ids that only the current config has."""
    is_rollback: bool = False
    """Whether the algorithm has been trained or restored since it was built."""
    user_state: "WorkerRestore | None" = None
    """The attributes that are applied once all parts of the process have been. None if the checkpoint has none."""


@dataclass(frozen=True)
class Part(Generic[WorkerT, StateT]):
    """One kind of state of one worker: the algorithm, a learner, a runner or an aggregator.

    A save calls `capture`. A restore calls `check` on every worker, and only then `apply` or `fallback`.
    """

    name: str
    """The key in the checkpoint, in `skip=` and in the report."""
    capture: Callable[[WorkerT, SaveContext], StateT | None]
    """Returns plain data, or None if the worker has no such state. Does not modify the worker."""
    apply: Callable[[WorkerT, StateT, RestoreContext], None]
    check: Callable[[WorkerT, StateT, RestoreContext], None] | None = None
    """Raises errors and records losses. Does not modify the worker."""
    fallback: Callable[[WorkerT, RestoreContext], None] | None = None
    """Runs instead of `apply` when the part is skipped or the checkpoint lacks it."""
    replicated: bool = False
    """Whether only the arrays that differ from the primary worker's are stored. A new topology gets the primary's."""
    fallback_description: str = ""
    """What `fallback` does, for the report."""
    list_attributes: Callable[[StateT], Iterable[str]] | None = None
    """Returns the names of RLlib's attributes in a state. Another Ray's state is dropped if it lacks a current one."""

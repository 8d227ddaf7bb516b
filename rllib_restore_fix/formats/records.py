"""The contents of a checkpoint, in one representation for every layout and every Ray version."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rllib_restore_fix.errors import ConfigError, format_suggestion
from rllib_restore_fix.formats.parsers.limits import UnsupportedCheckpointError

DEFAULT_POLICY = "default_policy"
# The naming schemes of weights: the values of `PolicyRecord.dialect`. Safetensors exports store them.
TORCH_POLICY, TF_POLICY, MODULE = "torch Policy", "TensorFlow Policy", "RLModule"

UNNAMED = "variable "
"""Followed by an index, the name of a weight whose real name is not stored."""

Slots = dict[str, Any]
"""An optimizer's state for one parameter, under torch's names, such as `step`, `exp_avg` and `exp_avg_sq`."""
Space = dict[str, Any]
"""A `kind`, which is the name of a Gymnasium space, and that space's arguments."""


@dataclass
class Statistics:
    """The running statistics of one observation array."""

    count: int
    mean: np.ndarray
    squares: np.ndarray
    """The sum of squared differences from the mean."""


@dataclass
class FilterRecord:
    """The state of a mean-std observation filter."""

    statistics: list[Statistics]
    """One for each leaf of the observation."""
    demean: bool = True
    destd: bool = True
    clip: float | None = None


@dataclass
class OptimizerRecord:
    """The state of one optimizer."""

    slots: dict[Any, Slots]
    """By the weight's name, or for torch, which stores no names, by the parameter's index."""
    parameters: int | None = None
    """The number of parameters, if `slots` is keyed by index."""
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Connector:
    """A connector's class and its plain-data constructor arguments."""

    name: str
    """As `module.Class`."""
    options: dict[str, Any]


@dataclass
class PolicyRecord:
    """The weights and training state of one Policy or RLModule."""

    dialect: str
    """The naming scheme of `weights`: `TORCH_POLICY`, `TF_POLICY` or `MODULE`."""
    weights: dict[str, np.ndarray]
    optimizers: dict[str, OptimizerRecord] = field(default_factory=dict)
    filters: dict[Any, FilterRecord] = field(default_factory=dict)
    """By agent on the Learner stack with several agents, and otherwise under None."""
    observation_space: Space | None = None
    """The environment's, if it is known. With several agents on the Learner stack, the module's."""
    action_space: Space | None = None
    config: dict[str, Any] = field(default_factory=dict)
    counters: dict[str, float] = field(default_factory=dict)
    untrained: list[str] = field(default_factory=list)
    """Weights that are known to have no optimizer: in an export, nothing else identifies the target networks."""


@dataclass
class CheckpointRecord:
    """The contents of a checkpoint or an export as plain data, as returned by `read_checkpoint`."""

    path: str
    layout: str
    policies: dict[str, PolicyRecord]
    ray_version: str | None = None
    algorithm: str | None = None
    iteration: int | None = None
    counters: dict[str, int] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    """The plain-data settings, under the names of the Ray version that wrote them. Secrets are not redacted."""
    code: dict[str, str] = field(default_factory=dict)
    """The other settings, by dotted key, with the name of their class or function."""
    connectors: dict[str, list[Connector]] = field(default_factory=dict)
    """The Learner stack's pipelines."""
    agent_spaces: dict[str, Space | None] = field(default_factory=dict)
    """With several agents on the Learner stack: the Dict spaces of the environment's `observation` and `action`."""
    has_buffer: bool = False
    unreadable: dict[str, str] = field(default_factory=dict)
    """Why each piece that is absent or has an unknown structure was left out, as "optimizers" or "p0/optimizers"."""

    def get_unreadable_pieces(self, policy_id: str) -> dict[str, str]:
        """Return the entries of `unreadable` that concern `policy_id`, without that id in their keys."""
        entries = ((*key.rpartition("/")[::2], reason) for key, reason in self.unreadable.items())
        return {piece: reason for owner, piece, reason in entries if owner in ("", policy_id)}

    def require_inference_state(self, policy_id: str) -> None:
        """Raise `UnsupportedCheckpointError` if this record lacks a piece that the actions of `policy_id` depend on."""
        for piece, reason in self.get_unreadable_pieces(policy_id).items():
            if piece in ("weights", "connectors"):
                raise UnsupportedCheckpointError(
                    f"{self.path}: the {piece} of the policy {policy_id!r} cannot be read ({reason}), and its actions "
                    "depend on them. Open the checkpoint with the Ray version that wrote it."
                )

    def resolve_policy_id(self, requested_id: object, argument: str) -> str:
        """Return `requested_id` as a key of `policies`, or the only key if `requested_id` is None.

        Raises:
            ConfigError: No such policy exists, or the choice is ambiguous. The message names `argument`.
        """
        if requested_id is None and len(self.policies) == 1:
            return next(iter(self.policies))
        if str(requested_id) not in self.policies:
            problem = "several policies" if requested_id is None else f"no policy {requested_id!r}"
            raise ConfigError(
                f"{self.path} contains {problem}.{format_suggestion(requested_id, self.policies)} "
                f"Set {argument} to one of: {', '.join(self.policies)}."
            )
        return str(requested_id)

"""The state that users add to policies and algorithms, through the state protocol or by overriding RLlib's methods."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rllib_restore_fix.state.common.user_state import UserState, make_user_state_part
from rllib_restore_fix.state.core.attributes import index_by_class_name
from rllib_restore_fix.state.policy_stack.connectors import get_connectors
from rllib_restore_fix.state.policy_stack.exploration import get_explorations
from rllib_restore_fix.state.policy_stack.inputs import get_readers

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.evaluation.rollout_worker import RolloutWorker
    from ray.rllib.policy.policy import Policy

    from rllib_restore_fix.state.core.part import Part

# These four strings are keys in existing checkpoints. Do not reword them.
MIXIN_KEY = "full_state"
CUSTOM_STATE_KEY = "what it adds to RLlib's state"
_CUSTOM_EXPLORATION_KEY = "its exploration's state"
_MODEL_KEY = "model"

STOCK_POLICY_KEYS = {
    "weights", "global_timestep", "num_grad_updates", "policy_spec", "connector_configs", "_optimizer_variables",
    "_exploration_state", "current_kl_coeff", "checkpoint_version", MIXIN_KEY,
}  # fmt: skip
STOCK_ALGORITHM_KEYS = {
    "algorithm_class", "config", "worker", "eval_policy_mapping_fn", "local_replay_buffer", "train_exec_impl",
    "counters", "training_iteration", "checkpoint_version",
}  # fmt: skip


def _is_overridden(obj: object, method_name: str) -> bool:
    """Return whether a class outside Ray and this package defines the method `method_name` of `obj`."""
    functions = (vars(cls)[method_name] for cls in type(obj).__mro__[:-1] if method_name in vars(cls))
    return any(not function.__module__.startswith(("ray.", "rllib_restore_fix.")) for function in functions)


class _PolicyStateAdapter:
    """Exposes the entries that a subclass adds to `Policy.get_state` through the state protocol."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def checkpoint_state(self) -> dict[str, Any]:
        return {key: value for key, value in self.policy.get_state().items() if key not in STOCK_POLICY_KEYS}

    def restore_checkpoint_state(self, state: dict[str, Any]) -> None:
        self.policy.set_state(self.policy.get_state() | state)


class _AlgorithmStateAdapter:
    """Exposes the entries that a subclass adds to `Algorithm.__getstate__` through the state protocol."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm = algorithm

    def checkpoint_state(self) -> dict[str, Any]:
        return {key: value for key, value in self.algorithm.__getstate__().items() if key not in STOCK_ALGORITHM_KEYS}

    def restore_checkpoint_state(self, state: dict[str, Any]) -> None:
        self.algorithm.__setstate__(state)


class _ExplorationStateAdapter:
    """Exposes a custom `Exploration.get_state` through the state protocol."""

    def __init__(self, policy: Policy) -> None:
        session = policy.get_session()
        self.exploration = policy.exploration  # type: ignore[attr-defined]
        self.options = {"sess": session} if session else {}

    def checkpoint_state(self) -> dict[str, Any]:
        return self.exploration.get_state(**self.options)

    def restore_checkpoint_state(self, state: dict[str, Any]) -> None:
        self.exploration.set_state(state, **self.options)


def _get_policy_components(policy: Policy) -> dict[str, object]:
    return {_MODEL_KEY: getattr(policy, "model", None), **get_explorations(policy), **get_connectors(policy)}


def _get_policy_adapters_and_components(policy: Policy) -> dict[str, object]:
    adapters: dict[str, object] = {}
    if _is_overridden(policy, "get_state"):
        adapters[CUSTOM_STATE_KEY] = _PolicyStateAdapter(policy)
    if _is_overridden(getattr(policy, "exploration", None), "get_state"):
        adapters[_CUSTOM_EXPLORATION_KEY] = _ExplorationStateAdapter(policy)
    # The adapters are first, because `Policy.set_state` replaces the connectors.
    return adapters | _get_policy_components(policy)


def _get_algorithm_adapters(algorithm: Algorithm) -> dict[str, object]:
    return {CUSTOM_STATE_KEY: _AlgorithmStateAdapter(algorithm)} if _is_overridden(algorithm, "__getstate__") else {}


PROTOCOL_STATE: Part[Policy, UserState] = make_user_state_part(_get_policy_components, "policy_state")
"""For the policy mixins, whose `get_state` already includes the entries that a subclass adds."""
POLICY_STATE: Part[Policy, UserState] = make_user_state_part(_get_policy_adapters_and_components, "policy_state")
WORKER_STATE: Part[RolloutWorker, UserState] = make_user_state_part(
    lambda worker: index_by_class_name([*get_readers(worker), worker.output_writer])
)
ALGORITHM_STATE: Part[Algorithm, UserState] = make_user_state_part(_get_algorithm_adapters)

"""Mixins that complete a Policy's `get_state` and `set_state`, and with them its checkpoints and copies.

Checkpoints pickle these classes by module path and name, so neither may change.
"""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, overload

import numpy as np
from ray.rllib.algorithms.registry import get_policy_class, get_policy_class_name
from ray.rllib.policy.policy import Policy
from ray.rllib.policy.torch_policy import TorchPolicy
from ray.rllib.policy.torch_policy_v2 import TorchPolicyV2

from rllib_restore_fix import compat
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.serialization.bundle import Bundle, read_bundle
from rllib_restore_fix.state.codec.portable_class import WRAPPED_CLASS, make_portable_class, unwrap_class
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.policy_stack.coefficients import COEFFICIENTS
from rllib_restore_fix.state.policy_stack.connectors import get_filter_connector
from rllib_restore_fix.state.policy_stack.counters import POLICY_COUNTERS
from rllib_restore_fix.state.policy_stack.exploration import EXPLORATION
from rllib_restore_fix.state.policy_stack.optimizers import OPTIMIZERS
from rllib_restore_fix.state.policy_stack.user import MIXIN_KEY, PROTOCOL_STATE
from rllib_restore_fix.state.policy_stack.values import TF_POLICIES
from rllib_restore_fix.state.policy_stack.weights import TARGET_NETWORKS, copy_online_to_target_networks

PolicyT = TypeVar("PolicyT", bound=Policy)

# The mixins are only ever combined with a Policy class, whose methods they call through `super()`.
if TYPE_CHECKING:
    _MixinBase = Policy
else:
    _MixinBase = object


class _FullStatePolicy(_MixinBase):
    _extra_parts: ClassVar[tuple[Part[Policy, Any], ...]] = ()
    """The state that RLlib's own `get_state` omits or its `set_state` does not restore."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._built_config = dict(self.config)

    def get_state(self) -> dict[str, Any]:
        """Return RLlib's policy state, with the state that it omits added under the key "full_state"."""
        state: dict[str, Any] = super().get_state()
        # RLlib stores the name of its own class, which would load without the mixin.
        state["policy_spec"]["policy_class"] = type(self)
        for name in ("observation_space", "action_space"):
            compat.complete_serialized_space(state["policy_spec"][name], getattr(self, name))
        part_states = {part.name: part.capture(self, SaveContext()) for part in self._extra_parts}
        bundle = Bundle.encode(part_states, CODEC)
        # Copied so that training cannot modify it, and plain data so that it loads without this package.
        return state | {MIXIN_KEY: (bundle.nodes, [[array.copy() for array in column] for column in bundle.columns])}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore `state`, a result of `get_state`. For a stock state, target networks copy the online networks."""
        current_config = self.config
        super().set_state(dict(state))
        if not current_config.get("policy_states_are_swappable"):
            self.config = current_config  # RLlib replaced it by the saved config, with the saved GPU and worker counts.
        part_states = read_bundle(Bundle(*state[MIXIN_KEY]).to_bytes(), CODEC)[0] if MIXIN_KEY in state else {}
        context = RestoreContext()
        for part in self._extra_parts:
            if part_states.get(part.name) is not None:
                part.apply(self, part_states[part.name], context)
        if not part_states:
            copy_online_to_target_networks(self, context)

    def restore_connectors(self, state: dict[str, Any]) -> None:
        """Rebuild the connectors from `state`, preserving the identity of the observation filter."""
        previous = get_filter_connector(self)
        super().restore_connectors(state)
        if previous and (rebuilt := get_filter_connector(self)):
            # The worker continues to sync the filter object that it was built with.
            previous.filter.sync(rebuilt.filter)
            rebuilt.filter = previous.filter

    def export_checkpoint(
        self, export_dir: str, *args: Any, policy_state: dict[str, Any] | None = None, **options: Any
    ) -> None:
        """Write a policy checkpoint that also loads without this package. The arguments are RLlib's."""
        as_pickle = options.get("checkpoint_format", "cloudpickle") == "cloudpickle"
        state = make_portable_state(policy_state or self.get_state(), as_pickle)
        super().export_checkpoint(export_dir, *args, policy_state=state, **options)


_SHARED_PARTS: tuple[Part[Policy, Any], ...] = (
    PROTOCOL_STATE, TARGET_NETWORKS, EXPLORATION, POLICY_COUNTERS, COEFFICIENTS,
)  # fmt: skip


class FullStateTorchPolicy(_FullStatePolicy):
    """Makes a torch policy's `get_state`, `set_state` and `export_checkpoint` include its full state.

    That adds target networks, exploration state, counters, adaptive coefficients and the state of objects that
    implement the state protocol. List it before the Policy class:
    `class MyPolicy(FullStateTorchPolicy, SACTorchPolicy)`.
    """

    _extra_parts = _SHARED_PARTS


class FullStateTFPolicy(_FullStatePolicy):
    """Makes a `tf` or `tf2` policy's `get_state`, `set_state` and `export_checkpoint` include its full state.

    That adds every optimizer, and the state that `FullStateTorchPolicy` adds. List it before the Policy class:
    `class MyPolicy(FullStateTFPolicy, SACTFPolicy)`.
    """

    _extra_parts = (OPTIMIZERS, *_SHARED_PARTS)

    def get_state(self) -> dict[str, Any]:
        """Return the full state, with RLlib's eager optimizer variables converted to NumPy."""
        state = super().get_state()
        if isinstance(slots := state.get("_optimizer_variables"), list):
            # Variables unpickle only in a process in which eager mode is already enabled.
            state["_optimizer_variables"] = [np.asarray(variable.numpy()) for variable in slots]
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore `state`, a result of `get_state` or a stock state."""
        if MIXIN_KEY in state:
            # RLlib would assign these to whichever slots exist so far. The optimizers part restores them instead.
            state = {key: value for key, value in state.items() if key != "_optimizer_variables"}
        super().set_state(state)

    @classmethod
    def as_eager(cls) -> type[Policy]:
        """Return the eager-mode class with the mixin. RLlib's policy templates build it without any subclass."""
        build_eager_class = getattr(super(), "as_eager", None)
        return restorable_policy(build_eager_class()) if build_eager_class else cls


@overload
def restorable_policy(cls: type[PolicyT]) -> type[PolicyT]: ...
@overload
def restorable_policy(cls: str) -> type[Policy]: ...
def restorable_policy(cls: type[Policy] | str) -> type[Policy]:
    """Return a subclass of a Policy class with `FullStateTorchPolicy` or `FullStateTFPolicy` mixed in.

    Args:
        cls: A subclass of RLlib's `Policy`, or the name under which RLlib registers one, such as "SACTorchPolicy".

    Returns:
        A subclass with the same name, which is cached for each argument. The class itself if it already has a mixin,
        or if it is neither a torch nor a TensorFlow policy.

    Raises:
        ConfigError: `cls` is neither a Policy class nor the name of one.
    """
    return _add_mixin(cls)


@functools.cache
def _add_mixin(class_or_name: object) -> type[Policy]:
    cls = get_policy_class(class_or_name) if isinstance(class_or_name, str) else class_or_name
    if not (isinstance(cls, type) and issubclass(cls, Policy)):
        raise ConfigError(f"restorable_policy() takes a subclass of RLlib's Policy, but got {class_or_name!r}.")
    if issubclass(cls, _FullStatePolicy) or not issubclass(cls, (TorchPolicy, TorchPolicyV2, *TF_POLICIES)):
        return cls
    mixin = FullStateTFPolicy if issubclass(cls, TF_POLICIES) else FullStateTorchPolicy
    namespace = {"__module__": __name__, WRAPPED_CLASS: cls}
    # With another name, RLlib would warn at every save that the class is not registered.
    return types.new_class(cls.__name__, (mixin, cls), {}, lambda body: body.update(namespace))


def make_portable_state(state: dict[str, Any], as_pickle: bool = True) -> dict[str, Any]:
    """Return a policy's `state` with a class entry that loads without this package.

    Args:
        state: The result of `Policy.get_state`. It is not modified.
        as_pickle: Whether the result will be pickled. If so, it loads with the mixin where this package is installed.
    """
    cls = state["policy_spec"]["policy_class"]
    if WRAPPED_CLASS not in getattr(cls, "__dict__", ()):
        return state
    unwrapped_class = unwrap_class(cls)
    stored_class: Any = get_policy_class_name(unwrapped_class) or unwrapped_class
    if as_pickle:
        stored_class = make_portable_class("restorable_policy", stored_class)
    return state | {"policy_spec": state["policy_spec"] | {"policy_class": stored_class}}

"""One interface to the weights and optimizers of an RLModule, a torch Policy or a TensorFlow Policy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.formats.readers.values import strip_variable_scope
from rllib_restore_fix.formats.records import MODULE, TF_POLICY, TORCH_POLICY, Slots
from rllib_restore_fix.state.common.torch_optimizer import get_parameters
from rllib_restore_fix.state.core.part import RestoreContext
from rllib_restore_fix.state.policy_stack import tf_optimizers, values
from rllib_restore_fix.state.policy_stack.optimizers import get_optimizers
from rllib_restore_fix.state.policy_stack.per_policy import get_policy_id
from rllib_restore_fix.state.policy_stack.weights import TARGET_NETWORKS
from rllib_restore_fix.transfer.matching import NetworkDescription
from rllib_restore_fix.transfer.roles import ALPHA

if TYPE_CHECKING:
    import tensorflow as tf
    from ray.rllib.core.learner.learner import Learner
    from ray.rllib.core.rl_module.rl_module import RLModule
    from ray.rllib.policy.policy import Policy

ValueT = TypeVar("ValueT")

_ADAM_SLOTS = {"step", "exp_avg", "exp_avg_sq"}
_OPTION_BY_SLOT = {"exp_avg": "betas", "square_avg": "alpha", "momentum_buffer": "momentum"}
"""Maps a slot name to an option that identifies the torch optimizers which use that slot."""


class TorchNetwork:
    """A torch RLModule with its optimizers. Also the base class for a torch Policy.

    Args:
        weight_format: The naming scheme of the weights.
        model: The network.
        optimizers: Its optimizers by name.
        extra_parameters: Trained parameters that are not part of `model`, by name.

    Raises:
        ConfigError: `model` is not a `torch.nn.Module`.
    """

    def __init__(
        self,
        weight_format: str,
        model: object,
        optimizers: dict[str, torch.optim.Optimizer],
        extra_parameters: dict[str, torch.Tensor],
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise ConfigError(f"Cannot load weights into {type(model).__name__}: it is not a torch.nn.Module.")
        self.weight_format, self.optimizers, self.extra_parameters = weight_format, optimizers, extra_parameters
        self.model: Any = model
        self.tensors: dict[str, torch.Tensor] = model.state_dict(keep_vars=True) | extra_parameters
        # A shared tensor has several names. The first is used.
        self._names_by_id = {id(tensor): name for name, tensor in reversed(self.tensors.items())}

    def describe(self) -> NetworkDescription:
        """Return the current weights and the parameter names of each optimizer."""
        target_ids = {
            id(tensor)
            for _, target in self._get_target_pairs()
            for tensor in target.state_dict(keep_vars=True).values()
        }
        return NetworkDescription(
            self.weight_format,
            {name: tensor.detach().cpu().numpy() for name, tensor in self.tensors.items()},
            [name for name, tensor in self.tensors.items() if id(tensor) in target_ids],
            {
                name: [self._names_by_id.get(id(parameter)) for parameter in get_parameters(optimizer)]
                for name, optimizer in self.optimizers.items()
            },
            tuple(self.extra_parameters),
        )

    def get_settings(self) -> Mapping[str, Any]:
        """Return the settings that the network was built from."""
        return {"_model_config": self.model.model_config}

    def to_portable_keys(self, values_by_name: dict[str, ValueT]) -> dict[Any, ValueT]:
        """Return `values_by_name` with keys that are valid in every worker. For torch, these are the names."""
        return values_by_name

    def set_weights(self, weights: dict[str, np.ndarray]) -> None:
        """Assign `weights`. Unknown names are ignored, because a runner's copy may lack the layers for training."""
        with torch.no_grad():
            for name in weights.keys() & self.tensors.keys():
                self.tensors[name].copy_(torch.from_numpy(np.array(weights[name])))

    def reset_targets(self) -> None:
        """Copy the online networks into their target networks."""
        for online, target in self._get_target_pairs():
            target.load_state_dict(online.state_dict())

    def find_optimizers_without_state(self, slots: dict[str, Slots]) -> list[str]:
        """Return the names of the optimizers for which `slots` has no compatible state."""
        return [name for name, optimizer in self.optimizers.items() if not self._build_state(optimizer, slots)]

    def set_slots(self, slots: dict[str, Slots]) -> None:
        """Replace each optimizer's state per parameter. Its options keep the values and types from the config."""
        for optimizer in self.optimizers.values():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self._build_state(optimizer, slots)})

    def _get_target_pairs(self) -> list[tuple[torch.nn.Module, torch.nn.Module]]:
        try:
            return list(self.model.get_target_network_pairs())
        except AttributeError:
            return []  # The model has no such method, or only the learner's copy builds the target networks.

    def _build_state(
        self, optimizer: torch.optim.Optimizer, slots: dict[str, Slots]
    ) -> dict[int, dict[str, torch.Tensor]]:
        state = {}
        for index, parameter in enumerate(get_parameters(optimizer)):
            saved = slots.get(self._names_by_id.get(id(parameter), ""))
            if saved and any(slot in saved and key in optimizer.defaults for slot, key in _OPTION_BY_SLOT.items()):
                state[index] = {name: torch.tensor(value, dtype=torch.float32) for name, value in saved.items()}
        return state


class TorchPolicyNetwork(TorchNetwork):
    """A torch Policy's model with its optimizers."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(TORCH_POLICY, getattr(policy, "model", policy), get_optimizers(policy), {})
        self.policy = policy

    def get_settings(self) -> Mapping[str, Any]:
        """Return the policy's config."""
        return self.policy.config

    def reset_targets(self) -> None:
        """Copy the online networks into their target networks."""
        _reset_policy_targets(self.policy)


class TFPolicyNetwork:
    """A TensorFlow Policy's variables and optimizers, in graph or eager mode, with the methods of `TorchNetwork`."""

    def __init__(self, policy: values.TensorFlowPolicy) -> None:
        self.policy, self.session = policy, policy.get_session()
        self.variables = list(policy.variables())  # type: ignore[union-attr]
        self.optimizers = get_optimizers(policy)
        self.names: list[str] = []
        name_counts = Counter[str]()
        for variable in self.variables:
            (name,) = strip_variable_scope({variable.name: 0}, get_policy_id(policy))
            # In eager mode, several networks can have the same layer names. Number them, as graph mode does.
            self.names.append(name.replace("/", f"_{name_counts[name]}/", 1) if name_counts[name] else name)
            name_counts[name] += 1

    def describe(self) -> NetworkDescription:
        """Return the current weights."""
        weights = dict(zip(self.names, values.read_variables(self.session, self.variables), strict=True))
        return NetworkDescription(TF_POLICY, weights, [], {})

    def get_settings(self) -> Mapping[str, Any]:
        """Return the policy's config."""
        return self.policy.config

    def to_portable_keys(self, values_by_name: dict[str, ValueT]) -> dict[Any, ValueT]:
        """Return `values_by_name` keyed by variable index, because variable names differ between workers."""
        return {self.names.index(name): value for name, value in values_by_name.items()}

    def set_weights(self, weights: dict[int, np.ndarray]) -> None:
        """Assign `weights`, which are keyed by variable index."""
        values.write_variables(self.session, [(self.variables[index], array) for index, array in weights.items()])

    def reset_targets(self) -> None:
        """Copy the online networks into their target networks."""
        _reset_policy_targets(self.policy)

    def find_optimizers_without_state(self, slots: dict[int, Slots]) -> list[str]:
        """Return the names of the optimizers for which `slots` has no compatible state."""
        return [] if self._find_single_adam() and _select_adam_slots(slots) else list(self.optimizers)

    def set_slots(self, slots: dict[int, Slots]) -> None:
        """Replace the state of the policy's Adam optimizer. In graph mode, if it has several, reset them all."""
        adam, slots = self._find_single_adam(), _select_adam_slots(slots)
        step = max((float(saved["step"]) for saved in slots.values()), default=0.0) if adam else 0.0
        with values.enter_policy_graph(self.policy):
            for optimizer in self.optimizers.values():
                if hasattr(optimizer, "_get_beta_accumulators") and self.session:
                    self._set_graph_slots(optimizer, slots if adam else {}, step)
        if adam and not self.session:
            self._set_eager_slots(adam, slots, step)

    def _find_single_adam(self) -> tf.keras.optimizers.Optimizer | None:
        """Return the optimizer if there is exactly one and it is Adam. SAC has several, and RLlib saves none."""
        if len(self.optimizers) != 1:
            return None
        (optimizer,) = self.optimizers.values()
        return optimizer if type(optimizer).__name__ in ("Adam", "AdamOptimizer") else None

    def _set_graph_slots(
        self, optimizer: tf.compat.v1.train.AdamOptimizer, slots: dict[int, Slots], step: float
    ) -> None:
        beta_powers = (optimizer._beta1 ** (step + 1), optimizer._beta2 ** (step + 1))
        assignments = list(zip(optimizer._get_beta_accumulators(), beta_powers, strict=True))
        for index, variable in enumerate(self.variables):
            for tf_name, torch_name in (("m", "exp_avg"), ("v", "exp_avg_sq")):
                assignments.append((optimizer.get_slot(variable, tf_name), slots.get(index, {}).get(torch_name, 0.0)))
        values.write_variables(self.session, [(target, value) for target, value in assignments if target is not None])

    def _set_eager_slots(self, optimizer: tf.keras.optimizers.Optimizer, slots: dict[int, Slots], step: float) -> None:
        trainable = [index for index, variable in enumerate(self.variables) if variable.trainable]
        order = tf_optimizers.get_slotted_parameter_indices(optimizer, [self.variables[index] for index in trainable])
        order = order or [position for position, index in enumerate(trainable) if index in slots]
        moments = [
            [slots.get(trainable[position], {}).get(key, 0.0) for key in ("exp_avg", "exp_avg_sq")]
            for position in order
        ]
        # Newer Keras optimizers list both moments of each weight together. Older ones list all first moments first.
        groups = moments if hasattr(optimizer, "_var_key") else zip(*moments, strict=True)
        slot_values: dict[str, Any] = values.index_by_position([step, *(slot for group in groups for slot in group)])
        tf_optimizers.apply_eager_state(self.policy, optimizer, {"parameters": order, "slots": slot_values})


Network = TorchNetwork | TFPolicyNetwork


def wrap_policy(policy: Policy) -> Network:
    """Return the `Network` for a torch or TensorFlow `policy`."""
    return TFPolicyNetwork(policy) if isinstance(policy, values.TF_POLICIES) else TorchPolicyNetwork(policy)


def wrap_module(module: RLModule, learner: Learner | None = None, module_id: str = "") -> TorchNetwork:
    """Return the `Network` for `module`. With `learner`, it includes the optimizers of `module_id` and SAC's alpha."""
    if learner is None or module_id not in learner._module_optimizers:
        return TorchNetwork(MODULE, module, {}, {})
    optimizers: dict[str, Any] = dict(learner.get_optimizers_for_module(module_id))
    log_alphas = getattr(learner, "curr_log_alpha", None)
    extra_parameters = {ALPHA: log_alphas[module_id]} if log_alphas is not None and optimizers else {}
    return TorchNetwork(MODULE, module, optimizers, extra_parameters)


def _reset_policy_targets(policy: Policy) -> None:
    TARGET_NETWORKS.fallback(policy, RestoreContext())  # type: ignore[misc]


def _select_adam_slots(slots: dict[int, Slots]) -> dict[int, Slots]:
    return {index: saved for index, saved in slots.items() if saved.keys() == _ADAM_SLOTS}

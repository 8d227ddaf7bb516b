"""Matches each tensor of a recorded policy with one of the current network, or reports those without a match."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.formats.records import TF_POLICY, UNNAMED, OptimizerRecord, PolicyRecord, Slots
from rllib_restore_fix.transfer import roles
from rllib_restore_fix.transfer.roles import Role

Weights = Mapping[str, np.ndarray]

_TARGET_NETWORK_PREFIX = re.compile(r"_?target_|_old_")
_MAX_LISTED_NAMES = 40
# Torch stores no parameter names with an optimizer. This maps the name of each SAC optimizer to candidate patterns for
# the first component of its parameters' names.
_SAC_OPTIMIZER_PREFIXES = {
    "0": ("action_model",), "1": ("q_net",), "2": ("twin_q_net", roles.ALPHA), "3": (roles.ALPHA,),
    "policy": ("pi_encoder|pi",), "qf": ("qf_encoder|qf",), "qf_twin": ("qf_twin_encoder|qf_twin",),
}  # fmt: skip


class NetworkDescription(NamedTuple):
    """The weights and optimizers of the current network."""

    weight_format: str
    weights: dict[str, np.ndarray]
    target_names: list[str]
    """The names of the weights that belong to target networks."""
    optimizer_parameters: dict[str, list[str | None]]
    """The names of each optimizer's parameters, in order."""
    optional_names: tuple[str, ...] = ()
    """The names of the weights that stock checkpoints lack."""


@dataclass
class MatchedWeights:
    """A recorded policy's tensors, with the names and shapes of the current network."""

    weights: dict[str, np.ndarray]
    target_weights: dict[str, np.ndarray]
    slots: dict[str, Slots]
    unused: list[str] = field(default_factory=list)
    """The names of the saved tensors that have no effect on the current network."""
    missing: list[str] = field(default_factory=list)
    """The names of the current network's optional weights that were not saved."""


class _Link(NamedTuple):
    """The saved tensor that one current weight is taken from."""

    saved_name: str
    convert: Callable[[np.ndarray], np.ndarray]


def match_weights(source: PolicyRecord, network: NetworkDescription, label: str) -> MatchedWeights:
    """Match the weights and optimizer state of `source` with `network`: by name if possible, and otherwise by role.

    Raises:
        ConfigError: A tensor of either side has no match. `label` names `source` in the message.
    """
    missing = [name for name in network.optional_names if name not in source.weights]
    current = {
        name: array
        for name, array in network.weights.items()
        if name not in (*network.target_names, *missing) and not roles.is_setting(name)
    }
    saved = {
        name: array
        for name, array in source.weights.items()
        if name in current
        or not (roles.is_setting(name) or _TARGET_NETWORK_PREFIX.match(name) or name in source.untrained)
    }
    links_by_name = _link_by_name(source.dialect, saved, network.weight_format, current)
    links = links_by_name or _link_by_role(source.dialect, saved, network.weight_format, current, label)
    weights = {name: link.convert(saved[link.saved_name]) for name, link in links.items()}
    used_names = {link.saved_name for link in links.values()}
    if not links_by_name:
        used_names |= _convert_lstm_biases(weights, links, saved)
    target_weights = {
        name: source.weights[name]
        for name in network.target_names
        if np.shape(source.weights.get(name, ())) == network.weights[name].shape
    }
    saved_slots = _index_slots_by_name(source, saved, network.optimizer_parameters if links_by_name else {})
    slots = {
        name: {
            key: value if key == "step" else link.convert(value) for key, value in saved_slots[link.saved_name].items()
        }
        for name, link in links.items()
        if link.saved_name in saved_slots
    }
    used_names |= target_weights.keys()
    unused = [name for name in source.weights if name not in used_names and not roles.is_setting(name)]
    return MatchedWeights(weights, target_weights, slots, unused, missing)


def _link_by_name(saved_format: str, saved: Weights, current_format: str, current: Weights) -> dict[str, _Link]:
    """Return a link for each current weight if both sides have the same names and shapes, and otherwise none."""
    is_numbered = saved_format == current_format == TF_POLICY and all(name.startswith(UNNAMED) for name in saved)
    saved_names = list(saved if is_numbered else current)
    if [np.shape(saved.get(name, ())) for name in saved_names] != [array.shape for array in current.values()]:
        return {}
    if set(saved_names) != saved.keys():
        return {}
    return {name: _Link(saved_name, np.asarray) for name, saved_name in zip(current, saved_names, strict=True)}


def _link_by_role(
    saved_format: str, saved: Weights, current_format: str, current: Weights, label: str
) -> dict[str, _Link]:
    saved_roles, current_roles = roles.assign_roles(saved_format, saved), roles.assign_roles(current_format, current)
    saved_names_by_role = {role: name for name, role in saved_roles.items()}
    saved_channels = _count_input_channels(saved_format, saved, saved_roles)
    current_channels = _count_input_channels(current_format, current, current_roles)

    def make_link(name: str, saved_name: str) -> _Link:
        def convert_array(array: np.ndarray) -> np.ndarray:
            common = roles.to_common_layout(saved_format, array, saved_channels.get(saved_name))
            return roles.from_common_layout(current_format, common, current_channels.get(name), current[name].shape)

        return _Link(saved_name, convert_array)

    links = {}
    for name, role in current_roles.items():
        saved_name = saved_names_by_role.get(_get_keras_role(role) if saved_format == TF_POLICY else role)
        if saved_name and roles.to_common_layout(saved_format, saved[saved_name], None).shape == (
            roles.to_common_layout(current_format, current[name], None).shape
        ):
            links[name] = make_link(name, saved_name)
    linked_roles = {saved_roles[link.saved_name] for link in links.values()}
    unmatched_saved = [
        name
        for name, role in saved_roles.items()
        if saved_names_by_role[role] != name
        or (_get_keras_role(role) if current_format == TF_POLICY else role) not in linked_roles
    ]
    unmatched_current = [name for name in current_roles if name not in links]
    if unmatched_saved or unmatched_current or not links:
        raise ConfigError(
            f"{label} is incompatible with this network. "
            f"Only in the checkpoint: {_format_shapes(unmatched_saved, saved)}. "
            f"Only in this network: {_format_shapes(unmatched_current, current)}. "
            "Use the model settings and the spaces that it was trained with."
        )
    return links


def _get_keras_role(role: Role) -> Role:
    """Return `role`, with the second bias of a torch LSTM mapped to the only bias of a Keras LSTM."""
    return role._replace(parameter="bias") if role.parameter == roles.SECOND_BIAS else role


def _convert_lstm_biases(weights: dict[str, np.ndarray], links: dict[str, _Link], saved: Weights) -> set[str]:
    """Modify `weights` so that each LSTM's biases have the saved sum. Returns the names of the saved biases added."""
    added_names = set()
    for name, link in links.items():
        second_bias_name = link.saved_name.replace("bias_ih_l0", roles.SECOND_BIAS)
        if name.endswith(roles.SECOND_BIAS) and not link.saved_name.endswith(roles.SECOND_BIAS):
            weights[name] = np.zeros_like(weights[name])
        elif name.endswith("/bias") and second_bias_name != link.saved_name and second_bias_name in saved:
            weights[name] = weights[name] + saved[second_bias_name]
            added_names.add(second_bias_name)
    return added_names


def _count_input_channels(weight_format: str, weights: Weights, roles_by_name: dict[str, Role]) -> dict[str, int]:
    """Return, for each weight that follows a convolution, the number of output channels of that convolution."""
    channels = {
        role._replace(layer_index=role.layer_index + 1): len(roles.to_common_layout(weight_format, weights[name], None))
        for name, role in roles_by_name.items()
        if weights[name].ndim == 4
    }
    return {name: channels[role] for name, role in roles_by_name.items() if role in channels}


def _format_shapes(names: list[str], weights: Weights) -> str:
    text = ", ".join(f"{name} {weights[name].shape}" for name in names[:_MAX_LISTED_NAMES]) or "nothing"
    if len(names) > _MAX_LISTED_NAMES:
        text += f", and {len(names) - _MAX_LISTED_NAMES} more"
    return text


def _index_slots_by_name(
    source: PolicyRecord, saved: Weights, optimizer_parameters: dict[str, list[str | None]]
) -> dict[str, Slots]:
    """Return the saved optimizer slots by weight name.

    `optimizer_parameters` lists the current optimizers' parameter names, if both networks use the same names.
    """
    slots_by_name: dict[str, Slots] = {}
    for optimizer_name, optimizer in source.optimizers.items():
        if optimizer.parameters is None:
            slots_by_name |= {
                name: slots for name, slots in optimizer.slots.items() if _has_weight_shape(slots, saved.get(name))
            }
            continue
        sac_candidates = [
            [name for name in saved if re.fullmatch(prefix, name.partition(".")[0])]
            for prefix in _SAC_OPTIMIZER_PREFIXES.get(optimizer_name, ())
        ]
        candidates: list[Sequence[str | None]] = [optimizer_parameters.get(optimizer_name, []), list(saved)]
        for names in [*candidates, *sac_candidates]:
            if _is_parameter_list(optimizer, names, saved):
                slots_by_name |= {str(names[index]): slots for index, slots in optimizer.slots.items()}
                break
    return slots_by_name


def _is_parameter_list(optimizer: OptimizerRecord, names: Sequence[str | None], saved: Weights) -> bool:
    """Return whether the weights `names` have the count and shapes of the parameters of `optimizer`."""
    return len(names) == optimizer.parameters and all(
        _has_weight_shape(slots, saved.get(str(names[index]))) for index, slots in optimizer.slots.items()
    )


def _has_weight_shape(slots: Slots, weight: np.ndarray | None) -> bool:
    return weight is not None and all(array.shape == weight.shape for key, array in slots.items() if key != "step")

"""Identifies each tensor of RLlib's default networks by its function, independently of framework and API stack."""

import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rllib_restore_fix.formats.records import MODULE, TF_POLICY, TORCH_POLICY

ACTOR, VALUE, Q, TWIN_Q = "actor", "value", "q", "twin q"
ALPHA = "log_alpha"
# Patterns for the layer names of each branch, from input to output. Layers that match the same pattern are ordered by
# the numbers in their names.
_LAYER_PATTERNS = {
    TORCH_POLICY: {
        ACTOR: (
            r"_(hidden_layers|convs)\..*", "lstm", r"_logits.*", r"advantage_module\.dueling.*", r"advantage_module.*",
        ),
        VALUE: (r"_value_branch_separate\..*", r"_value_branch\..*", r"value_module\.dueling.*", r"value_module.*"),
    },
    TF_POLICY: {
        ACTOR: (
            r"(fc_|conv)\d+", r"post_fcnet_\d+", "(fc|conv)_out|post_fcnet_out", "lstm.*", "logits", r"hidden_\d+", "A",
        ),
        VALUE: (r"(fc|conv)_value_\d+", "(conv_)?value_out|values", r"dense(_\d+)?"),
    },
    MODULE: {
        ACTOR: (
            r"(pi_|_)?encoder\.((actor_)?encoder\.)?(tokenizer\.)?net\..*", r"encoder\.(actor_)?encoder\.lstm",
            r"(pi|af|_pi_head)\.net\..*",
        ),
        VALUE: (r"encoder\.critic_encoder\.(tokenizer\.)?net\..*", r"encoder\.critic_encoder\.lstm", r"vf\.net\..*"),
        Q: (r"qf_encoder\.net\..*", r"qf\.net\..*"),
        TWIN_Q: (r"qf_twin_encoder\.net\..*", r"qf_twin\.net\..*"),
    },
}  # fmt: skip
# The Policy stack's SAC has three separate networks. TensorFlow distinguishes them by a suffix.
_SAC_LAYER_PATTERNS = {
    TORCH_POLICY: r"(?P<branch>action_model|q_net|twin_q_net)\.(?P<layer>.*)",
    TF_POLICY: r"(?P<layer>fc_\d+|fc_out|value_out)(?P<branch>_1|_2|)",
}
_SAC_BRANCHES = {"q_net": Q, "_1": Q, "twin_q_net": TWIN_Q, "_2": TWIN_Q}
_PARAMETER_ALIASES = {
    "kernel": "weight",
    "weight_ih_l0": "weight",
    "recurrent_kernel": "weight_hh_l0",
    "bias_ih_l0": "bias",
}
SECOND_BIAS = "bias_hh_l0"
"""Torch's LSTM adds two biases where Keras has one."""


class Role(NamedTuple):
    """The function of one tensor in a network."""

    branch: str
    """`ACTOR`, `VALUE`, `Q` or `TWIN_Q`. For a tensor outside these branches, its name."""
    layer_index: int = 0
    parameter: str = ""


def is_setting(name: str) -> bool:
    """Return whether `name` is a value that RLlib stores among the weights, but takes from the config."""
    return name.endswith(("log_std_clip_param_const", "target_entropy"))


def assign_roles(weight_format: str, weights: Mapping[str, np.ndarray]) -> dict[str, Role]:
    """Return the role of each weight by name, without the value layers that RLlib builds but never uses."""
    is_sac = ALPHA in weights
    split_names = {name: _split_weight_name(name) for name in weights}
    layers = sorted({layer for layer, _ in split_names.values()}, key=_get_natural_sort_key)
    classified = {layer: key for layer in layers if (key := _classify_layer(weight_format, layer, layers, is_sac))}
    used_layers = sorted(
        (layer for layer in classified if not _is_unused_layer(layer, layers, is_sac)), key=classified.__getitem__
    )
    positions = {
        layer: (branch, layer_index)
        for branch, group in itertools.groupby(used_layers, key=lambda layer: classified[layer][0])
        for layer_index, layer in enumerate(group)
    }
    roles = {}
    for name, (layer, parameter) in split_names.items():
        if layer in positions:
            roles[name] = Role(*positions[layer], _PARAMETER_ALIASES.get(parameter, parameter))
        elif layer not in classified:
            roles[name] = Role("log_std" if parameter == "log_std" else name)
    return roles


def to_common_layout(weight_format: str, array: np.ndarray, channels: int | None) -> np.ndarray:
    """Return `array` with torch's axis order, and with a flattened convolution output as input in channels-last order.

    Args:
        weight_format: The naming scheme, and so the layout, of the network that `array` is from.
        array: A weight, or an optimizer slot of the same shape.
        channels: The channel count of the convolution whose flattened output is this layer's input, if there is one.
    """
    if weight_format == TF_POLICY:
        array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
    elif weight_format == TORCH_POLICY and channels and array.ndim == 2:
        # Only the torch Policy flattens with the channels first.
        array = array.reshape(len(array), channels, -1).swapaxes(1, 2).reshape(array.shape)
    # A 1x1 convolution is a linear layer.
    return array[..., 0, 0] if array.shape[2:] == (1, 1) else array.reshape(array.shape or 1)


def from_common_layout(
    weight_format: str, array: np.ndarray, channels: int | None, shape: tuple[int, ...]
) -> np.ndarray:
    """Invert `to_common_layout` for a weight of shape `shape`, by applying it to the element indices."""
    result = np.empty(array.size, array.dtype)
    result[to_common_layout(weight_format, np.arange(array.size).reshape(shape), channels).ravel()] = array.ravel()
    return result.reshape(shape)


def _split_weight_name(name: str) -> tuple[str, str]:
    """Return the layer name and the parameter name, which the last "." or "/" separates."""
    index = max(name.rfind("."), name.rfind("/"))
    return name[: max(index, 0)], name[index + 1 :]


def _get_natural_sort_key(layer: str) -> list[tuple[str, int]]:
    return [(text, int(number or 0)) for text, number in re.findall(r"(\D*)(\d{0,9})", layer)]


def _classify_layer(weight_format: str, layer: str, layers: list[str], is_sac: bool) -> tuple[str, int] | None:
    """Return the branch of `layer` and the index of the pattern that it matches, or None if it matches none."""
    sac_match = re.fullmatch(_SAC_LAYER_PATTERNS[weight_format], layer) if is_sac and weight_format != MODULE else None
    name = sac_match["layer"] if sac_match else layer
    # In TensorFlow, DQN's last advantage layer has an automatic name. It is built before the value layers.
    if "hidden_0" in layers and layer == next((other for other in layers if other.startswith("dense")), None):
        name = "A"
    for branch, patterns in _LAYER_PATTERNS[weight_format].items():
        for pattern_index, pattern in enumerate(patterns):
            if re.fullmatch(pattern, name):
                return _SAC_BRANCHES.get(sac_match["branch"], branch) if sac_match else branch, pattern_index
    return None


def _is_unused_layer(layer: str, layers: list[str], is_sac: bool) -> bool:
    if is_sac or any(other.startswith(("advantage_module", "value_module", "hidden_", "dense")) for other in layers):
        return bool(re.search(r"_value_branch|(fc|conv)_value_|value_out", layer))
    # The Policy stack's LSTM feeds both heads from the actor's layers.
    return any(other.startswith("lstm") for other in layers) and bool(
        re.match(r"_value_branch_separate|(fc|conv)_value_|value_out", layer)
    )

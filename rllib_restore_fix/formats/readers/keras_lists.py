"""Recovers the names of an eager TensorFlow policy's weights, which it stores as a list. Transfer needs them."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from rllib_restore_fix.formats.parsers.object_stubs import get_fields
from rllib_restore_fix.formats.parsers.plain_data import convert_to_array
from rllib_restore_fix.formats.records import TF_POLICY, UNNAMED, OptimizerRecord, PolicyRecord

_SLOT_NAME = re.compile(r"Adam(?:_\d+)?/(?:([mv])/)?(.+?)(?:/([mv]))?(?::0)?")
_TORCH_SLOT_NAMES = {"m": "exp_avg", "v": "exp_avg_sq"}
_NON_DEFAULT_NETWORK_SETTINGS = (
    "custom_model",
    "use_attention",
    "no_final_linear",
    "post_fcnet_hiddens",
    "free_log_std",
)


def parse_policy(weights: list[np.ndarray], variables: Collection[object], config: dict[str, Any]) -> PolicyRecord:
    """Return the policy's record. `variables` are the optimizer's step count and two slots per updated weight."""
    arrays = [convert_to_array(get_fields(variable).get("initial_value", variable)) for variable in variables]
    matches = [_SLOT_NAME.fullmatch(str(get_fields(variable).get("name"))) for variable in list(variables)[1:]]
    slots: dict[str, Any] = {}
    for match, array in zip(matches, arrays[1:], strict=True):
        if match and (slot := match[1] or match[3]):
            slots.setdefault(match[2], {"step": arrays[0]})[_TORCH_SLOT_NAMES[slot]] = array
    names = list(slots) if len(slots) == len(weights) else _infer_default_names(weights, config)
    if len(names) != len(weights):
        names = [f"{UNNAMED}{index}" for index in range(len(weights))]
    optimizers = {"0": OptimizerRecord(slots)} if slots else {}
    return PolicyRecord(TF_POLICY, dict(zip(names, weights, strict=True)), optimizers)


def _infer_default_names(weights: list[np.ndarray], config: dict[str, Any]) -> list[str]:
    """Return the weight names of RLlib's default actor-critic networks in Keras's order, or [] for other networks."""
    model = config.get("model") or {}
    if not weights or any(map(model.get, _NON_DEFAULT_NETWORK_SETTINGS)) or {"hiddens", "twin_q"} & config.keys():
        return []
    is_conv, has_lstm, is_shared = weights[0].ndim == 4, model.get("use_lstm"), model.get("vf_share_layers")
    depth = (len(weights) - (9 if has_lstm else 4)) // (2 if is_shared else 4)
    policy_branch, value_branch = ("conv{}", "conv_value_{}") if is_conv else ("fc_{}", "fc_value_{}")
    branches = (
        [policy_branch]
        if is_shared
        else [value_branch, policy_branch]
        if is_conv or has_lstm
        else [policy_branch, value_branch]
    )
    layers = [branch.format(index + 1) for index in range(depth) for branch in branches]
    if has_lstm:
        if not is_conv:
            layers += ["value_out", "lstm/lstm_cell", "logits", "values"]
    elif is_conv:
        layers += ["conv_out", "value_out"] if is_shared else ["conv_value_out", "conv_out"]
    else:
        layers += ["fc_out", "value_out"]
    parameters = {True: ("kernel", "recurrent_kernel", "bias"), False: ("kernel", "bias")}
    return [f"{layer}/{parameter}" for layer in layers for parameter in parameters["lstm" in layer]]

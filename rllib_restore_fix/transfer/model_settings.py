"""Translates a recorded network's architecture into an RLModule's model config."""

from collections.abc import Mapping
from typing import Any

from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.formats.records import MODULE, TF_POLICY, PolicyRecord
from rllib_restore_fix.transfer import roles

_SHARED_KEYS = (
    "fcnet_hiddens", "fcnet_activation", "conv_filters", "conv_activation", "free_log_std", "vf_share_layers",
    "use_lstm", "max_seq_len", "lstm_cell_size", "lstm_use_prev_action", "lstm_use_prev_reward",
)  # fmt: skip
_DEFAULT_ACTIVATIONS = {"fcnet_activation": "tanh", "conv_activation": "relu"}
_SAC_DEFAULTS = {"fcnet_hiddens": [256, 256], **_DEFAULT_ACTIVATIONS}
"""The Policy stack's SAC builds its networks from these defaults, and ignores `model`."""


def derive_model_config(weight_format: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the RLModule model config that is equivalent to `settings`, or an empty dict if they describe no model."""
    if weight_format == MODULE and "_model_config" in settings:
        return dict(settings["_model_config"] or {})
    if weight_format == MODULE:  # An experimental Learner stack, which also read the Policy stack's settings.
        model = (settings.get("model") or {}) | (settings.get("_model_config_dict") or {})
        return model | {key.replace("post_", "head_"): model[key] for key in model if key.startswith("post_fcnet_")}
    is_sac = "policy_model_config" in settings or "policy_model" in settings
    model = settings.get("model") or {}
    if is_sac:
        model = _SAC_DEFAULTS | (settings.get("policy_model_config") or settings.get("policy_model") or {})
    config: dict[str, Any] = {
        key: model[key] for key in _SHARED_KEYS if model.get(key) is not None and not (is_sac and "vf_" in key)
    }
    post_hiddens = list(model.get("post_fcnet_hiddens") or [])
    if config.get("conv_filters"):
        *leading_filters, last_filter = (list(each) for each in config["conv_filters"])
        config["conv_filters"] = [*leading_filters, [*last_filter[:3], "valid"]]
        config["head_fcnet_hiddens"] = post_hiddens
        config["head_fcnet_activation"] = model.get("post_fcnet_activation", "relu")
    elif config:
        config |= {"fcnet_hiddens": [*config.get("fcnet_hiddens", []), *post_hiddens], "head_fcnet_hiddens": []}
    if config.get("use_lstm"):
        config["vf_share_layers"] = True  # The Policy stack's LSTM always feeds both heads.
    if "hiddens" in settings:
        config |= {"head_fcnet_hiddens": list(settings["hiddens"]), "head_fcnet_activation": "relu"}
    return config


def require_same_activations(source: PolicyRecord, weight_format: str, settings: Mapping[str, Any], label: str) -> None:
    """Check that the current network has the activation functions of `source`, which weight shapes do not reveal.

    Args:
        source: The saved policy.
        weight_format: The naming scheme of the current network's weights.
        settings: The config of the current network.
        label: Names `source` in the error message.

    Raises:
        ConfigError: An activation function differs.
    """
    saved, current = derive_model_config(source.dialect, source.config), derive_model_config(weight_format, settings)
    key = "conv_activation" if any(array.ndim == 4 for array in source.weights.values()) else "fcnet_activation"
    if not (source.config.get("model") or "_model_config" in source.config):
        return
    defaults = {key: _DEFAULT_ACTIVATIONS[key]}
    if saved.get("head_fcnet_hiddens"):
        defaults["head_fcnet_activation"] = "relu"
    for name, default in defaults.items():
        old, new = saved.get(name, default), current.get(name, default)
        if isinstance(old, str) and isinstance(new, str) and old.lower() != new.lower():
            raise ConfigError(
                f"{label} was trained with {name}={old!r}, but this network has {new!r}. Set {name} to {old!r}."
            )


def infer_model_settings(source: PolicyRecord) -> dict[str, Any]:
    """Return the Policy stack's `model` settings that the weight shapes of `source` imply.

    For exports without a config. The result is empty unless the actor has only dense and LSTM layers.
    """
    roles_by_name = roles.assign_roles(source.dialect, source.weights)
    actor_names = [
        name
        for name in sorted(roles_by_name, key=roles_by_name.__getitem__)
        if roles_by_name[name].parameter == "weight" and roles_by_name[name].branch == roles.ACTOR
    ]
    if not actor_names or any(source.weights[name].ndim != 2 for name in actor_names):
        return {}
    output_axis = 1 if source.dialect == TF_POLICY else 0
    widths = [source.weights[name].shape[output_axis] for name in actor_names[:-1]]
    has_separate_value_layers = any("fc_value_" in name or "_separate" in name for name in source.weights)
    model: dict[str, Any] = {"vf_share_layers": not has_separate_value_layers}
    if any("lstm" in name for name in actor_names):
        model |= {"use_lstm": True, "lstm_cell_size": widths.pop() // 4}
    return model | {"fcnet_hiddens": widths, "free_log_std": roles.Role("log_std") in roles_by_name.values()}

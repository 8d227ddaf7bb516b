"""Derives, from a checkpoint record, an algorithm class and a config of the installed Ray with the same networks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import ray
from ray.rllib.policy.policy import PolicySpec

from rllib_restore_fix import compat
from rllib_restore_fix.config.fingerprint import fingerprint_settings
from rllib_restore_fix.config.overrides import apply_overrides, resolve_algorithm_class
from rllib_restore_fix.config.secrets import redact_setting
from rllib_restore_fix.config.tensorflow import require_usable_tensorflow
from rllib_restore_fix.constants import ALGORITHM_NAMES
from rllib_restore_fix.errors import ConfigError, RestoreError
from rllib_restore_fix.formats.layouts import PIPELINES
from rllib_restore_fix.formats.records import MODULE, TF_POLICY, TORCH_POLICY, CheckpointRecord, Connector, PolicyRecord
from rllib_restore_fix.transfer.model_settings import derive_model_config, infer_model_settings
from rllib_restore_fix.transfer.spaces import build_space
from rllib_restore_fix.upgrade.settings import is_excluded_setting, migrate_settings

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.rllib.connectors.connector_v2 import ConnectorV2

SUCCESSORS = {"A2C": "PPO", "A3C": "PPO", "PG": "PPO", "DDPPO": "PPO", "Apex": "DQN", "ApexDQN": "DQN"}
"""Maps each algorithm that Ray has removed to one that has the same networks."""
_RLLIB_PREFIX = "ray.rllib."
_CONNECTORS_PACKAGE = "ray.rllib.connectors"
DEFAULT_CONNECTORS = {
    "AddObservationsFromEpisodesToBatch", "AddTimeDimToBatchAndZeroPad", "AddStatesFromEpisodesToBatch",
    "AddIsFirstsToBatch", "AgentToModuleMapping", "BatchIndividualItems", "NumpyToTensor", "GetActions",
    "TensorToNumpy", "UnBatchToIndividualItems", "ModuleToAgentUnmapping", "RemoveSingleTsTimeRankFromBatch",
    "NormalizeAndClipActions", "ListifyDataForVectorEnv",
}  # fmt: skip
_NETWORK_SETTINGS = ("model", "policy_model_config", "q_model_config", "hiddens", "observation_filter")
_JOINT_CRITIC_WEIGHT_PREFIXES = ("qf_encoder.net.", "q_net.", "fc_1_1/")


@dataclass
class Translation:
    """The result of `translate_config`."""

    algorithm_class: type[Algorithm]
    config: AlgorithmConfig
    fixed_settings: set[str]
    """The names of the settings that the overrides set, which must not be scaled down."""
    dropped: dict[str, str] = field(default_factory=dict)
    """Maps each setting that was not migrated to its redacted value, or to the name of its class or function."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the user about the translation. They contain no config values."""


def translate_config(
    record: CheckpointRecord,
    overrides: Mapping[str, Any],
    stack_name: str | None = None,
    config_class: type[AlgorithmConfig] | None = None,
) -> Translation:
    """Return an algorithm class and a config of the installed Ray whose networks accept the weights of `record`.

    Args:
        record: The parsed checkpoint.
        overrides: Settings that replace the recorded ones. The key "algorithm" selects another algorithm class.
        stack_name: The API stack that wrote the checkpoint, if it is known.
        config_class: The user's config class. The default is that of the algorithm.

    Raises:
        ConfigError: An override is invalid, or the algorithm or a connector is unavailable and not overridden.
        RestoreError: The record needs the Learner stack, and the installed Ray lacks it.
    """
    overrides, first_policy = dict(overrides), next(iter(record.policies.values()))
    had_modules = first_policy.dialect == MODULE
    algorithm_class = _select_algorithm_class(record, overrides.pop("algorithm", None))
    switches = {key: overrides.pop(key) for key in list(overrides) if key.rpartition(".")[2] in compat.STACK_SWITCHES}
    config = config_class() if config_class else algorithm_class.get_default_config()
    if stack_name == compat.TF_DREAMER:
        return _translate_tf_dreamer_config(record, algorithm_class, config)
    if had_modules and not compat.HAS_LEARNER_STACK:
        raise RestoreError(f"{record.path} needs the Learner stack of a newer Ray than {ray.__version__}.")
    config, _ = apply_overrides(config, switches or {compat.STACK_SWITCHES[0]: had_modules})
    has_modules = compat.get_stack_name(config) != compat.POLICY_STACK
    if had_modules and not has_modules:
        raise ConfigError(f"{record.path} contains RLModules, which cannot be moved to the Policy stack.")
    saved = dict(record.config)
    if buffer_class_path := record.code.get("replay_buffer_config.type", "").partition(_RLLIB_PREFIX)[2]:
        saved["replay_buffer_config"] = saved["replay_buffer_config"] | {"type": buffer_class_path.rpartition(".")[2]}
    saved.pop("framework_str", None)
    saved["framework"] = _select_framework(record, first_policy, has_modules)
    config, dropped = migrate_settings(config, saved, changes_stack=has_modules and not had_modules)
    for key, name in record.code.items():
        if not (is_excluded_setting(key) or name.startswith(_RLLIB_PREFIX)):
            dropped[key] = str(redact_setting(name, key.split(".")))
    notes = []
    if first_policy.dialect == TF_POLICY and saved["framework"] == "torch":
        notes.append("The networks are converted from TensorFlow to torch.")
    if not record.config and not had_modules:
        notes.append(
            "The checkpoint has no config. The model settings are inferred from the weight shapes, and all other "
            "settings have their defaults."
        )
    if len(record.policies) > 1 or record.agent_spaces or "policy_mapping_fn" in overrides:
        config.policies = {
            policy_id: _build_policy_spec(record, policy, has_modules) for policy_id, policy in record.policies.items()
        }
    else:
        config.policies_to_train = None  # The only policy gets the default id.
    if has_modules:
        _configure_modules(config, record)
    elif not record.config:
        config.model = config.model | infer_model_settings(first_policy)
    elif len(record.policies) == 1:
        config, _ = apply_overrides(config, _get_policy_overrides(record, first_policy))
    previous_fingerprints = fingerprint_settings(config)
    config, fixed_settings = apply_overrides(config, overrides)
    changed = {key for key, value in fingerprint_settings(config).items() if value != previous_fingerprints.get(key)}
    overridden = {key.strip("_") for key in {*fixed_settings, *changed, *overrides}}
    _configure_connectors(config, record, overridden, dropped)
    dropped = {key: value for key, value in dropped.items() if key.partition(".")[0].strip("_") not in overridden}
    return Translation(algorithm_class, config, fixed_settings, dropped, notes)


def has_same_weight_format(record: CheckpointRecord, config: AlgorithmConfig) -> bool:
    """Return whether `config` has the API stack and the framework of `record`, which a full-state restore requires."""
    dialect = next(iter(record.policies.values())).dialect
    if compat.get_stack_name(config) != compat.POLICY_STACK:
        return dialect == MODULE
    return dialect == (TORCH_POLICY if config.framework_str == "torch" else TF_POLICY)


def find_unportable_pipelines(record: CheckpointRecord) -> set[str]:
    """Return the names of the recorded pipelines that have a connector which RLlib does not provide."""
    return {
        pipeline
        for pipeline, connectors in record.connectors.items()
        if not all(_find_rllib_connector(pipeline, connector) for connector in _select_added_connectors(connectors))
    }


def _select_added_connectors(connectors: list[Connector]) -> list[Connector]:
    return [connector for connector in connectors if connector.name.rpartition(".")[2] not in DEFAULT_CONNECTORS]


def _translate_tf_dreamer_config(
    record: CheckpointRecord, algorithm_class: type[Algorithm], config: AlgorithmConfig
) -> Translation:
    if not compat.has_tensorflow_dreamer():
        raise ConfigError(
            f"{record.path} contains a TensorFlow DreamerV3, which needs Ray 2.48 or earlier, not {ray.__version__}."
        )
    config, dropped = migrate_settings(config, record.config, changes_stack=False)
    return Translation(algorithm_class, config, set(), dropped)


def _select_algorithm_class(record: CheckpointRecord, override: object) -> type[Algorithm]:
    if override is not None or record.algorithm in ALGORITHM_NAMES:
        return resolve_algorithm_class(override or record.algorithm)
    if record.algorithm is None:
        raise ConfigError(
            f"{record.path} does not record which algorithm wrote it. Specify one, as in --set algorithm=PPO."
        )
    if successor := SUCCESSORS.get(record.algorithm):
        hint = f"{successor} has the same networks: use Restorable{successor}, or pass --set algorithm={successor}"
    else:
        hint = "Specify an algorithm with the same networks, or a custom class, with --set algorithm=..."
    raise ConfigError(
        f"{record.path} was written by {record.algorithm}, which Ray {ray.__version__} does not have. {hint}."
    )


def _select_framework(record: CheckpointRecord, policy: PolicyRecord, has_modules: bool) -> str:
    """Return the recorded framework if it is usable here, and otherwise "torch"."""
    if policy.dialect != TF_POLICY or has_modules:
        return "torch"
    framework = "tf2" if record.config.get("framework_str", record.config.get("framework")) in ("tf2", "tfe") else "tf"
    try:
        require_usable_tensorflow({"framework": framework})
    except ConfigError:
        return "torch"
    return framework


def _get_policy_overrides(record: CheckpointRecord, policy: PolicyRecord) -> dict[str, Any]:
    """Return the network settings in which `policy` differs from the algorithm's config."""
    overrides: dict[str, Any] = {}
    for key in policy.config.keys() & _NETWORK_SETTINGS:
        value, shared = policy.config[key], record.config.get(key)
        if isinstance(value, dict) and isinstance(shared, dict):
            if differences := {name: item for name, item in value.items() if repr(item) != repr(shared.get(name))}:
                overrides[key] = differences
        elif repr(value) != repr(shared):
            overrides[key] = value
    return overrides


def _build_policy_spec(record: CheckpointRecord, policy: PolicyRecord, has_modules: bool) -> PolicySpec:
    if has_modules:
        return PolicySpec()
    observation_space, action_space = build_space(policy.observation_space), build_space(policy.action_space)
    return PolicySpec(None, observation_space, action_space, _get_policy_overrides(record, policy))


def _configure_modules(config: AlgorithmConfig, record: CheckpointRecord) -> None:
    """Set the RLModule specs of `config` to the architectures of the recorded policies."""
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec

    valid_keys = {item.name for item in dataclasses.fields(DefaultModelConfig)}
    specs: dict[str, Any] = {}
    for module_id, policy in record.policies.items():
        model_config = derive_model_config(policy.dialect, policy.config or {"model": infer_model_settings(policy)})
        model_config = {key: value for key, value in model_config.items() if key in valid_keys}
        specs[module_id] = dataclasses.replace(config.get_default_rl_module_spec(), model_config=model_config)
        has_joint_critic = any(name.startswith(_JOINT_CRITIC_WEIGHT_PREFIXES) for name in policy.weights)
        if has_joint_critic and not compat.has_joint_sac_critic():
            from rllib_restore_fix.upgrade.sac_catalog import JointCriticCatalog

            specs[module_id].catalog_class = JointCriticCatalog
    if compat.is_multi_agent(config):
        config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
        return
    (spec,) = specs.values()
    config.rl_module(model_config=spec.model_config)
    if spec.catalog_class is not config.get_default_rl_module_spec().catalog_class:  # type: ignore[union-attr]
        config.rl_module(rl_module_spec=dataclasses.replace(spec, model_config=None))


def _configure_connectors(
    config: AlgorithmConfig, record: CheckpointRecord, overridden: set[str], dropped: dict[str, str]
) -> None:
    """Add the recorded non-default connectors to `config`, and update `dropped`.

    The function that created them cannot be migrated, but RLlib's connectors can be rebuilt from their arguments.
    """
    first_policy = next(iter(record.policies.values()))
    had_modules = first_policy.dialect == MODULE
    names = [connector.name for connectors in record.connectors.values() for connector in connectors]
    if names and not had_modules:
        dropped["connectors"] = ", ".join(names)
    if compat.get_stack_name(config) == compat.POLICY_STACK:
        return
    pipelines = record.connectors if had_modules else {PIPELINES[0]: _convert_preprocessors(config, first_policy)}
    for pipeline, connectors in pipelines.items():
        setting = f"{pipeline}_connector"
        added = _select_added_connectors(connectors)
        if setting in overridden or not added:
            continue
        constructors = []
        for connector in added:
            constructor = _find_rllib_connector(pipeline, connector)
            if constructor is None:
                raise ConfigError(
                    f"{record.path} was trained with the connector {connector.name}, which cannot be migrated. "
                    f"Specify a function that creates its connectors, as in --set {setting}=package.module:function."
                )
            constructors.append((constructor, connector.options))
        setattr(config, f"_{setting}", _make_connector_factory(constructors))
        dropped.pop(f"_{setting}", None)


def _convert_preprocessors(config: AlgorithmConfig, policy: PolicyRecord) -> list[Connector]:
    """Return the connectors that replace the preprocessor and the filter of a Policy on the Learner stack."""
    options = {"multi_agent": compat.is_multi_agent(config)}
    connectors = []
    if policy.observation_space and policy.observation_space["kind"] != "Box":
        connectors.append(Connector(f"{_CONNECTORS_PACKAGE}.FlattenObservations", options))
    for saved_filter in policy.filters.values():
        filter_options = options | {"clip_by_value": saved_filter.clip or math.inf}
        connectors.append(Connector(f"{_CONNECTORS_PACKAGE}.MeanStdFilter", filter_options))
    return connectors


def _find_rllib_connector(pipeline: str, connector: Connector) -> Callable[..., ConnectorV2] | None:
    """Return the installed RLlib's class or partial for `connector`, or None if it is not one of RLlib's."""
    if not connector.name.startswith(_CONNECTORS_PACKAGE):
        return None
    module, _, name = connector.name.rpartition(".")
    # Some classes have moved between versions, and `_FrameStacking` is now `FrameStacking`.
    constructor = compat.find_symbol(
        f"{module}:{name}", f"{module}:{name.lstrip('_')}", f"{_CONNECTORS_PACKAGE}.{pipeline}:{name}"
    )
    cls = getattr(constructor, "func", constructor)
    return constructor if isinstance(cls, type) and cls.__module__.startswith(_CONNECTORS_PACKAGE) else None


def _make_connector_factory(
    connectors: list[tuple[Callable[..., ConnectorV2], dict[str, Any]]],
) -> Callable[..., list[ConnectorV2]]:
    # A closure is pickled by value, so the checkpoint loads without this package.
    def make_connectors(env: object = None, spaces: object = None, device: object = None) -> list[ConnectorV2]:
        return [cls(**options) for cls, options in connectors]

    return make_connectors

"""Inference with a Policy and its connectors."""

import math
from collections.abc import Hashable
from typing import Any

import tree
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.connectors.util import create_connectors_for_policy
from ray.rllib.models.catalog import ModelCatalog
from ray.rllib.policy.policy import Policy, PolicySpec
from ray.rllib.policy.sample_batch import SampleBatch, concat_samples
from ray.rllib.utils.policy import create_policy_for_framework
from ray.rllib.utils.tf_utils import get_tf_eager_cls_if_necessary
from ray.rllib.utils.typing import ActionConnectorDataType, AgentConnectorDataType

from rllib_restore_fix.checkpointing.stock.files import unpickle_file
from rllib_restore_fix.config.tensorflow import prepare_tensorflow
from rllib_restore_fix.errors import ConfigError, RestoreError
from rllib_restore_fix.inference.source import PolicySource
from rllib_restore_fix.serialization.columns import UnavailableValue
from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.storage.rllib_paths import POLICY_FILE, POLICY_STACK_DIRECTORY
from rllib_restore_fix.transfer import filters
from rllib_restore_fix.transfer.networks import wrap_policy

_AGENT_ID = "agent0"
_CONNECTOR_SETTINGS = (
    "_disable_preprocessor_api",
    "preprocessor_pref",
    "clip_rewards",
    "normalize_actions",
    "clip_actions",
)
_LOCAL_CPU_SETTINGS = {"num_gpus": 0, "_fake_gpus": False, "worker_index": 0, "callbacks": DefaultCallbacks}


class PolicyBackend:
    """An `InferenceBackend` that calls the policy and its connectors in the same sequence as a `RolloutWorker` does."""

    def __init__(self, source: PolicySource, policy_id: str, agent_id: Hashable | None) -> None:
        # Ray annotates the connector pipelines as None.
        policy: Any = _load_pickled_policy(source, policy_id) or _build_policy_from_record(source, policy_id)
        self.policy = policy
        self.observation_space = getattr(policy.observation_space, "original_space", policy.observation_space)
        self.action_space = policy.action_space
        self.outputs: dict[int, dict[str, Any]] = {}
        if not policy.agent_connectors:
            config = AlgorithmConfig()
            vars(config).update({key: policy.config[key] for key in _CONNECTOR_SETTINGS})
            create_connectors_for_policy(policy, config)
        saved = source.record.policies[policy_id].filters.get(None)
        current = filters.get_policy_filters(policy).get(None)
        if saved:
            label = source.describe_policy(policy_id)
            if not current:
                raise ConfigError(f"{label} needs observation_filter=MeanStdFilter.")
            filters.set_statistics(current, filters.reshape_statistics(current, saved, label))
        _disable_bounds_checks(policy)
        # Evaluation mode freezes the filter, and retains only the episode steps that the network reads.
        policy.agent_connectors.in_eval()
        policy.action_connectors.in_eval()

    def reset(self, index: int) -> None:
        """Discard the state of the episode `index`."""
        self.policy.agent_connectors.reset(_get_env_id(index))

    def step(self, observations: list[Any], rewards: list[float], explore: bool) -> list[Any]:
        """Advance each episode by one step, and return its next action."""
        policy, env_steps = self.policy, []
        for index, (observation, reward) in enumerate(zip(observations, rewards, strict=True)):
            data = {SampleBatch.NEXT_OBS: observation, SampleBatch.REWARDS: reward}
            env_steps.append(AgentConnectorDataType(_get_env_id(index), _AGENT_ID, data))  # type: ignore[arg-type]
        inputs = policy.agent_connectors(env_steps)
        batch = concat_samples([item.data.sample_batch for item in inputs])
        outputs = policy.compute_actions_from_input_dict(batch, explore=explore)
        actions, self.outputs = [], {}
        for index, item in enumerate(inputs):
            output = tree.map_structure(lambda column, index=index: column[index], outputs)
            self.outputs[index] = output[2]
            step = ActionConnectorDataType(item.env_id, _AGENT_ID, item.data.raw_dict, output)
            actions.append(policy.action_connectors(step).output[0])
            policy.agent_connectors.on_policy_output(step)
        return actions


def _disable_bounds_checks(policy: Policy) -> None:
    """Disable the preprocessors' check that observations are within the bounds of their space.

    RLlib checks only every hundredth observation, so a deployed policy would fail at an arbitrary step.
    """
    connectors = policy.agent_connectors.connectors  # type: ignore[attr-defined]
    pending = [getattr(connector, "_preprocessor", None) for connector in connectors]
    for preprocessor in filter(None, pending):
        preprocessor._i = math.nan
        pending += getattr(preprocessor, "preprocessors", [])


def _get_env_id(index: int) -> int:
    """Return a negative id, because the connectors still have state for the ids of episodes open at the save."""
    return -1 - index


def _create_policy(policy_id: str, spec: PolicySpec) -> Policy:
    config = spec.config | _LOCAL_CPU_SETTINGS
    policy_class = get_tf_eager_cls_if_necessary(spec.policy_class, config)
    return create_policy_for_framework(policy_id, policy_class, config, spec.observation_space, spec.action_space)


def _load_pickled_policy(source: PolicySource, policy_id: str) -> Policy | None:
    """Return the policy from its pickle, or None if it must be built from the record instead."""
    if source.directory is None:
        return None
    try:
        prepare_tensorflow(source.record.policies[policy_id].config)
    except ConfigError:
        return None  # TensorFlow is unusable, so the networks are converted to torch.
    directory = source.directory / POLICY_STACK_DIRECTORY / policy_id if source.stack else source.directory
    state = unpickle_file(directory / POLICY_FILE, pickling.loads_with_placeholders)
    for cls in (state["policy_spec"]["policy_class"], state["policy_spec"]["config"]["model"].get("custom_model")):
        if isinstance(cls, UnavailableValue):
            raise RestoreError(f"{directory}: {cls.reason}. Make it importable again.")
    policy = _create_policy(policy_id, PolicySpec.deserialize(state["policy_spec"]))
    policy.set_state({key: value for key, value in state.items() if key != "_optimizer_variables"})
    return policy


def _build_policy_from_record(source: PolicySource, policy_id: str) -> Policy:
    translation = source.translate_config(policy_id)
    observation_space, action_space = source.get_spaces(policy_id)
    config: dict[str, Any] = translation.config.to_dict() | {"simple_optimizer": True}
    prepare_tensorflow(config)
    if not config["_disable_preprocessor_api"]:
        preprocessor = ModelCatalog.get_preprocessor_for_space(observation_space, config["model"])
        observation_space = preprocessor.observation_space
    policy_class = translation.algorithm_class.get_default_policy_class(translation.config)
    policy = _create_policy(policy_id, PolicySpec(policy_class, observation_space, action_space, config))
    source.load_weights(wrap_policy(policy), policy_id, config)
    return policy

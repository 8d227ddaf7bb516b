"""Exports a policy's greedy `act` as one ONNX graph: preprocessing, filter, network and action scaling."""

from __future__ import annotations

import functools
import io
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

import gymnasium as gym
import numpy as np
import torch
import tree
from ray.rllib.utils.numpy import SMALL_NUMBER
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from rllib_restore_fix.config.environment import is_registered_in_gym
from rllib_restore_fix.config.secrets import redact_setting
from rllib_restore_fix.errors import ConfigError, RestoreError, describe_error
from rllib_restore_fix.formats.records import TF_POLICY, CheckpointRecord
from rllib_restore_fix.inference.policy import LoadedPolicy, build_policy
from rllib_restore_fix.inference.source import open_policy_source
from rllib_restore_fix.upgrade.translation import DEFAULT_CONNECTORS

if TYPE_CHECKING:
    from ray.rllib.utils.filter import MeanStdFilter, RunningStat
    from ray.rllib.utils.typing import TensorStructType
    from torch.onnx._internal.torchscript_exporter.jit_utils import GraphContext

    from rllib_restore_fix.checkpointing.open import CheckpointPath
    from rllib_restore_fix.formats.discovery import VerifiedCheckpoint

_OPSET_VERSION = 17
_VALIDATION_STEP_COUNT, _VALIDATION_BATCH_SIZE, _TOLERANCE = 4, 3, 1e-4
# These connectors do not change an observation.
_NO_OP_CONNECTORS = {"ClipRewardAgentConnector", "StateBufferConnector", "ViewRequirementAgentConnector"}


def serialize_policy(
    path: CheckpointPath | VerifiedCheckpoint,
    record: CheckpointRecord,
    policy_id: str,
    agent: str | None,
    overrides: dict[str, Any],
) -> bytes:
    """Return one policy as a serialized ONNX model, after checking that the model computes the actions of `act`.

    Args:
        path: The checkpoint.
        record: Its parsed contents.
        policy_id: The policy to export.
        agent: The id, as text, of the agent whose filter to include, if the policy has one for each agent.
        overrides: As for `load_policy`. A Gymnasium id under "env" supplies the spaces.

    Raises:
        ConfigError: The ONNX libraries are not installed, or the policy cannot be loaded.
        RestoreError: The policy cannot be traced, or the model computes different actions.
    """
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise ConfigError("Exporting to ONNX needs this package's extra [onnx].")
    saved = record.policies[policy_id]
    if saved.dialect == TF_POLICY:
        overrides = {"framework": "torch"} | overrides
    agent_id = next((saved_id for saved_id in saved.filters if str(saved_id) == agent), agent)
    with open_policy_source(path, None, _replace_env_with_spaces(overrides)) as source:
        policy = build_policy(source, policy_id, agent_id)
    graph, stream = _PolicyGraph(policy), io.BytesIO()
    inputs = [*tree.flatten(_sample_batch(policy.observation_space, 2)), *graph.get_initial_state(2)]
    torch.onnx.register_custom_op_symbolic("aten::nanmean", _export_nanmean, _OPSET_VERSION)
    try:
        with torch.no_grad():
            torch.onnx.export(
                graph,
                tuple(map(torch.as_tensor, inputs)),
                stream,  # type: ignore[arg-type]
                input_names=graph.input_names,
                output_names=graph.output_names,
                dynamic_axes={name: {0: "batch"} for name in graph.input_names + graph.output_names},
                opset_version=_OPSET_VERSION,
                dynamo=False,
            )
        _validate_model(stream.getvalue(), graph, policy)
    except Exception as error:
        raise RestoreError(
            f"The policy {policy_id!r} of {record.path} cannot be exported to ONNX ({describe_error(error)[:300]}). "
            "Export it as safetensors, or use load_policy."
        ) from error
    return stream.getvalue()


@torch.onnx.symbolic_helper.parse_args("v", "is", "i", "none")
def _export_nanmean(graph: GraphContext, values: torch.Value, axes: list[int], keep_dims: int, dtype: None) -> Any:
    """Export `nanmean` as a plain mean. Dueling DQN uses it only to skip actions that a subclass has masked."""
    return graph.op("ReduceMean", values, axes_i=axes, keepdims_i=keep_dims)


def _replace_env_with_spaces(overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `overrides` with "env" replaced by that environment's spaces, which a command line cannot express."""
    if "env" not in overrides:
        return overrides
    if not is_registered_in_gym(str(overrides["env"])):
        raise ConfigError(
            f"env must be a Gymnasium id to supply the spaces, but is {redact_setting(overrides['env'], ())!r}."
        )
    with gym.make(overrides["env"]) as env:
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    return {key: value for key, value in overrides.items() if key != "env"} | spaces


def _get_leaf_names(prefix: str, structure: object) -> list[str]:
    return [".".join([prefix, *map(str, path)]) for path, _ in tree.flatten_with_path(structure)]


def _sample_batch(space: gym.Space[Any], batch_size: int) -> TensorStructType:
    space.seed(batch_size)
    return tree.map_structure(lambda *leaves: np.stack(leaves), *(space.sample() for _ in range(batch_size)))


def _validate_model(model: bytes, graph: _PolicyGraph, policy: LoadedPolicy) -> None:
    """Raise `ValueError` if `model` and `policy` compute different actions over a few steps of random observations."""
    import onnxruntime

    session, state = onnxruntime.InferenceSession(model), graph.get_initial_state(_VALIDATION_BATCH_SIZE)
    samples = _sample_batch(policy.observation_space, _VALIDATION_STEP_COUNT * _VALIDATION_BATCH_SIZE)
    for step in range(_VALIDATION_STEP_COUNT):
        observations = tree.map_structure(lambda rows, step=step: rows[step::_VALIDATION_STEP_COUNT], samples)
        inputs = dict(zip(graph.input_names, [*tree.flatten(observations), *state], strict=True))
        outputs = session.run(None, {item.name: inputs[item.name] for item in session.get_inputs()})
        expected_actions = tree.flatten(policy.act(observations))
        state = outputs[len(expected_actions) :]
        for actual, expected in zip(outputs, expected_actions, strict=False):
            if not np.allclose(actual, expected, _TOLERANCE, _TOLERANCE):
                raise ValueError("the graph's actions differ from the policy's")


class _PolicyGraph(torch.nn.Module):
    """A traceable equivalent of `LoadedPolicy.act`. Its inputs and outputs are flat lists of tensors."""

    def __init__(self, loaded: LoadedPolicy) -> None:
        super().__init__()
        # A `PolicyBackend` or a `ModuleBackend`. Older Ray cannot import the latter.
        self.backend = cast(Any, loaded.backend)
        self.observation_spaces = get_base_struct_from_space(loaded.observation_space)
        self.action_spaces = get_base_struct_from_space(loaded.action_space)
        # None on the Learner stack.
        self.policy: Any = getattr(self.backend, "policy", None)
        self.network = (self.policy.model if self.policy else self.backend.module).eval()
        self.settings: Mapping[str, Any] = self.policy.config if self.policy else self.backend.config
        self.state = tree.map_structure(np.float32, (self.policy or self.network).get_initial_state())
        self.input_names = _get_leaf_names("obs", self.observation_spaces) + _get_leaf_names("state_in", self.state)
        self.output_names = _get_leaf_names("action", self.action_spaces) + _get_leaf_names("state_out", self.state)

    def get_initial_state(self, batch_size: int) -> list[np.ndarray]:
        return [np.stack([leaf] * batch_size) for leaf in tree.flatten(self.state)]

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaf_count = len(tree.flatten(self.observation_spaces))
        observations = self._preprocess_observations(tree.unflatten_as(self.observation_spaces, inputs[:leaf_count]))
        state = tree.unflatten_as(self.state, inputs[leaf_count:])
        run_network = self._run_policy if self.policy else self._run_module
        actions, state = run_network(observations, state)
        scaled_actions = map(self._scale_action, tree.flatten(actions), tree.flatten(self.action_spaces))
        return *scaled_actions, *tree.flatten(state)

    def _preprocess_observations(self, observations: TensorStructType) -> Any:
        pipeline = self.policy.agent_connectors if self.policy else self.backend.env_to_module
        is_box = isinstance(self.observation_spaces, gym.spaces.Box)
        for connector in pipeline.connectors:
            name = type(connector).__name__
            if name == "FlattenObservations" or (name == "ObsPreprocessorConnector" and not is_box):
                flatten_leaf = functools.partial(_flatten_leaf, subtracts_start=name != "FlattenObservations")
                leaves = map(flatten_leaf, tree.flatten(observations), tree.flatten(self.observation_spaces))
                observations = torch.cat(list(leaves), dim=1)
            elif "MeanStd" in name:
                observation_filter = connector.filter if self.policy else connector._filters[self.backend.agent_id]
                observations = _apply_filter(observations, observation_filter)
            elif name not in {*DEFAULT_CONNECTORS, *_NO_OP_CONNECTORS, "ObsPreprocessorConnector"}:
                raise ValueError(f"its connector {name} has no ONNX equivalent")
        return observations

    def _run_policy(
        self, observations: torch.Tensor, state: TensorStructType
    ) -> tuple[TensorStructType, TensorStructType]:
        batch, policy = {"obs": observations}, self.policy
        sequence_lengths = torch.ones_like(observations.flatten(1)[:, 0]).long() if state else None
        # Only policies that are built from a template, such as DQN's and SAC's, have this instance attribute.
        if compute_distribution := vars(policy).get("action_distribution_fn"):
            options = {"state_batches": state, "seq_lens": sequence_lengths, "explore": False, "is_training": False}
            inputs, distribution_class, state = compute_distribution(policy, self.network, input_dict=batch, **options)
        else:
            distribution_class = policy.dist_class
            inputs, state = self.network(batch, state, sequence_lengths)
        return distribution_class(inputs, self.network).deterministic_sample(), state

    def _run_module(
        self, observations: TensorStructType, state: TensorStructType
    ) -> tuple[TensorStructType, TensorStructType]:
        batch = {"obs": observations}
        if state:
            batch = {"obs": tree.map_structure(lambda leaf: leaf[:, None], observations), "state_in": state}
        outputs = self.network.forward_inference(batch)
        actions = outputs.get("actions")
        if actions is None:
            distribution = self.network.get_inference_action_dist_cls().from_logits(outputs["action_dist_inputs"])
            actions = distribution.to_deterministic().sample()
        return tree.map_structure(lambda leaf: leaf[:, 0] if state else leaf, actions), outputs.get("state_out", {})

    def _scale_action(self, action: torch.Tensor, space: gym.Space[Any]) -> torch.Tensor:
        if not isinstance(space, gym.spaces.Box):
            return action
        low, high = torch.as_tensor(space.low), torch.as_tensor(space.high)
        is_normalized = self.settings["normalize_actions"] and space.is_bounded()
        if is_normalized:
            action = low + (action + 1) * (high - low) / 2
        if is_normalized or self.settings["clip_actions"]:
            action = torch.minimum(torch.maximum(action, low), high)
        return action


def _encode_one_hot(column: torch.Tensor, size: int, start: int, subtracts_start: bool) -> torch.Tensor:
    values = np.arange(start, start + size)
    if not subtracts_start:
        # `FlattenObservations` uses each value as an index, so a negative one counts from the end.
        values = np.roll(values, start)
    return (column.long()[:, None] == torch.as_tensor(values)).float()


def _flatten_leaf(leaf: torch.Tensor, space: gym.Space[Any], subtracts_start: bool) -> torch.Tensor:
    """Return a batch of values from `space` as a float matrix, with discrete values one-hot encoded."""
    if isinstance(space, gym.spaces.Discrete):
        return _encode_one_hot(leaf, int(space.n), int(space.start), subtracts_start)
    if isinstance(space, gym.spaces.MultiDiscrete):
        starts = np.broadcast_to(getattr(space, "start", 0), space.nvec.shape)
        columns = [
            _encode_one_hot(leaf.flatten(1)[:, index], int(size), int(start), subtracts_start)
            for index, (size, start) in enumerate(zip(space.nvec.flat, starts.flat, strict=True))
        ]
        return torch.cat(columns, dim=1)
    return leaf.reshape(-1, int(np.prod(space.shape))).float()  # type: ignore[arg-type]


def _apply_filter(observations: TensorStructType, observation_filter: MeanStdFilter) -> TensorStructType:
    def normalize_leaf(leaf: torch.Tensor, stats: RunningStat) -> torch.Tensor:
        if not leaf.is_floating_point():
            return leaf
        # RLlib computes in float64. In float32, a large mean would lose the precision of small deviations from it.
        result = leaf.double() - torch.as_tensor(stats.mean) * observation_filter.demean
        if observation_filter.destd:
            result = result / torch.as_tensor(np.float64(stats.std + SMALL_NUMBER))
        clip = observation_filter.clip
        return result.float().clamp(-clip, clip) if clip else result.float()

    leaves = map(normalize_leaf, tree.flatten(observations), tree.flatten(observation_filter.running_stats))
    return tree.unflatten_as(observations, list(leaves))

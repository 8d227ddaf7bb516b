"""Reads the Policy stack's layouts: Ray 1's single file, and the directory of an algorithm or of one policy."""

import re
from typing import Any

import numpy as np

from rllib_restore_fix.formats.parsers import object_stubs
from rllib_restore_fix.formats.parsers.limits import translate_parse_errors
from rllib_restore_fix.formats.parsers.object_stubs import ObjectStub, get_fields
from rllib_restore_fix.formats.parsers.plain_data import convert_to_array
from rllib_restore_fix.formats.readers import keras_lists, modules, values
from rllib_restore_fix.formats.readers.files import CheckpointFiles
from rllib_restore_fix.formats.readers.optional import read_optional
from rllib_restore_fix.formats.records import (
    DEFAULT_POLICY,
    MODULE,
    TF_POLICY,
    TORCH_POLICY,
    CheckpointRecord,
    Connector,
    PolicyRecord,
)
from rllib_restore_fix.storage.rllib_paths import POLICY_STACK_DIRECTORY, TF_LEARNER_DIRECTORY

_COUNTERS = ("global_timestep", "num_grad_updates", "current_kl_coeff")
_RLLIB_CONNECTORS = re.compile(
    "(ClipReward|FlattenData|(Concurrent)?MeanStdObservationFilter|ViewRequirement)AgentConnector|"
    "(ObsPreprocessor|StateBuffer|ConvertToNumpy|(Normalize|Clip|Immutable)Actions)Connector"
)


def read_single_file(files: CheckpointFiles, name: str, record: CheckpointRecord) -> None:
    """Populate `record` from the checkpoint file `name`, and from Tune's files next to it."""
    state = files.load_file(name)
    worker = state["worker"]
    if isinstance(worker, bytes):
        with translate_parse_errors(files.directory / name):
            worker = object_stubs.load_pickle(worker)
    metadata = get_fields(files.load_file(f"{name}.tune_metadata")) if files.has_file(f"{name}.tune_metadata") else {}
    result = get_fields(metadata.get("last_result"))
    # Until Ray 2 the file has no config. Tune stores one in the last result and one in the trial directory.
    config = worker.get("policy_config") or result.get("config")
    if config is None and files.has_file("../params.pkl"):
        config = files.load_file("../params.pkl")
    record.config, record.code = values.split_settings_and_code(config)
    record.iteration = int(metadata.get("iteration", name.rpartition("-")[2]))
    record.ray_version = str(metadata["ray_version"]) if "ray_version" in metadata else None
    record.counters = values.select_integers(result.get("info")) | values.select_integers(state.get("counters"))
    record.has_buffer = object_stubs.REPLAY_BUFFER_KEY in state
    for policy_id, policy in worker["state"].items():
        cls, observation_space, action_space, policy_config = _get_spec_fields(
            get_fields(worker.get("policy_specs")).get(policy_id)
        )
        policy_config = values.split_settings_and_code(policy_config)[0]
        merged_config = (
            record.config
            | policy_config
            | {"model": get_fields(record.config.get("model")) | get_fields(policy_config.get("model"))}
        )
        spec = {"observation_space": observation_space, "action_space": action_space, "config": merged_config}
        policy_state = _normalize_policy_state(policy) | {"policy_spec": spec}
        record.policies[str(policy_id)] = _parse_policy(record, str(policy_id), policy_state, worker)
        record.algorithm = record.algorithm or values.infer_algorithm_name(cls)
    if record.algorithm == "A3C" and "microbatch_size" in record.config:
        record.algorithm = "A2C"  # A2C and A3C use the same policy class.


def _get_spec_fields(spec: object) -> tuple[Any, ...]:
    if isinstance(spec, ObjectStub) and len(spec.arguments) == 4:
        return spec.arguments
    return tuple(map(get_fields(spec).get, ("policy_class", "observation_space", "action_space", "config")))


def _normalize_policy_state(state: object) -> dict[str, Any]:
    """Return `state` with a "weights" key. Before Ray 1.5, a policy's state is the weights themselves."""
    if isinstance(state, dict) and "weights" in state:
        return state
    return {"weights": state, "_optimizer_variables": get_fields(state).get("_optimizer_variables")}


def read_algorithm(files: CheckpointFiles, name: str, record: CheckpointRecord) -> None:
    """Populate `record` from an algorithm's directory."""
    record.ray_version = files.read_ray_version()
    state: dict[str, Any] = {}
    with read_optional(record, "counters"):
        state = dict(files.load_state("", "algorithm_state"))
        record.counters = values.select_integers(state.get("counters"))
        # In early releases of Ray 2, only Tune's metadata has the iteration.
        metadata = files.load_file(".tune_metadata") if files.has_file(".tune_metadata") else {}
        record.iteration = int(state.get("training_iteration", metadata.get("iteration", 0)))
    with read_optional(record, "config"):
        record.config, record.code = values.split_settings_and_code(state["config"])
        classes = state.get("algorithm_class"), state["config"], record.code.get("class")
        record.algorithm = values.infer_algorithm_name(*classes)
    record.has_buffer = object_stubs.REPLAY_BUFFER_KEY in state
    add_policies(files, record, get_fields(state.get("worker")))
    if not record.policies:
        modules.add_legacy_modules(files, TF_LEARNER_DIRECTORY, record)


def add_policies(files: CheckpointFiles, record: CheckpointRecord, worker: dict[str, Any]) -> None:
    """Add the policies in an algorithm's directory to `record`. `worker` is the rollout worker's state."""
    for policy_id in files.list_directories(POLICY_STACK_DIRECTORY):
        with read_optional(record, "weights", policy_id):
            state = files.load_state(f"{POLICY_STACK_DIRECTORY}/{policy_id}", "policy_state")
            _add_policy(record, policy_id, state, worker)


def read_policy_directory(files: CheckpointFiles, name: str, record: CheckpointRecord) -> None:
    """Populate `record` from the directory of one policy."""
    state = files.load_state("", "policy_state")
    record.ray_version = files.read_ray_version()
    record.config, record.code = values.split_settings_and_code(get_fields(state.get("policy_spec")).get("config"))
    _add_policy(record, str(record.config.get("__policy_id", DEFAULT_POLICY)), state, {})


def _add_policy(record: CheckpointRecord, policy_id: str, state: dict[str, Any], worker: dict[str, Any]) -> None:
    policy = record.policies[policy_id] = _parse_policy(record, policy_id, state, worker)
    if record.algorithm is None and policy.weights:
        cls = get_fields(state.get("policy_spec")).get("policy_class")
        # This package stores the class as the argument of a `restorable_policy` call.
        record.algorithm = values.infer_algorithm_name(*getattr(cls, "arguments", ()), cls)


def _parse_policy(
    record: CheckpointRecord, policy_id: str, state: dict[str, Any], worker: dict[str, Any]
) -> PolicyRecord:
    spec = get_fields(state.get("policy_spec"))
    policy = PolicyRecord(TORCH_POLICY, {}, config=values.split_settings_and_code(spec.get("config"))[0])
    policy.observation_space = values.parse_space(spec.get("observation_space"))
    policy.action_space = values.parse_space(spec.get("action_space"))
    with read_optional(record, "weights", policy_id):
        _add_weights(policy, state["weights"])
    if policy.weights and (optimizer_variables := state.get("_optimizer_variables")) is not None:
        with read_optional(record, "optimizers", policy_id):
            _add_optimizers(policy, state["weights"], optimizer_variables)
    with read_optional(record, "counters", policy_id):
        policy.counters = {
            key: float(state[key]) for key in _COUNTERS if isinstance(state.get(key), np.ndarray | int | float)
        }
    with read_optional(record, "connectors", policy_id):
        pipelines = filter(None, get_fields(state.get("connector_configs")).values())
        connectors = [connector for _, pipeline in pipelines for connector in pipeline]
        for name, _ in connectors:
            if not _RLLIB_CONNECTORS.fullmatch(name):
                record.connectors.setdefault(policy_id, []).append(Connector(name, {}))
        # The connector's filter is the one that is applied. The worker's may have stopped syncing with it.
        filters = [*(options for _, options in connectors), get_fields(worker.get("filters")).get(policy_id)]
        filter_record = next(filter(None, map(values.parse_filter, filters)), None)
        policy.filters = {None: filter_record} if filter_record else {}
    return policy


def _add_weights(policy: PolicyRecord, weights: Any) -> None:
    if isinstance(weights, list) and all(isinstance(item, np.ndarray | str | float | int) for item in weights):
        parsed = keras_lists.parse_policy(list(map(convert_to_array, weights)), (), policy.config)
        policy.dialect, policy.weights = TF_POLICY, parsed.weights
    elif scope := _find_variable_scope(weights):
        policy.dialect, policy.weights = TF_POLICY, values.strip_variable_scope(weights, scope)
    else:
        # Ray versions that deprecate these settings store -1, which is truthy.
        if True in (policy.config.get("_enable_new_api_stack"), policy.config.get("_enable_rl_module_api")):
            policy.dialect = MODULE
        policy.weights = values.parse_weights(weights)


def _add_optimizers(policy: PolicyRecord, weights: object, variables: Any) -> None:
    if policy.dialect != TF_POLICY:
        policy.optimizers = {str(index): values.parse_torch_optimizer(item) for index, item in enumerate(variables)}
    elif scope := _find_variable_scope(weights):
        policy.optimizers = values.parse_graph_optimizers(values.strip_variable_scope(variables or {}, scope))
    else:
        # The optimizer's variables also have the names of the weights.
        parsed = keras_lists.parse_policy(list(policy.weights.values()), variables, policy.config)
        policy.weights, policy.optimizers = parsed.weights, parsed.optimizers


def _find_variable_scope(weights: object) -> str | None:
    """Return the scope of the variables if `weights` are those of a TensorFlow graph."""
    names = [name for name in weights if name != "_optimizer_variables"] if isinstance(weights, dict) else []
    if names and all(isinstance(name, str) and "/" in name for name in names):
        return str(names[0].partition("/")[0])
    return None

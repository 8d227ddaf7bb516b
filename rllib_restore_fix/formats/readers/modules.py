"""Reads the Learner stack's layouts: the directory of an algorithm, or of one or several RLModules."""

import posixpath
from typing import Any

from rllib_restore_fix.formats.layouts import PIPELINES, RUNNER_DIRECTORIES
from rllib_restore_fix.formats.parsers.object_stubs import get_fields
from rllib_restore_fix.formats.readers import values
from rllib_restore_fix.formats.readers.files import CheckpointFiles
from rllib_restore_fix.formats.readers.optional import read_optional
from rllib_restore_fix.formats.records import DEFAULT_POLICY, MODULE, CheckpointRecord, Connector, PolicyRecord
from rllib_restore_fix.storage.rllib_paths import CONSTRUCTOR_FILE, LEARNER_DIRECTORY, MODULES_DIRECTORY

_LIFETIME_STEPS_KEY = "num_env_steps_sampled_lifetime"


def read_algorithm(files: CheckpointFiles, name: str, record: CheckpointRecord) -> None:
    """Populate `record` from an algorithm's directory."""
    # The smallest files come first, so that `record` is as complete as possible if one exceeds a limit.
    record.ray_version = files.read_ray_version()
    with read_optional(record, "config"):
        cls, arguments, keywords = _load_constructor(files, "")
        config = arguments[0] if arguments else keywords["config"]
        record.config, record.code = values.split_settings_and_code(config)
        record.algorithm = values.infer_algorithm_name(config, record.code.get("class"), cls)
    _add_modules(files, MODULES_DIRECTORY, record)
    with read_optional(record, "counters"):
        state = files.load_state("", "algorithm_state")
        record.iteration = int(state.get("training_iteration", 0))
        record.counters = {"num_env_steps_sampled": _parse_lifetime_steps(state.get("metrics_logger"))}
    with read_optional(record, "optimizers"):
        _add_optimizers(files.load_state(LEARNER_DIRECTORY, "state"), record)
    for runner in RUNNER_DIRECTORIES:
        if files.has_file(posixpath.join(runner, f"{PIPELINES[0]}_connector", CONSTRUCTOR_FILE)):
            with read_optional(record, "connectors"):
                _add_connectors(files, runner, record)
            break


def read_module_directory(files: CheckpointFiles, name: str, record: CheckpointRecord) -> None:
    """Populate `record` from the directory of an RLModule or a MultiRLModule."""
    record.ray_version = files.read_ray_version()
    _add_modules(files, "", record)


def _load_constructor(files: CheckpointFiles, directory: str) -> tuple[Any, Any, dict[str, Any]]:
    stored = files.load_file(posixpath.join(directory, CONSTRUCTOR_FILE))
    arguments, keywords = stored["ctor_args_and_kwargs"]
    return stored["class"], arguments, keywords


def _parse_lifetime_steps(metrics: object) -> int:
    """Depending on the Ray version, the key is a tuple or a string, and the count is a number or a list to sum."""
    entries = dict(get_fields(metrics).get("stats", {}))
    # Where both counts exist, as before Ray 2.40, RLlib uses the one at the top level.
    for path in ((_LIFETIME_STEPS_KEY,), ("env_runners", _LIFETIME_STEPS_KEY)):
        if stats := entries.get(path) or entries.get("--".join(path)):
            return int(stats["lifetime_sum"] if "lifetime_sum" in stats else sum(stats["values"]))
    return 0


def _add_optimizers(learner: dict[str, Any], record: CheckpointRecord) -> None:
    for key, entry in get_fields(learner.get("optimizer")).items():
        # Choose the longest match, because one module's id may be a prefix of another's.
        module_id = max((name for name in record.policies if key.startswith(f"{name}_")), key=len, default=None)
        if module_id is not None and isinstance(entry, dict):
            with read_optional(record, "optimizers", module_id):
                optimizer = values.parse_torch_optimizer(entry["state"] if "module_id" in entry else entry)
                record.policies[module_id].optimizers[key.removeprefix(f"{module_id}_")] = optimizer


def _add_modules(files: CheckpointFiles, directory: str, record: CheckpointRecord) -> None:
    children = {name: posixpath.join(directory, name) for name in files.list_directories(directory)}
    # A directory that has neither file is the user's own.
    children = {
        name: child
        for name, child in children.items()
        if files.find_state_file(child, "module_state") or files.has_file(f"{child}/{CONSTRUCTOR_FILE}")
    }
    for name, child in (children or {DEFAULT_POLICY: directory}).items():
        state_file = files.require_state_file(child, "module_state")
        policy = record.policies[name] = PolicyRecord(MODULE, {}, config=dict(record.config))
        with read_optional(record, "weights", name):
            policy.weights = values.parse_weights(files.load_file(state_file))
        with read_optional(record, "config", name):
            _add_module_config(files, child, policy, record)


def _add_module_config(files: CheckpointFiles, directory: str, policy: PolicyRecord, record: CheckpointRecord) -> None:
    cls, arguments, keywords = _load_constructor(files, directory)
    # Until Ray 2.38 a module takes one config object.
    module_config = get_fields(arguments[0]) if arguments else get_fields(keywords.get("config")) or keywords
    model = values.split_settings_and_code(module_config.get("model_config", module_config.get("model_config_dict")))[0]
    policy.config |= {"_model_config": model, "inference_only": module_config.get("inference_only") is True}
    policy.observation_space = values.parse_space(module_config.get("observation_space"))
    policy.action_space = values.parse_space(module_config.get("action_space"))
    record.algorithm = record.algorithm or values.infer_algorithm_name(cls)
    if not cls.name.startswith("ray.rllib.algorithms."):
        record.code["_rl_module_spec"] = cls.name


def _add_connectors(files: CheckpointFiles, runner: str, record: CheckpointRecord) -> None:
    for pipeline in PIPELINES:
        pipeline_directory = posixpath.join(runner, f"{pipeline}_connector")
        constructors = _load_constructor(files, pipeline_directory)[2].get("connectors")
        if constructors is None:  # Before Ray 2.39, only each connector's own directory has its class.
            names = files.list_directories(pipeline_directory)
            constructors = [_load_constructor(files, f"{pipeline_directory}/{name}") for name in names]
        record.connectors[pipeline] = [
            Connector(cls.name, values.split_settings_and_code(options)[0]) for cls, _, options in constructors
        ]
    directory = posixpath.join(runner, f"{PIPELINES[0]}_connector")
    observation_space, action_space = map(values.parse_space, _load_constructor(files, directory)[1])
    is_multi_agent = any(
        connector.name.endswith(".AgentToModuleMapping") for connector in record.connectors[PIPELINES[0]]
    )
    if is_multi_agent:
        record.agent_spaces = {"observation": observation_space, "action": action_space}
    states = [files.load_state(f"{directory}/{name}", "state") for name in files.list_directories(directory)]
    filters = {agent: values.parse_filter(state[agent]) for state in map(get_fields, states) for agent in state}
    for policy in record.policies.values():
        policy.filters = {agent: filter_record for agent, filter_record in filters.items() if filter_record}
        if not is_multi_agent:
            policy.observation_space = observation_space or policy.observation_space


def add_legacy_modules(files: CheckpointFiles, learner: str, record: CheckpointRecord) -> None:
    """Add the RLModules of Ray 2.4 to 2.32, which saved a Learner next to the Policy stack's files."""
    for name in files.list_directories(f"{learner}/module_state"):
        directory = f"{learner}/module_state/{name}"
        if state_file := files.find_state_file(f"{directory}/module_state_dir", "module_state"):
            weights = values.parse_weights(files.load_file(state_file))
        else:
            weights = files.load_tensor_bundle(f"{directory}/module_state_dir/module_state").tensors
        policy = record.policies[name] = PolicyRecord(MODULE, weights, config=record.config)
        with read_optional(record, "config", name):
            spec = files.load_file(f"{directory}/rl_module_metadata.json")["module_spec_dict"]["module_config"]
            policy.observation_space = values.parse_space(spec["observation_space"])
            policy.action_space = values.parse_space(spec["action_space"])

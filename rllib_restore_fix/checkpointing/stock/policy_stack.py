"""Reads a stock checkpoint of the Policy stack."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.policy.policy import PolicySpec

from rllib_restore_fix.checkpointing.snapshot import Snapshot, StoredConfig
from rllib_restore_fix.checkpointing.stock.files import unpickle_file
from rllib_restore_fix.compat.config_state import build_config_from_state, get_config_state
from rllib_restore_fix.config.fingerprint import fingerprint_settings
from rllib_restore_fix.errors import RestoreError
from rllib_restore_fix.serialization.bundle import Bundle
from rllib_restore_fix.serialization.columns import PickledValue, UnavailableValue
from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.state.codec.portable_class import unwrap_class
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.state.common import torch_optimizer
from rllib_restore_fix.state.common.modules import attach_fingerprint
from rllib_restore_fix.state.common.user_state import UserState
from rllib_restore_fix.state.core.workers import DRIVER, EVAL_RUNNER, LOCAL_RUNNER, WorkerId
from rllib_restore_fix.state.policy_stack import tf_optimizers, user, values
from rllib_restore_fix.state.policy_stack.connectors import get_filter_state
from rllib_restore_fix.state.policy_stack.modules import POLICY_MAPPING, get_policy_overrides
from rllib_restore_fix.state.policy_stack.per_policy import fingerprint_policy_settings
from rllib_restore_fix.state.replay.restore import convert_stock_buffer
from rllib_restore_fix.storage.rllib_paths import ALGORITHM_FILE, POLICY_FILE, POLICY_STACK_DIRECTORY


def read_stock_config(directory: Path) -> StoredConfig:
    """Read the class and config of the checkpoint in `directory`."""
    return _extract_config(read_algorithm_state(directory))


def read_algorithm_state(directory: Path) -> dict[str, Any]:
    """Unpickle the algorithm's state file. Raises `RestoreError` if it is missing or cannot be loaded."""
    if not (directory / ALGORITHM_FILE).exists():
        raise RestoreError(
            f"{directory} has no {ALGORITHM_FILE}. Pass the checkpoint of an entire algorithm, in pickle format."
        )
    return dict(unpickle_file(directory / ALGORITHM_FILE, pickling.loads_with_placeholders))


def read_stock_snapshot(directory: Path, current_config: AlgorithmConfig) -> Snapshot:
    """Read the checkpoint in `directory` into the parts that a full-state save would have written."""
    algorithm_state = read_algorithm_state(directory)
    worker_state, config_state = algorithm_state["worker"], _extract_config(algorithm_state).state
    built_ids = list(config_state["policies"])
    policy_files = {
        policy_id: directory / POLICY_STACK_DIRECTORY / policy_id / POLICY_FILE
        for policy_id in worker_state["policy_ids"]
    }
    policy_states = {
        policy_id: unpickle_file(file, pickling.loads_with_placeholders)
        for policy_id, file in policy_files.items()
        if file.exists()
    }
    runner_states: dict[str, Any] = defaultdict(dict)
    for policy_id, policy_state in policy_states.items():
        for part_name, part_state in _convert_policy_state(policy_state).items():
            runner_states[part_name][policy_id] = part_state

    update_counts = {policy_id: state.get("num_grad_updates", 0) for policy_id, state in policy_states.items()}
    global_vars = {
        "timestep": algorithm_state.get("counters", {}).get("num_env_steps_sampled", 0),
        "num_grad_updates_per_policy": defaultdict(int, update_counts),
    }
    runner_states["counters"] = {"policies": runner_states["counters"], "worker": {"global_vars": global_vars}}
    filter_states = {
        policy_id: get_filter_state(observation_filter)
        for policy_id, observation_filter in worker_state["filters"].items()
        if hasattr(observation_filter, "running_stats")
    }
    if filter_states:
        runner_states["connectors"] = {"filters": filter_states, "users": {}}

    added_specs = {}
    if added_ids := [policy_id for policy_id in policy_states if policy_id not in built_ids]:
        saved_config = build_config_from_state(config_state)
        added_specs = {policy_id: _convert_spec(policy_states[policy_id], saved_config) for policy_id in added_ids}
    policy_mapping = {attribute: attach_fingerprint(worker_state[attribute]) for attribute in POLICY_MAPPING}
    runner_states["modules"] = {
        "names": sorted({*policy_states, *(policy_id for policy_id in built_ids if policy_id in policy_files)}),
        "added": added_specs,
        "routing": policy_mapping,
    }
    worker_states = {LOCAL_RUNNER: dict(runner_states)}
    if "eval_policy_mapping_fn" in algorithm_state:
        eval_mapping = {"policy_mapping_fn": attach_fingerprint(algorithm_state["eval_policy_mapping_fn"])}
        eval_modules = runner_states["modules"] | {"routing": policy_mapping | eval_mapping}
        worker_states[WorkerId(EVAL_RUNNER, 0)] = {"modules": eval_modules}

    snapshot = build_snapshot(algorithm_state, worker_states, built_ids)
    if omitted_ids := sorted(policy_files.keys() - policy_states.keys()):
        snapshot.lost["weights"] = (
            f"those of {', '.join(omitted_ids)} were omitted by checkpoint_trainable_policies_only"
        )
    return snapshot


def build_snapshot(
    algorithm_state: dict[str, Any], worker_states: dict[WorkerId, dict[str, Any]], built_modules: list[str]
) -> Snapshot:
    """Combine the content of the algorithm's state file with the parts of its learner or runners."""
    counters, iteration = algorithm_state.get("counters", {}), algorithm_state.get("training_iteration", 0)
    driver_states: dict[str, Any] = {"counters": {"_iteration": iteration, "_counters": dict(counters)}}
    if custom_state := {key: algorithm_state[key] for key in algorithm_state.keys() - user.STOCK_ALGORITHM_KEYS}:
        driver_states["user_state"] = _make_user_state(custom_state)
    config_state = _extract_config(algorithm_state).state
    settings = {}
    if not isinstance(config_state["class"], UnavailableValue):
        settings = fingerprint_settings(build_config_from_state(config_state))
    buffer_state = algorithm_state.get("local_replay_buffer")
    return Snapshot(
        iteration=iteration,
        env_steps=counters.get("num_env_steps_sampled", 0),
        worker_states={
            worker_id: Bundle.encode(states, CODEC).to_bytes()
            for worker_id, states in (worker_states | {DRIVER: driver_states}).items()
        },
        envs_per_runner={},
        settings=settings,
        built_settings=settings,
        built_modules=built_modules,
        buffers={"local_replay_buffer": convert_stock_buffer(buffer_state, config_state)} if buffer_state else {},
        lost={"counters": "a stock checkpoint does not contain the total time"},
        is_stock=True,
    )


def _extract_config(algorithm_state: dict[str, Any]) -> StoredConfig:
    cls, config = algorithm_state["algorithm_class"], algorithm_state["config"]
    config_state = get_config_state(config) if isinstance(config, AlgorithmConfig) else config
    return StoredConfig(cls if isinstance(cls, UnavailableValue) else unwrap_class(cls), config_state)


def _convert_spec(policy_state: dict[str, Any], algorithm_config: AlgorithmConfig) -> PickledValue | UnavailableValue:
    policy_class = policy_state["policy_spec"]["policy_class"]
    if isinstance(policy_class, UnavailableValue):
        return policy_class
    spec = PolicySpec.deserialize(policy_state["policy_spec"])
    observation_space = getattr(spec.observation_space, "original_space", spec.observation_space)
    overrides = get_policy_overrides(spec.config, algorithm_config)
    return PickledValue("a policy's spec", (spec.policy_class, observation_space, spec.action_space, overrides))


def _make_user_state(custom_state: dict[str, Any]) -> UserState:
    """Wrap the keys that a subclass added to RLlib's state."""
    return {"states": {user.CUSTOM_STATE_KEY: PickledValue(user.CUSTOM_STATE_KEY, custom_state)}, "unsaved": {}}


def _convert_policy_state(policy_state: dict[str, Any]) -> dict[str, Any]:
    """Split the result of `Policy.get_state` into parts, by part name."""
    config, weights = policy_state["policy_spec"]["config"], policy_state["weights"]
    if config["framework"] != "torch" and isinstance(weights, dict | list):
        weights = values.index_by_position(map(np.asarray, weights.values() if isinstance(weights, dict) else weights))
    counter_names = [name for name in ("global_timestep", "num_grad_updates") if name in policy_state]
    parts: dict[str, Any] = {
        "weights": {"state": weights},
        "counters": {name: int(policy_state[name]) for name in counter_names},
    }
    if "_optimizer_variables" in policy_state or config["framework"] != "torch":
        parts["optimizers"] = _convert_optimizers(policy_state, config["framework"])
    if "current_kl_coeff" in policy_state:
        entry = {"setting": fingerprint_policy_settings(config, "kl_coeff"), "value": policy_state["current_kl_coeff"]}
        parts["coefficients"] = {"adapted": {"kl_coeff": entry, "kl_coeff_val": entry}}
    if custom_state := {key: policy_state[key] for key in policy_state.keys() - user.STOCK_POLICY_KEYS}:
        parts["policy_state"] = _make_user_state(custom_state)
    return parts


def _convert_optimizers(policy_state: dict[str, Any], framework: str) -> dict[str, Any]:
    saved = policy_state.get("_optimizer_variables") or {}
    if framework == "torch":
        return {str(index): torch_optimizer.convert_stock_state(state) for index, state in enumerate(saved)}
    if framework == "tf2":
        return {"0": {"slots": values.index_by_position(values.read_variables(None, saved))}} if saved else {}
    scope = policy_state["policy_spec"]["config"]["__policy_id"]
    return {
        tf_optimizers.GRAPH_KEY: {tf_optimizers.strip_scope(name, scope): np.asarray(saved[name]) for name in saved}
    }

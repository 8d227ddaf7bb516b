"""Writes RLlib's own files, so that the directory is also a valid stock checkpoint."""

from __future__ import annotations

import json
import types
from typing import TYPE_CHECKING, Any

import ray
from ray.rllib.policy.policy import Policy
from ray.rllib.utils.checkpoints import CHECKPOINT_VERSION

from rllib_restore_fix.config.fingerprint import compute_fingerprint
from rllib_restore_fix.errors import ConfigError
from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.state.codec.portable_class import make_portable_class, unwrap_class
from rllib_restore_fix.state.core.run_context import get_save_cache
from rllib_restore_fix.state.core.workers import RUNNER, get_local_worker
from rllib_restore_fix.state.policy_stack.mixins import make_portable_state
from rllib_restore_fix.state.policy_stack.user import MIXIN_KEY
from rllib_restore_fix.storage.rllib_paths import ALGORITHM_FILE, METADATA_FILE, POLICY_STACK_DIRECTORY

if TYPE_CHECKING:
    from pathlib import Path

    from packaging.version import Version
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.utils.filter import Filter

# The keys of a policy's state that change between saves even if the policy is not used.
_VOLATILE_KEYS = ("connector_configs", MIXIN_KEY)
# Replaces `self` in `Policy.export_checkpoint`, which reads only this setting when it is given a state.
_SWAPPED_OUT_POLICY_STUB: Any = types.SimpleNamespace(config={"export_native_model_files": False})


def write_rllib_files(algorithm: Algorithm, directory: Path, **options: object) -> None:
    """Write the files of a stock checkpoint into `directory`.

    `Algorithm.save_checkpoint` is not used, because it swaps policies and stores the path of the staging directory.

    Raises:
        ConfigError: One of `options`, the arguments of `save_to_path`, is set.
    """
    if any(options.values()):
        raise ConfigError(f"The Policy stack does not support these save options: {', '.join(options)}.")
    state = algorithm.__getstate__()
    policy_states = state["worker"].pop("policy_states")
    # RLlib lists the frozen policies even when it omits their files, and then cannot load the checkpoint.
    state["worker"]["policy_ids"] = list(policy_states)
    write_algorithm_files(algorithm, directory, state, CHECKPOINT_VERSION)
    worker = get_local_worker(algorithm, RUNNER)
    cached_policies, frozen_policies = worker.policy_map.cache, get_save_cache(algorithm).frozen_policies
    for policy_id in frozen_policies.keys() - policy_states.keys():
        del frozen_policies[policy_id]
    for policy_id, policy_state in policy_states.items():
        if worker.is_policy_to_train and not worker.is_policy_to_train(policy_id, None):
            cache_entry = frozen_policies.setdefault(policy_id, {})
            policy_state |= _get_first_saved_fields(policy_state, worker.filters.get(policy_id), cache_entry)
        policy_directory = str(directory / POLICY_STACK_DIRECTORY / policy_id)
        portable_state = make_portable_state(policy_state)
        if policy_id in cached_policies:
            cached_policies[policy_id].export_checkpoint(policy_directory, policy_state=portable_state)
        else:
            Policy.export_checkpoint(_SWAPPED_OUT_POLICY_STUB, policy_directory, policy_state=portable_state)


def _get_first_saved_fields(
    policy_state: dict[str, Any], observation_filter: Filter | None, cache_entry: dict[str, Any]
) -> dict[str, Any]:
    """Return a frozen policy's `_VOLATILE_KEYS` as of the first save with its weights, filter and step count.

    With these values its file stays identical between saves and can be reused. The sidecar has the current values.
    """
    observation_count = getattr(getattr(observation_filter, "running_stats", None), "n", None)
    version = compute_fingerprint([policy_state["weights"], observation_count, policy_state.get("global_timestep")])
    if cache_entry.get("version") != version:
        fields = {key: policy_state[key] for key in _VOLATILE_KEYS if key in policy_state}
        cache_entry.update(version=version, fields=fields)
    return dict(cache_entry["fields"])


def write_algorithm_files(algorithm: Algorithm, directory: Path, state: dict[str, Any], version: Version) -> None:
    """Write `state` from `Algorithm.__getstate__`, modifying it, and RLlib's metadata for the format `version`."""
    state.pop("local_replay_buffer", None)  # The sidecar contains it.
    state |= {
        "algorithm_class": make_portable_class("restorable", unwrap_class(type(algorithm))),
        "checkpoint_version": version,
    }
    (directory / ALGORITHM_FILE).write_bytes(pickling.dumps(state))
    metadata = {
        "type": "Algorithm",
        "checkpoint_version": str(version),
        "format": "cloudpickle",
        "state_file": ALGORITHM_FILE,
        "policy_ids": state.get("worker", {}).get("policy_ids", []),
        "ray_version": ray.__version__,
        "ray_commit": ray.__commit__,
    }
    (directory / METADATA_FILE).write_text(json.dumps(metadata))

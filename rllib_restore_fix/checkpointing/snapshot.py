"""The in-memory form of a checkpoint, and the schema of its "run" and "config" sidecar files."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict, cast

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_restore_fix import compat
from rllib_restore_fix.compat.config_state import get_config_state
from rllib_restore_fix.redaction import redact
from rllib_restore_fix.serialization.bundle import DetachedBundle
from rllib_restore_fix.serialization.columns import Codec, UnavailableValue
from rllib_restore_fix.state.codec.portable_class import unwrap_class
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.state.common.modules import MUTABLE_SETTING_KEYS
from rllib_restore_fix.state.core.part import REPLAY_BUFFER
from rllib_restore_fix.state.core.run_context import RunMetadata
from rllib_restore_fix.state.core.workers import WorkerId, count_envs_per_runner
from rllib_restore_fix.state.replay.incremental.buffer import BufferFiles, SavedBuffer
from rllib_restore_fix.storage.chunks import ChunkReader
from rllib_restore_fix.storage.manifest import CheckpointInfo, get_sidecar_name
from rllib_restore_fix.storage.progress import show_progress

# The names of two sidecar files.
RUN_SIDECAR, CONFIG_SIDECAR = "run", "config"
# In the "config" sidecar, this key has the `_ConstructorState`. Every other key is an attribute of the config.
_CONSTRUCTOR_KEY = ""


class RunState(TypedDict):
    """The content of the "run" sidecar."""

    envs_per_runner: dict[str, int]
    built_settings: dict[str, Any]
    """The initial fingerprints of the settings that training has changed."""
    built_modules: list[str]
    learning_resumes_at: int
    last_result: dict[str, Any]
    """The latest result of `train`, without its "config"."""


class _ConstructorState(TypedDict):
    algorithm_class: type[Algorithm] | UnavailableValue
    requested: dict[str, Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass
class Snapshot:
    """The saved state of an algorithm and its workers."""

    iteration: int
    env_steps: int
    worker_states: dict[WorkerId, bytes | DetachedBundle]
    """The encoded parts of each worker, which are decoded in the process of the worker that receives them."""
    envs_per_runner: dict[str, int]
    settings: dict[str, Any]
    """The fingerprint of each setting at the save."""
    built_settings: dict[str, Any]
    """The fingerprint of each setting when the saved algorithm was built."""
    built_modules: list[str]
    run_state: RunState | None = None
    """None for a stock checkpoint."""
    buffers: dict[str, SavedBuffer] = field(default_factory=dict)
    lost: dict[str, str] = field(default_factory=dict)
    is_stock: bool = False
    has_other_ray: bool = False


@dataclass
class StoredConfig:
    """The class, config and constructor arguments of a saved algorithm."""

    algorithm_class: type[Algorithm] | UnavailableValue
    state: dict[str, Any]
    """The config as `get_config_state` returns it. A value that cannot be loaded is an `UnavailableValue`."""
    requested: dict[str, Any] = field(default_factory=dict)
    """The values that the config had before it was scaled down to a cluster."""
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    """The redacted value of each setting that the installed Ray does not accept."""


def capture_run_state(algorithm: Algorithm, metadata: RunMetadata, settings: Mapping[str, object]) -> RunState:
    """Return the content of the "run" sidecar. `settings` are the fingerprints of the current config."""
    last_result: dict[str, Any] = algorithm._last_result or {}
    return {
        "envs_per_runner": count_envs_per_runner(algorithm),
        "built_settings": {key: value for key, value in metadata.built_settings.items() if settings.get(key) != value},
        "built_modules": list(metadata.built_config["policies"]),
        "learning_resumes_at": metadata.learning_resumes_at,
        "last_result": {key: value for key, value in last_result.items() if key != "config"},
    }


def read_snapshot(directory: Path, info: CheckpointInfo, with_buffers: bool, codec: Codec = CODEC) -> Snapshot:
    """Read the sidecar files in `directory`. The workers' states can be decoded while that directory exists."""
    worker_ids = [WorkerId(role, index) for role, indices in info["sites"].items() for index in indices]
    buffers, losses = {}, dict(info["lost"])
    with show_progress(f"Reading {directory}") as advance:
        reader = ChunkReader(directory, codec, advance)
        run_state = cast(RunState, reader.read_bundle(get_sidecar_name(RUN_SIDECAR))[0])
        worker_states: dict[WorkerId, bytes | DetachedBundle] = {
            worker_id: reader.detach_bundle(get_sidecar_name(str(worker_id))) for worker_id in worker_ids
        }
        if with_buffers:
            for name in info["replay_steps"]:
                values, index_losses = reader.read_bundle(get_sidecar_name(name))
                buffers[name] = BufferFiles.load(values[REPLAY_BUFFER], reader)
                losses = index_losses | reader.lost | losses
    # Earlier releases stored fingerprints without redaction, and the current ones are compared with these.
    return Snapshot(
        iteration=info["iteration"],
        env_steps=info["env_steps"],
        worker_states=worker_states,
        envs_per_runner=run_state["envs_per_runner"],
        settings=redact(info["settings"]),
        built_settings=redact(info["settings"] | run_state["built_settings"]),
        built_modules=run_state["built_modules"],
        run_state=run_state,
        buffers=buffers,
        lost=losses,
    )


def copy_mutable_settings(config: AlgorithmConfig) -> dict[str, Any]:
    """Return the current values of the settings that training may change, with dicts copied."""
    state = get_config_state(config)
    values = {key: state[key] for key in MUTABLE_SETTING_KEYS if key in state}
    return {key: copy.copy(value) if isinstance(value, dict) else value for key, value in values.items()}


def capture_config(algorithm: Algorithm, metadata: RunMetadata) -> dict[str, Any]:
    """Return the content of the "config" sidecar.

    Each setting is a separate value, so a class that cannot be imported later affects only the setting that names it.
    """
    arguments, keywords = compat.get_constructor_arguments(algorithm)
    # The initial modules are stored. A restore adds the later ones in the same way that training did.
    state = get_config_state(compat.get_config(algorithm)) | metadata.built_config
    state.pop("_per_module_overrides", None)  # A cache.
    constructor: _ConstructorState = {
        "algorithm_class": unwrap_class(type(algorithm)),
        "requested": metadata.requested,
        "arguments": tuple(arguments[1:]),
        "keywords": {key: value for key, value in keywords.items() if key != "config"},
    }
    return {_CONSTRUCTOR_KEY: constructor, **state}


def read_config(directory: Path) -> StoredConfig:
    """Read the "config" sidecar in `directory`."""
    state = ChunkReader(directory, CODEC).read_bundle(get_sidecar_name(CONFIG_SIDECAR))[0]
    constructor: _ConstructorState = state.pop(_CONSTRUCTOR_KEY)
    return StoredConfig(
        algorithm_class=constructor["algorithm_class"],
        state=state,
        requested=constructor["requested"],
        arguments=constructor["arguments"],
        keywords=constructor["keywords"],
    )

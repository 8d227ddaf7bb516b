"""Migrates the full state that this package saved under another Ray or Python version."""

import platform
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.filter import RunningStat

from rllib_restore_fix import compat
from rllib_restore_fix.checkpointing.schemas import make_checking_codec
from rllib_restore_fix.checkpointing.snapshot import Snapshot, read_snapshot
from rllib_restore_fix.formats.readers.values import parse_statistics
from rllib_restore_fix.serialization.bundle import Bundle, read_bundle
from rllib_restore_fix.serialization.columns import UnavailableValue
from rllib_restore_fix.state.codec import pickling
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.state.core.part import REPLAY_BUFFER
from rllib_restore_fix.state.core.workers import DRIVER, RUNNER_ROLES, WorkerId
from rllib_restore_fix.state.environments.snapshot import decode_subprocess_snapshots
from rllib_restore_fix.state.replay.incremental.buffer import EPISODES_ATTRIBUTE, SavedBuffer
from rllib_restore_fix.state.user.process import GRAPH_KEY, USER_STATE_PART, remove_pickled_code
from rllib_restore_fix.storage.manifest import CheckpointInfo
from rllib_restore_fix.storage.rllib_paths import CONSTRUCTOR_FILE
from rllib_restore_fix.transfer.filters import get_running_stats_fields

# These parts store RLlib's objects. If one of those cannot be decoded, the rest of the part is unusable too.
_LOSS_DESCRIPTIONS = {
    "env": "new episodes start",
    "queues": "the queued batches are dropped",
    "metrics": "all but the step count are reset",
}


def read_migrated_snapshot(
    directory: Path, info: CheckpointInfo, with_buffers: bool, config: AlgorithmConfig, has_other_ray: bool
) -> Snapshot:
    """Read a snapshot, and re-encode each worker's state for the installed Ray and Python.

    Everything is decoded here, including nested encoded values, because the caller's `reject_pickled_code` does not
    extend to other processes or later calls. Whatever cannot be loaded becomes an `UnavailableValue`.
    """
    codec = make_checking_codec() if has_other_ray else CODEC
    snapshot = read_snapshot(directory, info, with_buffers, codec)
    snapshot.has_other_ray = has_other_ray
    has_other_python = info["versions"]["python"].split(".")[:2] != list(platform.python_version_tuple()[:2])
    decoded = {worker_id: read_bundle(encoded, codec) for worker_id, encoded in snapshot.worker_states.items()}
    # The workers' metrics are aggregated, so they are restored together or not at all.
    metrics_failure = next((losses["metrics"] for _, losses in decoded.values() if "metrics" in losses), None)
    for worker_id, (states, losses) in decoded.items():
        # The policy mapping functions are also in the config, and the current ones are used.
        losses.pop("modules", None)
        if has_other_ray:
            if metrics_failure:
                losses["metrics"] = metrics_failure
            for name in losses.keys() & _LOSS_DESCRIPTIONS.keys():
                states.pop(name, None)
                losses[name] = f"{_LOSS_DESCRIPTIONS[name]}, because {losses[name]}"
            if metrics_failure:
                states |= _make_step_count_state(worker_id, info["stack"], config, snapshot.env_steps)
            _migrate_filters(states.get("connectors", {}), info["stack"])
        losses = _decode_nested_states(states, has_other_python) | losses
        snapshot.lost = losses | snapshot.lost
        snapshot.worker_states[worker_id] = Bundle.encode(states, CODEC).to_bytes()
    for name, buffer in list(snapshot.buffers.items()):
        _disable_chunk_reuse(buffer)
        if any(isinstance(episode, UnavailableValue) for episode in buffer.attributes.get(EPISODES_ATTRIBUTE, ())):
            del snapshot.buffers[name]
        elif _has_lost_only_metrics(buffer) and REPLAY_BUFFER not in info["lost"]:
            snapshot.lost.setdefault("metrics", snapshot.lost.pop(REPLAY_BUFFER, "the replay buffer's are reset"))
    return snapshot


def find_custom_components_with_code(algorithm: Algorithm, directory: Path) -> list[str]:
    """Return the components that a subclass added, and whose state files in `directory` contain pickled code."""
    from rllib_restore_fix.state.learner_stack.counters import ALGORITHM_COMPONENTS  # Older Ray cannot import it.

    def has_code(name: str) -> bool:
        state_files = (file for file in (directory / name).rglob("*.pkl") if file.name != CONSTRUCTOR_FILE)
        return any(pickling.may_contain_code(file.read_bytes()) for file in state_files)

    names = (name for name, _ in algorithm.get_checkpointable_components() if name not in ALGORITHM_COMPONENTS)
    return list(filter(has_code, names))


def _decode_nested_states(states: dict[str, Any], has_other_python: bool) -> dict[str, str]:
    """Decode or re-encode, in place, the encoded values inside a worker's `states`. Return the losses."""
    losses = {}
    if has_other_python and GRAPH_KEY in states and not remove_pickled_code(states[GRAPH_KEY]):
        del states[GRAPH_KEY]
        losses[USER_STATE_PART] = "the saved attributes contain code that another Python compiled"
    if reason := decode_subprocess_snapshots(states.get("env"), has_other_python):
        losses["env"] = reason
    if swapped_out := states.get("swapped_out_policies"):
        from rllib_restore_fix.state.policy_stack.user import MIXIN_KEY

        for policy_state in swapped_out["states"].values():
            if isinstance(policy_state, dict) and MIXIN_KEY in policy_state:
                parts, part_losses = read_bundle(Bundle(*policy_state[MIXIN_KEY]).to_bytes(), CODEC)
                if part_losses:
                    bundle = Bundle.encode(parts, CODEC)
                    policy_state[MIXIN_KEY] = bundle.nodes, bundle.columns
                    losses["swapped_out_policies"] = next(iter(part_losses.values()))
    return losses


def _has_lost_only_metrics(buffer: SavedBuffer) -> bool:
    return [name for name, value in buffer.attributes.items() if isinstance(value, UnavailableValue)] == ["metrics"]


def _disable_chunk_reuse(buffer: SavedBuffer) -> None:
    """The next save is labelled with the current versions, so it must not reuse chunks that other versions wrote."""
    buffer.files = None
    for child in (buffer.children or {}).values():
        _disable_chunk_reuse(child)


def _make_step_count_state(
    worker_id: WorkerId, stack_name: str, config: AlgorithmConfig, lifetime_steps: int
) -> dict[str, Any]:
    """Return the worker's "metrics" part, if it needs one, for metrics that have only the lifetime step count."""
    logger_class = compat.find_symbol("ray.rllib.utils.metrics.metrics_logger:MetricsLogger")
    if stack_name == compat.LEARNER_STACK and worker_id.role in RUNNER_ROLES:
        return {"metrics": None}
    if stack_name == compat.POLICY_STACK or worker_id != DRIVER or logger_class is None:
        return {}
    metrics = logger_class(**compat.get_metrics_logger_options(config, root=True))
    compat.add_lifetime_steps(metrics, lifetime_steps)
    return {"metrics": metrics.stats if stack_name == compat.LEARNER_STACK else {"metrics": metrics}}


def _migrate_filters(connector_states: dict[str, Any], stack_name: str) -> None:
    """Convert the statistics of each filter whose attributes differ from the installed Ray's `RunningStat`."""
    if stack_name == compat.POLICY_STACK:
        for filter_state in connector_states.get("filters", {}).values():
            if filter_state["running_stats"][0].keys() != vars(RunningStat(())).keys():
                _migrate_policy_filter(filter_state)
        return
    for connector_name, states_by_agent in connector_states.items():
        for filter_state in states_by_agent.values() if "MeanStdFilter" in connector_name else ():
            statistics = filter_state["running_stats"]
            if statistics[0].keys() != RunningStat(()).to_state().keys():
                filter_state.pop("buffer", None)
                filter_state["running_stats"] = [_build_running_stat(fields).to_state() for fields in statistics]


def _migrate_policy_filter(filter_state: dict[str, list[dict[str, Any]]]) -> None:
    for name, statistics in filter_state.items():
        filter_state[name] = [vars(_build_running_stat(fields)) for fields in statistics]
    for fields in filter_state["buffer"]:
        # The buffer is cleared, because the running statistics already include its samples.
        fields.update({key: value * 0 for key, value in fields.items()})


def _build_running_stat(fields: dict[str, Any]) -> RunningStat:
    statistics = parse_statistics(fields)
    running_stat = RunningStat(statistics.mean.shape)
    vars(running_stat).update(get_running_stats_fields(statistics, running_stat))
    return running_stat

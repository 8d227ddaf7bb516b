"""`rllib-restore diff`: compares two checkpoints without importing Ray or running stored code."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import click
import numpy as np
import xxhash

from rllib_restore_fix.cli.checkpoint_summary import PLAIN_CODEC
from rllib_restore_fix.cli.commands.inspect import describe_checkpoint
from rllib_restore_fix.console import sanitize_text
from rllib_restore_fix.formats.discovery import VerifiedCheckpoint, fetch_all_files, find_checkpoint
from rllib_restore_fix.serialization.nested import Children, get_container_items, iter_leaves
from rllib_restore_fix.storage.chunks import ChunkReader
from rllib_restore_fix.storage.manifest import get_sidecar_name

Sections = dict[str, dict[str, Any]]
"""The differences by section title, and then by name."""

_ABSENT = "<absent>"
_PARTS_IN_RECORD = ("weights", "optimizers")
_TRANSITION_KEYS = ("observations", "obs", "actions", "rewards")


@dataclass
class _Contents:
    """The comparable contents of one checkpoint."""

    config: dict[str, Any]
    counters: dict[str, Any]
    replay_steps: dict[str, int]
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    state_fingerprints: dict[str, str] = field(default_factory=dict)
    buffer_fingerprints: dict[str, Counter[str]] = field(default_factory=dict)


@click.command("diff")
@click.argument("first")
@click.argument("second")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def diff_checkpoints(first: str, second: str, as_json: bool) -> None:
    """List the differences between two checkpoints: config, counters, tensors, other state and replay buffers."""
    sections = compare_checkpoints(*(find_checkpoint(path, verify=fetch_all_files) for path in (first, second)))
    click.echo(json.dumps(sections, indent=2) if as_json else _format_sections(sections))


def compare_checkpoints(first_checkpoint: VerifiedCheckpoint, second_checkpoint: VerifiedCheckpoint) -> Sections:
    """Return the differences between two checkpoints. Secret settings are compared and shown in redacted form."""
    first, second = _read_contents(first_checkpoint), _read_contents(second_checkpoint)
    tensor_changes = {
        name: _compare_tensors(first.tensors.get(name), second.tensors.get(name))
        for name in first.tensors | second.tensors
    }
    state_changes = _find_changes(first.state_fingerprints, second.state_fingerprints)
    buffer_changes = {name: _compare_buffers(first, second, name) for name in first.replay_steps | second.replay_steps}
    return {
        "config": _find_changes(first.config, second.config),
        "counters": _find_changes(first.counters, second.counters),
        "tensors": {name: change for name, change in tensor_changes.items() if change},
        "state": {name: _describe_state_change(*change) for name, change in state_changes.items()},
        "buffer": {name: change for name, change in buffer_changes.items() if change},
    }


def _read_contents(checkpoint: VerifiedCheckpoint) -> _Contents:
    record, description = checkpoint.record, describe_checkpoint(checkpoint)
    settings = {key: description[key] for key in ("algorithm", "versions")} | description["settings"]
    contents = _Contents(
        config={".".join(map(str, path)): value for path, value in iter_leaves(settings, _get_dict_items)},
        counters=record.counters | {key: description[key] for key in ("iteration", "env_steps")},
        replay_steps=description.get("replay_steps", {}),
    )
    for policy_id, policy in record.policies.items():
        contents.tensors |= {f"{policy_id}/{name}": tensor for name, tensor in policy.weights.items()}
        contents.counters |= {f"{policy_id}/{name}": value for name, value in policy.counters.items()}
        for name, optimizer in policy.optimizers.items():
            # Convert to one dtype, because torch versions store the step count in different types.
            slots = [np.asarray(slot, np.float64) for _, slot in iter_leaves(optimizer.slots)]
            fingerprint = _compute_fingerprint([slots, optimizer.options])
            contents.state_fingerprints[f"{policy_id} optimizer {name}"] = fingerprint
        if policy.filters:
            statistics = {agent: list(map(vars, entry.statistics)) for agent, entry in policy.filters.items()}
            contents.state_fingerprints[f"{policy_id} filter"] = _compute_fingerprint(statistics)
    if description["full_state"]:
        with checkpoint.open_local_directory() as directory:
            reader = ChunkReader(directory, PLAIN_CODEC)
            parts = _read_parts(reader, description["sites"])
            contents.buffer_fingerprints = {name: _fingerprint_buffer(reader, name) for name in contents.replay_steps}
        contents.state_fingerprints |= {
            name: _compute_fingerprint(state) for name, state in parts.items() if not name.endswith(_PARTS_IN_RECORD)
        }
        contents.counters |= _extract_coefficients(parts)
    return contents


def _get_dict_items(value: object) -> Children | None:
    return value.items() if isinstance(value, dict) else None


def _get_state_items(value: object) -> Children | None:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return enumerate(value)
    return get_container_items(value)


def _iter_state_leaves(state: object) -> Iterator[tuple[str, Any]]:
    """Yield the slash-separated path and the value of each leaf, including the elements of object arrays."""
    return (("/".join(map(str, path)), leaf) for path, leaf in iter_leaves(state, _get_state_items))


def _compute_fingerprint(state: object) -> str:
    digest = xxhash.xxh3_128()
    for path, leaf in _iter_state_leaves(state):
        digest.update(path.encode())
        if isinstance(leaf, np.ndarray):
            digest.update(leaf.tobytes())
        else:
            digest.update(repr(sorted(map(repr, leaf)) if isinstance(leaf, set | frozenset) else leaf).encode())
    return digest.hexdigest()


def _read_parts(reader: ChunkReader, indices_by_role: dict[str, list[int]]) -> dict[str, Any]:
    """Return the state of each part of each worker, under a name such as "learner.0 coefficients"."""
    worker_names = [f"{role}.{index}" for role, indices in indices_by_role.items() for index in indices]
    return {
        f"{worker_name} {part_name}": state
        for worker_name in worker_names
        for part_name, state in reader.read_bundle(get_sidecar_name(worker_name))[0].items()
    }


def _fingerprint_buffer(reader: ChunkReader, buffer_name: str) -> Counter[str]:
    """Count the fingerprints of a buffer's episodes or batches, ignoring their ids. Loads one chunk at a time."""
    fingerprints: Counter[str] = Counter()
    indexes = list(reader.read_bundle(get_sidecar_name(buffer_name))[0].values())
    for index in indexes:
        # A multi-agent buffer has one child buffer per policy. This extends the list that is being iterated.
        indexes += index.get("children", {}).values()
        if "items" not in index:
            continue
        layout = index["items"][1]
        for chunk_number, (chunk_name, _) in layout["chunks"].items():
            (items,) = reader.read_bundle(chunk_name)[0].values()
            for run_chunk_number, offset, count in layout["runs"]:
                if run_chunk_number == chunk_number:
                    run_items = items[offset : offset + count]
                    fingerprints.update(_compute_fingerprint(list(_iter_transition_data(item))) for item in run_items)
    return fingerprints


def _iter_transition_data(item: object) -> Iterator[object]:
    if not isinstance(item, dict):
        return
    for key, value in item.items():
        if key in _TRANSITION_KEYS:
            yield value
        else:
            yield from _iter_transition_data(value)


def _extract_coefficients(parts: dict[str, Any]) -> dict[str, float]:
    """Return the primary worker's scalar coefficients, such as SAC's alpha."""
    state = parts.get("learner.0 coefficients") or parts.get("env_runner.0 coefficients")
    coefficients = {}
    for path, leaf in _iter_state_leaves(state):
        name, is_value, _ = path.partition("/value")
        if is_value and np.size(leaf) == 1 and np.asarray(leaf).dtype.kind == "f":
            coefficients[name.replace("/adapted", "")] = float(np.ravel(leaf)[0])
    return coefficients


def _find_changes(first: dict[str, Any], second: dict[str, Any]) -> dict[str, list[Any]]:
    pairs = {key: [first.get(key, _ABSENT), second.get(key, _ABSENT)] for key in first | second}
    return {key: pair for key, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}


def _describe_state_change(first_fingerprint: str, second_fingerprint: str) -> str:
    if second_fingerprint == _ABSENT:
        return "only in the first"
    return "only in the second" if first_fingerprint == _ABSENT else "differs"


def _compare_tensors(first: np.ndarray | None, second: np.ndarray | None) -> dict[str, Any] | None:
    if first is None or second is None or first.shape != second.shape:
        return {"shape": [_ABSENT if tensor is None else list(tensor.shape) for tensor in (first, second)]}
    if np.array_equal(first, second, equal_nan=True):
        return None
    difference = np.abs(np.subtract(first, second, dtype=np.float64))
    if not np.isfinite(difference).all():
        return {"values that are not finite": [int((~np.isfinite(tensor)).sum()) for tensor in (first, second)]}
    distance = np.linalg.norm(difference)
    larger_norm = max(np.linalg.norm(tensor.astype(np.float64)) for tensor in (first, second))
    return {"distance": float(distance), "relative": float(distance / larger_norm), "largest": float(difference.max())}


def _compare_buffers(first: _Contents, second: _Contents, buffer_name: str) -> dict[str, Any] | None:
    steps = [contents.replay_steps.get(buffer_name, _ABSENT) for contents in (first, second)]
    first_items, second_items = (
        contents.buffer_fingerprints.get(buffer_name, Counter()) for contents in (first, second)
    )
    if steps[0] == steps[1] and first_items == second_items:
        return None
    return {
        "steps": steps,
        "episodes or batches in both": (first_items & second_items).total(),
        "only in the first": (first_items - second_items).total(),
        "only in the second": (second_items - first_items).total(),
    }


def _format_sections(sections: Sections) -> str:
    lines = []
    for title, changes in sections.items():
        lines.append(f"{title}:" if changes else f"{title}: same")
        lines += [f"  {name}: {_format_change(change)}" for name, change in changes.items()]
    return "\n".join(map(sanitize_text, lines))


def _format_change(change: object) -> str:
    if isinstance(change, dict):
        return ", ".join(f"{key} {_format_change(value)}" for key, value in change.items())
    if isinstance(change, list):
        return " → ".join(map(str, change))
    return f"{change:.3g}" if isinstance(change, float) else str(change)

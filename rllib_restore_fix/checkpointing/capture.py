"""Captures every part of every worker, and writes them to a checkpoint's sidecar files."""

import functools
import logging
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple

import numpy as np
import ray
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.utils.replay_buffers.base import ReplayBufferInterface

from rllib_restore_fix import compat
from rllib_restore_fix._version import __version__
from rllib_restore_fix.checkpointing.code_locations import find_code_locations
from rllib_restore_fix.checkpointing.deduplication import compute_digests, remove_duplicates
from rllib_restore_fix.checkpointing.divergence import TrainedState, make_divergence_error
from rllib_restore_fix.checkpointing.reachability import is_reachable_by_user, runs_custom_code
from rllib_restore_fix.checkpointing.snapshot import CONFIG_SIDECAR, RUN_SIDECAR, capture_config, capture_run_state
from rllib_restore_fix.checkpointing.user_state import complete_driver_baseline, get_process_state
from rllib_restore_fix.config.fingerprint import fingerprint_settings
from rllib_restore_fix.console import log_safely
from rllib_restore_fix.report import format_losses, redact_loss_reasons
from rllib_restore_fix.serialization.bundle import FAST_LEVEL, Bundle, pause_garbage_collection
from rllib_restore_fix.state.codec.portable_class import unwrap_class
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.state.common.rng import preserve_rng_state
from rllib_restore_fix.state.core.part import REPLAY_BUFFER, SaveContext
from rllib_restore_fix.state.core.run_context import RunMetadata, SaveCache
from rllib_restore_fix.state.core.stack import Stack, get_stack
from rllib_restore_fix.state.core.workers import (
    AGGREGATOR,
    ALGORITHM,
    ROLES,
    Worker,
    WorkerId,
    call_on_workers,
    get_worker_ids,
    has_own_process,
)
from rllib_restore_fix.state.replay.incremental.buffer import BufferFiles
from rllib_restore_fix.state.replay.restore import get_buffers
from rllib_restore_fix.state.user.process import GRAPH_KEY, USER_STATE_PART, list_patched_objects
from rllib_restore_fix.storage.array_copies import ArrayCopies
from rllib_restore_fix.storage.chunks import ChunkWriter
from rllib_restore_fix.storage.manifest import SIDECAR, CheckpointInfo, get_sidecar_name
from rllib_restore_fix.storage.pickled_arrays import PickledArrays
from rllib_restore_fix.storage.progress import show_progress
from rllib_restore_fix.storage.segments import SegmentFiles
from rllib_restore_fix.storage.staging import StagedCheckpoint


class _WorkerCapture(NamedTuple):
    bundle: Bundle
    part_names: list[str]
    lost: dict[str, str]
    digests: dict[str, object]
    """The array digests of each replicated part. Only the primary worker computes them."""
    divergence: str | TrainedState | None
    """For the primary worker: the result of `find_diverged_tensor`, or the state to check in the background."""


@dataclass
class _CaptureRequest:
    """What the workers need for a capture. It is sent to the remote ones."""

    stack: Stack
    contexts: dict[WorkerId, SaveContext]
    replicated_part_names: set[str]
    """The parts that other workers than the primary have replicas of."""
    constant_non_finite_counts: dict[str, int] | None
    copies: ArrayCopies | None
    primary_digests: dict[str, object] | None = None


def write_full_state(
    algorithm: Algorithm,
    metadata: RunMetadata,
    save_cache: SaveCache,
    staged: StagedCheckpoint,
    write_rllib_files: Callable[[], None],
    copies: ArrayCopies | None,
) -> Callable[[], None]:
    """Capture the state, write the replay data and, through `write_rllib_files`, RLlib's files, and set `staged.info`.

    Returns:
        A function that writes the rest. With `copies`, it does not access the algorithm, so training may continue.
    """
    config = compat.get_config(algorithm)
    settings, buffers = fingerprint_settings(config), get_buffers(algorithm)
    run_state = capture_run_state(algorithm, metadata, settings)
    user_files = set(staged.list_files())
    complete_driver_baseline(algorithm, metadata)
    detect_edits = is_reachable_by_user(algorithm, metadata)
    with (
        show_progress(f"Saving to {staged.target}") as advance,
        pause_garbage_collection(),
        ChunkWriter(staged, CODEC, advance) as writer,
    ):
        # The buffers are first, so that background threads compress them during the rest of the save.
        losses = _write_buffers(buffers, save_cache, writer, detect_edits)
        captures, worker_losses = _capture_workers(algorithm, metadata, save_cache, writer, detect_edits, copies)
        losses |= worker_losses
        segment_ranges = {
            worker_id: save_cache.segment_files[worker_id].write_segments(capture.bundle, writer)
            for worker_id, capture in captures.items()
        }
        write_rllib_files()
        rllib_files = {name for name in staged.list_files() if not name.startswith(f"{SIDECAR}/")} - user_files
        _write_sidecar(writer, RUN_SIDECAR, run_state)
        config_losses = _write_sidecar(writer, CONFIG_SIDECAR, capture_config(algorithm, metadata))
        losses |= {f"config.{key}": reason for key, reason in config_losses.items()}
    if copies:
        copies.finish_copying()
    losses = redact_loss_reasons(losses, vars(config))
    # Each loss is logged once, because a run may save after every iteration.
    new_losses = {name: reason for name, reason in losses.items() if save_cache.logged_losses.get(name) != reason}
    save_cache.logged_losses = losses
    if new_losses:
        log_safely(logging.WARNING, f"Saved without: {format_losses(new_losses)}.")

    staged.info = _describe_checkpoint(algorithm, metadata, captures, losses, settings)
    iteration = algorithm.iteration

    def write_worker_sidecars() -> None:
        for capture in captures.values():
            if isinstance(capture.divergence, TrainedState):
                _reject_divergence(capture.divergence.find_diverged_tensor(), iteration)
        if copies:
            copies.complete_pickles(staged.directory / name for name in rllib_files)
        columns = [column for capture in captures.values() for column in capture.bundle.columns]
        # Arrays that RLlib's pickles already contain are stored as references to those files.
        pickled_arrays = PickledArrays(staged, rllib_files, (array.nbytes for column in columns for array in column))
        staged.start_syncing(rllib_files)
        with writer:
            for worker_id, capture in captures.items():
                file_name = get_sidecar_name(str(worker_id))
                writer.write_bundle(
                    file_name, capture.bundle, FAST_LEVEL, pickled_arrays.find_byte_range, segment_ranges[worker_id]
                )

    return write_worker_sidecars


def _reject_divergence(description: str | None, iteration: int) -> None:
    if description:
        raise make_divergence_error(description, iteration)


def _describe_checkpoint(
    algorithm: Algorithm,
    metadata: RunMetadata,
    captures: Mapping[WorkerId, _WorkerCapture],
    losses: dict[str, str],
    settings: dict[str, object],
) -> CheckpointInfo:
    config, buffers = compat.get_config(algorithm), get_buffers(algorithm)
    part_names = {name for capture in captures.values() for name in capture.part_names}
    if buffers:
        part_names.add(REPLAY_BUFFER)
    sites = {role: [worker_id.index for worker_id in captures if worker_id.role == role] for role in ROLES}
    if not sites[AGGREGATOR]:
        del sites[AGGREGATOR]
    info: CheckpointInfo = {
        "algorithm": unwrap_class(type(algorithm)).__name__,
        "stack": compat.get_stack_name(config),
        "env": settings["env"],
        "iteration": algorithm.iteration,
        "env_steps": get_stack(config).get_lifetime_steps(algorithm),
        "replay_steps": {name: len(buffer) for name, buffer in buffers.items()},
        "parts": sorted(part_names),
        "lost": losses,
        "run_id": metadata.run_id,
        "saved_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "versions": {
            "rllib_restore_fix": __version__,
            "ray": ray.__version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        "sites": sites,
        "settings": settings,
        "code": find_code_locations(),
    }
    if metadata.scores:
        info["scores"] = dict(metadata.scores)
    return info


def _write_sidecar(writer: ChunkWriter, name: str, values: Mapping[str, object]) -> dict[str, str]:
    """Write `values` to the sidecar file `name`, and return the reason for each value that could not be encoded."""
    return writer.write_bundle(get_sidecar_name(name), Bundle.encode(values, CODEC)).lost


def _write_buffers(
    buffers: Mapping[str, ReplayBufferInterface], save_cache: SaveCache, writer: ChunkWriter, detect_edits: bool
) -> dict[str, str]:
    losses: dict[str, str] = {}
    with preserve_rng_state():
        for name, buffer in buffers.items():
            index = save_cache.buffer_files.setdefault(name, BufferFiles()).save(buffer, writer, detect_edits)
            losses = _write_sidecar(writer, name, {REPLAY_BUFFER: index}) | writer.lost | losses
    return losses


def _capture_workers(
    algorithm: Algorithm,
    metadata: RunMetadata,
    save_cache: SaveCache,
    writer: ChunkWriter,
    detect_edits: bool,
    copies: ArrayCopies | None,
) -> tuple[dict[WorkerId, _WorkerCapture], dict[str, str]]:
    """Return the encoded state of each worker that is alive, and the reason for each loss."""
    worker_ids = [worker_id for role in ROLES for worker_id in get_worker_ids(algorithm, role)]
    contexts = {
        worker_id: SaveContext(
            has_own_process=has_own_process(algorithm, worker_id),
            built_env_config_fingerprint=metadata.built_settings["env_config"],
            stored_segments=save_cache.segment_files.setdefault(worker_id, SegmentFiles()).reuse_segments(writer),
            detect_edits=detect_edits,
        )
        for worker_id in worker_ids
    }
    stack = get_stack(algorithm.config)
    primary_id = stack.primary_worker
    other_ids = set(worker_ids) - {primary_id}
    replicated_part_names = {part.name for each in other_ids for part in stack.parts[each.role] if part.replicated}
    request = _CaptureRequest(stack, contexts, replicated_part_names, metadata.constant_non_finite_counts, copies)
    capture_worker = functools.partial(_capture_worker, request)

    with preserve_rng_state(), get_process_state(stack, algorithm, ALGORITHM).share_capture():
        captures = call_on_workers(algorithm, primary_id.role, capture_worker, only=[primary_id])
        if not isinstance(divergence := captures[primary_id].divergence, TrainedState):
            _reject_divergence(divergence, algorithm.iteration)
        request.primary_digests = captures[primary_id].digests
        for role in ROLES:
            captures |= call_on_workers(algorithm, role, capture_worker, only=other_ids)

    losses = {str(worker_id): "it was down during the save" for worker_id in worker_ids if worker_id not in captures}
    for capture in captures.values():
        losses = capture.lost | losses
    if metadata.is_mid_iteration:
        losses["iteration"] = "it was saved inside an iteration, which is not counted; save in on_train_result instead"
    return captures, losses


def _capture_worker(request: _CaptureRequest, worker: Worker, worker_id: WorkerId) -> _WorkerCapture:
    """Encode the parts of `worker`. The primary worker is first, and computes the digests for the others."""
    stack, copies, is_primary = request.stack, request.copies, worker_id == request.stack.primary_worker
    context, states, digests = request.contexts[worker_id], {}, {}
    process = get_process_state(stack, worker, worker_id.role)
    context.detect_edits = context.detect_edits or (context.has_own_process and runs_custom_code(process))
    with preserve_rng_state():
        for part in reversed(stack.parts[worker_id.role]):
            state = part.capture(worker, context)
            if part.replicated and is_primary and part.name in request.replicated_part_names:
                digests[part.name] = compute_digests(state)
            elif part.replicated and request.primary_digests:
                state = remove_duplicates(state, request.primary_digests.get(part.name))
            if state is not None:
                states[part.name] = state
        user_state = process.capture_worker(worker_id.role, context.record_loss)
        bundle = Bundle.encode(states | {GRAPH_KEY: user_state}, CODEC)
    part_names = [*states, USER_STATE_PART] if list_patched_objects(user_state) else list(states)
    if copies:
        # Segments are written before the save returns.
        bundle.columns = [
            column if index in bundle.segments else list(map(copies.copy_array, column))
            for index, column in enumerate(bundle.columns)
        ]
    divergence: str | TrainedState | None = None
    if is_primary and request.constant_non_finite_counts is not None:
        divergence = TrainedState.select(stack, worker, states, request.constant_non_finite_counts)
        if copies:
            divergence.detach(copies)
        else:
            divergence = divergence.find_diverged_tensor()
    return _WorkerCapture(bundle, part_names, bundle.lost | context.lost, digests, divergence)

"""Validates a snapshot against an algorithm and all of its workers, and only then applies it."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import ray

from rllib_restore_fix import compat
from rllib_restore_fix.checkpointing.assignment import assign_saved_state
from rllib_restore_fix.checkpointing.config_changes import find_changes
from rllib_restore_fix.checkpointing.cross_version import find_custom_components_with_code
from rllib_restore_fix.checkpointing.learner_connectors import (
    find_connector_source,
)
from rllib_restore_fix.checkpointing.restore_worker import (
    EncodedState,
    WorkerResult,
    WorkerTask,
    apply_to_worker,
    check_worker,
    run_step,
)
from rllib_restore_fix.checkpointing.user_state import complete_driver_baseline
from rllib_restore_fix.console import log_safely
from rllib_restore_fix.report import RestoreReport, enforce_strict, redact_loss_reasons
from rllib_restore_fix.serialization.bundle import pause_garbage_collection
from rllib_restore_fix.state.codec.code_resolution import CodeSession, list_stored_code
from rllib_restore_fix.state.core.part import REPLAY_BUFFER, RestoreContext
from rllib_restore_fix.state.core.stack import get_stack, require_same_stack
from rllib_restore_fix.state.core.workers import (
    AGGREGATOR,
    ALGORITHM,
    EVAL_RUNNER,
    LEARNER,
    RUNNER,
    RUNNER_ROLES,
    Worker,
    WorkerId,
    call_on_workers,
    count_envs_per_runner,
    get_worker_ids,
    has_own_process,
)
from rllib_restore_fix.state.replay import restore as replay
from rllib_restore_fix.state.user.restore import WorkerRestore

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.utils.replay_buffers.base import ReplayBufferInterface

    from rllib_restore_fix.checkpointing.open import OpenCheckpoint
    from rllib_restore_fix.checkpointing.plan import RestoreOptions
    from rllib_restore_fix.checkpointing.snapshot import Snapshot
    from rllib_restore_fix.state.core.run_context import RunMetadata, SaveCache

# The algorithm follows learners and runners, because the local ones share its process and so its RNG state.
# A role's position is also an input of its workers' seeds.
_ROLE_ORDER = (LEARNER, RUNNER, EVAL_RUNNER, ALGORITHM, AGGREGATOR)
_RUNNER_COUNT_SETTINGS = {RUNNER: "num_env_runners", EVAL_RUNNER: "evaluation_num_env_runners"}


@dataclass
class FullStateRestorePlan:
    """A validated restore of every part of every worker. `prepare_full_state_restore` creates it."""

    algorithm: Algorithm
    metadata: RunMetadata
    save_cache: SaveCache
    checkpoint: OpenCheckpoint
    snapshot: Snapshot
    report: RestoreReport
    strict: bool
    changed_settings: frozenset[str]
    buffers: dict[str, ReplayBufferInterface]
    """The algorithm's replay buffers that receive saved data, by attribute name."""
    tasks: dict[WorkerId, WorkerTask]
    loads_custom_components: bool

    def apply(self) -> RestoreReport:
        """Apply the snapshot, and return the final report.

        Raises:
            RestoreError: A part failed to apply, or `strict` is true and a part was lost while it was applied.
        """
        algorithm, report = self.algorithm, self.report
        stack = get_stack(algorithm.config)
        stack.discard_requests_in_flight(algorithm)
        stack.wait_until_idle(algorithm)
        self._apply_buffers()
        # Training may diverge from the previous save, and produce other episodes with the same ids and lengths.
        self.save_cache.segment_files.clear()
        _send_script_definitions(self.tasks)
        results = _run_on_workers(algorithm, self.tasks, apply_to_worker, report)
        report.stored_code = sorted(set(report.stored_code).union(*(result.stored_code for result in results.values())))
        stack.finish_restore(algorithm)
        self._apply_run_state()
        self.metadata.has_run = True

        restored_parts = {name for result in results.values() for name in result.restored}
        if self.buffers:
            restored_parts.add(REPLAY_BUFFER)
        report.restored = sorted(restored_parts - report.lost.keys())
        for result in results.values():
            for role, device in result.devices.items():
                report.devices.setdefault(f"{role}s", []).append(device)
        enforce_strict(report, self.strict)

        stored = self.checkpoint.stored
        if stored.manifest:
            self.save_cache.reusable_files.track_files(stored.manifest, stored.location, stored.list_reusable_files())
        if self.loads_custom_components:
            stack.load_custom_components(algorithm, self.checkpoint.directory)
        log_safely(logging.INFO if report.exact else logging.WARNING, report.format_one_line())
        return report

    def _apply_buffers(self) -> None:
        with pause_garbage_collection(long_lived=True):
            for name, buffer in self.buffers.items():
                saved = self.snapshot.buffers.pop(name)
                files = replay.apply_buffer(self.algorithm, buffer, saved, self.report.changes)
                self.save_cache.buffer_files[name] = files
        if "seed" in self.changed_settings:
            replay.seed_buffers(self.algorithm, compat.get_config(self.algorithm).seed)

    def _apply_run_state(self) -> None:
        algorithm, run_state = self.algorithm, self.snapshot.run_state
        if replay.get_buffers(algorithm).keys() == self.buffers.keys():
            self.metadata.learning_resumes_at = run_state["learning_resumes_at"] if run_state else 0
        else:
            replay.restart_warm_up(algorithm)
        if run_state and run_state["last_result"]:
            last_result = run_state["last_result"] | {"config": compat.get_config(algorithm).to_dict()}
            algorithm._last_result = last_result  # type: ignore[assignment]


def prepare_full_state_restore(
    algorithm: Algorithm,
    metadata: RunMetadata,
    save_cache: SaveCache,
    checkpoint: OpenCheckpoint,
    options: RestoreOptions,
) -> FullStateRestorePlan:
    """Read the snapshot of `checkpoint` and run each part's check on each worker, without modifying any of them.

    Raises:
        ConfigError: The API stack, the modules or the weight shapes differ from the checkpoint's.
        RestoreError: `options.strict` is true and some state cannot be restored.
    """
    config, skip = compat.get_config(algorithm), options.skip
    require_same_stack(checkpoint.path, checkpoint.stack, config)
    code_session = CodeSession()
    with pause_garbage_collection(long_lived=True), code_session.activate([config]):
        snapshot = checkpoint.read_snapshot(config, with_buffers=REPLAY_BUFFER not in skip)
    changed_settings, changes = find_changes(
        metadata.built_settings, snapshot, options.change_reasons, checkpoint.origin.has_other_python
    )
    report = RestoreReport(checkpoint.path, snapshot.iteration, lost=snapshot.lost, changes=changes)
    report.record_skipped_parts(skip)
    if not snapshot.is_stock:  # Otherwise the session has also loaded the stored config, which is only compared.
        report.stored_code = list_stored_code(code_session.stored)

    buffers = {} if REPLAY_BUFFER in skip else _check_buffers(algorithm, metadata, snapshot, report)
    retained_buffers = [buffer for name, buffer in replay.get_buffers(algorithm).items() if name not in buffers]
    if "env" not in skip and any(len(buffer) for buffer in retained_buffers):
        skip |= {"env"}
        report.lost["env"] = "new episodes start, because the retained replay buffer has newer data"
    if "env" not in skip and not skip.isdisjoint({"modules", "swapped_out_policies"}):
        skip |= {"env"}
        report.lost["env"] = "new episodes start, because the open ones depend on a skipped part"

    loads_custom_components = _check_custom_components(algorithm, checkpoint, report)
    complete_driver_baseline(algorithm, metadata)
    tasks = _make_worker_tasks(algorithm, metadata, snapshot, changed_settings, skip)
    get_stack(config).wait_until_idle(algorithm)
    _run_on_workers(algorithm, tasks, check_worker, report)
    enforce_strict(report, options.strict)
    return FullStateRestorePlan(
        algorithm=algorithm,
        metadata=metadata,
        save_cache=save_cache,
        checkpoint=checkpoint,
        snapshot=snapshot,
        report=report,
        strict=options.strict,
        changed_settings=changed_settings,
        buffers=buffers,
        tasks=tasks,
        loads_custom_components=loads_custom_components,
    )


def _get_missing_part_reason(snapshot: Snapshot) -> str:
    return "a stock checkpoint never contains it" if snapshot.is_stock else "the checkpoint does not contain it"


def _check_buffers(
    algorithm: Algorithm, metadata: RunMetadata, snapshot: Snapshot, report: RestoreReport
) -> dict[str, ReplayBufferInterface]:
    """Return the replay buffers that can receive their saved data, and record a loss for the others."""
    context, restorable_buffers = RestoreContext(lost=report.lost), {}
    for name, buffer in replay.get_buffers(algorithm).items():
        if name not in snapshot.buffers:
            reason = _get_missing_part_reason(snapshot)
            context.record_loss(REPLAY_BUFFER, f"{reason}; it is refilled before learning resumes")
        elif set(snapshot.built_modules).difference(metadata.built_config["policies"]):
            context.record_loss(REPLAY_BUFFER, "it has data of modules that this config lacks, and is refilled")
        elif replay.check_buffer(buffer, snapshot.buffers[name], context):
            restorable_buffers[name] = buffer
    return restorable_buffers


def _check_custom_components(algorithm: Algorithm, checkpoint: OpenCheckpoint, report: RestoreReport) -> bool:
    """Return whether RLlib can safely unpickle the components that a subclass added. If not, record a loss."""
    if not checkpoint.origin.has_other_python or checkpoint.stack != compat.LEARNER_STACK:
        return True
    names = find_custom_components_with_code(algorithm, checkpoint.directory)
    if names:
        report.lost["custom_components"] = (
            f"none is restored, because the state of {', '.join(names)} contains code that "
            f"Python {checkpoint.origin.python_version} compiled"
        )
    return not names


def _make_worker_tasks(
    algorithm: Algorithm,
    metadata: RunMetadata,
    snapshot: Snapshot,
    changed_settings: frozenset[str],
    skip: frozenset[str],
) -> dict[WorkerId, WorkerTask]:
    config = compat.get_config(algorithm)
    stack = get_stack(config)
    current_modules, saved_modules = frozenset(metadata.built_config["policies"]), frozenset(snapshot.built_modules)
    shared_context = RestoreContext(
        changed_settings=changed_settings,
        env_steps=snapshot.env_steps,
        is_seeded=config.seed is not None,
        built_env_config=config.env_config,
        dropped_modules=saved_modules - current_modules,
        new_modules=current_modules - saved_modules,
        is_rollback=metadata.has_run,
    )
    object_refs: dict[WorkerId, EncodedState] = {}

    def get_encoded_state(saved_id: WorkerId, is_remote: bool) -> EncodedState:
        if not is_remote:
            return snapshot.worker_states[saved_id]
        if saved_id not in object_refs:
            object_refs[saved_id] = ray.put(snapshot.worker_states[saved_id])
        return object_refs[saved_id]

    tasks, driver_user_state = {}, list[WorkerRestore]()
    decoded_primary: list[tuple[dict[str, Any], dict[str, str]]] = []
    for role in _ROLE_ORDER:
        is_same_topology = _is_same_topology(algorithm, snapshot, changed_settings, role)
        connector_id = find_connector_source(role, snapshot.worker_states, bool(get_worker_ids(algorithm, AGGREGATOR)))
        for worker_id in get_worker_ids(algorithm, role):
            assignment = assign_saved_state(worker_id, snapshot.worker_states, stack.primary_worker, is_same_topology)
            context = dataclasses.replace(
                shared_context,
                has_own_process=has_own_process(algorithm, worker_id),
                is_same_worker=assignment.is_same_worker,
                seed=_derive_seed(config.seed, snapshot, worker_id),
            )
            is_remote = context.has_own_process and role != ALGORITHM
            reports_missing_parts = assignment.is_same_worker or snapshot.is_stock
            tasks[worker_id] = WorkerTask(
                stack=stack,
                assignment=assignment,
                encoded_state=get_encoded_state(assignment.saved_worker_id, is_remote),
                primary_encoded_state=get_encoded_state(stack.primary_worker, is_remote),
                connector_encoded_state=get_encoded_state(connector_id, is_remote) if connector_id else None,
                context=context,
                skip=skip,
                missing_part_reason=_get_missing_part_reason(snapshot) if reports_missing_parts else None,
                is_stock=snapshot.is_stock,
                has_other_ray=snapshot.has_other_ray,
                pending_user_state=[] if is_remote else driver_user_state,
                decoded_primary=[] if is_remote else decoded_primary,
            )
    return tasks


def _is_same_topology(algorithm: Algorithm, snapshot: Snapshot, changed_settings: frozenset[str], role: str) -> bool:
    """Return whether the number of workers of `role`, and of environments in each, is the same as at the save."""
    if role == LEARNER:
        saved_count = sum(worker_id.role == role for worker_id in snapshot.worker_states)
        return len(get_worker_ids(algorithm, role)) == saved_count
    if role in RUNNER_ROLES:
        is_same_env_count = snapshot.envs_per_runner.get(role) == count_envs_per_runner(algorithm)[role]
        return is_same_env_count and _RUNNER_COUNT_SETTINGS[role] not in changed_settings
    # An aggregator's state does not depend on how many there are.
    return True


def _derive_seed(config_seed: int | None, snapshot: Snapshot, worker_id: WorkerId) -> int:
    spawn_key = (snapshot.iteration, snapshot.env_steps, _ROLE_ORDER.index(worker_id.role), worker_id.index)
    sequence = np.random.SeedSequence(config_seed and abs(config_seed), spawn_key=spawn_key)
    # 30 bits, because vector environments add to the seed and some simulators take a signed 32-bit integer.
    return int(sequence.generate_state(1)[0] >> 2)


def _run_on_workers(
    algorithm: Algorithm,
    tasks: dict[WorkerId, WorkerTask],
    step: Callable[[dict[WorkerId, WorkerTask], Worker, WorkerId], WorkerResult],
    report: RestoreReport,
) -> dict[WorkerId, WorkerResult]:
    """Call `step` on each worker that has a task, and add the workers' losses to `report`."""
    results: dict[WorkerId, WorkerResult] = {}
    for role in _ROLE_ORDER:
        # Separate calls, because a local worker's task contains its state, which must not be sent to remote workers.
        for in_own_process in (True, False):
            batch = {
                worker_id: task
                for worker_id, task in tasks.items()
                if worker_id.role == role and task.context.has_own_process == in_own_process
            }
            results |= call_on_workers(algorithm, role, functools.partial(run_step, step, batch), only=batch)
    # Every runner and environment copy reports the same constant.
    changes = {change.key: change for result in reversed(results.values()) for change in result.changes}
    report.changes += changes.values()
    losses = report.lost
    for worker_id in tasks:
        if worker_id in results:
            losses = results[worker_id].lost | losses
        else:
            losses = {str(worker_id): "it is down, and is reinitialized when it restarts"} | losses
    report.lost = redact_loss_reasons(losses, vars(compat.get_config(algorithm)))
    return results


def _send_script_definitions(tasks: dict[WorkerId, WorkerTask]) -> None:
    """Give the remote workers, which do not run the script, the definitions that the check found in this process."""
    sessions = [task.code_session for task in tasks.values()]
    # Only the sessions of this process have been activated, because a remote worker receives a copy.
    remote_sessions = [session for session in sessions if session.program is None]
    if remote_sessions:
        definitions = {key: value for session in sessions for key, value in session.export_definitions().items()}
        for session in remote_sessions:
            session.driver_definitions = definitions

"""The check and apply steps of a restore, as they run in the process of one worker."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, cast

import ray

from rllib_restore_fix.checkpointing.assignment import StateAssignment
from rllib_restore_fix.checkpointing.deduplication import resolve_duplicates
from rllib_restore_fix.checkpointing.learner_connectors import (
    check_connector_attributes,
    replace_connector_states,
)
from rllib_restore_fix.checkpointing.user_state import get_process_state
from rllib_restore_fix.report import Change
from rllib_restore_fix.serialization.bundle import DetachedBundle, read_bundle
from rllib_restore_fix.state.codec.code_resolution import CodeSession, list_stored_code
from rllib_restore_fix.state.codec.type_handlers import CODEC
from rllib_restore_fix.state.common.rng import preserve_rng_state
from rllib_restore_fix.state.core.part import Part, RestoreContext, SaveContext
from rllib_restore_fix.state.core.stack import Stack
from rllib_restore_fix.state.core.workers import (
    Worker,
    WorkerId,
)
from rllib_restore_fix.state.user.process import ENV_PART, GRAPH_KEY, USER_STATE_PART, list_patched_objects
from rllib_restore_fix.state.user.restore import WorkerRestore, apply_user_state

_PARTS_SHARED_ACROSS_ROLES = ("modules", "weights")

EncodedState: TypeAlias = "bytes | DetachedBundle | ray.ObjectRef[Any]"


@dataclass
class WorkerTask:
    """Everything that one worker needs for the restore. For a remote worker, the encoded states are object refs."""

    stack: Stack
    assignment: StateAssignment
    encoded_state: EncodedState
    primary_encoded_state: EncodedState
    connector_encoded_state: EncodedState | None
    """The state of the worker that ran the learner connector, if that has moved to or from the aggregators."""
    context: RestoreContext
    skip: frozenset[str]
    missing_part_reason: str | None
    """The reason to report for a part that the worker has and its saved state lacks. None means no loss."""
    is_stock: bool
    has_other_ray: bool
    pending_user_state: list[WorkerRestore]
    """Shared by the workers of one process. The last of them applies it."""
    decoded_primary: list[tuple[dict[str, Any], dict[str, str]]]
    """Shared by the workers of one process: the primary worker's states and losses, once they have been decoded."""
    decoded_states: dict[str, Any] = field(default_factory=dict)
    """Filled by the check, so that a worker in this process does not decode its states twice."""
    code_session: CodeSession = field(default_factory=CodeSession)


class WorkerResult(NamedTuple):
    """What one worker reports after a step."""

    restored: list[str]
    lost: dict[str, str]
    devices: dict[str, str]
    changes: list[Change]
    stored_code: tuple[str, ...] = ()


def run_step(
    step: Callable[[dict[WorkerId, WorkerTask], Worker, WorkerId], WorkerResult],
    tasks: dict[WorkerId, WorkerTask],
    worker: Worker,
    worker_id: WorkerId,
) -> WorkerResult:
    """Call `step` with the worker's code session active, and add the stored code that the worker uses to the result."""
    # A Learner has no config before Ray 2.10.
    session, roots = tasks[worker_id].code_session, (type(worker).__mro__, getattr(worker, "config", None))
    with session.activate(roots):
        result = step(tasks, worker, worker_id)
    return result._replace(stored_code=tuple(list_stored_code(session.stored, roots)))


def _decode_state(encoded: EncodedState) -> tuple[dict[str, Any], dict[str, str]]:
    return read_bundle(ray.get(encoded) if isinstance(encoded, ray.ObjectRef) else encoded, CODEC)


def _decode_part_states(
    task: WorkerTask, worker: Worker, worker_id: WorkerId, context: RestoreContext
) -> dict[str, Any]:
    """Return the state of each part to apply, and add the decoding losses to `context`."""
    states, losses = _decode_state(task.encoded_state)
    saved_worker_id, is_same_worker = task.assignment
    if worker_id == saved_worker_id == task.stack.primary_worker:
        task.decoded_primary[:] = [(dict(states), losses)]
    replicated_parts = [part.name for part in task.stack.parts[worker_id.role] if part.replicated]
    if replicated_parts and saved_worker_id != task.stack.primary_worker:
        # Weights are copied into the networks. A worker that may keep other arrays needs its own.
        can_share = bool(task.decoded_primary) and replicated_parts == ["weights"]
        primary_states, primary_losses = (
            task.decoded_primary[0] if can_share else _decode_state(task.primary_encoded_state)
        )
        if not is_same_worker:
            losses = primary_losses | losses
        for name in primary_states.keys() & replicated_parts:
            state = resolve_duplicates(states.get(name, {}), primary_states[name], copies_arrays=not can_share)
            states[name] = state if is_same_worker else state | primary_states[name]
    if saved_worker_id.role != worker_id.role:
        states = {name: states[name] for name in _PARTS_SHARED_ACROSS_ROLES if name in states}
    if task.connector_encoded_state is not None:
        source_states, source_losses = _decode_state(task.connector_encoded_state)
        states, losses = replace_connector_states(worker, states, source_states), source_losses | losses
        if USER_STATE_PART not in task.skip:
            check_connector_attributes(source_states, context)
    states = {name: state for name, state in states.items() if name not in task.skip}
    context.lost |= {name: reason for name, reason in losses.items() if name in states}
    if task.has_other_ray:
        _drop_incomplete_parts(task.stack.parts[worker_id.role], worker, states, context)
    return states


def _drop_incomplete_parts(
    parts: Iterable[Part[Any, Any]], worker: Worker, states: dict[str, Any], context: RestoreContext
) -> None:
    for part in parts:
        if part.list_attributes and part.name in states and (current := part.capture(worker, SaveContext())):
            missing_names = set(part.list_attributes(current)).difference(part.list_attributes(states[part.name]))
            if missing_names:
                del states[part.name]
                context.record_loss(part.name, f"the Ray that saved it had no {', '.join(sorted(missing_names))}")


def check_worker(tasks: dict[WorkerId, WorkerTask], worker: Worker, worker_id: WorkerId) -> WorkerResult:
    """Decode the state of `worker` and run the check of each part, without modifying it."""
    task = tasks[worker_id]
    context = dataclasses.replace(task.context, lost={})
    states = _decode_part_states(task, worker, worker_id, context)
    task.decoded_states.update(states)
    context.user_state = _prepare_user_state(task, worker, worker_id, states)
    for part in task.stack.parts[worker_id.role]:
        if part.name in states:
            if part.check:
                part.check(worker, states[part.name], context)
        elif (
            part.name not in task.skip
            and task.missing_part_reason
            and part.capture(worker, SaveContext(has_own_process=context.has_own_process))
        ):
            reason = "; ".join(filter(None, [task.missing_part_reason, part.fallback_description]))
            context.record_loss(part.name, reason)
    changes = []
    if context.user_state:
        context.user_state.check_objects(context.record_loss)
        changes = context.user_state.find_new_constants(
            includes_envs=ENV_PART in states and ENV_PART not in context.lost
        )
    elif (
        task.is_stock
        and USER_STATE_PART not in task.skip
        and get_process_state(task.stack, worker, worker_id.role).has_user_attributes(worker_id.role)
    ):
        context.record_loss(USER_STATE_PART, cast(str, task.missing_part_reason))
    return WorkerResult([], context.lost, {}, changes)


def _prepare_user_state(
    task: WorkerTask, worker: Worker, worker_id: WorkerId, states: dict[str, Any]
) -> WorkerRestore | None:
    if GRAPH_KEY not in states:
        return None
    skipped_settings = {"policy_mapping_fn"} if "modules" in task.skip else set()
    return WorkerRestore(
        get_process_state(task.stack, worker, worker_id.role),
        worker_id.role,
        states[GRAPH_KEY],
        is_same_worker=task.context.is_same_worker,
        restores_objects=USER_STATE_PART not in task.skip,
        changed_settings=task.context.changed_settings | skipped_settings,
    )


def apply_to_worker(tasks: dict[WorkerId, WorkerTask], worker: Worker, worker_id: WorkerId) -> WorkerResult:
    """Apply each part to `worker`. The main worker of a process then applies the user state of all its workers."""
    task = tasks[worker_id]
    context = dataclasses.replace(task.context, lost={})
    states = task.decoded_states or _decode_part_states(task, worker, worker_id, context)
    context.user_state = _prepare_user_state(task, worker, worker_id, states)
    for part in task.stack.parts[worker_id.role]:
        if part.name in states:
            part.apply(worker, states[part.name], context)
        elif part.fallback:
            part.fallback(worker, context)
    restored = [name for name in states if name != GRAPH_KEY]
    if context.user_state:
        task.pending_user_state.append(context.user_state)
        if context.user_state.restores_objects and list_patched_objects(context.user_state.saved):
            restored.append(USER_STATE_PART)
    if context.has_own_process:
        with preserve_rng_state():
            process = get_process_state(task.stack, worker, worker_id.role)
            apply_user_state(process, task.pending_user_state, context.record_loss, context.is_rollback)
    return WorkerResult(restored, context.lost, task.stack.get_devices(worker, worker_id), [])

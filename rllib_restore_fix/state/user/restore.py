"""Restores the user state of the workers in one process."""

import enum
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.redaction import redact
from rllib_restore_fix.report import Change
from rllib_restore_fix.state.environments.layers import Layer
from rllib_restore_fix.state.user.environment_report import find_recorder
from rllib_restore_fix.state.user.graph import Owner, get_variable_name
from rllib_restore_fix.state.user.patching import Patcher
from rllib_restore_fix.state.user.process import (
    ENV_PART,
    USER_STATE_PART,
    ProcessState,
    StoredUserState,
    format_layer_name,
    get_restart_reason,
    list_patched_objects,
)
from rllib_restore_fix.state.user.roots import Registry
from rllib_restore_fix.state.user.stored_graph import load_patches

RecordLoss = Callable[[str, str], None]


class EnvScope(enum.Enum):
    """How much of its environments' state a worker restores."""

    NOTHING = enum.auto()
    PERSISTENT = enum.auto()
    """Only data that outlasts an episode, because the saved environments were those of another worker or seed."""
    ALL = enum.auto()


@dataclass
class WorkerRestore:
    """The user state that one worker is to receive. The `env` part decides about its environments."""

    process: ProcessState
    role: str
    saved: StoredUserState
    is_same_worker: bool = True
    restores_objects: bool = True
    """Whether the objects other than environments are restored."""
    changed_settings: Collection[str] = ()
    env_scope: EnvScope = EnvScope.NOTHING
    resumes_episodes: bool = False
    restart_episodes: Callable[[], None] | None = None
    """Called if it turns out that the episodes cannot resume after all."""
    after_patching: list[Callable[[], None]] = field(default_factory=list)
    after_replay: list[Callable[[], None]] = field(default_factory=list)

    def get_load_failure(self) -> str | None:
        """Return why the stored graph cannot be unpickled, or None. No object is modified."""
        graph, failures = self.saved["graph"], self.process.load_failures
        if graph["id"] not in failures:
            failures.clear()
            try:
                load_patches(graph, self.process.baseline, self.process.list_objects()[0].find)
                failures[graph["id"]] = None
            except Exception as error:
                failures[graph["id"]] = f"the saved attributes could not be unpickled: {describe_error(error)}"
        return failures[graph["id"]]

    def get_restart_reason(self) -> str | None:
        """Return why the saved episodes cannot continue, or None."""
        return get_restart_reason(self.saved["layers"]) or self.get_load_failure()

    def check_objects(self, record_loss: RecordLoss) -> None:
        """Pass to `record_loss` what is known to be lost, other than in environments."""
        names = list_patched_objects(self.saved)
        if not (self.restores_objects and names):
            return
        if failure := self.get_load_failure():
            record_loss(USER_STATE_PART, failure)
        roots = self.process.list_objects()[0].roots
        # The modules that self-play added have not been rebuilt yet.
        names = [
            name for name in names if f"{self.role}/{name}" not in roots and not name.startswith(("module", "policy"))
        ]
        if names and self.is_same_worker:
            record_loss(USER_STATE_PART, f"{', '.join(names)} has saved state, but this config does not build it")

    def find_new_constants(self, includes_envs: bool) -> list[Change]:
        """Return the attributes that training did not change, and to which construction now gives another value."""
        roots, changes = self.process.list_objects()[0].roots, []
        for (root_name, label), saved in self.saved["graph"]["constants"].items():
            current = self.process.baseline.constants.get(Owner(root_name, label), saved)
            is_restored = includes_envs if root_name in self.saved["layers"] else self.restores_objects
            if self.is_same_worker and is_restored and current != saved and root_name in roots:
                name = get_variable_name(label)
                key = f"{type(roots[root_name].value).__name__}.{label}" if label.isidentifier() else label
                changes.append(Change(key, redact(saved, name), redact(current, name), "constructed with a new value"))
        return changes

    def iter_root_mappings(self, registry: Registry, layers: dict[str, Layer]) -> Iterator[dict[str, str]]:
        """Yield the current name of each saved root to restore. There are several if environments were added."""
        prefix, saved_role, reports = f"{self.role}/", self.saved["role"], self.saved["layers"]
        names = [name for name in registry.roots if name.startswith(prefix) and name not in layers]
        mappings: dict[int, dict[str, str]] = defaultdict(dict)
        mappings[0] = {name: name for name in names if self.restores_objects}
        saved_count = 1 + max((report["env_index"] or 0 for report in reports.values()), default=0)
        for name, layer in layers.items():
            if self.env_scope is not EnvScope.NOTHING and name.startswith(prefix):
                copy_index, saved_index = divmod(layer.env_index or 0, saved_count)
                saved_name = format_layer_name(saved_role, None if layer.env_index is None else saved_index, layer.path)
                if saved_name in reports and reports[saved_name]["class_name"] == type(layer.env).__name__:
                    mappings[copy_index][saved_name] = name
        return iter(mappings.values())

    def is_selected(self, owner: Owner) -> bool:
        """Return whether the state under an attribute of a mapped root is restored."""
        report = self.saved["layers"].get(owner.root)
        if report is None:
            return owner.label.removeprefix("config.") not in self.changed_settings or not _is_setting(owner.label)
        if self.env_scope is EnvScope.PERSISTENT:
            return owner.label in report["persistent"]
        return not report["is_external"] or owner.label in (*report["persistent"], *report["generators"])


def _is_setting(label: str) -> bool:
    return label.startswith("config.") or label == "policy_mapping_fn"


def apply_user_state(
    process: ProcessState, restores: list[WorkerRestore], record_loss: RecordLoss, is_rollback: bool
) -> None:
    """Patch the objects of all `restores`, which belong to `process`, and then replay the episodes that need it.

    `is_rollback` says that the objects may have changed since construction, and so must be reset first.
    """
    restores = [restore for restore in restores if not restore.get_load_failure()]
    if not restores:
        return
    registry, layers = process.list_objects()
    process.baseline.update_paths(registry)
    failures = _patch_objects(process, restores, registry, layers, is_rollback=is_rollback)
    restart_reasons, has_replayed = {}, False
    for restore in restores:
        reasons = [
            f"{owner.label}: {reason}" for owner, reason in failures.items() if owner.root in restore.saved["layers"]
        ]
        if restore.resumes_episodes and not reasons:
            results = list(_replay_episodes(restore, layers))
            reasons, has_replayed = list(filter(None, results)), has_replayed or bool(results)
        restart_reasons[restore.role] = next(iter(reasons), None)
    if has_replayed:
        # The replay has advanced counters, statistics and generators.
        for callback in itertools.chain.from_iterable(restore.after_replay for restore in restores):
            callback()
        _patch_objects(process, restores, registry, layers, is_rollback=False)
    for restore in restores:
        for callback in restore.after_patching:
            callback()
        if reason := restart_reasons[restore.role]:
            record_loss(ENV_PART, f"new episodes start, because {reason}")
            if restore.restart_episodes:
                restore.restart_episodes()
    for owner, reason in failures.items():
        if not any(owner.root in restore.saved["layers"] for restore in restores):
            record_loss(USER_STATE_PART, f"{owner.label} of {owner.root} was not restored: {reason}")


def _patch_objects(
    process: ProcessState,
    restores: list[WorkerRestore],
    registry: Registry,
    layers: dict[str, Layer],
    is_rollback: bool,
) -> dict[Owner, str]:
    # Workers that were saved in one process are loaded together, so that they share objects again.
    loads: dict[tuple[str, int], dict[str, tuple[str, WorkerRestore]]] = defaultdict(dict)
    for restore in restores:
        for index, mapping in enumerate(restore.iter_root_mappings(registry, layers)):
            targets = {saved_name: (name, restore) for saved_name, name in mapping.items()}
            loads[restore.saved["graph"]["id"], index] |= targets
    patcher = Patcher(registry, process.baseline)
    for targets in filter(None, loads.values()):
        _load_and_patch(patcher, targets, is_rollback)
    return patcher.failures


def _load_and_patch(patcher: Patcher, targets: dict[str, tuple[str, WorkerRestore]], is_rollback: bool) -> None:
    def find_named(name: str) -> object:
        return patcher.registry.find(targets[name][0] if name in targets else name)

    def is_selected(owner: Owner) -> bool:
        return owner.root in targets and targets[owner.root][1].is_selected(owner)

    def is_reset(owner: Owner) -> bool:
        return is_selected(owner) and targets[owner.root][0] == owner.root

    graph = next(iter(targets.values()))[1].saved["graph"]
    patches = load_patches(graph, patcher.baseline, find_named)
    if is_rollback:
        patcher.reset_objects(is_reset, patches)
    patcher.apply_patches(patches, is_selected)


def _replay_episodes(restore: WorkerRestore, layers: dict[str, Layer]) -> Iterator[str | None]:
    """Yield, for each layer that is replayed or reset, the reason for a failure or None."""
    for name, report in restore.saved["layers"].items():
        recorder = find_recorder(layers[name])
        if report["episode_log"] and report["needs_replay"]:
            failure = recorder.replay_episode(report["episode_log"]) if recorder else "is not possible"
            yield failure and f"the replay of {report['class_name']}'s open episode {failure}"
        elif report["needs_reset"]:
            layers[name].env.reset()  # type: ignore[union-attr]
            yield None
        if recorder and report["episode_log"] and not report["needs_replay"]:
            recorder.continue_log(report["episode_log"])

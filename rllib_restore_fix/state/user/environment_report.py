"""Decides, for each layer of an environment, whether a restore can continue its episode."""

import types
from collections import defaultdict
from typing import Any, TypedDict, cast

import gymnasium as gym

from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.state.environments.layers import Layer
from rllib_restore_fix.state.environments.recorder import EpisodeLog, EpisodeRecorder
from rllib_restore_fix.state.user.changes import Changes, Finding, is_connection_name
from rllib_restore_fix.state.user.dependencies import Dependencies, find_dependencies
from rllib_restore_fix.state.user.graph import Node
from rllib_restore_fix.state.user.kinds import Kind
from rllib_restore_fix.state.user.origins import is_custom
from rllib_restore_fix.state.user.roots import get_declaration

_EXPLICIT_STATE_HINT = "to keep it, implement checkpoint_state() and restore_checkpoint_state()"
_EXCLUDE_HINT = "if it is not state, list it in checkpoint_exclude"


class LayerReport(TypedDict):
    """How a restore treats one layer."""

    class_name: str
    env_index: int | None
    restart_reason: str | None
    """Why the open episode cannot continue."""
    is_external: bool
    persistent: list[str]
    """The changed attributes that can be restored into a new episode, even on another worker."""
    generators: list[str]
    """The attributes with random generators, which only the same worker may continue."""
    episode_log: EpisodeLog | None
    """Present if the layer has a recorder, and has been reset."""
    needs_replay: bool
    needs_reset: bool
    """Whether `reset` creates a resource that `step` may use."""


def find_recorder(layer: Layer) -> EpisodeRecorder | None:
    """Return the recorder directly around `layer`."""
    child = vars(layer.parent).get("env") if layer.parent is not None else None
    return child if isinstance(child, EpisodeRecorder) else None


def install_recorders(layers: dict[str, Layer], changes: Changes) -> None:
    """Wrap the outermost layer of each sub-environment that may have opaque in-process state."""
    nodes_by_root, recorded_indices = _group_nodes(changes), set()
    for name, layer in reversed(layers.items()):
        dependencies = _get_dependencies(nodes_by_root[name], changes)
        kinds = {finding.kind for finding in changes.findings.get(name, ())}
        if layer.env_index in recorded_indices or not isinstance(layer.parent, gym.Wrapper):
            continue
        if find_recorder(layer) or Kind.OPAQUE in kinds or dependencies.may_create_opaque_state:
            recorded_indices.add(layer.env_index)
            if not find_recorder(layer) and isinstance(layer.env, gym.Env):
                layer.parent.env = EpisodeRecorder(layer.env)


def make_layer_reports(layers: dict[str, Layer], changes: Changes) -> dict[str, LayerReport]:
    """Return the report of each layer, by root name."""
    nodes_by_root, reports = _group_nodes(changes), dict[str, LayerReport]()
    recorded_layers: dict[int | None, str] = {}
    changed_labels, connection_labels = defaultdict(set), defaultdict(set)
    for patch in changes.patches:
        for field_name in patch.values:
            owner = changes.nodes[id(patch.target)].get_field_owner(field_name)
            changed_labels[owner.root].add(owner.label)
            if is_connection_name(field_name):
                connection_labels[owner.root].add(owner.label)
    for node in changes.nodes.values():
        if (
            id(node.value) not in changes.constructed_ids
            and not node.root
            and any(map(is_connection_name, node.fields))
        ):
            connection_labels[node.owner.root].add(node.owner.label)
    for name, layer in reversed(layers.items()):
        nodes, findings = nodes_by_root[name], changes.findings.get(name, [])
        dependencies, class_name = _get_dependencies(nodes, changes), type(layer.env).__name__
        if recorder := find_recorder(layer):
            recorded_layers[layer.env_index] = name
        external = next((_describe_finding(each) for each in findings if each.kind is Kind.EXTERNAL), None)
        external = external or (dependencies.external and f"its code uses {dependencies.external}")
        opaque = next((_describe_finding(each) for each in findings if each.kind is Kind.OPAQUE), None)
        labels = _select_persistent_labels(nodes, changed_labels[name], findings, dependencies, changes)
        labels -= connection_labels[name] if external else set()
        generators = {node.owner.label for node in nodes if node.kind is Kind.STATEFUL}
        reports[name] = {
            "class_name": class_name,
            "env_index": layer.env_index,
            "restart_reason": None,
            "is_external": bool(external),
            "persistent": sorted(labels - generators),
            "generators": sorted(labels & generators),
            "episode_log": recorder.get_episode_log() if recorder else None,
            "needs_replay": False,
            "needs_reset": any(finding.kind is Kind.RESOURCE for finding in findings),
        }
        if external:
            reason = f"{class_name} depends on something outside this process ({external})"
            reports[name]["restart_reason"] = f"{reason}; {_EXPLICIT_STATE_HINT}, or {_EXCLUDE_HINT}"
        elif (constructed_name := changes.baseline.layer_classes.get(name, class_name)) != class_name:
            reports[name]["restart_reason"] = (
                f"{class_name} has replaced the {constructed_name} that construction builds"
            )
        elif opaque and layer.env_index in recorded_layers and all(each.is_replayable for each in findings):
            reports[recorded_layers[layer.env_index]]["needs_replay"] = True
        elif opaque:
            reason = f"{class_name} has state that cannot be read ({opaque})"
            reports[name]["restart_reason"] = f"{reason}; {_EXPLICIT_STATE_HINT}, or {_EXCLUDE_HINT}"
    return reports


def _describe_finding(finding: Finding) -> str:
    return f"{finding.label}: {finding.description}"


def _group_nodes(changes: Changes) -> dict[str, list[Node]]:
    nodes_by_root = defaultdict(list)
    for node in changes.nodes.values():
        nodes_by_root[node.owner.root].append(node)
    return nodes_by_root


def _get_dependencies(nodes: list[Node], changes: Changes) -> Dependencies:
    declaration = get_declaration(type(nodes[0].value)) if nodes else None
    if declaration and declaration.has_own_methods:
        return Dependencies(None, False, frozenset())
    data_nodes = [node for node in nodes if node.root or node.owner.label.isidentifier()]
    classes = dict.fromkeys(type(node.value) for node in data_nodes if node.kind is Kind.OBJECT)
    functions = {node.value.__code__: node.value for node in data_nodes if type(node.value) is types.FunctionType}
    custom_classes = tuple(cls for cls in classes if any(map(is_custom, cls.__mro__)))
    try:
        return find_dependencies(
            cast(Any, custom_classes), tuple(functions.values()), changes.baseline.code.excluded_names
        )
    except Exception as error:
        return Dependencies(f"an object whose analysis raised {describe_error(error)}", False, frozenset())


def _select_persistent_labels(
    nodes: list[Node], changed_labels: set[str], findings: list[Finding], dependencies: Dependencies, changes: Changes
) -> set[str]:
    """Return the attributes of a custom layer that hold data, and have no part in reaching a simulator."""
    if not nodes or not any(map(is_custom, type(nodes[0].value).__mro__)):
        return set()
    root, baseline = nodes[0], changes.baseline
    entry = baseline.entries.get(id(root.value))
    unsafe = {finding.label for finding in findings} | dependencies.launch_conditions
    unsafe |= baseline.code.attributes.process_specific
    labels = set()
    for label in changed_labels - unsafe:
        initial = (entry.fields if entry else root.fields).get(label, getattr(type(root.value), label, None))
        # A flag, or an attribute that starts as None, may say that the simulator is running.
        if initial is not None and not isinstance(initial, bool) and not is_connection_name(label):
            labels.add(label)
    return labels

"""Walks the objects that are reachable from the roots of a process."""

import functools
import types
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from rllib_restore_fix.errors import describe_error
from rllib_restore_fix.state.user.bytecode import (
    ITEM_SUFFIX,
    AttributeOrigins,
    analyze_attributes,
    can_bypass_copy_on_write,
    get_referenced_names,
)
from rllib_restore_fix.state.user.code_state import REFERENCES, read_code_fields
from rllib_restore_fix.state.user.fields import KEYS, Fields, iter_references, read_fields
from rllib_restore_fix.state.user.kinds import Kind, get_kind
from rllib_restore_fix.state.user.origins import Origin, get_origin, get_package_name, is_custom, iter_methods
from rllib_restore_fix.state.user.reducers import reduce_iterator
from rllib_restore_fix.state.user.roots import (
    Registry,
    Root,
    get_declaration,
    get_excluded_names,
    select_root_fields,
)

CLASS, REDUCED = "<class>", "<reduced>"
"""Fields that the walk follows, but a restore never assigns."""
READ_ONLY_FIELDS = (CLASS, REDUCED, REFERENCES)


class Owner(NamedTuple):
    """The root through which an object is first reached, and the attribute or variable that leads to it."""

    root: str
    label: str = ""


@dataclass(slots=True, eq=False)
class Node:
    """One object with an identity."""

    value: object
    kind: Kind
    owner: Owner
    root: Root | None = None
    """Set if the object is itself a root."""
    is_undeclared: bool = False
    """It is reachable only through attributes that a class with the state protocol does not declare."""
    is_volatile: bool = False
    """It is saved even if it has not changed."""
    fields: Fields = field(default_factory=dict)
    undeclared_fields: frozenset[str] = frozenset()
    parents: list[tuple["Node", str]] = field(default_factory=list)
    error: str | None = None
    """What reading or pickling the object raised."""

    def mark_opaque(self, error: Exception) -> None:
        """Treat the object as unreadable, so that `error` costs only the attributes that lead to it."""
        self.kind, self.fields, self.error = Kind.OPAQUE, {}, describe_error(error)

    def get_field_owner(self, name: str) -> Owner:
        """Return the owner of what the field `name` refers to."""
        return Owner(self.owner.root, name) if self.root or self.kind is Kind.CODE else self.owner


@dataclass
class CodeIndex:
    """The code that the objects of a process run."""

    functions: dict[types.CodeType, types.FunctionType] = field(default_factory=dict)
    """One for each code object, because a closure may be recreated at each step."""
    classes: set[type] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)
    """The installed packages that define a root. They are treated like the user's own code."""
    names_in_user_code: frozenset[str] = frozenset()
    excluded_names: frozenset[str] = frozenset()
    can_bypass_copy_on_write: bool = False
    attributes: AttributeOrigins = field(default_factory=AttributeOrigins)

    def is_tracked(self, definition: type | types.FunctionType) -> bool:
        """Return whether the variables of `definition` are user state."""
        origin = get_origin(definition)
        return origin is Origin.PROJECT or (
            origin is Origin.INSTALLED and get_package_name(definition) in self.packages
        )

    def add_code(self, nodes: Iterable[Node], registry: Registry) -> bool:
        """Analyze the code of `nodes`. Return whether any was new, in which case a walk would differ."""
        size = len(self.functions), len(self.packages)
        for node in nodes:
            is_in_environment = registry.roots[node.owner.root].is_environment
            if type(node.value) is types.FunctionType and self.is_tracked(node.value):
                self.functions.setdefault(node.value.__code__, node.value)
            elif node.kind is Kind.OBJECT and type(node.value) not in self.classes:
                self._add_class(type(node.value), is_in_environment, is_root=node.root is not None)
        if size == (len(self.functions), len(self.packages)):
            return False
        custom_code = [code for code, function in self.functions.items() if is_custom(function)]
        self.can_bypass_copy_on_write = any(map(can_bypass_copy_on_write, custom_code))
        self.names_in_user_code = frozenset().union(*map(get_referenced_names, custom_code))
        self.attributes = _analyze_once(tuple(self.functions.values()))
        return True

    def _add_class(self, cls: type, is_in_environment: bool, is_root: bool) -> None:
        self.classes.add(cls)
        self.excluded_names |= get_excluded_names(cls)
        for base in cls.__mro__[:-1]:
            if is_root and get_origin(base) is Origin.INSTALLED:
                self.packages.add(get_package_name(base))
            # RLlib's check of an environment steps the library's layers too.
            if is_custom(base) or (is_in_environment and hasattr(cls, "reset")):
                self.functions |= {method.__code__: method for method in iter_methods(base)}


@functools.lru_cache(maxsize=8)
def _analyze_once(functions: tuple[types.FunctionType, ...]) -> AttributeOrigins:
    return analyze_attributes(list(functions))


def get_variable_name(field_name: str) -> str:
    """Return the name by which code refers to a field, without a prefix such as "global "."""
    return field_name.rpartition(" ")[2].rpartition(".")[2]


def walk_graph(registry: Registry, code: CodeIndex, is_constructed: Callable[[object], bool]) -> dict[int, Node]:
    """Return the node of every object reachable from the roots, by object id, in the order of discovery."""
    while True:
        nodes = _Walk(registry, code, is_constructed).run()
        if not code.add_code(nodes.values(), registry):
            return nodes


def read_node_fields(node: Node, code: CodeIndex, is_constructed: bool) -> None:
    """Set `node.fields` and `node.undeclared_fields` from the current state of its object."""
    value, cls = node.value, type(node.value)
    if node.kind is Kind.CODE:
        definition = cast("type | types.FunctionType", value)
        if code.is_tracked(definition):
            variables = read_code_fields(definition).items()
            node.fields = {name: item for name, item in variables if get_variable_name(name) not in code.excluded_names}
        return
    if node.kind is Kind.ITERATOR:
        reduced = reduce_iterator(value)
        node.kind, node.fields = (Kind.OPAQUE, {}) if reduced is None else (Kind.ITERATOR, {REDUCED: reduced})
        return
    if node.kind not in (Kind.OBJECT, Kind.CONTAINER):
        return
    fields = read_fields(value, node.kind)
    if node.root:
        fields = select_root_fields(node.root, fields, code.names_in_user_code)
    for name in get_excluded_names(cls) & fields.keys():
        if is_constructed:
            del fields[name]
        else:
            # A restore creates this object without running its constructor.
            fields[name] = type(fields[name])() if type(fields[name]) in (dict, list, set) else None
    tracked_classes = tuple(base for base in cls.__mro__[:-1] if code.is_tracked(base))
    if tracked_classes:
        fields[CLASS] = tracked_classes
    declaration = get_declaration(cls) if is_constructed else None
    if declaration:
        automatic = {*declaration.inherited, *(node.root.included if node.root else ())}
        if not declaration.has_own_methods:
            automatic.add(CLASS)
        declared = fields.keys() - automatic if declaration.saved is None else declaration.saved
        fields = {name: item for name, item in fields.items() if get_variable_name(name) not in declared}
        node.undeclared_fields = frozenset(
            name for name in fields.keys() - automatic if name == CLASS or name[0] != "<"
        )
    node.fields = fields


class _Walk:
    """A breadth-first walk in three phases, which decide the owner of an object that several roots share.

    Instance data comes first, in the order of the roots. Classes and functions come next, those of environments
    first, because a simulator's globals must not be restored on behalf of a callback. Undeclared attributes come last.
    """

    def __init__(self, registry: Registry, code: CodeIndex, is_constructed: Callable[[object], bool]) -> None:
        self.registry, self.code, self.is_constructed = registry, code, is_constructed
        self.nodes: dict[int, Node] = {}
        self.code_edges: list[tuple[Node, str, object]] | None = []
        self.undeclared_edges: list[tuple[Node, str, object]] = []

    def run(self) -> dict[int, Node]:
        for name, root in self.registry.roots.items():
            if id(root.value) not in self.nodes:
                self.nodes[id(root.value)] = node = Node(root.value, Kind.OBJECT, Owner(name), root)
                self._follow(self._expand(node))
        code_edges, self.code_edges = self.code_edges or [], None
        self._follow(edge for edge in code_edges if self.registry.roots[edge[0].owner.root].is_environment)
        self._follow(edge for edge in code_edges if not self.registry.roots[edge[0].owner.root].is_environment)
        while self.undeclared_edges:
            edges, self.undeclared_edges = self.undeclared_edges, []
            self._follow(edges)
        return self.nodes

    def _follow(self, edges: Iterable[tuple[Node, str, object]]) -> None:
        pending = deque(edges)
        while pending:
            parent, name, value = pending.popleft()
            node = self.nodes.get(id(value))
            if node is None:
                try:
                    kind = get_kind(value)
                except Exception:
                    kind = Kind.OPAQUE
                if kind is Kind.CODE and self.code_edges is not None:
                    self.code_edges.append((parent, name, value))
                    continue
                is_undeclared = parent.is_undeclared or name in parent.undeclared_fields
                self.nodes[id(value)] = node = Node(value, kind, parent.get_field_owner(name), None, is_undeclared)
                pending += self._expand(node)
                if kind in (Kind.CONTAINER, Kind.PICKLED):
                    node.is_volatile = parent.is_volatile or self._is_volatile(node, get_variable_name(name))
            node.parents.append((parent, name))

    def _is_volatile(self, container: Node, variable: str) -> bool:
        # The items of a small dict are fields, which are volatile by their own names.
        names = {variable} if KEYS in container.fields else {variable, variable + ITEM_SUFFIX}
        origins = self.code.attributes
        return not (names.isdisjoint(origins.volatile) and names.isdisjoint(origins.volatile_containers))

    def _expand(self, node: Node) -> list[tuple[Node, str, object]]:
        try:
            read_node_fields(node, self.code, node.root is not None or self.is_constructed(node.value))
            references = {name: list(iter_references(value)) for name, value in node.fields.items()}
        except Exception as error:
            node.mark_opaque(error)
            return []
        edges, names_by_id = [], self.registry.names_by_id
        for name, values in references.items():
            field_edges = [(node, name, value) for value in values if id(value) not in names_by_id]
            if name in node.undeclared_fields:
                self.undeclared_edges += field_edges
            else:
                edges += field_edges
        return edges

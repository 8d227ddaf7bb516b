"""Reads from bytecode which names a function uses and assigns. Source text is not available in every worker."""

import dis
import functools
import itertools
import re
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

ITEM_SUFFIX = "[]"
"""Follows the name of a container in which only the item of a literal key is assigned."""
_STORE_ATTR, _EXTENDED_ARG = dis.opmap["STORE_ATTR"], dis.opmap["EXTENDED_ARG"]
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_STATEMENT_ENDS = ("STORE_", "POP_TOP", "RETURN_", "DELETE_")
_MUTATING_METHODS = frozenset({
    "add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop", "popleft", "remove",
    "setdefault", "sort", "update",
})  # fmt: skip
_RANDOM_SOURCE = re.compile(
    r"\w*random\w*|rand(n|int|range|perm)?|default_rng|sample|choices?|shuffle|permutation|uniform|urandom"
    r"|(standard_)?normal|integers"
)
_PROCESS_SOURCE = re.compile(
    r"time(_ns)?|perf_counter|monotonic|(utc)?now|strftime|getpid|pid|tempfile|mk[ds]temp|uuid[14]|gethostname"
    r"|getsockname|getcwd|__file__|logdir|log_dir|trial_id"
)
# RLlib calls these on an environment while it builds the algorithm, with unseeded actions.
_EPISODE_METHODS = ("reset", "step", "seed")


class Statement(NamedTuple):
    """The names in one statement."""

    loaded: frozenset[str]
    """Attributes, globals and local variables that are read."""
    assigned: frozenset[str]
    """Attributes and globals that are assigned or modified in place."""
    assigned_locals: frozenset[str]
    tested: frozenset[str]
    """Attributes that a condition reads."""


def iter_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code` and the code of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iter_code(constant)


@functools.cache
def get_referenced_names(code: types.CodeType) -> frozenset[str]:
    """Return the attribute names, global names and identifier strings in `code`."""
    names: set[str] = set()
    for nested in iter_code(code):
        names.update(nested.co_names)
        for constant in nested.co_consts:
            items = constant if isinstance(constant, tuple | frozenset) else (constant,)
            names.update(item for item in items if isinstance(item, str) and item.isidentifier())
    return frozenset(names)


@functools.cache
def get_operands(code: types.CodeType, *operations: str) -> tuple[str, ...]:
    """Return the distinct operands of the instructions named in `operations`, in order."""
    instructions = (instruction for nested in iter_code(code) for instruction in dis.get_instructions(nested))
    return tuple(dict.fromkeys(str(each.argval) for each in instructions if each.opname in operations))


def get_stored_attributes(code: types.CodeType) -> set[str]:
    """Return the attribute names that `code` assigns. For RLlib's classes, `dis` would take 100 times as long."""
    names = set()
    for nested in iter_code(code):
        operations, arguments = nested.co_code[::2], nested.co_code[1::2]
        index = -1
        while (index := operations.find(_STORE_ATTR, index + 1)) >= 0:
            high_byte = arguments[index - 1] if operations[index - 1] == _EXTENDED_ARG else 0
            names.add(nested.co_names[high_byte << 8 | arguments[index]])
    return names


@functools.cache
def get_statements(code: types.CodeType) -> tuple[Statement, ...]:
    """Split `code` into statements. The condition of an `if` belongs to the first statement of its body."""
    statements, pending = [], list[dis.Instruction]()
    line_starts, line = dict(dis.findlinestarts(code)), 0
    for instruction in dis.get_instructions(code):
        next_line = line_starts.get(instruction.offset) or line
        if pending and next_line > line and pending[-1].opname.startswith(_STATEMENT_ENDS):
            statements.append(_parse_statement(pending))
            pending = []
        pending.append(instruction)
        line = next_line
    return (*statements, _parse_statement(pending))


def _parse_statement(instructions: list[dis.Instruction]) -> Statement:
    loaded, assigned, assigned_locals, tested = set[str](), set[str](), set[str](), set[str]()
    reads: list[dis.Instruction] = []
    for previous, instruction in zip([instructions[0], *instructions], instructions, strict=False):
        operation, operand = instruction.opname, instruction.argval
        names = [name for name in (operand if isinstance(operand, tuple) else [operand]) if isinstance(name, str)]
        if isinstance(operand, types.CodeType):
            loaded |= get_referenced_names(operand)
        elif operation in ("STORE_ATTR", "STORE_GLOBAL"):
            assigned.update(names)
        elif operation.startswith(("STORE_FAST", "STORE_DEREF")):
            assigned_locals.update(names[:1])
        elif operation in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"):
            assigned.update(_get_subscript_targets(instruction, instructions, reads))
        elif "JUMP" in operation and "_IF_" in operation:  # Python 3.11 has POP_JUMP_FORWARD_IF_TRUE.
            tested.update(read.argval for read in reads)
        elif _is_literal_key(instruction):
            loaded.add(f"[{operand}]")
        elif operation.startswith("LOAD_") and operation != "LOAD_CONST":
            loaded.update(names)
        if operation in _ATTRIBUTE_LOADS:
            reads.append(instruction)
            if operand in _MUTATING_METHODS and previous.opname in _ATTRIBUTE_LOADS:
                assigned.add(previous.argval)
    if "shuffle" in loaded and reads:
        assigned.add(reads[-1].argval)
    return Statement(frozenset(loaded), frozenset(assigned), frozenset(assigned_locals), frozenset(tested))


def _get_subscript_targets(
    store: dis.Instruction, instructions: list[dis.Instruction], reads: list[dis.Instruction]
) -> list[str]:
    """Return the container that `store` modifies. A literal key leaves the other items of a dict constant."""
    # The subscripted expression starts at the same source position. Python 3.10 records no positions.
    containers, end = [read.argval for read in reads if _get_start(read) == _get_start(store)], _get_end(store)
    keys = {_get_end(each): f"[{each.argval}]" for each in instructions if _is_literal_key(each)}
    if end is None or (end[0], end[1] - 1) not in keys:
        return containers
    return [keys[end[0], end[1] - 1], *(name + ITEM_SUFFIX for name in (*containers, *keys.values()))]


def _is_literal_key(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and type(instruction.argval) is str and instruction.argval.isidentifier()


def _get_end(instruction: dis.Instruction) -> tuple[int, int] | None:
    positions = getattr(instruction, "positions", None)
    return (positions.end_lineno, positions.end_col_offset) if positions and positions.end_col_offset else None


def _get_start(instruction: dis.Instruction) -> tuple[int, int] | None:
    positions = getattr(instruction, "positions", None)
    return positions and (positions.lineno, positions.col_offset)


def select_reachable(functions: Iterable[types.FunctionType], entry_names: Iterable[str]) -> list[types.FunctionType]:
    """Return those of `functions` that have one of `entry_names`, or whose name such a function uses, transitively."""
    by_name = defaultdict(list)
    for function in functions:
        by_name[function.__name__].append(function)
    names, reachable = list(entry_names), []
    for name in names:
        for function in by_name.pop(name, ()):
            reachable.append(function)
            names += get_referenced_names(function.__code__) - {"__init__"}
    return reachable


class AttributeOrigins(NamedTuple):
    """The attribute names whose value after construction is not a function of the code and the config."""

    volatile: frozenset[str] = frozenset()
    """Drawn at random, or assigned by `reset` or `step`. These are state even if they have not changed."""
    process_specific: frozenset[str] = frozenset()
    """Derived from the clock, the process id or a temporary path. These are expected to differ after a restore."""
    reset_assigned: frozenset[str] = frozenset()
    """Assigned by `reset` itself, rather than by rendering."""
    volatile_containers: frozenset[str] = frozenset()
    """Built from local variables after a random draw. A table may be filled from the draw through an alias."""
    guards: Mapping[str, set[str]] = {}
    """For each attribute, the others that a function tests before it assigns both, as lazy initialization does."""


def analyze_attributes(functions: list[types.FunctionType]) -> AttributeOrigins:
    """Classify the attribute names that `functions` assign. Names are matched without regard to their class."""
    volatile = _find_derived_names(functions, _RANDOM_SOURCE)
    for function in select_reachable(functions, _EPISODE_METHODS):
        volatile.update(name for statement in get_statements(function.__code__) for name in statement.assigned)
    process_specific = _find_derived_names(functions, _PROCESS_SOURCE)
    # A seed from the clock or the process id decides all later episodes.
    volatile.update(name for name in process_specific if "seed" in name.lower())
    reset_functions = select_reachable((each for each in functions if "render" not in each.__name__), ["reset"])
    reset_assigned = frozenset().union(*(get_stored_attributes(function.__code__) for function in reset_functions))
    containers = frozenset(name for function in functions for name in _iter_assigned_after_draw(function.__code__))
    return AttributeOrigins(
        frozenset(volatile), frozenset(process_specific - volatile), reset_assigned, containers, _find_guards(functions)
    )


def _find_guards(functions: list[types.FunctionType]) -> dict[str, set[str]]:
    guards = defaultdict[str, set[str]](set)
    for function in functions:
        stored, tested = get_stored_attributes(function.__code__), set[str]()
        for statement in get_statements(function.__code__) if stored and function.__name__ != "__init__" else ():
            tested |= statement.tested & stored
            for name in statement.assigned:
                guards[name] |= tested - {name}
    return dict(guards)


def _iter_assigned_after_draw(code: types.CodeType) -> Iterator[str]:
    if not any(map(_RANDOM_SOURCE.fullmatch, code.co_names)):
        return
    local_names, has_drawn = {*code.co_varnames, *code.co_cellvars} - {"self"}, False
    for statement in get_statements(code):
        has_drawn = has_drawn or any(map(_RANDOM_SOURCE.fullmatch, statement.loaded))
        if has_drawn and not local_names.isdisjoint(statement.loaded):
            yield from statement.assigned


def _find_derived_names(functions: list[types.FunctionType], source: re.Pattern[str]) -> set[str]:
    """Return the attributes that are computed from a name that matches `source`, directly or indirectly."""
    used_names = {name for function in functions for name in get_referenced_names(function.__code__)}
    sources, attributes = set(filter(source.fullmatch, used_names)), set[str]()
    source_count = 0
    while len(sources) > source_count:
        source_count = len(sources)
        for function in functions:
            if sources.isdisjoint(get_referenced_names(function.__code__)):
                continue
            if not function.__name__.startswith("__") and function.__name__ not in ("setup", "build"):
                sources.add(function.__name__)
            derived_names: set[str] = set()
            for statement in get_statements(function.__code__):
                if not (statement.loaded.isdisjoint(sources) and statement.loaded.isdisjoint(derived_names)):
                    derived_names |= statement.assigned | statement.assigned_locals
                    attributes |= statement.assigned
    return attributes


@functools.cache
def can_bypass_copy_on_write(code: types.CodeType) -> bool:
    """Return whether `code` uses a name through which a DataFrame can be modified without pandas knowing."""
    names = get_referenced_names(code)
    if not names.isdisjoint(("_values", "_mgr", "setflags", "writeable")):
        return True
    # `Series.array`, as opposed to `np.array`.
    return "array" in names and any(
        instruction.argval == "array" and instruction.opname in _ATTRIBUTE_LOADS and previous.opname != "LOAD_GLOBAL"
        for nested in iter_code(code)
        for previous, instruction in itertools.pairwise(dis.get_instructions(nested))
    )

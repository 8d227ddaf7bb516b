"""Interprets a pickle's opcodes, recording each global name and call instead of importing or executing it.

`pickle.Unpickler` with a custom `find_class` is not sufficient: it allocates any size that a corrupt length requests,
and hashes keys of any depth, either of which can crash the process.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from rllib_restore_fix.formats.parsers.pickle_scanner import require_supported_protocol

_LITERAL_TYPES = {"int", "int_or_bool", "float", "str", "bytes", "bytes_or_str", "bytearray"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
PERSISTENT_ID = "persistent id"


@dataclass(eq=False)
class Call:
    """`function(*arguments)`, with the state, items and key-value pairs that the pickle adds to the result."""

    function: Any
    arguments: Any = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[Any] = field(default_factory=list)
    """Alternating keys and values."""


@dataclass(frozen=True)
class Name:
    """A class or function, as `module.name`."""

    text: str


DICT, LIST, SET = Name("builtins.dict"), Name("builtins.list"), Name("builtins.set")
_EMPTY_CONTAINERS = {"EMPTY_DICT": DICT, "EMPTY_LIST": LIST, "EMPTY_SET": SET}


def parse_pickle(stream: BinaryIO) -> Any:
    """Return a graph of literals, tuples, `Name`s and `Call`s, leaving `stream` just after the STOP opcode."""
    stack: list[Any] = []
    stacks_below_marks: list[list[Any]] = []
    memo: dict[Any, Any] = {}

    def pop_items(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    for opcode, argument, _ in pickletools.genops(stream):
        name, marked_items = opcode.name, []
        if pickletools.markobject in opcode.stack_before:
            marked_items, stack = stack, stacks_below_marks.pop()
        match name:
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                stacks_below_marks.append(stack)
                stack = []
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if opcode.stack_after and opcode.stack_after[0].name in _LITERAL_TYPES:
                stack.append(bytes(argument) if isinstance(argument, bytearray) else argument)
            case _ if name in _EMPTY_CONTAINERS:
                stack.append(Call(_EMPTY_CONTAINERS[name]))
            case _ if name in _TUPLE_LENGTHS or name == "TUPLE":
                stack.append(tuple(marked_items or pop_items(_TUPLE_LENGTHS.get(name, 0))))
            case "LIST" | "FROZENSET":
                stack.append(Call(LIST if name == "LIST" else SET, items=marked_items))
            case "DICT":
                stack.append(Call(DICT, pairs=marked_items))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = pop_items(1) if name == "APPEND" else marked_items
                stack[-1].items += items
            case "SETITEM" | "SETITEMS":
                pairs = pop_items(2) if name == "SETITEM" else marked_items
                stack[-1].pairs += pairs
            case "GLOBAL":
                stack.append(Name(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Name(".".join(pop_items(2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                stack.append(Call(*pop_items(3 if name == "NEWOBJ_EX" else 2)[:2]))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                stack.append(Call(Name(PERSISTENT_ID), stack.pop()))
            case "POP":
                stack.pop()
            case "STOP":
                return stack.pop()
            case "PROTO":
                require_supported_protocol(argument)
            case "FRAME" | "POP_MARK" | "READONLY_BUFFER":
                pass
            case _:
                raise ValueError(f"RLlib never writes the opcode {name}")

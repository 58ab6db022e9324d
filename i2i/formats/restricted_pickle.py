"""A pickle interpreter that imports nothing, and calls only the functions that its caller lists.

`pickle.Unpickler` with a restricted `find_class` is not enough for untrusted files: it sizes its
memo from an index in the file, hashes nested tuples recursively and sets attributes on objects.
"""

import pickletools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from io import BytesIO
from typing import Any

SCALAR_TYPES = (str, bytes, int, float, type(None))

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
# pickletools has already decoded the value of these opcodes.
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}


@dataclass(frozen=True)
class Opaque:
    """An inert placeholder for a class or function that the pickle names, or for an instance."""

    name: str


def set_items(target: dict[Any, Any], items: Iterable[Any]) -> dict[Any, Any]:
    """`dict.update` for keys whose hash takes bounded time: scalars, and tuples of scalars."""
    for key, value in items:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(part, (*SCALAR_TYPES, Opaque)) for part in parts):
            raise ValueError("a dictionary key is not a scalar")
        target[key] = value
    return target


def load_pickle(
    stream: BytesIO,
    functions: Mapping[str, Callable[..., Any]],
    load_persistent: Callable[[Any], Any],
) -> Any:
    """Read the next pickle. `functions` holds the replacement for each callable `module.name`.

    A corrupt pickle raises ValueError, TypeError or LookupError.
    """
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []  # one for each open MARK
    memo: dict[Any, Any] = {}

    def pop_values(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    def pop_marked_values() -> list[Any]:
        nonlocal stack
        values, stack = stack, outer_stacks.pop()
        return values

    for opcode, argument, _ in pickletools.genops(stream):
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "MARK":
                outer_stacks.append(stack)
                stack = []
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_SET":
                stack.append(Opaque("builtins.set"))
            case "TUPLE" | "FROZENSET":
                values = pop_marked_values()
                stack.append(tuple(values))
            case name if name in _TUPLE_LENGTHS:
                stack.append(tuple(pop_values(_TUPLE_LENGTHS[name])))
            case "APPEND" | "APPENDS" | "ADDITEMS" as name:
                values = pop_values(1) if name == "APPEND" else pop_marked_values()
                if not isinstance(stack[-1], Opaque):
                    list.extend(stack[-1], values)
            case "SETITEM" | "SETITEMS" as name:
                values = pop_values(2) if name == "SETITEM" else pop_marked_values()
                if isinstance(stack[-1], dict):
                    set_items(stack[-1], zip(values[::2], values[1::2], strict=True))
            case "GLOBAL":
                stack.append(Opaque(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Opaque(".".join(pop_values(2))))
            case "REDUCE" | "NEWOBJ":
                callee, arguments = pop_values(2)
                if not (isinstance(callee, Opaque) and isinstance(arguments, tuple)):
                    raise ValueError(f"{opcode.name} needs a global and a tuple")
                function = functions.get(callee.name)
                stack.append(function(*arguments) if function else callee)
            case "BUILD":
                stack.pop()  # instance attributes, such as a state dict's `_metadata`
            case "BINPERSID":
                stack.append(load_persistent(stack.pop()))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name:
                raise ValueError(f"the pickle opcode {name} is not supported")
    return stack.pop()

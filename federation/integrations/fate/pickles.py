"""Follows a peer's pickle without running it, so that FATE can then load the same bytes.

It keeps the unpickler's stack and memo, with stand-ins for names and for what they make. So it knows each name, and
what the pickle does with it. It takes only the opcodes of protocol 4, and refuses what it cannot be sure of.
"""

import io
import pickletools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from federation import CorruptDataError, FederationError
from federation.integrations.fate.arguments import Made, check_call, check_state, unsafe_use
from federation.integrations.fate.names import ARRAY, INDEX, NEW_ARRAY, NEW_INDEX, Use, uses_of


def _each(words: str) -> frozenset[str]:
    return frozenset(words.split())


_LITERALS = _each(
    "BININT BININT2 LONG1 LONG4 BINFLOAT NONE SHORT_BINUNICODE BINUNICODE BINUNICODE8 "
    "SHORT_BINBYTES BINBYTES BINBYTES8 BYTEARRAY8"
)
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TO_MARK = _each("TUPLE FROZENSET APPENDS SETITEMS ADDITEMS POP_MARK")
_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "POP": 1}
_FILLS = {"APPEND": list, "APPENDS": list, "SETITEM": dict, "SETITEMS": dict, "ADDITEMS": set}
_EMPTIES = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_CLASS_ARGUMENTS = {(NEW_ARRAY, ARRAY), (NEW_INDEX, INDEX)}
"""A function, and the class that it takes first."""
_FRAME_HEADER_BYTES = 9
_BYTE_RUN = re.compile(rb"(?:K.){1,1000}", re.DOTALL)
"""`fate_utils` pickles a ciphertext with a BININT1 for each of its bytes, which are too many to follow one by one."""
_DATA = Made("data", Use(0))


@dataclass(slots=True, eq=False)
class _Name:
    name: str
    uses: Use


def check_pickle(data: bytes, allow: frozenset[str], *, is_object: bool = False) -> None:
    """`allow` is the party file's. Only an object may refer to tables and tensors that FATE keeps outside it."""
    try:
        _follow(data, allow, is_object)
    except FederationError:
        raise
    except (ValueError, LookupError, TypeError, OverflowError):  # Their text may quote the payload.
        raise CorruptDataError("the value's pickle is malformed") from None


def _opcodes(data: bytes) -> Iterator[tuple[str, Any]]:
    """A run of BININT1 comes as one, with its numbers as bytes.

    Unpicklers disagree on what follows a frame that ends inside an opcode, so there must be none.
    """
    file, frame_end = io.BytesIO(data), 0
    for opcode, argument, position in pickletools.genops(file):
        assert position is not None
        if position == frame_end:
            frame_end = 0
        elif frame_end and (position > frame_end or opcode.name == "FRAME"):
            raise ValueError
        if opcode.name == "FRAME":
            frame_end = position + _FRAME_HEADER_BYTES + int(argument or 0)
        elif opcode.name == "BININT1":
            if not (run := _BYTE_RUN.match(data, position, frame_end or len(data))):
                raise ValueError
            file.seek(run.end())
            yield opcode.name, run[0][1::2]
        elif opcode.name == "STOP" and (position + 1 != len(data) or frame_end not in (0, len(data))):
            raise ValueError
        elif (opcode.name, position) != ("PROTO", 0):
            yield opcode.name, argument
        elif int(argument or 0) > 5:
            raise ValueError


def _follow(data: bytes, allow: frozenset[str], is_object: bool) -> None:
    stack: list[Any] = []  # What lies above the last mark.
    below_marks: list[list[Any]] = []
    memo: list[Any] = []
    for opcode, argument in _opcodes(data):
        if opcode in _LITERALS:
            stack.append(argument)
        elif opcode == "BININT1":
            stack.extend(argument)
        elif opcode == "MEMOIZE":
            memo.append(stack[-1])
        elif opcode == "STOP":
            (value,) = stack
            _check_kept(value)
        elif opcode in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif opcode in _CONSTANTS:
            stack.append(_CONSTANTS[opcode])
        elif opcode in _EMPTIES:
            stack.append(_EMPTIES[opcode]())
        elif opcode == "MARK":
            below_marks.append(stack)
            stack = []
        elif opcode in _TO_MARK:
            items, stack = stack, below_marks.pop()
            _gather(opcode, items, stack)
        elif opcode in _COUNTS:
            _gather(opcode, [stack.pop() for _ in range(_COUNTS[opcode])][::-1], stack)
        elif opcode == "STACK_GLOBAL":
            name, module = stack.pop(), stack.pop()
            if type(module) is not str or type(name) is not str:  # As when a call computes them.
                raise ValueError
            stack.append(_Name(f"{module}.{name}", uses_of(module, name, allow)))
        elif opcode in ("REDUCE", "NEWOBJ"):
            arguments = stack.pop()
            stack.append(_call(stack.pop(), arguments, Use.CALL if opcode == "REDUCE" else Use.NEW))
        elif opcode == "BUILD":
            state = stack.pop()
            _set_state(stack[-1], state)
        elif opcode == "BINPERSID" and is_object:
            _check_kept(stack.pop())
            stack.append(_DATA)
        else:
            if opcode in ("GLOBAL", "INST"):  # A refused name says more than the opcode would.
                uses_of(*argument.split(" ", 1), allow)
            raise unsafe_use(f"pickle's opcode {opcode}")


def _gather(opcode: str, items: list[Any], stack: list[Any]) -> None:
    is_tuple = opcode.startswith("TUPLE")
    # A tuple may begin with a class if it is a call's arguments, which shows only once it is used.
    for item in items[1:] if is_tuple and items and type(items[0]) is _Name else items:
        if type(item) is not int:
            _check_kept(item)
    if is_tuple:
        stack.append(tuple(items))
    elif opcode == "FROZENSET":
        stack.append(_DATA)
    elif opcode in _FILLS:
        if type(target := stack[-1]) is not _FILLS[opcode]:
            _require(target, Made, Use.FILL)
        elif type(target) is list:
            target.extend(items)
        if opcode == "SETITEMS" and len(items) % 2:
            raise ValueError


def _call(callee: Any, arguments: Any, use: Use) -> Made:
    _require(callee, _Name, use)
    if type(arguments) is not tuple:
        raise ValueError
    first = arguments[0] if arguments else None
    if type(first) is not _Name or (callee.name, first.name) not in _CLASS_ARGUMENTS:
        _check_kept(first)
    if Use.ANY_DATA not in callee.uses:
        check_call(callee.name, arguments)
    return Made(callee.name, callee.uses, arguments)


def _set_state(target: Any, state: Any) -> None:
    _require(target, Made, Use.SET_STATE)
    _check_kept(state)
    if Use.ANY_DATA not in target.uses:
        check_state(target, state)
    target.uses &= ~Use.SET_STATE  # A second time, it could run a method that the first put there.


def _check_kept(value: Any) -> None:
    if type(value) is tuple and value:
        value = value[0]  # The rest were checked when it was made.
    if type(value) is _Name:
        _require(value, _Name, Use.KEEP)


def _require(value: Any, kind: type[_Name | Made], use: Use) -> None:
    if type(value) not in (_Name, Made):
        raise ValueError
    if type(value) is not kind or use not in value.uses:
        raise unsafe_use(value.name)

"""How deeply a pickle nests what it builds. Python hashes and frees some containers by recursion, with no limit."""

import pickle
import pickletools
from dataclasses import dataclass

from federation.errors import CorruptDataError, LimitError

MAX_DEPTH = 10_000
CALL_LEVELS = 8
"""What a constructor's result counts as. Freeing an object array takes nearly 2 KiB of the stack."""

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_ARGUMENT_BYTES = {code: opcode.arg.n if opcode.arg else 0 for code, opcode in _OPCODES.items()}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_LITERALS = {code for code, opcode in _OPCODES.items() if not opcode.stack_before and len(opcode.stack_after) == 1}
_MARK, _MEMOIZE, _POP, _POP_MARK = pickle.MARK + pickle.MEMOIZE + pickle.POP + pickle.POP_MARK
_GETS = set(pickle.BINGET + pickle.LONG_BINGET)
_EMPTIES = set(pickle.EMPTY_LIST + pickle.EMPTY_DICT + pickle.EMPTY_SET)
CALLS = set(pickle.REDUCE + pickle.NEWOBJ + pickle.NEWOBJ_EX)
_FILLS = {
    pickle.APPEND[0]: 1,
    pickle.SETITEM[0]: 2,
    **dict.fromkeys(pickle.APPENDS + pickle.SETITEMS + pickle.ADDITEMS),
}
_BUILDS = {
    **dict.fromkeys(pickle.TUPLE + pickle.FROZENSET),
    **dict.fromkeys(pickle.TUPLE1, 1),
    **dict.fromkeys(pickle.TUPLE2 + pickle.REDUCE + pickle.NEWOBJ + pickle.STACK_GLOBAL, 2),
    **dict.fromkeys(pickle.TUPLE3 + pickle.NEWOBJ_EX, 3),
}
"""Like `_FILLS`, with how many items each takes from the stack. None means all since the mark."""


@dataclass(slots=True)
class _Object:
    depth: int = 0
    is_called_for: bool = False
    """A constructor made it, so Python may free it by recursion. It never frees a list, dict or set so."""
    is_held: bool = False


def check_depth(data: memoryview) -> None:
    """For a pickle whose opcodes have passed `check_opcodes`."""
    try:
        _follow(data)
    except IndexError:
        raise CorruptDataError("the value's pickle is malformed") from None


def _follow(data: memoryview) -> None:
    stack: list[_Object] = []
    marks: list[int] = []
    memo: list[_Object] = []
    flat, position, room = _Object(), 0, MAX_DEPTH
    while position < len(data):
        opcode, start = data[position], position + 1
        if (size := _ARGUMENT_BYTES[opcode]) < 0:
            size = _LENGTH_BYTES[size]
            size += int.from_bytes(data[start : start + size], "little")
        position = start + size
        if opcode == _MEMOIZE:
            memo.append(stack[-1])
        elif opcode in _GETS:
            stack.append(memo[int.from_bytes(data[start:position], "little")])
        elif opcode == _MARK:
            marks.append(len(stack))
        elif opcode in _LITERALS:
            stack.append(_Object() if opcode in _EMPTIES else flat)
        elif opcode in _BUILDS:
            depth = _take(stack, marks, _BUILDS[opcode])
            is_call = opcode in CALLS
            stack.append(_Object(depth + (CALL_LEVELS if is_call else 1), is_call))
            _require_within(stack[-1].depth, room)
        elif opcode in _FILLS:
            depth = _take(stack, marks, _FILLS[opcode])
            depth += CALL_LEVELS if stack[-1].is_called_for else 1
            if (target := stack[-1]) is not flat and depth > target.depth:
                if target.is_held and target.is_called_for:  # Whatever holds it has grown too, unseen.
                    room -= depth - target.depth
                target.depth = depth
            _require_within(depth, room)
        elif opcode == _POP_MARK or (opcode == _POP and marks and marks[-1] == len(stack)):
            del stack[marks.pop() :]
        elif opcode == _POP:
            stack.pop()


def _take(stack: list[_Object], marks: list[int], count: int | None) -> int:
    """Returns the depth of the deepest."""
    start, deepest = marks.pop() if count is None else len(stack) - count, 0
    for each in stack[start:]:
        each.is_held = True
        if each.depth > deepest:
            deepest = each.depth
    del stack[start:]
    return deepest


def _require_within(depth: int, room: int) -> None:
    if depth > room:
        raise LimitError(f"the value is nested more than {MAX_DEPTH:,} deep")

"""Checks a pickle's opcodes before the C unpickler, which has no hooks for them, runs any.

Left out are BUILD, which changes any object in reach; the PUT family, whose index sizes the memo; the EXT
family, which can bypass `find_class`; and all that protocol 5 has no use for.
"""

import pickle
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from federation.codec.nesting import CALL_LEVELS, CALLS, MAX_DEPTH, check_depth
from federation.errors import CorruptDataError, UnsafePayloadError


def _codes(names: str) -> bytes:
    return b"".join(getattr(pickle, name) for name in names.split())


def _one_of(names: str) -> bytes:
    return b"[" + re.escape(_codes(names)) + b"]"


_BARE_LITERALS = "NONE NEWTRUE NEWFALSE EMPTY_TUPLE EMPTY_LIST EMPTY_DICT EMPTY_SET NEXT_BUFFER"
_NOT_NESTING = f"{_BARE_LITERALS} MARK POP POP_MARK STACK_GLOBAL MEMOIZE READONLY_BUFFER"
_TO_MARK = "TUPLE APPENDS SETITEMS ADDITEMS FROZENSET"
_NESTING = f"{_TO_MARK} TUPLE1 TUPLE2 TUPLE3 APPEND SETITEM REDUCE NEWOBJ NEWOBJ_EX"
_ARGUMENT_BYTES = {"BINFLOAT": 8, "BININT": 4, "BININT2": 2, "BININT1": 1, "BINGET": 1, "LONG_BINGET": 4}
_LENGTH_BYTES = {
    **dict.fromkeys(_codes("BINUNICODE BINBYTES LONG4"), 4),
    **dict.fromkeys(_codes("BINUNICODE8 BINBYTES8 BYTEARRAY8"), 8),
}


_STOP, _NESTING_CODES = pickle.STOP[0], _codes(_NESTING)
_BYTES_CODES = _codes("BINBYTES BINBYTES8 BYTEARRAY8")
_SHORT_MEMO = 256
_LARGE_BYTES = 64 << 10
"""From this size on, the pickler puts bytes outside any frame."""

_Matcher = Callable[[memoryview, int], re.Match[bytes] | None]


def _fixed(name: str) -> bytes:
    return re.escape(_codes(name)) + b".{%d}+" % _ARGUMENT_BYTES[name]


def _counted() -> bytes:
    sizes = b"|".join(re.escape(bytes([size])) + b".{%d}+" % size for size in range(256))
    return _one_of("SHORT_BINUNICODE SHORT_BINBYTES LONG1") + b"(?:" + sizes + b")"


def _runs_of(choices: list[bytes], after_each: bytes = b"") -> _Matcher:
    """Matches many opcodes with up to 255 bytes each, many times faster than a loop in Python could."""
    # Before Python 3.11.5, a possessive loop would end inside the opcode that failed, but for the last choice.
    choices = [*choices, _one_of("PROTO") + b".", _one_of("FRAME") + b".{8}", b"(?!)"]
    return re.compile(b"(?:(?:" + b"|".join(choices) + b")" + after_each + b")*+", re.DOTALL).match


@cache
def _any_run() -> _Matcher:
    bare = _one_of(f"{_NOT_NESTING} {_NESTING}")
    # Each turn of the outer loop is costly, and numbers come in runs.
    numbers = [_fixed(name) * repeats for name in _ARGUMENT_BYTES for repeats in (16, 1)]
    return _runs_of([_counted(), *numbers, bare], bare + b"*+")


@cache
def _flat_run() -> _Matcher:
    """Stops at each opcode that nests, unless all that it takes are literals or among the memo's first entries."""
    numbers = [_fixed(name) * repeats for name in _ARGUMENT_BYTES if name != "LONG_BINGET" for repeats in (16, 1)]
    literal = b"|".join([_counted(), *numbers, _one_of(_BARE_LITERALS)])
    item = b"(?:" + literal + b")" + _one_of("MEMOIZE") + b"?+"
    items = b"(?:" + item + b"|(?!))*+"
    tuples = [_one_of(" ".join(f"TUPLE{size}" for size in range(1, longest + 1))) for longest in (1, 2, 3)]
    loose = item + b"(?:" + item + b"(?:" + item + items + tuples[2] + b"?|" + tuples[1] + b")?|" + tuples[0] + b")?"
    marked = _one_of("MARK") + items + _one_of(_TO_MARK) + b"?"
    return _runs_of([marked, loose, _fixed("LONG_BINGET"), _one_of(_NOT_NESTING)])


def check_opcodes(data: memoryview) -> list[int]:
    """Returns where the contents of its large bytes objects start."""
    position, end, cuts = 0, len(data), []
    # Following the stack is slow, so that is left for a pickle with enough nesting opcodes to be too deep.
    match_run, spare = _any_run() if end <= MAX_DEPTH else _flat_run(), MAX_DEPTH - (_SHORT_MEMO + 1) * CALL_LEVELS
    while position < end:
        opcode = data[position]
        if width := _LENGTH_BYTES.get(opcode):
            start = position + 1 + width
            position = start + int.from_bytes(data[position + 1 : start], "little")
            if position - start >= _LARGE_BYTES and opcode in _BYTES_CODES:
                cuts.append(start)
        elif opcode in _NESTING_CODES and spare >= 0:
            position, spare = position + 1, spare - (CALL_LEVELS if opcode in CALLS else 1)
            if spare < 0:
                match_run = _any_run()
        elif (run := match_run(data, position)) and run.end() > position:
            position = run.end()
        elif opcode == _STOP and position == end - 1:
            if spare < 0:
                check_depth(data)
            return cuts
        elif opcode in _codes("BUILD EXT1 EXT2 EXT4 GLOBAL INST OBJ PERSID BINPERSID"):
            raise UnsafePayloadError("the value's pickle has an instruction that could run code; fedbus sends none")
        else:
            break
    raise CorruptDataError("the value's pickle is malformed")


class PickleFile:
    """Lends the unpickler a pickle as its look-ahead, without a copy.

    Given bytes by `read`, it would skip the rest of a frame that ends inside an opcode, and so run other opcodes than
    those that were checked. It calls `read` only to discard what it has used, or when the pickle is cut short.
    The look-ahead ends at each cut, so that large bytes are copied here, by numpy, which lets other threads run.
    """

    def __init__(self, data: memoryview, cuts: Sequence[int] = ()) -> None:
        self._data, self._position, self._ends = data, 0, iter(cuts)

    def peek(self, size: int) -> memoryview:
        return self._data[self._position : next(self._ends, len(self._data))]

    def read(self, size: int = 0) -> Any:
        """Python 3.15 would grow empty `bytes` to the size that it asked for, and run whatever that memory holds."""
        self._position += size
        return self._data[:0]

    readline = read

    def readinto(self, target: memoryview) -> int:
        source = self._data[self._position :][: len(target)]
        np.frombuffer(target, np.uint8)[: len(source)] = np.frombuffer(source, np.uint8)
        self._position += len(source)
        return len(source)

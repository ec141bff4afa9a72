"""A quick way for a small value of Python's own types, to and from the very stream that `values` uses."""

import pickle
from functools import lru_cache
from typing import Any, NoReturn

from federation.codec.layout import ending_of
from federation.codec.opcodes import check_opcodes

_TYPES = {type(None), bool, int, float, str, bytes, tuple, list, dict, set, frozenset}
NOT_PLAIN = object()


def encode_plain(value: Any, room: int) -> bytes | None:
    """None if it holds anything else, or takes more than `room`. No code of the value's has run by then."""
    if type(value) not in _TYPES:
        return None
    stream = _Stream()
    stream.room = room
    try:
        _Pickler(stream, 5, buffer_callback=_refuse).dump(value)
    except Exception:  # If it is no refusal of ours, the general way names it.
        return None
    return bytes(stream) + _ending(len(stream))


def plain_pickle(stream: bytes) -> bytes | None:
    """The stream's pickle, if it has nothing else, and that names no class or function."""
    size = len(stream) - 8 - stream[-8] if len(stream) > 8 else 0
    # Of the opcodes that pass `check_opcodes`, only this one names anything. So without it, nothing can be called.
    is_plain = size > 0 and stream[size:] == _ending(size) and pickle.STACK_GLOBAL not in (data := stream[:size])
    return data if is_plain else None


def decode_plain(stream: bytes) -> Any:
    """`NOT_PLAIN` if it may be anything else, or is damaged. `values.decode` then deals with it."""
    if (data := plain_pickle(stream)) is None:
        return NOT_PLAIN
    try:
        check_opcodes(memoryview(data))
        return pickle.loads(data)
    except Exception:
        return NOT_PLAIN


@lru_cache(1024)
def _ending(size: int) -> bytes:
    """What follows a pickle of that size which has neither buffers nor tables."""
    return ending_of(((0, size), ()), ())


class _NotPlainError(Exception):
    pass


def _refuse(_: object) -> NoReturn:
    raise _NotPlainError


class _Pickler(pickle.Pickler):
    reducer_override = staticmethod(_refuse)


class _Stream(bytearray):
    __slots__ = ("room",)
    room: int

    def write(self, data: bytes) -> None:
        if len(self) + len(data) > self.room:
            raise _NotPlainError
        self.extend(data)

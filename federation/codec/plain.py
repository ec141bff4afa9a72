"""A quick way to encode a small value of Python's own types. Its stream is the one that `values.encode` writes."""

import pickle
from typing import Any, NoReturn

from federation.codec.layout import ending_of

_TYPES = {type(None), bool, int, float, str, bytes, tuple, list, dict, set, frozenset}


def encode_plain(value: Any, room: int) -> bytes | None:
    """None if it holds anything else, or takes more than `room`. No code of the value's has run by then."""
    if type(value) not in _TYPES:
        return None
    stream = _Stream()
    stream.room = room
    try:
        _Pickler(stream, 5, buffer_callback=_refuse).dump(value)
    except (_NotPlainError, RecursionError):
        return None
    return bytes(stream) + ending_of(((0, len(stream)), ()), ())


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

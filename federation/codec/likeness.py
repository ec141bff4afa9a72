"""A short digest that equal values share in any process, although their encodings may differ.

The codec's own reducers take the value apart, so it depends on nothing that would not be sent. Each object's digest is
made of those of its parts, so it does not matter which parts are the very same object.
"""

import io
import pickle
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from blake3 import blake3
from crc32c import crc32c

from federation.codec.bulk import as_bulk
from federation.codec.contents import EVERYTHING, Consent, Contents
from federation.codec.layout import StreamWriter
from federation.codec.libraries import ONE_LAYOUT, memo
from federation.codec.pickling import _Pickler
from federation.codec.policy import module_of
from federation.codec.shipping import _has_name
from federation.codec.values import Tabular
from federation.wire.frames import Buffer

_ATOMS = {type(None), bool, int, float, str, bytes, bytearray}
_CONTAINERS = {tuple, list, dict, set, frozenset}
_GROWTH, _SPARE_BYTES = 32, 1 << 20
"""A string counts each time that it occurs, while the encoding may refer to it in two bytes."""


def likeness_of(value: Any, consent: Consent, size: int) -> bytes:
    """8 bytes, or none if it has a table, files or a cycle, or comes to far more than `size`, that of its encoding."""
    with suppress(Exception), _reducing(consent) as reducers:
        return _Walk(reducers, _GROWTH * size + _SPARE_BYTES).digest([value])
    return b""


def holds_set(value: Any) -> bool:
    """It does not look into a table's rows, or into what goes as code."""
    seen, waiting = {}, [value]
    with _reducing(EVERYTHING) as reducers:
        while waiting:
            if issubclass(kind := type(obj := waiting.pop()), set | frozenset):
                return True
            if kind not in _ATOMS and id(obj) not in seen:
                seen[id(obj)] = obj
                with suppress(Exception):
                    waiting += obj.items() if kind is dict else obj if kind in _CONTAINERS else _parts(obj, reducers)
    return False


@contextmanager
def _reducing(consent: Consent) -> Iterator[_Pickler]:
    reducers = _Pickler(io.BytesIO())
    reducers.reduce_first, reducers.classes = None, set()
    outer = memo.set({Contents: Contents(consent), ONE_LAYOUT: True})
    try:
        yield reducers
    finally:
        memo.reset(outer)


def _parts(obj: Any, reducers: _Pickler) -> tuple[Any, ...]:
    """What the codec would send of it, with a plain dict or set for whatever has no order."""
    if isinstance(obj, Tabular):  # Files have one too.
        raise TypeError("its rows may be there for one reading only")
    if isinstance(obj, type) and _has_name(obj, module_of(obj), obj.__qualname__):
        return module_of(obj), obj.__qualname__  # The code of a script's class has a random id in each process.
    if not isinstance(reduced := reducers.reducer_override(obj), tuple):
        return (pickle.dumps(obj, 5),)  # It goes by name.
    build, arguments, state, items, pairs, set_state = reduced + (None,) * (6 - len(reduced))
    if getattr(type(obj), "__reduce__", None) in (set.__reduce__, frozenset.__reduce__):
        arguments = tuple(map(frozenset, arguments))
    gather = dict if isinstance(obj, dict) and not isinstance(obj, OrderedDict) else list
    return build, state, items and list(items), pairs and gather(pairs), set_state, *arguments


class _Checksum:
    crc = 0

    def expect(self, size: int) -> None:
        pass

    def write(self, data: Buffer) -> None:
        self.crc = crc32c(data, self.crc)


class _Walk:
    def __init__(self, reducers: _Pickler, room: int) -> None:
        self._reducers, self._room = reducers, room
        self._seen: dict[int, tuple[bytes, Any]] = {}  # Each object is held, so that its id stays its own.

    def digest(self, obj: Any) -> bytes:
        if known := self._seen.get(id(obj)):
            if not known[0]:
                raise ValueError("it holds itself")
            return known[0]
        self._seen[id(obj)] = b"", obj
        parts = self._in_order(obj)
        if not _ATOMS.issuperset(map(type, parts)):
            parts = [part if type(part) in _ATOMS else (self.digest(part),) for part in parts]
        self._hash, pickler = blake3(), pickle.Pickler(self, 5)
        pickler.fast = True  # No memo, which would tell one string twice from two equal ones.
        pickler.dump((type(obj).__name__ if type(obj) in _CONTAINERS else None, parts))
        self._seen[id(obj)] = (digest := self._hash.digest(8)), obj
        return digest

    def write(self, data: Buffer) -> None:
        self._room -= len(data)
        if self._room < 0:
            raise ValueError("it is far larger than its encoding")
        self._hash.update(data)

    def _in_order(self, obj: Any) -> Collection[Any]:
        if (kind := type(obj)) is pickle.PickleBuffer:
            as_bulk(obj).write(stream := StreamWriter(checksum := _Checksum(), contents=memo.get()[Contents]))
            return stream.position, checksum.crc
        if kind not in _CONTAINERS:
            return _parts(obj, self._reducers)
        if kind is list or kind is tuple:
            return obj  # type: ignore[no-any-return]
        if set(map(type, obj)) in ({str}, {bytes}, {int}):
            keys = sorted(obj)
            return [*keys, *map(obj.get, keys)] if kind is dict else keys
        # Each key goes with its value, since two keys may be alike and yet unequal.
        return None, *sorted(map(self.digest, obj.items() if kind is dict else zip(obj)))

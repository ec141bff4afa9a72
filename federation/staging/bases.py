"""Reads the values that patches refer to. Damage needs no check here, since each patch has a checksum."""

from contextlib import suppress

import numpy as np

from federation.errors import CorruptDataError
from federation.protocol.effects import KeptValue
from federation.protocol.rows import Received, StoredSlice
from federation.staging.values import Values, slice_file, value_file
from federation.wire.compression import decompress
from federation.wire.frames import Buffer
from federation.wire.matching import Bytes


class StoredBase:
    def __init__(self, values: Values, value: KeptValue | Received) -> None:
        self._values, self._value, self.attempt = values, value, value.attempt
        self.size = value.size if isinstance(value, KeptValue) else value.extent
        self._unpacked: tuple[StoredSlice | None, Buffer] = None, b""

    def read(self, offset: int, size: int) -> Bytes:
        content, start = np.zeros(size, np.uint8), max(0, offset)
        while start < (stop := min(offset + size, self.size)):
            if isinstance(self._value, KeptValue):
                stop = min(stop, start - start % self._value.stride + self._value.stride)
            with suppress(OSError, CorruptDataError):
                part = self._part(start, stop - start)
                content[start - offset :][: len(part)] = np.frombuffer(part, np.uint8)
            start = stop
        return content

    def _part(self, offset: int, size: int) -> Buffer:
        value = self._value
        if isinstance(value, Received):
            return value_file(self._values.inbox, value.peer, value.attempt).read(offset, size)
        if (stored := value.slices.get(offset // value.stride + 1)) is None:
            return b""
        offset -= stored.frame.offset
        if stored.length == stored.frame.size:
            return self._of_slice(stored, offset, size)
        if self._unpacked[0] is not stored:
            self._unpacked = stored, decompress(memoryview(self._of_slice(stored, 0, stored.length)), stored.frame.size)
        return memoryview(self._unpacked[1])[offset : offset + size]

    def _of_slice(self, stored: StoredSlice, offset: int, size: int) -> bytes:
        """It is in the outbox until its slowest receiver has it, and moves only one way."""
        try:
            return slice_file(self._values.outbox, stored.frame).read(offset, size)
        except FileNotFoundError:
            return slice_file(self._values.bases, stored.frame).read(offset, size)

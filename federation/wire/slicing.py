"""Cuts a byte stream of unknown length into slices of bounded size, and hashes it."""

from collections.abc import Callable
from typing import NamedTuple

from blake3 import blake3
from msgspec.structs import replace

from federation.errors import LimitError
from federation.wire.compression import compress
from federation.wire.frames import MAX_REASON_BYTES, Buffer, Closing, Dtype, Header, Slice, encode_frame
from federation.wire.keys import SIGNATURE_BYTES

SLICE_FIELDS_BYTES, SLICE_FRAME_BYTES = 64, 48
"""What a stride leaves for a slice's frame, and the most that the frame takes."""
CLOSING_BYTES = 96 + SIGNATURE_BYTES
"""The most that a closing frame takes, with its share of a signature."""
_HEADER_SLACK_BYTES = 64 + MAX_REASON_BYTES  # A `Cancel` or `Refusal` has the name and tag too, and a reason.


class Ending(NamedTuple):
    last: tuple[Slice, Buffer] | None
    """The slice that was not emitted, with its payload."""
    closing: Closing
    is_whole: bool
    """Whether all of the value's frames fit one message."""


def stride_for(capacity: int) -> int:
    """A round size, since a file takes aligned writes a third faster. It gives up a sixteenth at most."""
    room = capacity - SLICE_FIELDS_BYTES
    unit = max(64, 1 << (room.bit_length() - 5))
    return room // unit * unit


class StreamDigest:
    """A writable stream that only works out the digest of what it is given."""

    def __init__(self, stride: int) -> None:
        self.stride = stride
        self.size = self.slices = 0
        self._pending = bytearray()
        self._hash = blake3()

    def expect(self, size: int) -> None:
        """Promise that at least `size` more bytes will be written."""

    def write(self, data: Buffer) -> None:
        """`data` is a flat run of bytes. A slice is cut only once more follows, so the last one is never empty."""
        self.size += len(data)
        while len(self._pending) + len(data) > self.stride:
            view, missing = memoryview(data), self.stride - len(self._pending)
            if self._pending:
                self._pending += view[:missing]
            self._cut(memoryview(self._pending) if self._pending else view[:missing])
            self._pending, data = bytearray(), view[missing:]
        self._pending += data

    def digest(self) -> bytes:
        self.cut_pending()
        return self._hash.digest()

    def cut_pending(self) -> None:
        if self._pending:
            self._cut(memoryview(self._pending))
            self._pending = bytearray()

    def _cut(self, data: memoryview) -> None:
        self._count(blake3(data).digest())

    def _count(self, slice_digest: bytes) -> None:
        self._hash.update(slice_digest)
        self.slices += 1


class Slicer(StreamDigest):
    """A writable stream that calls `emit` with each slice and its payload, which is valid only during the call."""

    def __init__(
        self, header: Header, capacity: int, emit: Callable[[Slice, Buffer], None], *, compresses: bool = True
    ) -> None:
        super().__init__(stride_for(capacity))
        self._header_size = size = len(encode_frame(header))
        if size > (room := capacity - _HEADER_SLACK_BYTES):
            raise LimitError(f"the name and tag take {size} bytes, and max_message_size leaves room for {room}")
        self._header, self._capacity, self._emit = header, capacity, emit
        self._at_least, self._is_whole, self._compresses = 0, False, compresses

    @property
    def header(self) -> Header:
        """Settled once a slice is emitted, or the stream is finished."""
        is_split = self._header.dtype is Dtype.OBJECT and not self._is_whole
        return replace(
            self._header, dtype=Dtype.SPLIT_OBJECT if is_split else self._header.dtype, at_least=self._at_least
        )

    def expect(self, size: int) -> None:
        if not self.slices:
            self._at_least = self.size + size

    def count_in(self, slice_digest: bytes) -> None:
        """Move past a whole slice that was cut elsewhere. Nothing may be pending."""
        self._count(slice_digest)
        self.size += self.stride

    def finish(self, rows: int = 0) -> Ending:
        self.expect(0)
        last = self._slice(memoryview(self._pending)) if self._pending else None
        if last and self.slices == 1:
            self._is_whole = self._header_size + SLICE_FIELDS_BYTES + len(last[1]) + CLOSING_BYTES <= self._capacity
        closing = Closing(self._header.attempt, self.slices + 1, self.size, rows, self._hash.digest())
        return Ending(last, closing, self._is_whole)

    def _cut(self, data: memoryview) -> None:
        self._emit(*self._slice(data))

    def _slice(self, data: memoryview) -> tuple[Slice, Buffer]:
        self._count(blake3(data).digest())
        payload = compress(data) if self._compresses else data
        return Slice(self._header.attempt, self.slices, self.stride, len(data)), payload

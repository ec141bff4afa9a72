"""Carries frames that are larger than a message in several, each sealed by itself.

That is needed only for slices that an earlier process cut, under a larger `max_message_size`. The fragments of one
run of frames travel in consecutive messages. If one is lost, all are, and repair sends the slice again.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from federation.wire.envelope import Message
from federation.wire.frames import Buffer, Fragment, decode_frames, encode_frame

_FIELDS_BYTES = 32


def split(frames: bytes, capacity: int) -> Iterator[list[Buffer]]:
    """The content of each message."""
    step = capacity - _FIELDS_BYTES
    for offset in range(0, len(frames), step):
        part = frames[offset : offset + step]
        yield [encode_frame(Fragment(offset, len(frames)), len(part)), part]


class Joiner:
    """For the messages of one lane."""

    def __init__(self) -> None:
        self._started: dict[object, tuple[bytes, int, bytearray]] = {}
        """By sender: its incarnation, the counter of its next fragment, and the bytes so far."""

    def join(self, message: Message) -> Message:
        """A fragment's message has no frames, unless it is the last: that one has all the frames."""
        if not (message.frames and isinstance(fragment := message.frames[0][0], Fragment)):
            return message
        incarnation, counter, content = self._started.pop(message.sender, (b"", 0, bytearray()))
        if (incarnation, counter, len(content)) != (message.incarnation, message.counter, fragment.offset):
            content = bytearray()
        if len(content) == fragment.offset and isinstance(payload := message.frames[0][1], memoryview):
            content += payload
            if len(content) >= fragment.total:
                return replace(message, frames=decode_frames(content))
            self._started[message.sender] = message.incarnation, message.counter + 1, content
        return replace(message, frames=[])

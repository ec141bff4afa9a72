"""A pickle and its buffers, with no manifest for a change of length to break."""

from collections.abc import Iterator
from contextlib import suppress

from federation import CorruptDataError, LimitError, UnsafePayloadError
from federation.codec.layout import read_manifest, section
from federation.codec.policy import Policy
from federation.codec.unpickling import read_object
from tests.codec import samples
from tests.codec.helpers import encoded
from tests.codec.test_classes import Colour, Point, Slotted, Update
from tests.codec.test_pydantic import REPLY, Reply

_SEPARATOR = b"\xfe--\xfe"
_INSTANCES = [Update(0.5), Update.Step(1), Colour.RED, Point(1), Slotted(1)]
_GENERIC = Reply[dict[str, list[int] | None]](content={"a": [1]})
_POLICY = Policy(frozenset([REPLY, *(f"{type(each).__module__}.{type(each).__qualname__}" for each in _INSTANCES)]))


def seeds() -> Iterator[bytes]:
    data = [*samples.PYTHON, *samples.NUMPY, *samples.PANDAS, *samples.ARROW, *samples.SCIPY]
    for value in [*data, *_INSTANCES, _GENERIC]:
        stream = encoded(value, as_is=True).readable
        root = read_manifest(stream).root
        # Without the frame's length, which a change of length would break too.
        content = bytes(section(stream, root.pickle))
        content = content[:2] + content[11:] if content[2:3] == b"\x95" else content
        yield _SEPARATOR.join([content, *(section(stream, span) for span in root.buffers)])


def check(data: bytes) -> None:
    content, *buffers = data.split(_SEPARATOR)
    with suppress(CorruptDataError, UnsafePayloadError, LimitError):
        value = read_object(memoryview(content), [memoryview(bytearray(buffer)) for buffer in buffers], _POLICY)
        with suppress(Exception):  # Encoding touches all of the value, so a forged pointer or index would crash.
            encoded(value)

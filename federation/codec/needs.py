"""`needs`: a sender's way to learn what a receiver must allow."""

import mmap
import tempfile
from typing import IO, Any

from federation.codec.layout import read_manifest
from federation.codec.policy import Policy
from federation.codec.survey import Needs, survey
from federation.codec.values import encode
from federation.wire.frames import Buffer


def needs(value: Any) -> Needs:
    """What a receiver with no `serialization` setting would refuse of this value. Its tables are read through."""
    with tempfile.TemporaryFile() as file:
        encode(value, _FileSink(file))
        file.flush()
        stream = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return survey(stream, read_manifest(stream), Policy())


class _FileSink:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def expect(self, size: int) -> None:
        pass

    def write(self, data: Buffer) -> None:
        self._file.write(data)

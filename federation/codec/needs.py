"""`needs`: a sender's way to learn what a receiver must allow."""

import mmap
import tempfile
from typing import Any

from federation.codec.layout import FileSink, read_manifest
from federation.codec.policy import Policy
from federation.codec.survey import Needs, survey
from federation.codec.values import encode


def needs(value: Any) -> Needs:
    """What a receiver with no `serialization` setting would refuse of this value. Its tables are read through."""
    with tempfile.TemporaryFile() as file:
        encode(value, FileSink(file))
        file.flush()
        stream = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return survey(stream, read_manifest(stream), Policy())

"""The audit log's record reader, in both framings."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from federation.audit import RecordWriter, read_records
from federation.errors import CorruptDataError


def seeds() -> Iterator[bytes]:
    for checked in (True, False):
        with tempfile.NamedTemporaryFile() as file, RecordWriter(file.name, checked=checked) as writer:
            writer.write(b"first", b"", bytes(300))
            yield Path(file.name).read_bytes()


def check(data: bytes) -> None:
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(data)
        for checked, framing_bytes in [(True, 16), (False, 8)]:
            with suppress(CorruptDataError):
                records = list(read_records(file.name, checked=checked))
                assert sum(framing_bytes + len(record) for record in records) == len(data), "bytes were skipped"

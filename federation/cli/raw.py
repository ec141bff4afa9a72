"""Any file as a value: `{"fedbus.file": table}`, whose rows are `(offset, bytes)` in order. It carries no path."""

from collections.abc import Iterator
from typing import BinaryIO

from federation.codec.contents import FileSummary
from federation.codec.rows import Pair
from federation.errors import CorruptDataError
from federation.files import FileChunks, Files, chunks_of, summed
from federation.tables import Table

_KEY = "fedbus.file"


class _Chunks(FileChunks):
    """Read once, to the end, so a pipe will do. `Table.from_pairs` would copy it all to a temporary file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def count(self) -> int:
        raise TypeError("a stream's length is known only once it is sent")

    def read(self, summaries: list[FileSummary]) -> Iterator[Pair]:
        offset = 0
        for chunk in summed(chunks_of(self._file), summaries):
            yield offset, chunk
            offset += len(chunk)


def as_value(file: BinaryIO) -> dict[str, Table]:
    return {_KEY: Table(_Chunks(file), partitions=1)}


def file_content(value: object) -> Iterator[bytes] | None:
    """None if the value is not a file."""
    if isinstance(value, Files) and not value.is_folder:
        return value._bytes()
    chunks = value.get(_KEY) if isinstance(value, dict) else None
    return _checked(chunks) if isinstance(chunks, Table) else None


def _checked(chunks: Table) -> Iterator[bytes]:
    expected = 0
    for row in chunks:
        match row:
            case (int(offset), bytes(chunk)) if offset == expected:
                yield chunk
                expected += len(chunk)
            case _:
                raise CorruptDataError(f"the file's piece at byte {expected:,} is missing")

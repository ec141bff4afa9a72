"""Writes a TSV and its indexes."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import IO

from federation.tables.tsv.index import OFFSET_TYPE, Offsets, index_paths

Creator = Callable[[str], AbstractContextManager[IO[bytes]]]
"""Opens a file that takes its name only once the block ends well."""

_OFFSETS_PER_WRITE = 1 << 16


def write_lines(path: str, lines: Iterable[bytes], create: Creator) -> None:
    binary_path, decimal_path = index_paths(path)
    with create(binary_path) as binary, create(decimal_path) as decimal, create(path) as data:
        offset = 0
        for line in lines:
            binary.write(offset.to_bytes(OFFSET_TYPE.itemsize, "little"))
            decimal.write(b"%d\n" % offset)
            offset += data.write(line)
        binary.flush()  # A full disk must show before the first of the three takes its name.
        decimal.flush()


def write_indexes(path: str, offsets: Offsets, create: Creator) -> None:
    binary_path, decimal_path = index_paths(path)
    with create(binary_path) as binary, create(decimal_path) as decimal:
        for start in range(0, len(offsets), _OFFSETS_PER_WRITE):
            some = offsets[start : start + _OFFSETS_PER_WRITE]
            binary.write(some.astype(OFFSET_TYPE).tobytes())
            decimal.write(b"".join(b"%d\n" % offset for offset in some.tolist()))

"""Files of length-prefixed records, little-endian and with no file header.

checked (TFRecord):  u64 length | u32 masked CRC of the length | data | u32 masked CRC of the data
plain (VisualDL):    u64 length | data
"""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import BinaryIO

from crc32c import crc32c

from federation.errors import CorruptDataError, LimitError

MAX_RECORD_BYTES = 256 << 20

_LENGTH_BYTES, _CRC_BYTES = 8, 4
_MASK = 0xA282EAD8
HEAD_BYTES, FRAMING_BYTES = _LENGTH_BYTES + _CRC_BYTES, _LENGTH_BYTES + 2 * _CRC_BYTES
"""Of a checked record: what lies before its data, and all that is not its data."""

FilePath = str | os.PathLike[str]


class TornTailError(CorruptDataError):
    """The file ends within a record, as it does when its writer was killed."""

    intact_bytes = 0


def read_records(path: FilePath, *, checked: bool = True) -> Iterator[bytes]:
    """Yields the records before any damage, then raises `CorruptDataError`, which may be a `TornTailError`."""
    with open(path, "rb") as file:
        yield from parse_records(file, path, checked=checked)


def parse_records(file: BinaryIO, path: FilePath, *, checked: bool = True) -> Iterator[bytes]:
    crc_bytes, offset, number, file_size = _CRC_BYTES * checked, 0, 0, 0

    def failure(problem: str, *, is_torn: bool) -> CorruptDataError:
        where = f"{path}: record {number}, at byte {offset},"
        if not is_torn:
            return CorruptDataError(f"{where} {problem}")
        torn = TornTailError(f"{where} is cut short")
        torn.intact_bytes = offset
        return torn

    while head := file.read(_LENGTH_BYTES + crc_bytes):
        length, crc = head[:_LENGTH_BYTES], head[_LENGTH_BYTES:]
        size = int.from_bytes(length, "little")
        if len(head) == _LENGTH_BYTES + crc_bytes and (
            (checked and crc != masked_crc(length)) or size > MAX_RECORD_BYTES
        ):
            raise failure(
                "has a damaged length, or the other framing",
                is_torn=checked and _is_blank(crc, masked_crc(length), file),
            )
        end = offset + _LENGTH_BYTES + size + 2 * crc_bytes
        if end > file_size:
            file_size = file.seek(0, os.SEEK_END)
            file.seek(offset + len(head))
            if end > file_size:
                raise failure("", is_torn=True)
        record = file.read(size)
        if checked and (crc := file.read(_CRC_BYTES)) != masked_crc(record):
            raise failure("fails its checksum", is_torn=_is_blank(crc, masked_crc(record), file))
        yield record
        offset, number = end, number + 1


def _is_blank(crc: bytes, expected: bytes, rest: BinaryIO) -> bool:
    """After a power loss, a file may have its new length, and zeros in place of its last bytes."""
    blocks = iter(lambda: rest.read(1 << 16), b"")
    return expected.startswith(crc.rstrip(b"\0")) and not any(block.strip(b"\0") for block in blocks)


def frame_records(records: Iterable[bytes], checked: bool = True) -> bytes:
    parts: list[bytes] = []
    for record in records:
        crc = crc32c(record)  # It is masked as in `masked_crc`, whose call would cost as much again.
        tail = (((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF).to_bytes(_CRC_BYTES, "little")
        parts += (_head(len(record)), record, tail) if checked else (_head(len(record))[:_LENGTH_BYTES], record)
    return b"".join(parts)


@lru_cache(4096)
def _head(size: int) -> bytes:
    return (length := size.to_bytes(_LENGTH_BYTES, "little")) + masked_crc(length)


def check_size(record: bytes) -> None:
    if len(record) > MAX_RECORD_BYTES:
        raise LimitError(f"a record holds at most {MAX_RECORD_BYTES >> 20} MiB")


def masked_crc(data: bytes) -> bytes:
    crc = crc32c(data)
    return (((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF).to_bytes(_CRC_BYTES, "little")

"""A file of checked records that only grows, and in which an append that failed leaves nothing."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from federation.errors import CorruptDataError
from federation.staging.disk import Disk, File
from federation.staging.records import (
    FRAMING_BYTES,
    HEAD_BYTES,
    TornTailError,
    frame_records,
    masked_crc,
    parse_records,
)
from mq_backends.forking import release_in_children

_USUAL_RECORD_BYTES = 512


class AppendFile:
    def __init__(self, disk: Disk, path: str, *, fsync: bool, file: File | None = None) -> None:
        """A `file` that is given stays the caller's, also in a forked child."""
        self.path, self._disk, self._fsync = path, disk, fsync
        self.file = file or disk.open(path, write=True)
        if file is None:
            release_in_children(self.file, File.close)
        self.end = 0
        """Of the records that count. Whatever lies beyond is cut off by the next append."""
        self._size: int | None = None
        self._is_deleted = False
        if fsync:
            disk.sync_folder(os.path.dirname(path))

    def replay(self) -> Iterator[tuple[int, bytes]]:
        """Each record with the offset of its data, up to a torn one. Moves `end` past them."""
        for offset, record in read_intact(self._disk, self.path):
            self.end = offset - HEAD_BYTES + FRAMING_BYTES + len(record)
            yield offset, record

    def trust(self) -> None:
        """Count all that the file holds now, without reading it."""
        self._size = self.end = self.file.size()

    def append(self, records: Sequence[bytes], *, checked: bool = True) -> int:
        """Returns the offset of the first one's data."""
        content, start = frame_records(records, checked), self.end
        size, self._size = self._size, None
        if size != start:
            self.file.truncate(start)
            if self._fsync:  # Or a power loss could leave the new bytes mixed with the old.
                self.file.sync()
        self.file.write(start, content)
        if self._fsync:
            self.file.sync()
        if self._is_deleted:
            raise FileNotFoundError(errno.ENOENT, "it was deleted")
        self._size = self.end = start + len(content)
        return start + HEAD_BYTES

    def look_for_deletion(self) -> None:
        """A deleted file would go on taking appends that nobody can read. Looking costs as much as an append."""
        with suppress(OSError):
            self._is_deleted = self.file.is_deleted()

    def record_at(self, offset: int) -> bytes:
        content = self.file.read(offset - HEAD_BYTES, _USUAL_RECORD_BYTES)
        length = content[:8]
        if content[8:HEAD_BYTES] == masked_crc(length):
            stop = HEAD_BYTES + int.from_bytes(length, "little")
            if stop + 4 > len(content):
                content = self.file.read(offset - HEAD_BYTES, stop + 4)
            if content[stop : stop + 4] == masked_crc(record := content[HEAD_BYTES:stop]):
                return record
        raise CorruptDataError(f"{self.path} is damaged at byte {offset}")


def read_intact(disk: Disk, path: str) -> Iterator[tuple[int, bytes]]:
    """Safe beside the file's writer."""
    offset = HEAD_BYTES
    with disk.stream(path) as stream:
        try:
            for record in parse_records(stream, path):
                yield offset, record
                offset += FRAMING_BYTES + len(record)
        except TornTailError:
            return

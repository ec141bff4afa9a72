"""A file of checked records that only grows, and in which an append that failed leaves nothing."""

import errno
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from federation.errors import CorruptDataError
from federation.storage.disk import Disk, File
from federation.storage.records import (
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
    def __init__(
        self, disk: Disk, path: str, *, fsync: bool | None, file: File | None = None, syncs_name: bool = True
    ) -> None:
        """With `fsync` None, the caller syncs. A `file` that is given stays the caller's, also in a forked child."""
        self.path, self._disk, self._fsync = path, disk, fsync
        self.file = file or disk.open(path, write=True)
        if file is None:
            release_in_children(self.file, File.close)
        self.end = 0
        """Of the records that count. Whatever lies beyond is cut off by the next append."""
        self._size: int | None = None
        self._synced = 0
        self._is_deleted = self._has_failed = False
        if fsync is not False and syncs_name:
            with self.closing_on_error():
                disk.sync_folder(os.path.dirname(path))

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """The error may be kept for long, and with it all that its frames refer to."""
        try:
            yield
        except BaseException:
            self.file.close()
            raise

    def replay(self, synced: int = sys.maxsize) -> Iterator[tuple[int, bytes]]:
        """Each record with the offset of its data, up to a torn one. Moves `end` past them."""
        for offset, record in read_intact(self._disk, self.path, synced):
            self.end = offset - HEAD_BYTES + FRAMING_BYTES + len(record)
            # An earlier process may have met a failed sync, which a plain one would not make up for.
            self._synced, self._has_failed = min(self.end, synced), synced < self.end
            yield offset, record

    def forget_from(self, end: int) -> None:
        self.end, self._synced = end, min(end, self._synced)

    def trust(self) -> None:
        """Count all that the file holds now, without reading it."""
        self._size = self.end = self.file.size()

    def append(self, records: Sequence[bytes], *, checked: bool = True) -> int:
        """Returns the offset of the first one's data."""
        content, start = frame_records(records, checked), self.end
        size, self._size = self._size, None
        if size != start and self.file.size() != start:
            self.file.truncate(start)
            if self._fsync is not False:  # Or a power loss could leave the new bytes mixed with the old.
                self._try_to_sync()
        self.file.write(start, content)
        if self._fsync:
            self.file.sync()
        if self._is_deleted:
            raise FileNotFoundError(errno.ENOENT, "it was deleted")
        self._size = self.end = start + len(content)
        if self._fsync:
            self._synced = self.end
        return start + HEAD_BYTES

    def sync(self, end: int) -> None:
        """Up to there, at least. Another thread may append meanwhile."""
        if end > self._synced:
            has_failed, self._has_failed = self._has_failed, False
            self._try_to_sync(rewriting=self.end - self._synced if has_failed else 0)
            self._synced = end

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

    def _try_to_sync(self, rewriting: int = 0) -> None:
        try:
            self.file.rewrite(self._synced, rewriting)
            self.file.sync()
        except OSError:
            self._has_failed = True
            raise


def read_intact(disk: Disk, path: str, synced: int = sys.maxsize) -> Iterator[tuple[int, bytes]]:
    """Safe beside the file's writer. Any damage beyond the first `synced` bytes counts as the end."""
    offset = 0
    with disk.stream(path) as stream:
        try:
            for record in parse_records(stream, path):
                yield offset + HEAD_BYTES, record
                offset += FRAMING_BYTES + len(record)
        except CorruptDataError as error:
            if offset < synced and not isinstance(error, TornTailError):
                raise

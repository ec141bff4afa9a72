"""Finished rows, which are looked up by name and never change. Its memory does not grow with their number.

It is a hash table whose chains lie in the file. A record is `u64 offset of the one before it in its bucket | u32 hash
of the name | name | row`, and memory holds only the offset of each bucket's newest.
"""

import struct
from array import array
from collections.abc import Mapping

import msgspec
from crc32c import crc32c

from federation.errors import CorruptDataError
from federation.protocol.rows import Key, Row
from federation.storage.appending import AppendFile
from federation.storage.disk import Disk
from federation.storage.records import FRAMING_BYTES, HEAD_BYTES

_LINK = struct.Struct("<QI")
_encode = msgspec.msgpack.Encoder().encode
_rows: msgspec.msgpack.Decoder[Row] = msgspec.msgpack.Decoder(Row)


class Archive:
    def __init__(self, disk: Disk, path: str, size: int, buckets: int, *, fsync: bool | None) -> None:
        """The journal vouches for the first `size` bytes, and still has the rows that lie beyond."""
        self._log, self._buckets = AppendFile(disk, path, fsync=fsync), buckets
        self._newest = array("Q", bytes(8 * buckets if size else 0))
        with self._log.closing_on_error():
            for offset, record in self._log.replay() if size else ():
                self._newest[_LINK.unpack_from(record)[1] % buckets] = offset
                if self._log.end >= size:
                    break
            if self._log.end != size:
                raise CorruptDataError(f"{path} is cut short")

    @property
    def size(self) -> int:
        return self._log.end

    def add(self, rows: Mapping[Key, Row]) -> None:
        records, offset, newest = [], self._log.end + HEAD_BYTES, dict[int, int]()
        last, encoded = None, b""
        for key, row in rows.items():
            bucket = (hashed := crc32c(name := _encode(key))) % self._buckets
            before = newest.get(bucket) or (self._newest[bucket] if self._newest else 0)
            if row is not last:  # A row's names come one after the other.
                last, encoded = row, _encode(row)
            records.append(record := _LINK.pack(before, hashed) + name + encoded)
            newest[bucket] = offset
            offset += FRAMING_BYTES + len(record)
        self._log.append(records)
        self._newest = self._newest or array("Q", bytes(8 * self._buckets))
        for bucket, offset in newest.items():
            self._newest[bucket] = offset

    def sync(self) -> None:
        self._log.sync(self._log.end)

    def find(self, key: Key) -> Row | None:
        if not self._newest:
            return None
        offset = self._newest[crc32c(name := _encode(key)) % self._buckets]
        while offset:
            record = self._log.record_at(offset)
            if record.startswith(name, _LINK.size):
                return _rows.decode(record[_LINK.size + len(name) :])
            offset = _LINK.unpack_from(record)[0]
        return None

    def close(self) -> None:
        self._log.file.close()

"""The rows of one party in one session, and the payloads of its small values, as one file of checked records.

The first record is a `_Head`. Each other is one commit, and so counts wholly or not at all: `u32 length of the changes
| the changes as MessagePack | the payloads that they name`. When most of the file is out of date, the live rows are
written to a new one. Finished rows go to the archive.

One thread at a time writes. Any may `find` and `read_body` meanwhile.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from federation.errors import CorruptDataError, LimitError
from federation.protocol.rows import Key, Received, Row, Sent, StoredSlice
from federation.staging.archive import Archive
from federation.staging.marks import read_marks
from federation.storage.appending import AppendFile, read_intact
from federation.storage.disk import Disk, disk_error, typed_errors
from federation.storage.records import FRAMING_BYTES, HEAD_BYTES

VERSION = 3
JOURNAL = "journal"

_ROW_BYTES = 256
_RECORD_BYTES = _FRESH_BYTES = 4 << 20

_Bodies = dict[Key, tuple[int, int]]
"""The offset and size of each."""


@dataclass(frozen=True)
class Thresholds:
    stale_bytes: int = 4 << 20
    recent_names: int = 4096
    buckets: int = 1 << 18


class _Head(msgspec.Struct):
    version: int
    archive_bytes: int = 0


class _Changes(msgspec.Struct, array_like=True):
    rows: list[Row]
    dropped: list[tuple[Any, ...]]
    bodies: list[tuple[int, int]]
    """Each as the index of its row, and its size."""
    logged: int = 0
    """How long the audit log was by then."""


_encode = msgspec.msgpack.Encoder().encode
_changes = msgspec.msgpack.Decoder(_Changes)


class _Contents:
    def __init__(self) -> None:
        self.live: dict[Key, Row] = {}
        self.bodies: _Bodies = {}
        self.body_bytes = 0
        self.has_dropped_bodies = False
        self.recent: dict[Key, Row] = {}
        """The finished rows that are not yet in the archive, by name."""
        self.doubtful: dict[Key, list[Row | None]] = {}
        """Of the rows that name files: each version beyond the mark, after the one that was live there."""
        self.unlogged_at: int | None = None
        """Where the commits begin whose audit records were lost."""

    def replay(self, path: str, records: Iterator[tuple[int, bytes]], synced: int, logged: int) -> _Head:
        try:
            head = msgspec.msgpack.decode(next(records, (0, b""))[1], type=_Head)
            if head.version > VERSION:
                raise CorruptDataError(f"{path} is of version {head.version}; this fedbus reads up to {VERSION}")
            for offset, record in records:
                changes, bodies_at = _decode(record, offset)
                if offset > synced and changes.logged > logged:
                    self.unlogged_at = offset - HEAD_BYTES
                    break
                for row in changes.rows if offset > synced else ():
                    if isinstance(row, Received | StoredSlice) and not row.is_inline:
                        self.doubtful.setdefault(row.key, [self.live.get(row.key)]).append(row)
                self.apply(changes, bodies_at)
        except msgspec.DecodeError:
            raise CorruptDataError(f"{path} is damaged") from None
        return head

    def append(self, log: AppendFile, rows: Mapping[Key, Row | None], bodies: Mapping[Key, bytes], logged: int) -> None:
        changes, payloads = _Changes([], [], [], logged), []
        for key, row in rows.items():
            if row is None:
                changes.dropped.append(key)
                continue
            if key in bodies:
                changes.bodies.append((len(changes.rows), len(bodies[key])))
                payloads.append(bodies[key])
            changes.rows.append(row)
        encoded = _encode(changes)
        offset = log.append([b"".join([len(encoded).to_bytes(4, "little"), encoded, *payloads])])
        self.apply(changes, offset + 4 + len(encoded))

    def apply(self, changes: _Changes, bodies_at: int) -> None:
        dropped = list(changes.dropped)
        for row in changes.rows:
            if getattr(row, "state", None) in row.finished_in:
                for name in row.names():
                    self.recent[name] = row
                dropped.append(row.key)
            else:
                self.live[row.key] = row
        for index, size in changes.bodies:
            self.bodies[changes.rows[index].key] = bodies_at, size
            bodies_at, self.body_bytes = bodies_at + size, self.body_bytes + size
        for key in dropped:
            self.live.pop(key, None)
            if body := self.bodies.pop(key, None):
                self.body_bytes, self.has_dropped_bodies = self.body_bytes - body[1], True


class Snapshot(NamedTuple):
    rows: list[Row]
    bodies: _Bodies
    end: int


Draft = tuple[AppendFile, _Contents]


class Journal:
    def __init__(
        self,
        disk: Disk,
        folder: str,
        thresholds: Thresholds,
        *,
        fsync: bool | None,
        synced: int = sys.maxsize,
        logged: int = sys.maxsize,
    ) -> None:
        """Beyond its first `synced` bytes, a commit counts only if the audit log's `logged` bytes have its records."""
        self._disk, self._folder, self._thresholds, self._fsync = disk, folder, thresholds, fsync
        self.log, self._contents = AppendFile(disk, f"{folder}/{JOURNAL}", fsync=fsync), _Contents()
        with self.log.closing_on_error():
            head = self._contents.replay(self.log.path, self.log.replay(synced), synced, logged)
            self._archive = Archive(disk, f"{folder}/archive", head.archive_bytes, thresholds.buckets, fsync=fsync)
        if self._contents.unlogged_at is not None:
            self.log.forget_from(self._contents.unlogged_at)
        self._readable = self.log.file, self._contents.bodies
        """Replaced together, so that a reader never has one file's offsets for another."""
        self._is_name_unsynced = False
        self._fresh: dict[Key, bytes] = {}
        """The latest bodies, which are mostly read at once."""
        self._fresh_bytes = 0

    def rows(self) -> list[Row]:
        """The live ones."""
        return list(map(_marked, self._contents.live.values()))

    def take_doubtful(self) -> dict[Key, list[Row | None]]:
        doubtful, self._contents.doubtful = self._contents.doubtful, {}
        return {key: rows for key, rows in doubtful.items() if self._contents.live.get(key) is rows[-1]}

    def find(self, name: Key) -> Row | None:
        try:
            return self._contents.recent.get(name) or self._archive.find(name)
        except OSError as error:
            raise disk_error(error, f"read the archive in {self._folder}") from None

    def read_body(self, key: Key) -> bytes:
        file, bodies = self._readable
        return self._fresh.get(key) or file.read(*bodies.get(key, (0, 0)))

    def append(self, rows: Mapping[Key, Row | None], bodies: Mapping[Key, bytes], logged: int = 0) -> None:
        try:
            if self._is_name_unsynced and self._fsync:
                self._sync_name()
            self._contents.append(self.log, rows, bodies, logged)
        except OSError as error:
            raise disk_error(error, f"write {self.log.path}") from None
        if bodies:
            if self._fresh_bytes > _FRESH_BYTES:
                self._fresh, self._fresh_bytes = {}, 0
            self._fresh.update(bodies)
            self._fresh_bytes += sum(map(len, bodies.values())) + _ROW_BYTES * len(bodies)

    def sync(self, end: int) -> None:
        if self._is_name_unsynced:
            self._sync_name()
        self.log.sync(end)

    def look_for_deletion(self) -> None:
        self.log.look_for_deletion()

    def is_untidy(self) -> bool:
        is_full = len(self._contents.recent) >= self._thresholds.recent_names
        return is_full or (self.log.end > self._thresholds.stale_bytes and self.is_stale())

    def is_stale(self) -> bool:
        return self.log.end > self._thresholds.stale_bytes + 2 * self._live_bytes()

    def has_dropped_bodies(self) -> bool:
        """Whether the file still has the bytes of small values that are no longer needed."""
        return self._contents.has_dropped_bodies

    def archive(self) -> None:
        """Finished rows leave the memory."""
        with typed_errors(f"write the archive in {self._folder}"):
            if recent := self._contents.recent:
                self._archive.add(recent)
                self._contents.recent = {}

    def snapshot(self) -> Snapshot:
        """The first step of a compaction, between two commits."""
        self.archive()
        if self._live_bytes() > self._disk.free_bytes(self._folder) // 2:
            raise LimitError(f"cannot compact {self.log.path}: the disk is too full")
        return Snapshot(list(self._contents.live.values()), dict(self._contents.bodies), self.log.end)

    def draft(self, snapshot: Snapshot) -> Draft:
        """The second step, which takes the time. Commits may go on meanwhile."""
        if self._fsync is not False:
            self._archive.sync()
        read, bodies = self.log.file.read, snapshot.bodies
        rows = ((row, read(*bodies[row.key]) if row.key in bodies else None) for row in snapshot.rows)
        return _write_draft(self._disk, self._folder, rows, self._archive.size, fsync=self._fsync)

    def adopt(self, draft: Draft, snapshot: Snapshot) -> None:
        """The last step, between two commits. A failure changes nothing."""
        log, contents = draft
        with _removing_on_error(self._disk, log):
            at = snapshot.end + HEAD_BYTES
            while at < self.log.end:
                record = self.log.record_at(at)
                contents.apply(*_decode(record, log.append([record])))
                at += FRAMING_BYTES + len(record)
            self._disk.move(log.path, self.log.path)
        log.path, self.log, self._contents = self.log.path, log, contents
        self._readable = log.file, contents.bodies
        self._is_name_unsynced = self._fsync is not False

    def close(self) -> None:
        self.log.file.close()
        self._archive.close()

    def _live_bytes(self) -> int:
        return self._contents.body_bytes + _ROW_BYTES * len(self._contents.live)

    def _sync_name(self) -> None:
        self._disk.sync_folder(self._folder)
        self._is_name_unsynced = False


def write_journal(disk: Disk, folder: str, rows: Iterable[Row]) -> None:
    """A new one, which takes its name only when it is whole and synced. The caller syncs the folder."""
    log, _ = _write_draft(disk, folder, ((row, None) for row in rows), 0, fsync=None)
    with _removing_on_error(disk, log), log.file:
        disk.move(log.path, f"{folder}/{JOURNAL}")


def _write_draft(
    disk: Disk, folder: str, rows: Iterable[tuple[Row, bytes | None]], archive_bytes: int, *, fsync: bool | None
) -> Draft:
    disk.remove(path := f"{folder}/{JOURNAL}.draft")
    log, contents = AppendFile(disk, path, fsync=fsync, syncs_name=False), _Contents()
    with _removing_on_error(disk, log):
        log.append([_encode(_Head(VERSION, archive_bytes))])
        for batch, bodies in _in_batches(rows):
            contents.append(log, batch, bodies, 0)
        if fsync is None:
            log.sync(log.end)
    return log, contents


@contextmanager
def _removing_on_error(disk: Disk, draft: AppendFile) -> Iterator[None]:
    try:
        yield
    except BaseException:
        draft.file.close()
        disk.remove(draft.path)
        raise


def _decode(record: bytes, offset: int) -> tuple[_Changes, int]:
    """With where its payloads begin."""
    length = int.from_bytes(record[:4], "little")
    return _changes.decode(memoryview(record)[4 : 4 + length]), offset + 4 + length


def _in_batches(rows: Iterable[tuple[Row, bytes | None]]) -> Iterator[tuple[dict[Key, Row], dict[Key, bytes]]]:
    batch, bodies, size = dict[Key, Row](), dict[Key, bytes](), 0
    for row, body in rows:
        batch[row.key], size = row, size + _ROW_BYTES + len(body or b"")
        if body is not None:
            bodies[row.key] = body
        if size >= _RECORD_BYTES:
            yield batch, bodies
            batch, bodies, size = {}, {}, 0
    yield batch, bodies


def read_rows(disk: Disk, folder: str) -> list[Row]:
    """The live ones, for another process to look at."""
    contents, path = _Contents(), f"{folder}/{JOURNAL}"
    contents.replay(path, read_intact(disk, path, read_marks(disk, folder).journal), sys.maxsize, sys.maxsize)
    return list(contents.live.values())


def _marked(row: Row) -> Row:
    """A row that was stored before it had the field says only in its reason that it was superseded."""
    is_unmarked = isinstance(row, Sent) and row.reason.startswith("it was superseded")
    return msgspec.structs.replace(row, is_superseded=True) if is_unmarked else row

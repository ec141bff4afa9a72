"""Undoes the rows that a power cut has kept without the bytes that they name.

Only rows beyond the journal's mark are in doubt. Whatever was acknowledged passes the check, since it was synced
first. After a mere kill, everything does.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache

from crc32c import crc32c
from msgspec.structs import replace

from federation.errors import CorruptDataError
from federation.protocol.rows import (
    UNSYNCED,
    Failure,
    Key,
    Received,
    ReceiveState,
    Row,
    SendState,
    Sent,
    Standing,
    StoredSlice,
    add_checksum,
)
from federation.staging.values import Extent, Values, slice_file, value_file
from federation.storage.appending import read_intact
from federation.storage.disk import Disk
from federation.storage.records import FRAMING_BYTES


def audit_ends(disk: Disk, path: str, mark: int) -> tuple[int, int]:
    """Where the audit log's damage may begin without being an error, and up to where commits find their records."""
    size = 0
    with suppress(FileNotFoundError, CorruptDataError):  # The log itself reports the latter.
        with disk.open(path) as file:
            size = file.size()
        if size > mark:
            size = sum(FRAMING_BYTES + len(record) for _, record in read_intact(disk, path, mark))
    return size, size if size >= mark else sys.maxsize  # A shorter one was moved aside.


def corrections(rows: list[Row], doubtful: Mapping[Key, Sequence[Row | None]], values: Values) -> dict[Key, Row | None]:
    """`doubtful` has each version of a live row since the mark, after the one that it had there."""
    changes: dict[Key, Row | None] = {}
    lost = set()
    for key, (trusted, *versions) in doubtful.items():
        if isinstance(last := versions[-1], StoredSlice) and not _is_intact(last, values):
            lost.add(last.frame.attempt)
        elif isinstance(last, Received) and (intact := _last_intact(trusted, versions, values)) is not last:
            changes[key] = intact
    for row in rows if lost else ():
        if isinstance(row, Sent) and row.header.attempt in lost and row.state is SendState.COMPLETE:
            changes[row.key] = replace(row, state=SendState.OPEN)  # As if the power had gone during `remote`.
            failure = Failure(row.label, row.header.attempt, CorruptDataError.__name__, UNSYNCED)
            changes[failure.key] = failure
        elif isinstance(row, Standing) and row.sent.header.attempt in lost:
            changes[row.key] = None
    return changes


def doubted_bytes(rows: list[Row], doubtful: Mapping[Key, Sequence[Row | None]], values: Values) -> Iterator[Extent]:
    """Those that the rows have come to name since the mark."""
    for row in (row for row in rows if row.key in doubtful):
        if isinstance(row, StoredSlice):
            yield slice_file(values.outbox, row.frame).path, 0, row.length
        elif isinstance(row, Received):
            path = value_file(values.inbox, row.peer, row.attempt).path
            known = _positions(trusted) if isinstance(trusted := doubtful[row.key][0], Received) else set()
            for position in sorted(_positions(row) - known):
                yield path, (position - 1) * row.stride, row.stride


def _is_intact(stored: StoredSlice, values: Values) -> bool:
    with suppress(CorruptDataError):
        return values.read_slice(stored) is not None
    return False


def _last_intact(trusted: Row | None, versions: Sequence[Row | None], values: Values) -> Row | None:
    @cache
    def crc_at(peer: str, attempt: bytes, offset: int, size: int) -> int:
        with suppress(FileNotFoundError):
            return crc32c(values.assembly(peer, attempt).read(offset, size))
        return 0

    known, start = (_positions(trusted), trusted.checksum) if isinstance(trusted, Received) else (set(), 0)
    for row in reversed(versions):
        if isinstance(row, Received):
            checksum = start
            for position in _positions(row) - known:
                size = min(row.stride, row.extent - (offset := (position - 1) * row.stride))
                checksum = add_checksum(checksum, position, crc_at(row.peer, row.attempt, offset, size))
            if checksum == row.checksum:
                return row
    return trusted


def _positions(row: Received) -> set[int]:
    """Of the slices that it says are in its file."""
    end = -(-row.extent // (row.stride or 1)) + 1
    ranges = row.staged if row.state is ReceiveState.PARTIAL else [(1, end)]
    return {position for start, stop in ranges for position in range(max(1, start), min(stop, end))}

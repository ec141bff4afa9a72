"""Opens a folder of version 1, which kept its rows in an SQLite ledger and every value in a file.

`ledger.db` stays in later versions as an empty database that states the folder's version. That makes the first
release refuse the folder, where it would otherwise take it for new and sweep it.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from federation.errors import CorruptDataError
from federation.protocol.rows import (
    Contact,
    Omitted,
    Process,
    Received,
    ReceiveState,
    Row,
    SendState,
    Sent,
    StoredSlice,
    space_for,
)
from federation.staging.assembly import Assembly
from federation.staging.values import checksum_of, store_slice, value_file
from federation.storage.store import Store
from federation.wire.frames import (
    MAX_MESSAGE_BYTES,
    Closing,
    Dtype,
    Frame,
    Header,
    Lane,
    Payload,
    Slice,
    Status,
    decode_frames,
)
from federation.wire.statement import Proof, Statement

LEDGER = "ledger.db"

_SQLITE, _USER_VERSION = b"SQLite format 3\0", slice(60, 64)


class _Evidence(msgspec.Struct, array_like=True):
    statement: Statement
    signature: bytes


class _Progress(msgspec.Struct, array_like=True):
    header: Header | None = None
    closing: Closing | None = None
    stride: int = 0
    extent: int = 0
    staged: tuple[tuple[int, int], ...] = ()
    signature: bytes = b""


def version_of(top: Store) -> int:
    """0 for a folder that has no state."""
    try:
        head = top.file(LEDGER).read(0, _USER_VERSION.stop)
    except FileNotFoundError:
        return 0
    if not (head.startswith(_SQLITE) and (version := int.from_bytes(head[_USER_VERSION]))):
        raise CorruptDataError(f"the ledger in {top.folder} is damaged")
    return version


def mark_version(top: Store, version: int) -> None:
    top.file(LEDGER).replace_with(_empty_ledger(version))
    for suffix in "-wal", "-shm":
        top.file(LEDGER + suffix).remove()


def read_ledger(folder: str, outbox: Store) -> Iterator[Row]:
    """Rows that say what the ledger does. The slices' rows state only their sizes."""
    try:
        with closing(sqlite3.connect(f"{Path(folder, LEDGER).absolute().as_uri()}?mode=rw", uri=True)) as ledger:
            ledger.row_factory = sqlite3.Row
            for number, confirmed in ledger.execute("SELECT * FROM runs ORDER BY number DESC LIMIT 1"):
                yield Process(number, bool(confirmed))
            yield from (
                Contact(peer) for (peer,) in ledger.execute("SELECT peer FROM sent UNION SELECT peer FROM received")
            )
            yield from map(_sent, ledger.execute("SELECT * FROM sent"))
            received = ledger.execute("SELECT * FROM received ORDER BY fetch_order, rowid")
            yield from (_received(row, order) for order, row in enumerate(received, 1))
        for name in outbox.names():
            if name.count(".") == 2:
                attempt, position, _ = name.split(".")
                yield StoredSlice(Slice(bytes.fromhex(attempt), int(position), 1, 1), outbox.file(name).size(), 0)
    except (sqlite3.Error, ValueError, KeyError, TypeError, msgspec.DecodeError) as error:
        raise CorruptDataError(f"the ledger in {folder} is damaged: {error}") from None


def convert(folder: str, inbox: Store, outbox: Store) -> list[Row]:
    """Leaves the folder valid as version 1, so it can be interrupted. The old outbox is swept afterwards."""
    old, names = list(read_ledger(folder, outbox)), set(outbox.names())
    parcels: defaultdict[bytes, list[StoredSlice]] = defaultdict(list)
    for row in old:
        if isinstance(row, StoredSlice):
            parcels[row.frame.attempt].append(row)
    slices: dict[bytes, list[StoredSlice]] = {}
    rows: list[Row] = []
    for row in old:
        if isinstance(row, Sent) and row.closing:
            attempt = row.header.attempt
            if attempt not in slices:
                slices[attempt] = [
                    each for parcel in parcels[attempt] for each in _slices_in(outbox, parcel, row.closing)
                ]
                rows += slices[attempt]
            is_whole = f"{attempt.hex()}.{row.closing.position}.{Lane.CONTROL:d}" in names
            row = replace(row, is_whole=is_whole, stride=slices[attempt][0].frame.stride if slices[attempt] else 0)
            rows.append(row if parcels[attempt] else replace(row, state=SendState.OPEN, closing=None))
        elif isinstance(row, Received) and row.state < ReceiveState.RELEASED:
            rows.append(_with_file(row, Assembly(value_file(inbox, row.peer, row.attempt))))
        elif not isinstance(row, StoredSlice):
            rows.append(row)
    return rows


def _sent(row: Any) -> Sent:
    header = Header(row["attempt"], row["name"], row["tag"], Dtype.OBJECT)
    if (state := SendState[row["state"].upper()]) is not SendState.COMPLETE:
        return Sent(row["peer"], header, state, row["run"])
    signed = msgspec.msgpack.decode(row["evidence"], type=_Evidence).statement
    closing = Closing(header.attempt, row["last_position"], signed.bytes, signed.rows, bytes.fromhex(signed.digest))
    return Sent(
        row["peer"], replace(header, dtype=Dtype(signed.dtype), at_least=signed.bytes), state, row["run"], 0, closing
    )


def _received(row: Any, order: int) -> Received | Omitted:
    if row["state"] == "passed over":
        return Omitted((row["peer"], row["name"], row["tag"]), row["run"])
    state = ReceiveState[row["state"].upper()]
    new = Received(row["peer"], row["attempt"], state, row["name"], row["tag"], space=row["size"], order=order)
    if state is not ReceiveState.PARTIAL:
        outcome = {"status": Status(row["status"]), "reason": row["reason"], "signature": row["signature"]}
        return replace(new, extent=row["size"], process=row["run"], **outcome)
    so_far = msgspec.msgpack.decode(row["progress"], type=_Progress)
    frames = {"header": so_far.header, "closing": so_far.closing, "proof": Proof(so_far.signature)}
    return replace(new, **frames, stride=so_far.stride, extent=so_far.extent, staged=so_far.staged)


def _slices_in(outbox: Store, parcel: StoredSlice, closing: Closing) -> list[StoredSlice]:
    """A parcel's file holds frames. A closing frame in it lacks its signature, so it may seem cut short."""
    attempt, position, frames = parcel.frame.attempt, parcel.frame.position, list[tuple[Frame, Payload]]()
    for lane in Lane.CONTROL, Lane.DATA:
        with suppress(FileNotFoundError, CorruptDataError):
            decode_frames(outbox.file(f"{attempt.hex()}.{position}.{lane:d}").read(), frames)
    for frame, payload in frames:
        if isinstance(frame, Slice) and isinstance(payload, memoryview):
            return [store_slice(outbox, frame, payload)]
    # A damaged slice keeps a row with no file, so that its loss is found to be ours.
    return [parcel] if 0 < position < closing.position else []


def _with_file(row: Received, assembly: Assembly) -> Received:
    """Version 1 kept no checksum, so a value is taken as it is found."""
    with suppress(FileNotFoundError):
        if row.state is not ReceiveState.PARTIAL:
            assembly.place(assembly.pieces())
            stream, stride = assembly.file.map().readable, MAX_MESSAGE_BYTES
            row = replace(row, stride=stride, extent=len(stream), checksum=checksum_of(stream, stride))
    return replace(row, space=space_for(row.space))


@cache
def _empty_ledger(version: int) -> bytes:
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(f"PRAGMA page_size = 512; PRAGMA user_version = {version}")
        return database.serialize()

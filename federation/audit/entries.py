"""What an audit record says. Each is a JSON object, and never holds any of a payload.

`previous` is the SHA-256 of the record before, which chains them. A checkpoint is a record with one more member
at its end, `"checkpoint": signature`, where the signature is the owner's on the record without that member. So it
vouches for the whole chain up to there.
"""

import base64
import hashlib
import re
from datetime import datetime
from typing import Literal

import msgspec

from federation.codec.contents import FileSummary, TableSummary
from federation.errors import CorruptDataError
from federation.protocol.notes import Note
from federation.wire.keyring import Succession
from federation.wire.keys import PrivateKey, PublicKey
from federation.wire.statement import Statement

_OfValues = Literal["begin", "incomplete", "send", "receipt", "receive", "fetch", "repeat", "refusal"]
Kind = Literal["connect", "keys", "close", "abort", "save", "reveal", "sum", _OfValues]
VERSION = 3
FIRST_PREVIOUS = ""
SIGNED_KINDS = "connect", "keys", "close"

_CHECKPOINT = re.compile(rb',"checkpoint":"([A-Za-z0-9+/]{86}==)"}\Z')
_CHECKPOINT_LABEL = b"fedbus checkpoint 1\0"


class Entry(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    version: int
    number: int
    """Its position in the log."""
    previous: str
    time: datetime
    kind: Kind
    """`protocol.notes` says when each is written."""
    session: str | None = None
    party: str | None = None
    """In a `connect`: the log's owner."""
    run: str | None = None
    """Stored in a `connect`, for the records up to the next one. A reader gives it to those with `inherit_run`."""
    finished: str | None = None
    """In a `close`: the run, if the party's part in it is over."""
    public_keys: dict[str, str] | None = None
    successions: dict[str, list[Succession]] | None = None
    """By party: which of its keys has vouched for which."""
    parties: list[str] | None = None
    """In the `keys` record of a reload. In a `sum` or a `reveal`, those who were counted."""
    masked: bool | None = None
    """In a `sum`."""
    torn_bytes: int = 0
    """Cut from the end of the log before this `connect`: half a record, left by a killed process."""
    peer: str | None = None
    name: str | None = None
    tag: str | None = None
    transfer: Statement | None = None
    """What both sides sign: the session, run, parties, attempt, name, tag, dtype, rows, bytes and digest."""
    slice_size: int | None = None
    """On which the transfer's digest depends, if it had several slices."""
    tables: list[TableSummary] | None = None
    """In a `send` or a `fetch`: the columns and row counts of the value's tables and frames."""
    more_tables: int = 0
    """Sets of columns that are not listed."""
    files: list[FileSummary] | None = None
    """The size and SHA-256 of the value's files, without their names."""
    peer_signature: bytes | None = None
    """In a `receipt` or a `receive`: the peer's, on `transfer`."""
    batch: bytes | None = None
    """Set if the peer signed for several transfers at once. Empty if an earlier record has that signature's batch."""
    sender: str | None = None
    attempt: str | None = None
    """The random id of one try at sending a value."""
    size: int | None = None
    """In an `incomplete`: how many of the value's bytes had left, or arrived. In a `save`: the checkpoint's."""
    digest: str | None = None
    """In a `repeat`: of the value that was not sent."""
    seconds: float | None = None
    """In a `send`, how long queueing took. In a `receipt` or a `receive`, the time since the transfer began. In a
    `fetch`, how long the call waited for that peer."""
    resent: int = 0
    """In a `receipt`: how many of the transfer's slices and frames had to be sent again."""
    uploaded: int | None = None
    """In a `receipt`, or the sender's `incomplete`: the bytes of the value that this process handed to the broker for
    this peer. That is after compression and patching, with repeats, and without the copies that the broker made."""
    supersedes: bool = False
    """In a `send`: whether it was made with `supersede`."""
    reason: str | None = None
    repeats: int = 0
    """Refusals like this one that got no record of their own."""


class _Versioned(msgspec.Struct):
    version: int


def encode_entry(entry: Entry | Note, checkpoint_key: PrivateKey | None = None) -> bytes:
    record = msgspec.json.encode(entry)
    if checkpoint_key is None:
        return record
    return b'%b,"checkpoint":"%b"}' % (record[:-1], base64.b64encode(checkpoint_key.sign(_CHECKPOINT_LABEL + record)))


def decode_entry(record: bytes) -> Entry:
    try:
        if (version := msgspec.json.decode(record, type=_Versioned).version) > VERSION:
            raise CorruptDataError(f"is of version {version}, and this fedbus reads up to {VERSION}")
        return msgspec.json.decode(record, type=Entry)
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise CorruptDataError("is not an audit record") from None


def inherit_run(entry: Entry, before: Entry | None) -> Entry:
    if entry.kind != "connect":
        entry.run = before.run if before else None
    return entry


def is_checkpoint(record: bytes) -> bool:
    return _CHECKPOINT.search(record) is not None


def is_signed_by(record: bytes, key: PublicKey) -> bool:
    if (match := _CHECKPOINT.search(record)) is None:
        return False
    return key.has_signed(_CHECKPOINT_LABEL + record[: match.start()] + b"}", base64.b64decode(match[1]))


def link_to(record: bytes) -> str:
    return hashlib.sha256(record).hexdigest()

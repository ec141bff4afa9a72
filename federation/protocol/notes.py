"""What the audit log is told. Each becomes one record, and `audit.entries` says what the fields mean.

A record's `kind` is its class's name in lower case. `sums.notes` adds `reveal` and `sum`.
"""

import msgspec

from federation.codec.contents import FileSummary, TableSummary
from federation.wire.keyring import Succession
from federation.wire.statement import Statement

UNLOGGED_BYTES = 4 << 20
"""A value that ends within this size needs no record of its beginning."""


class Note(msgspec.Struct, frozen=True, gc=False, omit_defaults=True, kw_only=True, tag_field="kind", tag=str.lower):
    """The log fills these in."""

    version: int | None = None
    number: int | None = None
    previous: str | None = None
    time: object = None


class Close(Note, frozen=True):
    """The connection has closed."""

    finished: str | None = None


class Save(Note, frozen=True, kw_only=True):
    """A checkpoint was stored."""

    size: int


class Abort(Note, frozen=True):
    """We have aborted, or `peer` has."""

    reason: str
    peer: str | None = None


class Keys(Note, frozen=True):
    """A `reload` has changed a party or a key. With `peer`, that peer's old key has vouched for a new one."""

    peer: str | None = None
    public_keys: dict[str, str] | None = None
    successions: dict[str, list[Succession]] | None = None
    parties: list[str] | None = None


class Connect(Keys, frozen=True, kw_only=True):
    """A connection has opened."""

    session: str
    party: str
    run: str | None = None
    torn_bytes: int = 0


class Named(Note, frozen=True):
    peer: str | None = None
    name: str | None = None
    tag: str | None = None


class Begin(Named, frozen=True, kw_only=True):
    """A value starts to leave before it is wholly encoded, or `UNLOGGED_BYTES` of it have arrived."""

    sender: str
    attempt: str


class Incomplete(Begin, frozen=True, kw_only=True):
    """A transfer was withdrawn, refused, forfeited or cut off.

    After a kill, the next process writes it. If the transfer only paused for that restart, a `receive` follows.
    """

    reason: str
    size: int | None = None
    uploaded: int | None = None


class Repeat(Named, frozen=True, kw_only=True):
    """A resumed send was skipped, although its value differs from the first, or its sender had no record of that."""

    attempt: str
    reason: str
    digest: str | None = None


class Refusal(Named, frozen=True, kw_only=True):
    """A value was refused, a message was dropped, or a sum left a party out. `receive.drops` rations the drops."""

    reason: str
    repeats: int = 0


class Fetch(Named, frozen=True):
    """A call has fetched a value. With a `reason`, its wait failed, or it went on without that peer."""

    seconds: float | None = None
    reason: str | None = None
    tables: list[TableSummary] | None = None
    more_tables: int = 0
    files: list[FileSummary] | None = None


class _Transfer(Note, frozen=True):
    peer: str
    transfer: Statement
    seconds: float | None = None


class Send(_Transfer, frozen=True):
    """A value is wholly queued for one receiver."""

    slice_size: int | None = None
    tables: list[TableSummary] | None = None
    more_tables: int = 0
    files: list[FileSummary] | None = None
    supersedes: bool = False


class Signed(_Transfer, frozen=True):
    peer_signature: bytes | None = None
    batch: bytes | None = None


class Receipt(Signed, frozen=True):
    """At the sender: the receiver has acknowledged a value."""

    resent: int = 0
    uploaded: int | None = None


class Receive(Signed, frozen=True):
    """At the receiver: a value has arrived whole."""

    slice_size: int | None = None

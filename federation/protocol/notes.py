"""What the audit log is told. Each becomes one record, and `audit.entries` says what the fields mean."""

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
    finished: str | None = None


class Save(Note, frozen=True, kw_only=True):
    size: int


class Abort(Note, frozen=True):
    reason: str
    peer: str | None = None


class Keys(Note, frozen=True):
    peer: str | None = None
    public_keys: dict[str, str] | None = None
    successions: dict[str, list[Succession]] | None = None
    parties: list[str] | None = None


class Connect(Keys, frozen=True, kw_only=True):
    session: str
    party: str
    run: str | None = None
    torn_bytes: int = 0


class Named(Note, frozen=True):
    peer: str | None = None
    name: str | None = None
    tag: str | None = None


class Begin(Named, frozen=True, kw_only=True):
    sender: str
    attempt: str


class Incomplete(Begin, frozen=True, kw_only=True):
    reason: str
    size: int | None = None
    uploaded: int | None = None


class Repeat(Named, frozen=True, kw_only=True):
    attempt: str
    reason: str
    digest: str | None = None


class Refusal(Named, frozen=True, kw_only=True):
    reason: str
    repeats: int = 0


class Fetch(Named, frozen=True):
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
    slice_size: int | None = None
    tables: list[TableSummary] | None = None
    more_tables: int = 0
    files: list[FileSummary] | None = None
    supersedes: bool = False


class Signed(_Transfer, frozen=True):
    peer_signature: bytes | None = None
    batch: bytes | None = None


class Receipt(Signed, frozen=True):
    resent: int = 0
    uploaded: int | None = None


class Receive(Signed, frozen=True):
    slice_size: int | None = None

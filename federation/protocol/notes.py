"""What the audit log is told. `audit.entries` says what the fields mean."""

from typing import ClassVar, Literal

import msgspec

from federation.codec.contents import Summary
from federation.wire.keyring import Succession
from federation.wire.statement import Proof, Statement

_OfValues = Literal["begin", "incomplete", "send", "receipt", "receive", "fetch", "repeat", "refusal"]
Kind = Literal["connect", "keys", "close", "abort", _OfValues]
UNLOGGED_BYTES = 4 << 20
"""A value that ends within this size needs no record of its beginning."""


class Note(msgspec.Struct, frozen=True, gc=False):
    kind: ClassVar[Kind]
    peer: str | None = None


class Keys(Note, frozen=True, kw_only=True):
    kind: ClassVar[Kind] = "keys"
    public_keys: dict[str, str] | None = None
    successions: dict[str, list[Succession]] | None = None
    parties: list[str] | None = None


class Connect(Keys, frozen=True, kw_only=True):
    kind = "connect"
    session: str
    party: str
    torn_bytes: int


class Close(Note, frozen=True):
    kind = "close"


class Abort(Note, frozen=True, kw_only=True):
    kind = "abort"
    reason: str


class _Named(Note, frozen=True):
    name: str | None = None
    tag: str | None = None


class Begin(_Named, frozen=True, kw_only=True):
    kind: ClassVar[Kind] = "begin"
    sender: str
    attempt: str


class Incomplete(Begin, frozen=True, kw_only=True):
    kind = "incomplete"
    size: int | None
    reason: str


class Send(Note, frozen=True, kw_only=True):
    kind = "send"
    transfer: Statement
    seconds: float
    slice_size: int | None = None
    summary: Summary | None


class Receipt(Note, frozen=True, kw_only=True):
    kind = "receipt"
    transfer: Statement
    proof: Proof
    seconds: float | None
    resent: int


class Receive(Note, frozen=True, kw_only=True):
    kind = "receive"
    transfer: Statement
    proof: Proof
    seconds: float
    slice_size: int | None


class Fetch(_Named, frozen=True, kw_only=True):
    kind = "fetch"
    seconds: float
    reason: str | None = None
    summary: Summary | None = None


class Repeat(_Named, frozen=True, kw_only=True):
    kind = "repeat"
    attempt: str
    digest: str | None
    reason: str


class Refusal(_Named, frozen=True, kw_only=True):
    kind = "refusal"
    reason: str
    repeats: int = 0

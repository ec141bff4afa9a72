"""What the core asks its driver to do, and the order that safety needs.

1. A `Commit` is performed in the order of its fields: the audit records, then the rows as one append, then the
   removals. One commit is under way at a time. One that failed is reported, and comes back within the next.
2. The core holds back whatever depends on a commit until it hears that the commit is done. So a value is logged and
   stored before it is sent, fetched or acknowledged, and forgotten before its file is removed.
3. An `Intake`'s writes come before its checks. The broker may forget the message only when nothing of it is stuck,
   and a commit has succeeded since.
4. Each `Publish` is handed to the broker before the next is asked for. It may then be lost like any message.
   For one with `patching` or `followers`, the driver first reports the sizes that it came to.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from federation.errors import FederationError
from federation.party import Party
from federation.progress import Stats
from federation.protocol.rows import Key, Received, Row, StoredSlice
from federation.wire.envelope import Message
from federation.wire.frames import Buffer, Cancel, Closing, Frame, Header, Lane, Payload, Receipt, Slice
from federation.wire.keyring import Succession
from federation.wire.notices import Notice
from federation.wire.statement import Claim, Proof, Statement

AuditKind = Literal[
    "connect",
    "begin",
    "send",
    "receipt",
    "receive",
    "incomplete",
    "repeat",
    "fetch",
    "refusal",
    "abort",
    "close",
    "keys",
]
AuditNote = tuple[AuditKind, float, dict[str, Any]]
"""With the time at which it was made."""


@dataclass(slots=True)
class Commit:
    audit: list[AuditNote] = field(default_factory=list)
    rows: dict[Key, Row | None] = field(default_factory=dict)
    """None drops a row."""
    bodies: dict[Key, Buffer] = field(default_factory=dict)
    """The payloads of small values. Each lasts as long as its row is live."""
    removals: list[StoredSlice | Received] = field(default_factory=list)
    """Whose files are to go."""
    to_keep: list[StoredSlice] = field(default_factory=list)
    """Whose files move from the outbox to the bases."""
    unkept: list[StoredSlice] = field(default_factory=list)
    """Whose files then go from there."""
    then: list[Callable[[], None]] = field(default_factory=list)
    """For the core itself."""

    def is_empty(self) -> bool:
        return not (self.audit or self.rows or self.removals or self.to_keep or self.unkept or self.then)


@dataclass(slots=True, eq=False)
class Parcel:
    """What is sent, acknowledged and sent again as a unit: one frame, or all the frames of a value that is whole."""

    position: int
    lane: Lane
    size: int
    """The most that it takes in a message."""
    lead: Header | Cancel | None = None
    slice: StoredSlice | None = None
    closing: Closing | None = None
    holders: int = 0
    is_recorded: bool = False
    """Whether the journal has its slice's row."""

    @property
    def is_final(self) -> bool:
        return self.closing is not None or isinstance(self.lead, Cancel)


@dataclass(slots=True, eq=False)
class KeptValue:
    """One that we sent, and keep as a base. The driver may read its slices, in the outbox or among the bases."""

    attempt: bytes
    name: str
    stride: int
    size: int = 0
    slices: dict[int, StoredSlice] = field(default_factory=dict)
    moved: list[StoredSlice] = field(default_factory=list)
    receivers: set[str] = field(default_factory=set)
    holders: set[str] = field(default_factory=set)
    """The receivers that have acknowledged it."""


class Patching(NamedTuple):
    line_rate: float
    """In bytes a second."""
    bases: list[KeptValue | Received]


class Publish(NamedTuple):
    """One message. A statement beside a parcel or receipt is to be signed."""

    receiver: Party
    lane: Lane
    keep: bool
    features: int
    """Those that the receiver is known to have."""
    stats: Stats
    control: list[Frame]
    parcels: list[tuple[Parcel, Statement | None]]
    receipts: list[tuple[Receipt, Statement | None]]
    patching: Patching | None = None
    """If set, its one slice is to go as a patch where that is shorter."""
    followers: Sequence["Publish"] = ()
    """Messages with the same one slice, whose payload is to be published once for all."""
    slice_frames: list[Buffer] | None = None
    """From the driver: what stands for that slice."""
    notice: Notice | None = None
    """If set, it is the whole message."""


@dataclass(slots=True)
class Write:
    """Decompress slices of one attempt into its file. The driver fills in `written`, and stops at an `error`."""

    attempt: bytes
    slices: list[tuple[Slice, Payload]]
    closing: tuple[Closing, Proof] | None
    """Counts only if all the slices are written."""
    written: list[tuple[bytes, int | None]] = field(default_factory=list)
    """The digest and CRC of each."""
    error: FederationError | None = None
    is_malformed: bool = False
    """Whether the error is the sender's."""


@dataclass(slots=True)
class Check:
    """See that the peer signed a statement, and that the content, if given, has the statement's digest."""

    attempt: bytes
    claim: Claim
    statement: Statement
    proof: Proof
    content: Buffer | Received | None = None
    """A small value's payload, or the row of a file to read."""
    checksum: int = 0
    """The content's, from the driver."""
    problem: str | None = None
    """From the driver: what is wrong with the claim."""
    error: FederationError | None = None
    """From the driver: why it could not tell."""


@dataclass(slots=True)
class Intake:
    """The work that one message calls for."""

    sender: Party
    message: Message | None
    writes: list[Write] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    stuck: set[bytes] = field(default_factory=set)
    """The attempts that found no room, if nobody is there to send them again. The message must be offered again."""
    is_retry: bool = False
    successions: tuple[Succession, ...] = ()
    """Of the sender's keys, to be checked and reported."""

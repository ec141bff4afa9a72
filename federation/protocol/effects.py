"""What the core asks its driver to do, and the order that safety needs.

1. A `Commit` is performed in the order of its fields: the audit records, then the rows as one append, then the
   removals. One commit is under way at a time. One that failed is reported, and comes back within the next.
2. The core holds back whatever depends on a commit until it hears that the commit is done. So a value is logged and
   stored before it is sent or fetched. A `Sync` makes all the commits before it outlast a power cut, and only then are
   its chores done. Receipts wait for it. So a value is synced before it is acknowledged, and forgotten for good before
   its file is removed. One sync is under way at a time, beside later commits, and one that failed comes back too.
3. An `Intake`'s tasks are performed and reported until it has none. The broker may forget the message only when
   nothing of it is stuck, and a commit has succeeded since. If its sender is away, that takes a sync too.
4. Each `Publish` is handed to the broker before the next is asked for. It may then be lost like any message.
   For one with `patching` or `followers`, the driver first reports the sizes that it came to.
5. What the core emits is done after the event, in order: a `Log` is logged, and anything else is called.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from federation.codec.contents import Summary
from federation.errors import FederationError
from federation.party import Party
from federation.protocol.notes import Note
from federation.protocol.rows import Key, Received, Row, Sent, StoredSlice
from federation.wire.envelope import Message
from federation.wire.frames import Cancel, Closing, Frame, Header, Lane, Payload, Receipt, Slice, Small
from federation.wire.keyring import Succession
from federation.wire.notices import Notice
from federation.wire.statement import Claim, Proof, Statement

Result = TypeVar("Result", covariant=True)


class Log(Struct, frozen=True):
    level: int
    text: str


Wake = Callable[[], None]
Emit = Callable[[Log | Wake], None]


class Commit(Struct, frozen=True):
    audit: list[tuple[float, Note]]
    """Each with the time at which it was made. The driver empties the list once they are written."""
    rows: dict[Key, Row | None]
    """None drops a row."""
    bodies: dict[Key, bytes]
    """The payloads of small values. Each lasts as long as its row is live."""
    removals: list[StoredSlice]
    """Slices that no row names, whose files are to go."""


class Chore(Enum):
    REMOVE = auto()
    KEEP_AS_BASE = auto()
    """The file moves from the outbox to the bases."""
    REMOVE_BASE = auto()


class Sync(Struct, frozen=True):
    slices: list[StoredSlice]
    """Of the outbox."""
    is_whole: bool
    """Whether no other slice that a row names is unsynced."""
    chores: list[tuple[Chore, StoredSlice | Received]]


class Ticket(Generic[Result]):
    """Stands for a wait, which the driver polls until it has the result."""

    result: Result | None = None
    """If this is set, the wait is over, and need not be polled."""


class Pause(Struct, frozen=True):
    """A wait is not over. Unless it is woken sooner, it is to be polled at that time."""

    until: float
    report: FederationError | None
    """To be logged."""


# Sending


class Manner(NamedTuple):
    may_repeat: bool
    """Whether the peers that this process has already sent it to are skipped."""
    supersedes: bool
    stands: bool


class Begun(Struct, frozen=True):
    serial: int
    origin: int
    receivers: list[Party]
    repeats: list[Sent]
    """What was sent before under this name and tag, to the parties that are now skipped."""


class Ending(Struct, frozen=True):
    """What is known of a value once it is encoded."""

    header: Header
    stride: int
    closing: Closing
    summary: Summary


class NobodyLeftError(FederationError):
    """Every receiver of a send has failed. Ending the send gives their errors."""


class Loan(Struct, frozen=True):
    """Room in these parties' windows, for slices that another process publishes."""

    parties: list[Party]
    size: int
    generation: int


class Parcel(Struct, frozen=True, eq=False, gc=False):
    """What is sent, acknowledged and sent again as a unit: one frame, or all the frames of a value that is whole."""

    position: int
    lane: Lane
    size: int
    """The most that it takes in a message."""
    lead: Header | Cancel | Small | None = None
    slice: StoredSlice | None = None
    closing: Closing | None = None


class KeptValue(Struct, eq=False):
    """One that we sent, and keep as a base. The driver may read its slices, in the outbox or among the bases."""

    attempt: bytes
    stride: int
    size: int = 0
    slices: dict[int, StoredSlice] = {}

    def add(self, stored: StoredSlice) -> None:
        self.slices[stored.frame.position], self.size = stored, max(self.size, stored.frame.offset + stored.frame.size)


class Patching(Struct, frozen=True):
    line_rate: float
    """In bytes a second."""
    bases: list[KeptValue | Received]
    name: str | None
    """The value's."""


class Publish(Struct, frozen=True):
    """One message. A statement beside a parcel or receipt is to be signed."""

    receiver: Party
    lane: Lane
    keep: bool
    control: Sequence[Frame] = ()
    parcels: Sequence[tuple[Parcel, Statement | None]] = ()
    receipts: Sequence[tuple[Receipt, Statement | None]] = ()
    patching: Patching | None = None
    """If set, its one slice is to go as a patch where that is shorter."""
    followers: Sequence["Publish"] = ()
    """Messages with the same one slice, whose payload is to be published once for all."""
    notice: Notice | None = None
    """If set, it is the whole message."""


# Fetching


class Request(Struct, frozen=True):
    name: str
    tag: str
    began: float
    deadline: float
    at_least: int
    is_sure: bool = False
    """Whether the caller is sure to take a value as soon as it has come."""
    is_chosen: bool = False
    """Whether another wait has just chosen the value, and so has seen that it may be given."""
    grace: float = math.inf
    """How long the others have, once `at_least` have answered."""
    only_watches: bool = False
    """Whether it is over with the first answer, and takes nothing."""
    is_transient: bool = False
    """Whether no later process is going to ask for the values again."""


Answers = list[tuple[Party, Received]]


class Admitted(Struct, frozen=True):
    run: str
    is_without_leader: bool = False
    """Whether the leader has finished it."""


# Receiving


class Write(Struct, frozen=True):
    """Decompress slices of one attempt into its file."""

    attempt: bytes
    slices: list[tuple[Slice, Payload]]
    closing: tuple[Closing, Proof] | None
    """Counts only if all the slices are written."""
    needs_sync: bool = False
    """Whether it takes the place of files that the next sync removes."""


class Check(Struct, frozen=True):
    """See that the peer signed a statement, and that the file of `content`, if given, has the statement's digest."""

    attempt: bytes
    claim: Claim
    statement: Statement
    proof: Proof
    content: Received | None = None


Task = Write | Check | Succession
"""A succession of the sender's keys is to be checked, and reported if it is new."""


class Outcome(Struct, frozen=True):
    """Of a task."""

    problem: str | None = None
    """What the sender did wrong."""
    error: FederationError | None = None
    """Why the driver could not finish."""
    written: Sequence[tuple[bytes, int | None]] = ()
    """The digest and CRC of each slice, up to the first that failed."""
    checksum: int | None = None
    """Of a file that was checked."""


class Whole(Struct, frozen=True):
    """A small value, which the driver checks before the core sees it. So it takes one event, and no task."""

    frame: Small
    closing: Closing
    body: bytes
    checksum: int
    statement: Statement
    proof: Proof
    problem: str | None
    is_plain: bool
    """Whether decoding it takes next to no time."""


class Intake(Struct, frozen=True):
    """The work that one message still calls for."""

    sender: Party
    lane: Lane
    message: Message | None
    tasks: list[Task]
    stuck: set[bytes]
    """The attempts that found no room, if nobody is there to send them again. The message must be offered again."""
    is_retry: bool = False
    is_sender_away: bool = False

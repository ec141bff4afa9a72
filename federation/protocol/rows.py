"""What a party remembers across restarts. The journal stores these, so their fields' order is a stored format.

A row is live, and then in memory, until it is dropped or finished. A finished row is only ever looked up by its
`names`, in the `History`. Processes are numbered, and rows remember the one that sent or fetched them. That is how
`resume` tells a restarted job from one that uses a name and tag twice.
"""

from collections.abc import Sequence
from enum import IntEnum
from operator import attrgetter
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from federation.wire.frames import Closing, Header, Slice, Status
from federation.wire.keyring import Succession
from federation.wire.statement import Proof

Key = tuple[str | bytes | int, ...]
Label = tuple[str, str, str]
"""The peer, name and tag, which carry one value in each direction."""

INLINE_BYTES = 64 << 10
"""A value whose one payload is no larger lies in the journal, and has no file."""
UNSYNCED = "the sender's own copy was lost before it was synced, so the value must be sent again"
LOBBY = "-"
"""The id of the run that a party is in while it asks which run to enter."""
_BLOCK_BYTES, _ROW_BYTES = 4096, 256


def _fields(*names: str) -> Any:
    """A property that gives these fields. It is read so often that a method in Python would cost too much."""
    return property(attrgetter(*names))


class _Row(msgspec.Struct, array_like=True, frozen=True, gc=False, tag_field="kind"):
    finished_in: ClassVar[tuple[int | None, ...]] = ()
    """The states in which it has `names`. None stands for a row that has no state."""

    def names(self) -> tuple[Key, ...]:
        return ()


class Process(_Row, frozen=True, tag=0):
    number: int
    is_handed_over: bool = False
    """Whether the broker had confirmed the whole outbox when it ended."""
    is_closed: bool = False
    first_serial: int = 0
    has_ended_well: bool = False
    first_of_job: int = 0
    """The earliest that this one goes on with. One without `resume`, after one that ended well, begins a job."""

    origin: int = 0
    """The first serial of the first process that had this state."""

    key: ClassVar[Key] = ("run",)


class Run(_Row, frozen=True, tag=10):
    """The run to which all the other rows belong. It is over once a process has ended well."""

    id: str
    session: str
    leader: str
    previous: str = ""
    """The last one that we finished, if that is known."""
    is_resumable: bool = True
    """If not, it ends with the process, and what that leaves on the disk is of no use."""

    key: ClassVar[Key] = ("joined",)


class Checkpoint(_Row, frozen=True, tag=11):
    """What the job last saved. Its file was synced before this row was written."""

    number: int
    size: int
    checksum: int
    saved_at: int

    key: ClassVar[Key] = ("checkpoint",)


class Acquaintance(IntEnum):
    MET = 0
    HEARD = 1
    CLOSED = 2
    """Its last word was a goodbye. In a run, only one that has finished counts as closed."""
    ABORTED = 3


class Contact(_Row, frozen=True, tag=1):
    """A party that we have dealt with, and so tell of a restart."""

    peer: str
    acquaintance: Acquaintance = Acquaintance.MET

    prefix = "contact"
    key: ClassVar[Key] = _fields("prefix", "peer")


class SendState(IntEnum):
    OPEN = 0
    """Still being encoded."""
    COMPLETE = 1
    """Every slice is stored or acknowledged."""
    CANCELLED = 2
    ACKNOWLEDGED = 3
    """Or superseded, and the receiver has acknowledged that."""


class Sent(_Row, frozen=True, tag=2):
    """One attempt, as it concerns one receiver."""

    peer: str
    header: Header
    state: SendState
    process: int
    stride: int = 0
    closing: Closing | None = None
    is_whole: bool = False
    """Whether it travels in one message."""
    reason: str = ""
    """Why it was cancelled, if the receiver's `get` is to fail."""
    is_superseded: bool = False

    label: ClassVar[Label] = _fields("peer", "header.name", "header.tag")
    prefix, finished_in = "sending", (SendState.ACKNOWLEDGED,)
    key: ClassVar[Key] = _fields("prefix", "peer", "header.attempt")

    def names(self) -> tuple[Key, ...]:
        if self.state is not SendState.ACKNOWLEDGED:
            return ()
        by_label = "sent", self.peer, self.header.name, self.header.tag
        return (by_label,) if self.is_superseded else (by_label, by_label[:3])


class Standing(_Row, frozen=True, tag=8):
    """The newest value of a name that was sent with `supersede`. Its slices stay, in case the peer loses it."""

    sent: Sent

    prefix = "standing"
    key: ClassVar[Key] = _fields("prefix", "sent.peer", "sent.header.name")


class Failure(_Row, frozen=True, tag=9):
    """A send that failed after its call had returned, and of which the caller has yet to hear."""

    label: Label
    attempt: bytes
    error: str
    """The name of its class."""
    problem: str

    @property
    def key(self) -> Key:
        return "failure", self.label[0], self.attempt


class StoredSlice(_Row, frozen=True, tag=3):
    """A slice's payload, which we keep once for all of its receivers."""

    frame: Slice
    length: int
    checksum: int
    is_inline: bool = False

    prefix = "slice"
    key: ClassVar[Key] = _fields("prefix", "frame.attempt", "frame.position")


class ReceiveState(IntEnum):
    PARTIAL = 0
    READY = 1
    LATE = 2
    """Came after `gather` went on without it. It can be fetched, and is released as if it had been."""
    FETCHED = 3
    RELEASED = 4
    """Was fetched or late, and its bytes are gone."""
    FAILED = 5


class Received(_Row, frozen=True, tag=4):
    peer: str
    attempt: bytes
    state: ReceiveState
    name: str | None = None
    """None, like the tag, until the header has come."""
    tag: str | None = None
    header: Header | None = None
    closing: Closing | None = None
    stride: int = 0
    extent: int = 0
    """Where the furthest slice ends."""
    space: int = 0
    """What it counts towards `staging.limit`."""
    checksum: int = 0
    is_inline: bool = False
    order: int = 0
    """Counts up as values enter a state."""
    process: int = 0
    """The one that fetched it, or 0."""
    staged: tuple[tuple[int, int], ...] = ()
    proof: Proof | None = None
    status: Status = Status.COMPLETE
    reason: str = ""
    signature: bytes = b""
    """Ours, for a value from version 1, which kept no header to sign again."""
    kept_since: int = 0
    """When it was fetched or became late, in seconds by the wall clock. 0 if that is not known."""
    is_superseded: bool = False
    is_overtaken: bool = False
    """Whether a later value of its name had failed before it did."""
    is_spent: bool = False
    """Whether it was fetched before a checkpoint, so that no later process wants it."""

    label: ClassVar[Label] = _fields("peer", "name", "tag")
    prefix, finished_in = "received", (ReceiveState.RELEASED, ReceiveState.FAILED)
    key: ClassVar[Key] = _fields("prefix", "peer", "attempt")

    def names(self) -> tuple[Key, ...]:
        if self.state < ReceiveState.RELEASED:
            return ()
        if self.state is ReceiveState.RELEASED:
            return self.key, ("delivered", *self.label)
        # One that was withdrawn without a reason must not hide why another failed, whichever came first.
        if self.name is None or not self.reason:
            return (self.key,)
        by_label = "failed", *self.label
        return (self.key, by_label) if self.is_superseded or self.is_overtaken else (self.key, by_label, by_label[:3])

    @property
    def serial(self) -> int:
        return self.header.serial if self.header else 0

    @property
    def origin(self) -> int:
        return self.header.origin if self.header else 0

    def age(self) -> tuple[int, int]:
        """Sorts a peer's values as they were sent, or else as they came."""
        return self.serial, self.order

    @property
    def is_kept(self) -> bool:
        """Whether it stays only in case it is asked for again."""
        return self.state in (ReceiveState.LATE, ReceiveState.FETCHED)

    def ends_with_job(self, keep_for: float | None) -> bool:
        """Whether it goes once the job is over. `keep_for` keeps only what was fetched."""
        return self.state is ReceiveState.LATE or (self.state is ReceiveState.FETCHED and keep_for is None)

    def bytes_staged(self) -> tuple[int, int | None]:
        """With the stream's size, or a close lower bound, if one is known."""
        slices = -(-self.extent // (self.stride or 1))
        done = self.extent - self.stride * (
            slices - sum(max(0, min(b, slices + 1) - max(a, 1)) for a, b in self.staged)
        )
        expected = self.closing.size if self.closing else self.header.at_least if self.header else 0
        return done, expected if expected > done else None


class Omitted(_Row, frozen=True, tag=5):
    """`gather` went on without this value."""

    label: Label
    process: int

    finished_in = (None,)

    @property
    def key(self) -> Key:
        return "omitted", *self.label

    def names(self) -> tuple[Key, ...]:
        return (self.key,)


class Newest(_Row, frozen=True, tag=6):
    """`latest` has gone on without the peer's values of that name which have lower serials."""

    peer: str
    name: str
    serial: int

    prefix = "newest"
    key: ClassVar[Key] = _fields("prefix", "peer", "name")


class KeyChange(_Row, frozen=True, tag=7):
    """A peer's new key, under which its messages may wait in the broker."""

    peer: str
    succession: Succession

    prefix = "key"
    key: ClassVar[Key] = _fields("prefix", "peer", "succession.old")


class Memo(_Row, frozen=True, tag=12):
    """What a call of several steps must know if it is made again. A later one on that subject replaces it."""

    subject: tuple[str, ...]
    content: bytes
    process: int

    finished_in = (None,)

    @property
    def key(self) -> Key:
        return "memo", *self.subject

    def names(self) -> tuple[Key, ...]:
        return (self.key,)


_Own = Process | Run | Checkpoint | Memo
Row = _Own | Contact | Sent | StoredSlice | Received | Omitted | Newest | KeyChange | Standing | Failure
_Finished = TypeVar("_Finished", bound=Row)


class Index(NamedTuple, Generic[_Finished]):
    """One way to look up a finished row: how its name begins, and what it finds."""

    prefix: str
    kind: type[_Finished]


MEMO = Index("memo", Memo)
"""By subject."""
SENT, OMITTED = Index("sent", Sent), Index("omitted", Omitted)
DELIVERED, FAILED = Index("delivered", Received), Index("failed", Received)
SETTLED = Index("received", Received)
"""By peer and attempt. The others are by label, and `SENT` and `FAILED` also give the last of a peer and name."""


class History(Protocol):
    def rows(self) -> list[Row]:
        """The live ones."""

    def find(self, name: Key) -> Row | None:
        """The latest finished row with that name. Raises a `FederationError` if it cannot tell."""


def run_in(rows: Sequence[Row]) -> tuple[Run | None, bool]:
    """With whether we have finished it."""
    has_ended = any(isinstance(row, Process) and row.has_ended_well for row in rows)
    return next((row for row in rows if isinstance(row, Run) and row.id != LOBBY), None), has_ended


def space_for(size: int, *, is_inline: bool = False) -> int:
    """What a value takes on the disk."""
    return size + _ROW_BYTES if is_inline else -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def add_checksum(total: int, position: int, crc: int) -> int:
    """A staged value's checksum, from its slices' CRCs in any order. The weight shows slices that changed places."""
    return (total + (2 * position + 1) * crc) % (1 << 63)

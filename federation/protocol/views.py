"""What the core shows of itself, for `stats`, `fedbus status`, the metrics and the integrations."""

from enum import Enum, auto

from msgspec import Struct

from federation.captions import Caption
from federation.party import Party
from federation.progress import Stats
from federation.wire.frames import Abort, Goodbye


class Presence(Enum):
    ONLINE = auto()
    UNSURE = auto()
    """It has yet to answer, or has just restarted."""
    CLOSED = auto()
    GONE = auto()
    """It has aborted, or gone silent."""

    @property
    def is_away(self) -> bool:
        return self in (Presence.CLOSED, Presence.GONE)


class Answer(Struct, frozen=True):
    """A peer's latest, to a roll call. Unlike its other messages, it proves that the peer was there when we asked."""

    asked_at: float
    round_trip: float
    """The longest of late. On a slow line, answers come in bursts between the slices."""


class TransferView(Struct, frozen=True):
    peer: str
    is_outgoing: bool
    attempt: bytes
    name: str | None
    tag: str | None
    done: int
    """The bytes of its stream that are acknowledged, or staged."""
    total: int | None
    """Or a close lower bound."""


class Activity(Struct, frozen=True):
    """What is gathered only for someone who is watching."""

    answers: dict[str, Answer]
    transfers: list[TransferView]
    """The oldest few to and from each peer."""
    more_transfers: int


class PeerView(Struct, frozen=True):
    party: Party
    is_contact: bool
    """Whether it is another party, with which we have dealt."""
    is_online: bool
    heard_at: float | None
    unanswered_since: float | None
    farewell: Goodbye | Abort | None
    mismatch: str | None
    backlog: int
    stats: Stats
    waits_for: list[str]
    """From us, in printable words."""
    last_sent: Caption | None
    """By us, if it waits for something."""


class WaitView(Struct, frozen=True):
    what: str
    name: str | None
    """This and the tag are the caller's own, also in a call of several transfers. `what` is then the step."""
    tag: str | None
    peers: list[str]
    began: float


class View(Struct, frozen=True):
    now: float
    peers: list[PeerView]
    """Those that are listed, as far as we hold anything for them."""
    waits: list[WaitView]
    broker_fault: str | None
    staged_bytes: int

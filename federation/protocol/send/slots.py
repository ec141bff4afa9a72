"""One attempt as one peer's window sees it: a slot for each parcel that the peer has yet to acknowledge."""

from enum import Enum, auto
from heapq import heappop

from msgspec import Struct

from federation.protocol.effects import Parcel
from federation.protocol.rows import Sent
from federation.protocol.send.pacing import Mark
from federation.wire.frames import Lane
from federation.wire.ranges import Ranges
from federation.wire.statement import Statement


class SlotState(Enum):
    QUEUED = auto()
    FLYING = auto()
    STAGED = auto()
    """A final parcel keeps its slot until the attempt is settled, so that the attempt is still asked after."""
    FREED = auto()


class Slot(Struct, eq=False, gc=False):
    parcel: Parcel
    state: SlotState = SlotState.QUEUED
    sent_before: int = 0
    """The serial of the first query that follows it."""
    sent_at: float | None = None
    """Set while it counts towards the pace."""
    paced_bytes: int = 0
    mark: Mark = Mark()
    is_repeat: bool = False
    is_kept: bool = False
    """Whether the broker will keep it without us."""


class Delivery(Struct, eq=False, gc=False):
    row: Sent
    is_small: bool
    statement: Statement | None = None
    began: float | None = None
    slots: dict[int, Slot] = {}
    queue: list[int] = []
    """A heap of positions. Those whose slots are no longer queued are skipped."""
    is_logged: bool = False
    """Nothing is sent until the audit log and the journal have it."""
    is_stored: bool = False
    """Its closing waits until they have its end too."""
    is_held: bool = False
    """Only its header goes until the peer answers a query: it has no room, or an earlier process may have sent it."""
    is_handed_over: bool = False
    """By an earlier process."""
    is_pressing: bool = False
    """A cancellation that may pass the window, since the peer may hold room for what it cancels."""
    freed: Ranges | None = None
    """The slices that we no longer keep for this peer."""
    freed_before: int = 0
    """The serial of the first query after the latest of those."""
    sent_bytes: int = 0
    uploaded: int = 0
    """Of its slices as they left: compressed or patched, with repeats, and without what the broker copied."""
    resent: int = 0

    def next_slot(self) -> Slot | None:
        while self.queue:
            if (slot := self.slots.get(self.queue[0])) and slot.state is SlotState.QUEUED:
                return slot if self.is_stored or not slot.parcel.closing else None
            heappop(self.queue)
        return None

    def bytes_acknowledged(self) -> tuple[int, int | None]:
        """With the stream's size, or a close lower bound, if one is known."""
        held = [(slot.state, slot.parcel.slice.frame) for slot in self.slots.values() if slot.parcel.slice]
        closing, at_least = self.row.closing, self.row.header.at_least
        made = closing.size if closing else max([self.sent_bytes, *(frame.offset + frame.size for _, frame in held)])
        done = made - sum(frame.size for state, frame in held if state is not SlotState.STAGED)
        return done, made if closing else at_least if at_least > made else None

    @property
    def lane(self) -> Lane:
        """That of its last parcel."""
        return Lane.CONTROL if self.is_small or self.row.is_whole else Lane.DATA

    def lanes_to_ask_on(self) -> list[Lane]:
        used = {slot.parcel.lane for slot in self.slots.values() if slot.state is not SlotState.QUEUED}
        return sorted(used | {self.lane} if self.is_held else used)

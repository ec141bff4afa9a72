"""Whose turn it is. Control frames go first, and then the peers' small and large values take turns, a message each."""

import math
from collections import OrderedDict, defaultdict, deque

from federation.protocol.clock import GRACE_SECONDS, NEVER, Clock
from federation.protocol.ledger import SOON_SECONDS, Ledger
from federation.wire.frames import Frame, Lane, Receipt, encode_frame
from federation.wire.notices import Notice
from federation.wire.statement import Statement

_RIPE_SECONDS, _RECEIPT_DELAY_SECONDS = 0.05, 0.1
"""Receipts are cheaper in bulk. After the first time they ride on other traffic, and after the second they go alone.

A sender that is held up by their lack asks for them."""
_MOST_OWED_RECEIPTS = 512
_LARGE_BYTES = 1 << 20
"""Such a value's receipt goes at once, since the peer can refer to the value only after that."""
_RECEIPT_BYTES, _RANGE_BYTES = 160, 12
_BURST_SECONDS = 0.002
"""Sends to one peer that follow each other within this time are a burst."""
_SHORTEST_BATCH_SECONDS, _LONGEST_BATCH_SECONDS = 0.005, 0.025
_REREAD_SECONDS = 0.2

Owed = tuple[Receipt, Statement | None]


class _Unsynced:
    """The receipts for one peer that wait for the same sync."""

    def __init__(self, now: float) -> None:
        self.receipts: list[Owed] = []
        self.since, self.is_pressing = now, False


class _Queue:
    """What we have yet to tell one peer. It is sent once, and never stored."""

    def __init__(self) -> None:
        self.frames: dict[Lane, deque[Frame]] = {lane: deque() for lane in Lane}
        self.receipts: OrderedDict[tuple[bytes, Lane | None], Owed] = OrderedDict()
        """By attempt, and by lane if it answers a query."""
        self.notice: Notice | None = None
        self.owed_since = self.notified_at = NEVER
        self.owed_bytes = 0


class Scheduler:
    def __init__(self, clock: Clock, ledger: Ledger, window: int) -> None:
        self._clock, self._ledger, self._window = clock, ledger, window
        self._unsynced: dict[str, _Unsynced] = {}
        self._syncing: list[tuple[str, _Unsynced]] = []
        self.due_at = math.inf
        """There is no message before then."""
        self.urgent: dict[str, None] = {}
        """The peers that are due control frames, in turn."""
        self.turns: dict[tuple[str, bool], None] = {}
        """The peers that may have parcels to send, and whether those are small."""
        self._queues: defaultdict[str, _Queue] = defaultdict(_Queue)
        self.bursts: dict[str, tuple[float, float]] = {}
        """By peer, when its burst began and when its latest value was made."""
        self._batches: dict[str, float] = {}
        """By peer, until when its small values wait to share a message."""
        self._paused_until = NEVER
        self._riders: set[str] = set()
        """The peers whose control frames wait for other traffic."""

    def hurry(self, peer: str) -> None:
        self.urgent[peer], self.due_at = None, NEVER

    def rouse(self) -> None:
        """The driver has work, if no message."""
        self.due_at = NEVER

    def tell(self, peer: str, frame: Frame, lane: Lane) -> None:
        self._queues[peer].frames[lane].append(frame)
        self.hurry(peer)

    def tell_soon(self, peer: str, frame: Frame) -> None:
        """It rides with our next small value or control frame, or goes at the next tick."""
        self._queues[peer].frames[Lane.CONTROL].append(frame)
        self._riders.add(peer)

    def notify(self, peer: str, notice: Notice) -> None:
        if self._clock.now - (queue := self._queues[peer]).notified_at >= GRACE_SECONDS:
            queue.notice, queue.notified_at = notice, self._clock.now
            self.hurry(peer)

    def owe(self, peer: str, receipt: Receipt, statement: Statement | None, size: int) -> None:
        """It goes after the next sync. `size` is how much of the peer's window it frees."""
        if (batch := self._unsynced.get(peer)) is None:
            batch = self._unsynced[peer] = _Unsynced(self._clock.now)
            self._ledger.sync_within(SOON_SECONDS)
        batch.receipts.append((receipt, statement))
        (queue := self._queues[peer]).owed_bytes += size
        # Our own window is the best guess at the peer's, which must not run dry.
        is_much = queue.owed_bytes >= self._window // 8 or len(batch.receipts) >= _MOST_OWED_RECEIPTS
        if receipt.answers or is_much or (statement and statement.bytes >= _LARGE_BYTES):
            batch.is_pressing, queue.owed_bytes = True, 0
            self._ledger.sync_within(0)

    def on_sync_begun(self) -> None:
        self._syncing += self._unsynced.items()
        self._unsynced = {}

    def on_synced(self) -> None:
        for peer, batch in self._syncing:
            if not (queue := self._queues[peer]).receipts:
                queue.owed_since = batch.since
            for owed in batch.receipts:
                attempt, query = owed[0].attempt, owed[0].answers
                queue.receipts.pop((attempt, None), None)
                queue.receipts[attempt, query.lane if query else None] = owed
            if batch.is_pressing or len(queue.receipts) >= _MOST_OWED_RECEIPTS:
                self.hurry(peer)
        self._syncing = []

    def owes_receipts(self) -> bool:
        return bool(self._unsynced or self._syncing) or any(queue.receipts for queue in self._queues.values())

    def offer(self, peer: str, is_small: bool) -> None:
        self.turns[peer, is_small] = None
        self.due_at = min(self.due_at, self._batches.get(peer, NEVER) if is_small else NEVER)

    def offer_made(self, peer: str, began: float) -> None:
        """A small value that a call has just made. The longer a burst has lasted, the less a short wait matters."""
        now = self._clock.now
        if peer in self._riders:
            self.hurry(peer)
        burst_began, made_at = self.bursts.get(peer, (now, NEVER))
        is_in_burst = began - made_at < _BURST_SECONDS
        self.bursts[peer] = burst_began if is_in_burst else now, now
        if is_in_burst and peer not in self._batches:
            seconds = min(max(_SHORTEST_BATCH_SECONDS, (now - burst_began) / 4), _LONGEST_BATCH_SECONDS)
            self._batches[peer] = now + seconds
        self.turns[peer, True], self.due_at = None, min(self.due_at, self._batches.get(peer, NEVER))

    def end_batching(self) -> None:
        """A caller begins to wait, perhaps for the answer to what it has sent."""
        if self._batches:
            self.due_at = NEVER
        self.bursts, self._batches = {}, {}

    def pause(self) -> None:
        """Reading the outbox fails."""
        self._paused_until = self._clock.now + _REREAD_SECONDS

    def has_read_again(self) -> bool:
        return self._clock.now > self._paused_until + GRACE_SECONDS

    def tick(self, peer: str, slack: float) -> None:
        queue = self._queues.get(peer)
        is_due = queue and queue.receipts and self._clock.now - queue.owed_since >= _RECEIPT_DELAY_SECONDS + slack / 2
        if is_due or peer in self._riders:
            self.hurry(peer)

    def on_disconnected(self) -> None:
        for queue in self._queues.values():
            queue.frames = {lane: deque() for lane in Lane}

    def forget(self, peer: str) -> None:
        self._queues.pop(peer, None)
        self._unsynced.pop(peer, None)
        self._riders.discard(peer)
        self._syncing = [each for each in self._syncing if each[0] != peer]

    def next_turn(self, *, has_room: bool, small_only: bool) -> tuple[str, bool | None] | None:
        """The peer, and whether it is the turn of its small values. None stands for its control frames."""
        turn: tuple[str, bool | None] | None = None
        now, due_at = self._clock.now, math.inf
        if self.urgent:
            turn = next(iter(self.urgent)), None
            del self.urgent[turn[0]]
        for peer, is_small in () if turn else self.turns:
            at = max(self._paused_until, self._batches.get(peer, NEVER) if is_small else NEVER)
            if at <= now and has_room and (is_small or not small_only):
                del self.turns[turn := (peer, is_small)]
                if is_small:
                    self._batches.pop(peer, None)
                break
            due_at = min(due_at, at)
        self.due_at = NEVER if turn and (self.urgent or self.turns) else due_at
        return turn

    def take_control(self, peer: str, room: int) -> Notice | tuple[Lane, list[Frame], int]:
        """A notice, or the frames of one lane that fit, with the room that is left."""
        queue = self._queues[peer]
        notice, queue.notice = queue.notice, None
        self._riders.discard(peer)
        lane, frames = next((lane for lane, each in queue.frames.items() if each), Lane.CONTROL), list[Frame]()
        while not notice and queue.frames[lane]:
            if (size := len(encode_frame(queue.frames[lane][0]))) > room and frames:
                break
            frames.append(queue.frames[lane].popleft())
            room -= size
        if any(queue.frames.values()) or (queue.receipts and (notice or lane is not Lane.CONTROL)):
            self.hurry(peer)
        return notice or (lane, frames, room)

    def take_receipts(self, peer: str, room: int, most: int, *, is_urgent: bool) -> tuple[list[Owed], int]:
        """With the room that is left."""
        queue = self._queues[peer]
        taken: list[Owed] = []
        if is_urgent or self._clock.now - queue.owed_since >= _RIPE_SECONDS:
            while queue.receipts and len(taken) < most:
                receipt = next(iter(queue.receipts.values()))[0]
                if (size := _RECEIPT_BYTES + _RANGE_BYTES * len(receipt.staged) + len(receipt.reason.encode())) > room:
                    break
                taken.append(queue.receipts.popitem(last=False)[1])
                room -= size
            if is_urgent and queue.receipts:
                self.hurry(peer)
            if taken and peer not in self._unsynced:
                queue.owed_bytes = 0
        return taken, room

"""When to ask one peer what has arrived, and which answers are to our own questions."""

from collections import deque

from federation.protocol.clock import NEVER, Clock
from federation.protocol.peers.presence import Peer
from federation.wire.frames import Lane, Query, Receipt

_QUERY_SECONDS, _SLOWEST_QUERY_SECONDS = 0.5, 3.0


class Queries:
    def __init__(self, peer: Peer, clock: Clock, first_serial: int) -> None:
        """`first_serial` is random, so that answers to an earlier process's queries are told from ours."""
        self._peer, self._clock = peer, clock
        self._first_serial = self.serial = first_serial
        self.unasked: dict[Lane, bytes] = {}
        """By lane, the attempt that was last sent on it, unless a query has followed."""
        self.unasked_bytes = self._unanswered = 0
        self.repeated_at = clock.now
        """When we last asked after the oldest attempts, or had no need to."""
        self._oldest: bytes | None = None
        self._asked_at: deque[float] = deque(maxlen=64)
        """For the latest serials."""
        self._is_timing = False

    def on_sent(self, lane: Lane, attempt: bytes, paced_bytes: int) -> None:
        self.unasked[lane] = attempt
        self.unasked_bytes += paced_bytes

    def take_unasked(self) -> list[tuple[bytes, Lane]]:
        asked = [(attempt, lane) for lane, attempt in self.unasked.items()]
        self.unasked, self.unasked_bytes = {}, 0
        return asked

    def is_due(self, oldest: bytes | None) -> bool:
        """While the oldest unsettled attempt keeps changing, there is nothing to ask after."""
        now, earlier, self._oldest = self._clock.now, self._oldest, oldest
        if self._peer.heard_at > self.repeated_at:
            self._unanswered = 0
        if oldest is None or (earlier != oldest and self.repeated_at != NEVER):
            self.repeated_at = now
            return False
        pause = min(_QUERY_SECONDS * (1 << self._unanswered), _SLOWEST_QUERY_SECONDS) + self._peer.slack()
        return self._peer.is_online() and now - self.repeated_at >= pause

    def repeat_soon(self) -> None:
        self.repeated_at = NEVER

    def ask(self, asked: list[tuple[bytes, Lane]], *, is_blocked: bool, is_repeat: bool = False) -> None:
        """Each is published after all that was taken so far."""
        if is_repeat:
            self.repeated_at, self._unanswered = self._clock.now, min(8, self._unanswered + 1)
        for attempt, lane in asked:
            self._peer.tell(Query(attempt, self.serial, lane, is_blocked), lane)
        self.serial, self._is_timing = self.serial + 1, self._is_timing or bool(asked)
        self._asked_at.append(self._clock.now)

    def on_answer(self) -> None:
        if self._is_timing:
            self._is_timing = False
            self._peer.on_round_trip(self._clock.now - self._asked_at[-1])

    def answered_by(self, receipt: Receipt) -> Query | None:
        query = receipt.answers
        return query if query and self._first_serial <= query.serial < self.serial else None

    def asked_at(self, query: Query) -> float | None:
        return self._asked_at[query.serial - self.serial] if self.serial - query.serial <= len(self._asked_at) else None

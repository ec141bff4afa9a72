"""What we know of our own broker: whether it works, and how much of ours it has yet to confirm.

While anything waits, we ping ourselves. A peer's silence counts only up to the sending of the latest ping that came
back, since all that the peer had published by then has been read. So neither a broker that is away, nor a slow line
of our own, is taken for a lost peer.
"""

from collections import deque

from federation.protocol.clock import GRACE_SECONDS, NEVER, Clock
from federation.protocol.peers.presence import Peers
from federation.protocol.send.pacing import Pace
from federation.wire.frames import Lane

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.05, 3.0
_SETTLING_SECONDS = 10.0
_BUSY_BYTES = 8 << 10


class Broker:
    def __init__(self, clock: Clock, peers: Peers) -> None:
        self._clock, self._peers = clock, peers
        self.generation = 0
        """Counts connections and faults, so that a caller can tell whether the connection it used has failed since."""
        self.is_connected = self.can_share = False
        self.fault: str | None = None
        self.read_at = NEVER
        self.echoed_at = self.echoed_since = NEVER
        """When the latest and the first of an unbroken run of our own pings were sent."""
        self.stalled: dict[Lane, float] = {}
        """Lanes that we have stopped reading for lack of room, and since when."""
        self.pace = Pace(floor=64 << 10, initial=256 << 10, ceiling=32 << 20)
        self.handed = self.flushed = self.flush_wanted = 0
        """Counts of messages."""
        self._unconfirmed: deque[tuple[int, float]] = deque()
        self._proved_at = self._connected_at = clock.now
        """The former is the latest sign that messages get through."""
        self._troubled_since: float | None = None
        self._failed_at = self._shown_at = self._deaf_until = NEVER
        self._last_fault = ""
        self._last_echo = self._traffic = 0
        """The latter was read since we last pinged ourselves. While it flows, that ping shows whether we are behind."""

    @property
    def is_deaf(self) -> bool:
        """Pings and their answers are stuck behind a value, so silence says nothing of a peer or the broker."""
        return Lane.CONTROL in self.stalled

    @property
    def listening_since(self) -> float:
        """Silence before this says nothing either."""
        return self._clock.now if self.is_deaf else self._deaf_until

    def why_away(self, since: float) -> str | None:
        """It is away if nothing comes back, and also if one connection after another fails."""
        limit = self._clock.timeouts.broker
        if self._troubled_since is not None and self._failed_at - max(since, self._troubled_since) > limit:
            return self._last_fault
        if self._clock.now - max(since, self._proved_at, self.listening_since) > limit:
            return self.fault or "messages do not come back from it"
        return None

    def retry_pause(self) -> float:
        trouble = 0 if self._troubled_since is None else self._clock.now - self._troubled_since
        return min(max(_FIRST_RETRY_SECONDS, trouble), _LAST_RETRY_SECONDS)

    def want_flush(self, handed: int) -> None:
        self.flush_wanted = handed

    def tick(self, waiting_since: float) -> bool:
        """False if the connection seems dead."""
        clock, me, is_behind = self._clock, self._peers.me, self.is_deaf
        is_busy = self._traffic >= _BUSY_BYTES or clock.now - waiting_since >= clock.ping_interval
        if is_busy and clock.now - max(me.pinged_at, clock.began) >= clock.ping_interval:
            is_behind |= self._last_echo < me.last_ping
            self._traffic = 0
            me.ping()
        # The peers' pings may be stuck in our topic, as our own is.
        if is_behind and clock.now - self._shown_at >= clock.ping_interval / 2:
            self._shown_at = clock.now
            for peer in self._peers.contacts():
                peer.show_life()
        unproved = clock.now - max(waiting_since, self._proved_at, self._connected_at)
        return self.is_deaf or unproved <= clock.timeouts.broker / 2

    def on_connected(self, can_share: bool) -> None:
        self.generation, self.is_connected, self.can_share = self.generation + 1, True, can_share
        self._connected_at = self._clock.now

    def on_fault(self, fault: str) -> None:
        self.generation, self.is_connected = self.generation + 1, False
        self.fault = self._last_fault = fault
        self._failed_at, self.echoed_at = self._clock.now, NEVER
        if self._troubled_since is None:
            self._troubled_since = self._clock.now
        self.pace.add(-self.pace.used)
        self._unconfirmed.clear()
        self.flush_wanted = self.flushed

    def on_read(self, size: int, *, is_proof: bool) -> None:
        """Only a value or an answer proves that it works. Pings still come when it takes nothing from us."""
        self._traffic, self.read_at = self._traffic + size, self._clock.now
        if is_proof:
            self._proved_at = self._clock.now
            if self.is_connected:
                self.fault = None

    def on_stalled(self, lane: Lane, is_stalled: bool) -> None:
        if is_stalled:
            self.stalled.setdefault(lane, self._clock.now)
        elif self.stalled.pop(lane, None) is not None and lane is Lane.CONTROL:
            self._deaf_until = self._clock.now

    def on_progress(self) -> None:
        """A peer has staged something of ours."""
        self._troubled_since = None

    def on_echo(self, serial: int) -> None:
        self.on_read(0, is_proof=True)
        self._last_echo, sent_at = max(self._last_echo, serial), self._clock.began + serial / 1000
        if sent_at > max(self.echoed_at, self._failed_at):
            if sent_at - self.echoed_at > 3 * self._clock.ping_interval + GRACE_SECONDS:
                self.echoed_since = sent_at
            self.echoed_at = sent_at

    def on_handed(self, size: int) -> None:
        self.handed += 1
        self.pace.add(size)
        self._unconfirmed.append((size, self._clock.now))

    def on_flushed(self, handed: int) -> None:
        self.flushed = handed

    def on_confirms(self, unconfirmed: int) -> None:
        now, confirmed = self._clock.now, 0
        while len(self._unconfirmed) > unconfirmed:
            size, handed_at = self._unconfirmed.popleft()
            self.pace.on_crossed(size, now - handed_at)
            confirmed += size
        if confirmed:
            self.pace.add(-confirmed)
        if self._troubled_since is None or unconfirmed or self.fault:
            return
        if now - self._connected_at > min(_SETTLING_SECONDS, self._clock.timeouts.broker / 4):
            self._troubled_since = None

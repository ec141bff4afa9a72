"""What we know of our own broker: whether it works, and how much of ours it has yet to confirm.

While anything waits, we ping ourselves. A peer's silence counts only up to the sending of the latest ping that came
back, since all that the peer had published by then has been read. So neither a broker that is away, nor a slow line
of our own, is taken for a lost peer.
"""

from collections import deque

from federation.protocol.context import GRACE_SECONDS, NEVER, Context
from federation.protocol.pacing import Pace
from federation.wire.frames import Lane

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.05, 3.0
_SETTLING_SECONDS = 10.0


class Broker:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.generation = 0
        """Counts connections and faults, so that a caller can tell whether the connection it used has failed since."""
        self.is_connected = self.can_share = False
        self.fault: str | None = None
        self.proved_at = self.connected_at = context.now
        """The former is the latest sign that messages get through."""
        self.echoed_at = self.echoed_since = NEVER
        """When the latest and the first of an unbroken run of our own pings were sent."""
        self.stalled: dict[Lane, float] = {}
        """Lanes that we have stopped reading for lack of room, and since when."""
        self.pace = Pace(floor=64 << 10, initial=256 << 10, ceiling=32 << 20)
        self.handed = self.flushed = self.flush_wanted = 0
        """Counts of messages."""
        self._unconfirmed: deque[tuple[int, float]] = deque()
        self._troubled_since: float | None = None
        self._failed_at = NEVER
        self._last_fault = ""

    @property
    def is_deaf(self) -> bool:
        """Pings and their answers are stuck behind a value, so silence says nothing of a peer or the broker."""
        return Lane.DTYPE in self.stalled

    def why_away(self, since: float) -> str | None:
        """It is away if nothing comes back, and also if one connection after another fails."""
        limit = self._context.config.timeouts.broker
        if self._troubled_since is not None and self._failed_at - max(since, self._troubled_since) > limit:
            return self._last_fault
        if self._context.now - max(since, self.proved_at) > limit:
            return self.fault or "messages do not come back from it"
        return None

    def retry_pause(self) -> float:
        trouble = 0 if self._troubled_since is None else self._context.now - self._troubled_since
        return min(max(_FIRST_RETRY_SECONDS, trouble), _LAST_RETRY_SECONDS)

    def on_connected(self) -> None:
        self.generation, self.is_connected, self.connected_at = self.generation + 1, True, self._context.now

    def on_fault(self, fault: str) -> None:
        self.generation, self.is_connected = self.generation + 1, False
        self.fault = self._last_fault = fault
        self._failed_at, self.echoed_at = self._context.now, NEVER
        if self._troubled_since is None:
            self._troubled_since = self._context.now
        self._unconfirmed.clear()
        self.pace.used, self.flush_wanted = 0, self.flushed

    def on_proof(self) -> None:
        self.proved_at = self._context.now
        if self.is_connected:
            self.fault = None

    def on_progress(self) -> None:
        """A peer has staged something of ours."""
        self._troubled_since = None

    def on_echo(self, sent_at: float) -> None:
        self.on_proof()
        if sent_at > max(self.echoed_at, self._failed_at):
            if sent_at - self.echoed_at > 3 * self._context.ping_interval + GRACE_SECONDS:
                self.echoed_since = sent_at
            self.echoed_at = sent_at

    def on_handed(self, size: int) -> None:
        self.handed += 1
        self.pace.used += size
        self._unconfirmed.append((size, self._context.now))

    def on_confirms(self, unconfirmed: int) -> None:
        now, used = self._context.now, self.pace.used
        while len(self._unconfirmed) > unconfirmed:
            size, handed_at = self._unconfirmed.popleft()
            self.pace.on_crossed(size, now - handed_at)
            used -= size
        self.pace.used = used
        if self._troubled_since is None or unconfirmed or self.fault:
            return
        if now - self.connected_at > min(_SETTLING_SECONDS, self._context.config.timeouts.broker / 4):
            self._troubled_since = None

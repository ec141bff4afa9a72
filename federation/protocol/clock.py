"""The time, which the driver sets before each event and the protocol only reads."""

from federation.config.schema import Timeouts

NEVER = float("-inf")
GRACE_SECONDS = 1.0
"""How long bad news must stand. A backlog may hold the restart or the new send that undoes it."""
COURTESY_SECONDS = 3.0
"""How long we try to send last words when no data depends on it."""


class Clock:
    def __init__(self, timeouts: Timeouts, now: float, wall_clock: float) -> None:
        self.now = self.began = now
        self.epoch = wall_clock - now
        """Added to `now`, it gives the wall clock, for what must outlast this process."""
        self.timeouts = timeouts
        self.ping_interval = min(10.0, timeouts.peer / 5, timeouts.join / 5, timeouts.broker / 8)
        self.tick, self.idle_tick = min(0.25, self.ping_interval / 2), min(1.0, self.ping_interval / 2)
        self.patience = timeouts.peer / 2
        """How long the disk may fail, or be too full for a value."""

"""Keeps a line busy, and its queue short, since nothing can overtake what is already queued."""

import math
from typing import NamedTuple

FAST_BYTES_PER_SECOND = 150e6
"""A little more than a gigabit. From here on, even looking for what has not changed takes too long to pay."""

_QUEUE_SECONDS, _NOTICEABLE_SECONDS = 0.25, 0.1


class Pace:
    """A limit on the bytes under way. It doubles each round trip until they start to queue."""

    def __init__(self, floor: int, initial: int, ceiling: int) -> None:
        self._floor, self._ceiling = floor, ceiling
        self.limit = max(floor, initial)
        self.used = 0
        self._shortest = math.inf

    def has_room(self) -> bool:
        return self.used < self.limit

    def add(self, size: int) -> None:
        self.used += size

    def note_round_trip(self, seconds: float) -> None:
        self._shortest = min(self._shortest, seconds)

    def has_queued(self, seconds: float) -> bool:
        return seconds > self._shortest + _NOTICEABLE_SECONDS

    def on_crossed(self, size: int, seconds: float) -> None:
        self._shortest = min(self._shortest, seconds)
        if seconds > self._shortest + _QUEUE_SECONDS:
            self.limit = max(self._floor, self.limit - size)
        elif 2 * self.used >= self.limit:
            self.limit = min(self._ceiling, self.limit + size)


class Mark(NamedTuple):
    """Where the line stood when a slice was sent."""

    delivered: int = 0
    since: float = 0.0
    """All that was not yet delivered had been sent after this."""


class Speed:
    """How fast a peer takes our bytes. A line counts as slow only once a query has had to queue behind them."""

    def __init__(self) -> None:
        self._delivered, self._since = 0, 0.0
        self._rate, self._is_limit = 0.0, False

    def mark(self, now: float, *, is_idle: bool) -> Mark:
        self._since = now if is_idle else self._since
        return Mark(self._delivered, self._since)

    def on_delivered(self, size: int, sent_at: float) -> None:
        self._delivered, self._since = self._delivered + size, max(self._since, sent_at)

    def on_sample(self, mark: Mark, sent_at: float, now: float, *, has_queued: bool) -> None:
        """For a receipt's last slice. Receipts come in bunches, so bytes count as no faster than they were sent."""
        rate = (self._delivered - mark.delivered) / max(now - sent_at, sent_at - mark.since, 1e-6)
        if has_queued:
            self._rate, self._is_limit = (self._rate + rate) / 2 if self._is_limit else rate, True
        else:
            self._rate = max(self._rate, rate)

    def limit(self) -> float | None:
        """In bytes a second. None if it is not known to have one."""
        return self._rate if self._is_limit else None

    def may_be_slow(self) -> bool:
        return self._rate < FAST_BYTES_PER_SECOND

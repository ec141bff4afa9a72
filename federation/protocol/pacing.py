"""Keeps a line busy, and its queue short, since nothing can overtake what is already queued."""

import math

_QUEUE_SECONDS = 0.25


class Pace:
    """A limit on the bytes under way. It doubles each round trip until they start to queue."""

    def __init__(self, floor: int, initial: int, ceiling: int) -> None:
        self._floor, self._ceiling = floor, ceiling
        self.limit = max(floor, initial)
        self.used = 0
        self._shortest = math.inf

    def has_room(self) -> bool:
        return self.used < self.limit

    def note_round_trip(self, seconds: float) -> None:
        self._shortest = min(self._shortest, seconds)

    def on_crossed(self, size: int, seconds: float) -> None:
        self.note_round_trip(seconds)
        if seconds > self._shortest + _QUEUE_SECONDS:
            self.limit = max(self._floor, self.limit - size)
        elif 2 * self.used >= self.limit:
            self.limit = min(self._ceiling, self.limit + size)

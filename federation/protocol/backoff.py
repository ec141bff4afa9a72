"""Lets something happen again only after a pause, which doubles each time."""

from collections import OrderedDict
from collections.abc import Hashable

from federation.protocol.clock import GRACE_SECONDS, NEVER, Clock

_MOST_KEYS = 4096


class Backoff(OrderedDict[Hashable, tuple[float, float]]):
    """By key, when it first and last happened."""

    def __init__(self, clock: Clock, longest: float) -> None:
        self._clock, self._longest = clock, longest

    def take_turn(self, key: Hashable) -> bool:
        now = self._clock.now
        first, last = self.get(key, (now, NEVER))
        if is_due := now - last >= min(max(GRACE_SECONDS, last - first), self._longest):
            self[key] = first, now
        if len(self) > _MOST_KEYS:
            self.popitem(last=False)
        return is_due

"""Asks a peer whether it is there, for someone who is watching us.

Its pings have an asker of their own, so they start no timeout and time no line, and the job goes as it would unwatched.
"""

import math

from federation.protocol.clock import NEVER, Clock
from federation.protocol.views import Answer
from federation.wire.frames import Pong

_PAUSE_SECONDS, _MEMORY_SECONDS = 1.0, 30.0


class RollCall:
    def __init__(self, clock: Clock, incarnation: bytes) -> None:
        self._clock, self.asker = clock, incarnation[::-1]
        self._called_at, self._unanswered_since = NEVER, math.inf
        self._longest, self._longest_at = 0.0, NEVER
        self.answer: Answer | None = None

    def take_serial(self) -> int | None:
        """If a ping is due. The pause grows while there is no answer, or pings would pile up on the broker."""
        now = self._clock.now
        if now - self._called_at < max(_PAUSE_SECONDS, (self._called_at - self._unanswered_since) / 2):
            return None
        self._called_at, self._unanswered_since = now, min(self._unanswered_since, now)
        return math.ceil((now - self._clock.began) * 1000)

    def on_pong(self, pong: Pong) -> None:
        """Any pong ends the long pauses, since a peer that is back may never see the earlier pings."""
        self._unanswered_since = math.inf
        if pong.asker == self.asker:
            now, asked_at = self._clock.now, self._clock.began + pong.serial / 1000
            if now - asked_at > self._longest or now - self._longest_at > _MEMORY_SECONDS:
                self._longest, self._longest_at = max(0.0, now - asked_at), now
            self.answer = Answer(asked_at, self._longest)

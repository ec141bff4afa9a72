"""Asks a peer whether it is there, for someone who is watching us.

Its pings have an asker of their own, so they start no timeout and time no line, and the job goes as it would unwatched.
"""

import math

from federation.protocol.clock import NEVER, Clock
from federation.protocol.views import Answer
from federation.wire.frames import Pong

_PAUSE_SECONDS = 1.0


class RollCall:
    def __init__(self, clock: Clock, incarnation: bytes) -> None:
        self._clock, self.asker = clock, incarnation[::-1]
        self._called_at, self._unanswered_since = NEVER, math.inf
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
            asked_at = self._clock.began + pong.serial / 1000
            self.answer = Answer(asked_at, max(0.0, self._clock.now - asked_at))

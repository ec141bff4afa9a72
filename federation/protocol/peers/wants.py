"""What each peer waits for from us. It explains a long wait, and no decision depends on it.

A party tells a peer what it waits for from that peer alone, within the pings and pongs that a long wait causes anyway.
It takes that back with its next message or tick. In case that is lost, what it said counts only while it repeats it.
"""

from collections.abc import Hashable
from typing import NamedTuple

from federation.captions import SHOWN_CHARS, Caption
from federation.protocol.backoff import Backoff
from federation.protocol.clock import GRACE_SECONDS, NEVER, Clock
from federation.protocol.peers.presence import Identity, Peer
from federation.protocol.send.scheduler import Scheduler
from federation.wire.envelope import Message
from federation.wire.frames import MAX_WANTS, Need, Want, Wanting, as_reason

_NEEDS = {Need.VALUE: "any value", Need.RECEIPTS: "receipts", Need.ROOM: "room in its window"}


class _Heard(NamedTuple):
    wants: list[Want]
    incarnation: bytes
    counter: int
    at: float


class Wants:
    def __init__(self, own: Identity, clock: Clock, scheduler: Scheduler) -> None:
        self._own, self._clock, self._scheduler = own, clock, scheduler
        self.told: dict[Peer, dict[Hashable, Want]] = {}
        """By wait, for each peer that has ever been told of one."""
        self._told_at: dict[Peer, float] = {}
        self._heard: dict[Peer, _Heard] = {}
        self._questions = Backoff(clock, clock.ping_interval)
        self._renewal = clock.ping_interval + 2 * clock.idle_tick
        """It leaves time for a ping to come first, so only a peer that is never silent gets a message for it."""

    # Ours

    def is_due(self, peer: Peer, waiting_since: float) -> bool:
        said_at = max(waiting_since, self._told_at.get(peer, NEVER))
        return peer.pinged_at == self._clock.now or self._clock.now - said_at >= self._renewal

    def tell(self, peer: Peer, wants: dict[Hashable, Want]) -> None:
        if wants or peer in self.told:
            self.told[peer], self._told_at[peer] = dict(list(wants.items())[:MAX_WANTS]), self._clock.now
            if frame := self._frame_for(peer):
                peer.tell(frame)

    def take_back(self, peer: Peer, wait: Hashable) -> None:
        del self.told[peer][wait]
        if frame := self._frame_for(peer):  # An answer often follows, and with many sites each message counts.
            self._scheduler.tell_soon(peer.name, frame)

    def _frame_for(self, peer: Peer) -> Wanting | None:
        if peer.incarnation and peer.farewell is None and not peer.has_ignored_pings(self._clock.ping_interval):
            return Wanting(peer.incarnation, list(self.told[peer].values()))
        return None

    # Theirs

    def ask(self, peer: Peer) -> None:
        """For a wait that is about to be explained. The pong has the answer, and its lack casts doubt on the last."""
        if peer.is_online() and peer.name != self._own.name and self._questions.take_turn(peer):
            peer.ping()

    def on_frame(self, peer: Peer, frame: Wanting, message: Message) -> None:
        last = self._heard.get(peer)
        is_overtaken = last and last.incarnation == message.incarnation and last.counter > message.counter
        is_current = frame.addressee == self._own.incarnation and message.incarnation == peer.incarnation
        if is_current and not is_overtaken:
            self._heard[peer] = _Heard(frame.wants, message.incarnation, message.counter, self._clock.now)

    def of(self, peer: Peer) -> list[Want]:
        heard, clock = self._heard.get(peer), self._clock
        if not (heard and heard.incarnation == peer.incarnation and peer.is_online()):
            return []
        is_recent = clock.now - heard.at < self._renewal + clock.idle_tick + GRACE_SECONDS
        return heard.wants if is_recent and not peer.has_ignored_pings(clock.tick) else []

    def in_words(self, peer: Peer) -> list[str]:
        return list(dict.fromkeys(map(_in_words, self.of(peer))))


def want_of_value(shown: Caption) -> Want:
    name, tag = (None if text is None else text[:SHOWN_CHARS] for text in shown[:2])
    return Want(Need.VALUE, name, tag, shown.step[:SHOWN_CHARS])


def _in_words(want: Want) -> str:
    if want.need is Need.VALUE and want.name is not None:
        return Caption(want.name, want.tag, as_reason(want.step)).in_brief()
    return _NEEDS[want.need]

"""Finds what a restart has lost on either side, so that no wait and no reservation depends on it.

A call that waits for a value sends an `Inquiry`, and the sender names what was `Delivered`. If we no longer have that,
we ask for it `Again`, or the call fails. For a value that has stopped halfway we send `Stalled`, and its room is freed
if the sender has `Disowned` it. None of these frames is stored, since each question is repeated while it matters.
"""

import math
from collections import defaultdict, deque
from itertools import islice

from federation.protocol.backoff import Backoff
from federation.protocol.clock import GRACE_SECONDS, NEVER, Clock
from federation.protocol.ledger import Ledger
from federation.protocol.peers.presence import Peer, Peers
from federation.protocol.receive.arrival import RefusalError
from federation.protocol.receive.inbox import Inbox
from federation.protocol.receive.space import Space
from federation.protocol.rows import SENT, Received, ReceiveState
from federation.protocol.send.outbox import Outbox
from federation.protocol.send.standing import StandingValues
from federation.protocol.send.window import Windows
from federation.wire.frames import Again, Delivered, Disowned, Header, Inquiry, Lane, LossFrame, Stalled, Status

_MOST_STALLED = 256
_LOST = "an earlier process acknowledged it, and state_dir has lost it since; send it again under a new tag"


class Losses:
    def __init__(
        self,
        clock: Clock,
        ledger: Ledger,
        peers: Peers,
        windows: Windows,
        outbox: Outbox,
        standing: StandingValues,
        inbox: Inbox,
        space: Space,
        resumes: bool,
        first_of_job: int,
    ) -> None:
        self._clock, self._ledger, self._peers, self._windows = clock, ledger, peers, windows
        self._outbox, self._standing, self._inbox, self._space, self._resumes = outbox, standing, inbox, space, resumes
        self.used_up: dict[tuple[str, str], Received] = {}
        """By peer and name, the last value that was sent, if an earlier process fetched it and `latest` cannot."""
        self._inquiries, self._answers = Backoff(clock, clock.ping_interval), Backoff(clock, math.inf)
        """The latter is for the answers that cost more than their questions."""
        self._waiting_at: dict[tuple[Peer, bool], float] = {}
        """When each peer last said that it waits for us without end, by whether it was for any value at all."""
        self._lost_by: dict[Peer, bytes] = {}
        self._disowned: defaultdict[Peer, deque[Header]] = defaultdict(lambda: deque(maxlen=_MOST_STALLED))
        self._looked_at, self._first_of_job = clock.now, first_of_job

    def inquire(self, peer: Peer, name: str | None, tag: str | None, *, is_endless: bool) -> None:
        """Call it while waiting."""
        inquiry = Inquiry(name, tag, is_endless)
        if peer.has_past and peer.is_online() and self._inquiries.take_turn((peer, inquiry)):
            peer.tell(inquiry)

    def is_waiting_for_us(self, peer: Peer, *, for_any: bool = False) -> bool:
        """By default, for a tag that we have not sent, or for the next value of a name."""
        since = self._clock.now - 2 * self._clock.ping_interval - GRACE_SECONDS
        return self._waiting_at.get((peer, for_any), NEVER) > since

    def lost_request(self, peer: Peer) -> Header | None:
        """Our last value, if the peer has lost it and waits for whatever comes. No answer to that is coming."""
        last = self._outbox.last_acknowledged.get(peer)
        is_lost = last is not None and self._lost_by.get(peer) == last.attempt and not self._windows[peer].used
        return last if is_lost and self.is_waiting_for_us(peer, for_any=True) else None

    def lost_value(self, peer: Peer, name: str | None, tag: str | None) -> Header | None:
        """One that the peer lost on its way to us. It would send it anew, unless it has gone on to wait for us."""
        is_waiting = self.is_waiting_for_us(peer) or self.is_waiting_for_us(peer, for_any=True)
        if not is_waiting or self._inbox.arrivals.by_peer[peer.name]:
            return None
        for header in self._disowned.get(peer, ()):
            is_wanted = header.tag == tag or (tag is None and not self._space.is_outdated(peer.name, header))
            if header.name == name and is_wanted and not self._inbox.has_value((peer.name, name, header.tag)):
                return header
        return None

    def tick(self) -> None:
        if (since := self._clock.now - self._clock.ping_interval / 2) < self._looked_at:
            return
        self._looked_at = self._clock.now
        for name, arrivals in self._inbox.arrivals.by_peer.items():
            stalled = list(islice((each for each in arrivals.values() if each.fed_at < since), _MOST_STALLED))
            if stalled and not (peer := self._peers.by_name[name]).has_ignored_pings():
                peer.ping_if_unsure()
                for arrival in stalled if peer.is_online() else ():
                    peer.tell(Stalled(arrival.attempt))

    def on_frame(self, peer: Peer, frame: LossFrame) -> None:
        if isinstance(frame, Inquiry):
            self._on_inquiry(peer, frame)
        elif isinstance(frame, Delivered) and (peer, frame.answers) in self._inquiries:
            self._on_delivered(peer, frame)
        elif isinstance(frame, Again) and frame.attempt not in self._windows[peer].deliveries:
            self._on_again(peer, frame)
        elif isinstance(frame, Stalled) and frame.attempt not in self._windows[peer].deliveries:
            if not self._standing.stands_for(peer.name, frame.attempt):  # That one may yet be asked for again.
                peer.tell(Disowned(frame.attempt), Lane.DATA)
        elif isinstance(frame, Disowned):
            if (arrival := self._inbox.arrivals.by_peer[peer.name].get(frame.attempt)) and arrival.header:
                self._disowned[peer].appendleft(arrival.header)
            self._inbox.give_up(peer, frame.attempt, RefusalError(Status.CANCELLED, ""))

    def _on_inquiry(self, peer: Peer, inquiry: Inquiry) -> None:
        name, tag, standing, window = inquiry.name, inquiry.tag, self._standing.of(peer.name), self._windows[peer]
        headers: list[Header | None] = []
        if name is None:
            if self._answers.take_turn((peer, peer.incarnation)):
                headers += [row.header for row in standing.values()]
            headers.append(self._outbox.last_acknowledged.get(peer))
        elif tag is None:
            found = standing.get(name), self._ledger.find(SENT, (peer.name, name))
            last = [row.header for row in found if row and row.process >= self._first_of_job]
            headers += [] if window.is_sending(name) else sorted(last, key=lambda header: header.serial)[-1:]
        elif row := self._outbox.sent_under((peer.name, name, tag)):
            headers.append(row.header)
        is_unsent = name is None or not (window.is_sending(name) if tag is None else headers)
        if is_unsent:
            self._inbox.repeats.on_waiting(peer)
        if inquiry.is_endless and is_unsent:
            self._waiting_at[peer, name is None] = self._clock.now
        for header in dict.fromkeys(filter(None, headers)):
            if header.attempt not in window.deliveries:
                peer.tell(Delivered(header, self._standing.stands_for(peer.name, header.attempt), inquiry))

    def _on_again(self, peer: Peer, again: Again) -> None:
        if (found := self._standing.find(peer.name, again.attempt)) is None:
            self._lost_by[peer] = again.attempt
        elif self._answers.take_turn((peer, peer.incarnation, again.attempt)):
            self._outbox.send_again(peer, *found)

    def _on_delivered(self, peer: Peer, frame: Delivered) -> None:
        header, row = frame.header, self._inbox.settled(peer, frame.header.attempt)
        label = peer.name, header.name, header.tag
        if row is None or (row.state is ReceiveState.FAILED and row.reason in ("", _LOST)):
            peer.tell(Again(header.attempt))
            if frame.is_standing and row is None:
                return
            if self._inbox.has_value(label):  # It was being recalled, and no longer stands.
                self._inbox.cancel_recall(peer, header.name)
            elif not (row and row.reason):
                why = RefusalError(Status.CORRUPT, _LOST, serial=header.serial)
                self._inbox.give_up(peer, header.attempt, why, header)
        elif frame.answers.tag is None and row.label == label and 0 < row.process < self._ledger.process:
            self._on_fetched_before(peer, frame, row)

    def _on_fetched_before(self, peer: Peer, frame: Delivered, row: Received) -> None:
        """Under `resume`, `latest` and `incoming` give again what an earlier process fetched."""
        is_released = row.state is ReceiveState.RELEASED
        if row.is_spent or self._space.is_outdated(peer.name, row.header):
            return
        if self._resumes and is_released and frame.is_standing:
            self._inbox.recall(peer, frame.header)
            peer.tell(Again(row.attempt))
        elif frame.answers.name is not None and (is_released or not self._resumes):
            self.used_up[row.label[:2]] = row

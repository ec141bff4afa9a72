"""Finds what a restart has lost on either side, so that no wait and no reservation depends on it.

A call that waits for a value sends an `Inquiry`, and the sender names what was `Delivered`. If we no longer have that,
we ask for it `Again`, or the call fails. For a value that has stopped halfway we send `Stalled`, and its room is freed
if the sender has `Disowned` it. None of these frames is stored, since each question is repeated while it matters.
"""

from collections import OrderedDict
from itertools import islice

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
from federation.wire.frames import Again, Delivered, Disowned, Inquiry, Lane, LossFrame, Stalled, Status

_MOST_INQUIRIES, _MOST_STALLED = 4096, 256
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
        self._inquired: OrderedDict[tuple[Peer, Inquiry], tuple[float, float]] = OrderedDict()
        """When each was first and last made."""
        self._waiting_at: dict[Peer, float] = {}
        self._looked_at, self._first_of_job = clock.now, first_of_job

    def inquire(self, peer: Peer, name: str | None, tag: str | None) -> None:
        """Call it while waiting. The pause between inquiries doubles, up to that between pings."""
        if peer.has_past and peer.is_online():
            now, key = self._clock.now, (peer, Inquiry(name, tag))
            first, last = self._inquired.get(key, (now, NEVER))
            if now - last >= min(max(GRACE_SECONDS, last - first), self._clock.ping_interval):
                self._inquired[key] = first, now
                peer.tell(key[1])
            if len(self._inquired) > _MOST_INQUIRIES:
                self._inquired.popitem(last=False)

    def is_waiting_for_us(self, peer: Peer) -> bool:
        return self._clock.now - self._waiting_at.get(peer, NEVER) < 2 * self._clock.ping_interval + GRACE_SECONDS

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
        elif isinstance(frame, Delivered):
            self._on_delivered(peer, frame)
        elif isinstance(frame, Disowned):
            self._inbox.give_up(peer, frame.attempt, RefusalError(Status.CANCELLED, ""))
        elif frame.attempt in self._windows[peer].deliveries:
            return
        elif isinstance(frame, Again):
            if parcels := self._standing.parcels_of(peer.name, frame.name, frame.attempt):
                self._outbox.send_again(peer, self._standing.of(peer.name)[frame.name], parcels)
        elif all(row.header.attempt != frame.attempt for row in self._standing.of(peer.name).values()):
            peer.tell(Disowned(frame.attempt), Lane.DATA)

    def _on_inquiry(self, peer: Peer, inquiry: Inquiry) -> None:
        name, tag, standing, window = inquiry.name, inquiry.tag, self._standing.of(peer.name), self._windows[peer]
        if name is None:
            rows = list(standing.values())
        elif tag is None:
            found = standing.get(name), self._ledger.find(SENT, (peer.name, name))
            last = [row for row in found if row and row.run >= self._first_of_job]
            rows = [] if window.is_sending(name) else sorted(last, key=lambda row: row.header.serial)[-1:]
        elif not (rows := list(filter(None, [self._outbox.sent_under((peer.name, name, tag))]))):
            self._waiting_at[peer] = self._clock.now
        for header in (row.header for row in rows if row.header.attempt not in window.deliveries):
            is_standing = self._standing.parcels_of(peer.name, header.name, header.attempt) is not None
            peer.tell(Delivered(header, is_standing, name is not None and tag is None))

    def _on_delivered(self, peer: Peer, frame: Delivered) -> None:
        header, row = frame.header, self._inbox.settled(peer, frame.header.attempt)
        label = peer.name, header.name, header.tag
        if row is None or (row.state is ReceiveState.FAILED and not row.reason):
            self._outbox.expect_repeats()
            if frame.is_standing and row is None:
                peer.tell(Again(header.attempt, header.name))
            elif not self._inbox.has_value(label):
                why = RefusalError(Status.CORRUPT, _LOST, serial=header.serial)
                self._inbox.give_up(peer, header.attempt, why, header)
            else:
                self._inbox.recall(peer, header, is_wanted=False)
        elif frame.is_for_latest and 0 < row.run < self._ledger.run and not self._space.is_outdated(peer.name, header):
            if not self._resumes or (row.state is ReceiveState.RELEASED and not frame.is_standing):
                self.used_up[label[:2]] = row
            elif row.state is ReceiveState.RELEASED:
                self._inbox.recall(peer, header, is_wanted=True)
                peer.tell(Again(header.attempt, header.name))

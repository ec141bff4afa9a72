"""What becomes of a message from outside our run. Nothing in it is taken, but a ping is answered.

Runs have no order, and a disk that was wiped remembers none. So only an answer to our own ping says where a party is
now, and only the leader's says which run is the current one.
"""

from collections.abc import Callable

from federation.errors import FederationError, PeerAbortedError
from federation.party import as_party
from federation.protocol.clock import COURTESY_SECONDS, GRACE_SECONDS, NEVER, Clock
from federation.protocol.effects import Admitted
from federation.protocol.ledger import Ledger
from federation.protocol.listeners import ANSWERED, Listeners
from federation.protocol.peers.presence import Peer, Peers
from federation.protocol.receive.drops import Drops
from federation.protocol.rows import LOBBY, Acquaintance, Run
from federation.wire.envelope import Message
from federation.wire.frames import Abort, Goodbye, Header, Ping, Small, Whereabouts, as_reason

PAUSE_SECONDS = 0.2
"""Between two questions to one party, and between two answers."""


class Runs:
    def __init__(
        self,
        run: Run | None,
        clock: Clock,
        ledger: Ledger,
        listeners: Listeners,
        peers: Peers,
        drops: Drops,
        fail: Callable[[FederationError], None],
    ) -> None:
        self._clock, self._listeners, self._own, self._drops, self._fail = clock, listeners, peers.own, drops, fail
        self._leader, self._previous = (run.leader, run.previous) if run else ("", "")
        self._ledger, self._peers = ledger, peers
        self.answers: dict[Peer, Whereabouts] = {}
        self._entered_at: float | None = None
        self._asked_since: dict[Peer, float] = {}
        self._answered_at: dict[Peer, tuple[bytes, float]] = {}

    def on_entered(self, admitted: Admitted) -> None:
        self._entered_at, leader = self._clock.now, self._peers[as_party(self._leader)]
        leader.on_elsewhere(leader.other_run, has_finished_ours=admitted.is_without_leader)

    def on_message(self, peer: Peer, message: Message) -> None:
        if peer is self._peers.me:
            return
        for frame, _ in message.frames:
            if isinstance(frame, Ping):
                self._on_ping(peer, frame)
            elif isinstance(frame, Whereabouts) and frame.asker == self._own.incarnation:
                self._on_answer(peer, frame, message.run)
            elif isinstance(frame, Goodbye | Abort):
                peer.on_mismatch(None)
                self._asked_since[peer] = NEVER
            elif isinstance(frame, Header | Small) and not (message.run and self._own.run):
                self._drops.note_unopened(FederationError(self._how_it_differs(), peer.party), is_stranger=False)

    def _on_ping(self, peer: Peer, ping: Ping) -> None:
        asker, answered_at = self._answered_at.get(peer, (b"", NEVER))
        if ping.asker == asker and self._clock.now - answered_at < PAUSE_SECONDS:
            return
        self._answered_at[peer] = ping.asker, self._clock.now
        facts = as_reason(self._leader), self._admits(peer), self._previous, self._lingering(peer)
        peer.tell(Whereabouts(ping.asker, ping.serial, *facts))
        if ping.asker != asker and (peer.name == self._leader or self._own.run == LOBBY):
            peer.ping()

    def _admits(self, peer: Peer) -> bool:
        """Once the leader has finished, it falls to whoever still waits for a newcomer."""
        if self._own.run in ("", LOBBY) or peer.has_finished():
            return False
        is_awaited = peer.met_at is not None and peer.acquaintance is Acquaintance.MET
        return self._leader == self._own.name or (is_awaited and self._peers[as_party(self._leader)].has_finished())

    def _lingering(self, asker: Peer) -> str | None:
        if self._leader != self._own.name:
            is_left = self._entered_at is not None and self._peers[as_party(self._leader)].has_finished()
            return self._own.run if is_left else ""
        now, outside = (
            self._clock.now,
            [each for each in self._peers.contacts() if each.is_outside and each is not asker],
        )
        for peer in outside:
            is_there = self._asked_since.get(peer, now) > now - COURTESY_SECONDS
            if is_there and peer in self.answers and self.answers[peer].lingering:
                if now - peer.pinged_at >= PAUSE_SECONDS:
                    self._asked_since.setdefault(peer, now)
                    peer.ping()
                return self.answers[peer].lingering
        is_early = self._entered_at is None or now - self._entered_at < GRACE_SECONDS / 2
        return None if is_early and any(peer not in self.answers for peer in outside) else ""

    def _on_answer(self, peer: Peer, answer: Whereabouts, run: str) -> None:
        if peer in self.answers and answer.serial < self.answers[peer].serial:
            return
        if answer.leader != as_reason(self._leader):
            if not peer.mismatch:  # A party that only sends makes no call that would raise it.
                self._ledger.log(f"{peer.name} drops what we send: {self._how_it_differs(answer.leader)}")
            return peer.on_mismatch(self._how_it_differs(answer.leader))
        self.answers[peer] = answer
        self._asked_since.pop(peer, None)
        peer.on_mismatch(None)
        peer.on_elsewhere(run, has_finished_ours=answer.previous == self._own.run)
        self._listeners.notify(ANSWERED)
        self._listeners.notify(peer)
        if self._entered_at is not None and peer.name == self._leader and not peer.has_finished():
            problem = f"the leader has started over, and our run {self._own.run} is abandoned"
            self._fail(PeerAbortedError(f"{problem}; start this party again to join run {run}", peer.party))

    def _how_it_differs(self, leader: str = "") -> str:
        if leader and self._leader:
            return f"the peer takes {as_reason(leader)} for the leader, and we take {self._leader}"
        theirs, ours = ("connect", "join") if self._leader else ("join", "connect")
        return f"the peer uses {theirs}(), and we use {ours}(); all the parties of a session must use the same"

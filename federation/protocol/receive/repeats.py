"""Two values under one name and tag, from a sender that has no record of the first.

A sender that has begun again with new state replaces what we have yet to give out. So that it gets the chance, a
value of its earlier state is held back while it may be about to. If we have given that value out, both sides are told.
"""

from federation.captions import caption
from federation.errors import FRESH_ADVICE, RERUN_ADVICE, DuplicateTransferError, FederationError, advice_on_repeats
from federation.protocol import notes
from federation.protocol.clock import GRACE_SECONDS, NEVER, Clock
from federation.protocol.ledger import Ledger
from federation.protocol.peers.broker import Broker
from federation.protocol.peers.presence import Peer, Peers
from federation.protocol.receive.arrival import RefusalError
from federation.protocol.receive.arrivals import Arrivals
from federation.protocol.receive.space import Space
from federation.protocol.rows import DELIVERED, Received, ReceiveState
from federation.protocol.send.failures import Failures
from federation.wire.frames import Closing, Header, IfRepeated, Status

_ANSWER_SECONDS = 0.25
"""For a sender that seems to have left to show that it is back."""
_REPLACED = "its sender has begun again with new state, and sends another in its place"


class Repeats:
    def __init__(
        self,
        clock: Clock,
        ledger: Ledger,
        peers: Peers,
        broker: Broker,
        space: Space,
        arrivals: Arrivals,
        failures: Failures,
    ) -> None:
        self._clock, self._ledger, self._peers, self._broker = clock, ledger, peers, broker
        self._space, self._arrivals, self._failures = space, arrivals, failures
        self.contested: dict[Peer, bytes] = {}
        """The attempt of each peer's latest value that we should not have given out, until a call has raised that."""
        self._asked: dict[Peer, tuple[object, float]] = {}
        """What we knew of each peer when we last asked whether it is back, and when that was."""
        self._replaced_at: dict[Peer, float] = {}
        self._waiting_at: dict[Peer, float] = {}

    def on_waiting(self, peer: Peer) -> None:
        """It waits for us, and so is not about to send."""
        self._waiting_at[peer] = self._clock.now

    def admit(self, peer: Peer, header: Header, closing: Closing | None) -> None:
        """Raises if an earlier value stands. It is called with the header, and again once the value is whole."""
        label = peer.name, header.name, header.tag
        first = self._space.values.get(label) or self._ledger.find(DELIVERED, label)
        if first is None or first.attempt == header.attempt:
            return
        is_renewed = header.origin != first.origin and (header.origin > first.origin or header.origin == peer.origin)
        if is_renewed and not self._space.was_given(first):
            return self._replace(peer, first)
        if header.if_repeated is IfRepeated.COMPARE and closing is None:
            return
        if header.if_repeated is IfRepeated.YIELD or (header.if_repeated and _are_alike(first.closing, closing)):
            raise RefusalError(Status.REPEAT, "")
        run = self._peers.own.run
        advice = f". {advice_on_repeats(run)}" if header.if_repeated else f"; {RERUN_ADVICE}"
        if is_renewed:
            problem = "we were given a value from before its sender began again with new state, and it has sent another"
            if run:
                advice = f", from before the sender lost its state; {FRESH_ADVICE}"
                problem += f"; {FRESH_ADVICE}"
            self._failures.add(label, first.attempt, error := DuplicateTransferError(problem, peer.party, *label[1:]))
            self._ledger.log(str(error))
            self.contested[peer] = first.attempt
        raise RefusalError(
            Status.DUPLICATE, f"it already has a value under this name and tag{advice}", serial=header.serial
        )

    def take_error(self, peer: Peer) -> FederationError | None:
        """Unless `flush` has raised it."""
        return self._failures.take_one(peer.name, self.contested.pop(peer, b""))

    def holds_back(self, peer: Peer, row: Received) -> bool:
        """Call it while waiting."""
        if row.state is ReceiveState.FETCHED or peer is self._peers.me or not peer.is_listed:
            return False
        if self._is_being_replaced(row):
            return True
        if not peer.is_online():
            return self._may_be_back(peer)
        return row.origin not in (0, peer.origin) and self._may_get_round_to_it(peer)

    def _is_being_replaced(self, row: Received) -> bool:
        since, rivals = self._clock.now - self._clock.patience, self._arrivals.named.get(row.label, ())
        return any(each.fed_at > since and each.header and each.header.origin > row.origin for each in rivals)

    def _may_get_round_to_it(self, peer: Peer) -> bool:
        """One that has replaced a value is running the job again, and so is given longer."""
        clock = self._clock
        if self._waiting_at.get(peer, NEVER) > max(peer.renewed_at, clock.now - 2 * clock.ping_interval):
            return False
        has_replaced = clock.now - self._replaced_at.get(peer, NEVER) < clock.timeouts.join
        return has_replaced or clock.now - peer.renewed_at < clock.patience

    def _may_be_back(self, peer: Peer) -> bool:
        """Its new values may be further back in the broker. Our own ping comes back behind all that."""
        broker, now, known = self._broker, self._clock.now, (peer.incarnation, peer.farewell)
        if broker.is_deaf or not broker.is_connected:
            return False
        if broker.echoed_at == NEVER and now - max(broker.read_at, self._clock.began) < GRACE_SECONDS:
            self._peers.me.ping_if_unsure()
            return True
        then, asked_at = self._asked.get(peer, (None, NEVER))
        if then != known or now - asked_at > self._clock.ping_interval:
            self._asked[peer] = known, (asked_at := now)
            peer.ping()
        return now - asked_at < _ANSWER_SECONDS

    def _replace(self, peer: Peer, first: Received) -> None:
        self._replaced_at[peer] = self._clock.now
        if first.label in self._space.values:
            self._ledger.note(notes.Refusal(*first.label, reason=_REPLACED))
            self._ledger.log(f"dropped {caption(first.name, first.tag)}, from {peer.name}: {_REPLACED}")
            self._space.discard(first.label)


def _are_alike(first: Closing | None, second: Closing | None) -> bool:
    if first is None or second is None:
        return False
    return first.digest == second.digest or (bool(first.likeness) and first.likeness == second.likeness)

"""The steps of leaving, in an order that loses nothing: `LastReceipts`, `HandOver`, `Linger` and `Farewell`."""

import math

from federation.errors import FederationError, LimitError
from federation.protocol.clock import COURTESY_SECONDS, GRACE_SECONDS, NEVER
from federation.protocol.ledger import Ledger
from federation.protocol.listeners import PUBLISHED
from federation.protocol.peers.broker import Broker
from federation.protocol.peers.presence import Peer
from federation.protocol.receive.arrivals import Arrivals
from federation.protocol.send.outbox import Outbox
from federation.protocol.send.window import Windows
from federation.protocol.waits.delivering import ReceiptWait
from federation.protocol.waits.waiting import Wait, Waits
from federation.wire.frames import Disowned, Goodbye, Lane

_LINGER_SECONDS, _LINGER_SILENCE_SECONDS, _LINGER_PING_SECONDS = 25.0, 8.0, 0.25
"""How long `destroy` stays for a peer that lacks a receipt, how long if that peer is silent, and how often it asks."""


class LastReceipts(ReceiptWait):
    """From the peers that are online, and from those that are owed more than the broker may hold for them."""

    what = "receipts before closing"

    def __init__(self, waits: Waits, windows: Windows, ledger: Ledger, arrivals: Arrivals) -> None:
        super().__init__(waits, windows, math.inf)
        self._ledger, self._arrivals, self._lost = ledger, arrivals, set[Peer]()

    def _advance(self) -> bool:
        self._wait_for(filter(self._is_awaited, self._windows))
        return not self.peers

    def _is_awaited(self, peer: Peer) -> bool:
        window = self._windows[peer]
        if not window.used or peer.farewell or peer in self._lost or peer.has_ignored_pings():
            return False
        just_met = self._clock.now - max(peer.met_at or NEVER, peer.heard_at) < GRACE_SECONDS
        return (peer.answered or just_met or window.used > window.limit) and any(window.unacknowledged())

    def _trouble_with(self, peer: Peer) -> FederationError | None:
        """Parties that close while each has no room for the next would wait for each other for ever."""
        holds_others_back = self._windows[peer].has_no_room and any(self._arrivals.held.values())
        if self._has_stood(
            peer, self._windows[peer].used if holds_others_back else object(), self._clock.timeouts.peer
        ):
            peer.tell(Goodbye())  # So that it leaves with the broker what it has no room for.
            return self._explained(LimitError, "neither side has room in its staging", [peer])
        return super()._trouble_with(peer)

    def _on_trouble(self, peer: Peer, error: FederationError) -> None:
        self._ledger.log(f"leaving unacknowledged values with the broker: {error}")
        self._lost.add(peer)


class _Drain(Wait[None]):
    """Queues something, again if the connection fails, until the broker has confirmed it."""

    what = "the broker's confirms"

    def __init__(self, waits: Waits, broker: Broker, seconds: float) -> None:
        super().__init__(waits, None, None, waits.clock.now + seconds)
        self._broker, self._generation, self._mark = broker, -1, 0

    def end(self) -> None:
        self._listeners.remove(PUBLISHED, self._wake)
        super().end()

    def _queue(self) -> None:
        raise NotImplementedError

    def _is_sent(self) -> bool:
        raise NotImplementedError

    def _advance(self) -> bool:
        self._listeners.add(PUBLISHED, self._wake)
        if not self._broker.is_connected:
            return False
        if self._generation != self._broker.generation:
            self._generation, self._mark = self._broker.generation, 0
            self._queue()
        if not self._is_sent():
            self._mark = 0
            return False
        self._mark = self._mark or self._broker.handed
        self._broker.want_flush(self._mark)
        if self._broker.flushed < self._mark:
            self._waits.scheduler.rouse()
        return self._broker.flushed >= self._mark


class HandOver(_Drain):
    """Makes sure that the broker has whatever is unacknowledged, up to a window for each peer."""

    def __init__(
        self, waits: Waits, broker: Broker, seconds: float, ledger: Ledger, windows: Windows, outbox: Outbox
    ) -> None:
        super().__init__(waits, broker, seconds)
        self._ledger, self._windows, self._outbox = ledger, windows, outbox

    def _advance(self) -> bool:
        if is_over := self._outbox.is_settled() or super()._advance():
            self._outbox.on_handed_over()
        return is_over

    def _queue(self) -> None:
        for window in self._windows.values():
            window.hand_over()

    def _is_sent(self) -> bool:
        return self._ledger.is_committed and not any(window.can_send() for window in self._windows.values())


class Linger(ReceiptWait):
    """Our links are about to go, with whatever is on them. A peer that lacks a receipt would wait in vain."""

    what, need = "pongs", None

    def __init__(self, waits: Waits, windows: Windows, contacts: list[Peer]) -> None:
        super().__init__(waits, windows, waits.clock.now + _LINGER_SECONDS)
        self._pings_before = {peer: peer.last_ping for peer in contacts if peer.heard_at != NEVER}

    def _advance(self) -> bool:
        self._wait_for(filter(self._may_lack_receipts, self._pings_before))
        for peer in self.peers:
            if peer.last_ping == self._pings_before[peer] or self._clock.now - peer.pinged_at > _LINGER_PING_SECONDS:
                peer.ping()
        return not self.peers

    def _may_lack_receipts(self, peer: Peer) -> bool:
        now = self._clock.now
        is_there = now - self.began < COURTESY_SECONDS or now - peer.heard_at < _LINGER_SILENCE_SECONDS
        return is_there and peer.farewell is None and peer.had_receipts_at_ping <= self._pings_before[peer]


class Farewell(_Drain):
    """Sends the last receipts, and a goodbye or an abort. That is worth trying even after a failure."""

    outlives_failure = True

    def __init__(
        self,
        waits: Waits,
        broker: Broker,
        windows: Windows,
        told: list[Peer],
        abort_reason: str | None,
        may_return: bool,
        has_finished: bool,
    ) -> None:
        super().__init__(waits, broker, COURTESY_SECONDS)
        self._told, self._reason, self._may_return = told, abort_reason, may_return
        self._windows, self._has_finished = windows, has_finished

    def _check_our_side(self) -> None:
        """The deadline is sooner."""

    def _queue(self) -> None:
        for peer in self._told:
            if self._has_finished and not peer.is_outside:
                for delivery in self._windows[peer].unsent():  # Otherwise it would wait for the rest of them.
                    peer.tell(Disowned(delivery.row.header.attempt), Lane.DATA)
            peer.take_leave(self._reason, may_return=self._may_return, has_finished=self._has_finished)

    def _is_sent(self) -> bool:
        return not self._waits.scheduler.urgent

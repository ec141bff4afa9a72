"""The steps of leaving, in an order that loses nothing: `LastReceipts`, `HandOver`, `Linger` and `Farewell`."""

import math
from abc import abstractmethod

from federation.errors import FederationError, LimitError
from federation.protocol.context import GRACE_SECONDS, NEVER
from federation.protocol.core import Core
from federation.protocol.outbox import unacknowledged
from federation.protocol.peers import Peer
from federation.protocol.waiting import Wait
from federation.wire.frames import Abort, Goodbye, as_reason

COURTESY_SECONDS = 3.0
"""How long we try to send last words when no data depends on it."""
_FEW_STRANGERS = 8
_LINGER_SECONDS, _LINGER_SILENCE_SECONDS, _LINGER_PING_SECONDS = 25.0, 8.0, 0.25
"""How long `destroy` stays for a peer that lacks a receipt, how long if that peer is silent, and how often it asks."""


class LastReceipts(Wait):
    """From the peers that are online, and from those that are owed more than the broker may hold for them."""

    what = "receipts before closing"
    needs_receipts = True

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._lost: list[Peer] = []

    def _advance(self) -> bool:
        self._wait_for(peer for peer in self._core.peers if self._is_awaited(peer))
        return not self.peers

    def _is_awaited(self, peer: Peer) -> bool:
        window = peer.window
        if (
            not window.used
            or peer.farewell
            or peer in self._lost
            or peer.has_ignored_pings_for(peer.silence_limit()[1])
        ):
            return False
        just_met = self._context.now - max(peer.met_at or NEVER, peer.heard_at) < GRACE_SECONDS
        return (peer.answered or just_met or window.used > window.limit) and bool(unacknowledged(peer))

    def _trouble_with(self, peer: Peer) -> FederationError | None:
        """Parties that close while each has no room for the next would wait for each other for ever."""
        holds_others_back = peer.has_no_room and any(arrival.is_held for arrival in self._core.inbox.arrivals)
        progress = peer.window.used if holds_others_back else object()
        if self._has_stood(peer, progress, self._context.config.timeouts.peer):
            peer.tell(Goodbye())  # So that it leaves with the broker what it has no room for.
            return self._explained(LimitError, "neither side has room in its staging", [peer])
        return super()._trouble_with(peer)

    def _on_trouble(self, peer: Peer, error: FederationError) -> None:
        self._context.warn(f"leaving unacknowledged values with the broker: {error}")
        self._lost.append(peer)


class _Drain(Wait):
    """Queues something, again if the connection fails, until the broker has confirmed it."""

    what = "the broker's confirms"

    def __init__(self, core: Core, seconds: float = math.inf) -> None:
        super().__init__(core, deadline=core.context.now + seconds)
        self._generation, self._mark = -1, 0

    @abstractmethod
    def _queue(self) -> None: ...

    @abstractmethod
    def _is_sent(self) -> bool: ...

    def _advance(self) -> bool:
        broker = self._core.broker
        self._core.draining = self.wake
        if not broker.is_connected:
            return False
        if self._generation != broker.generation:
            self._generation, self._mark = broker.generation, 0
            self._queue()
        if not self._is_sent():
            self._mark = 0
            return False
        self._mark = broker.flush_wanted = self._mark or broker.handed
        return broker.flushed >= self._mark

    def end(self) -> None:
        self._core.draining = None
        super().end()


class HandOver(_Drain):
    """Makes sure that the broker has whatever is unacknowledged, up to a window for each peer."""

    def _advance(self) -> bool:
        core = self._core
        if not (core.is_settled() or super()._advance()):
            return False
        behind = [peer for peer in core.peers if any(not each.is_handed_over for each in peer.window.unsent())]
        for peer in behind:
            self._context.warn(f"what {peer.name} is owed beyond its window stays in state_dir until we next connect")
        core.is_handed_over = not behind
        return True

    def _queue(self) -> None:
        for peer in self._core.peers:
            peer.window.hand_over()
            self._context.ready[peer.name] = None

    def _is_sent(self) -> bool:
        windows = (peer.window for peer in self._core.peers)
        return self._context.is_committed() and not any(each.next_small() or each.next_large() for each in windows)


class Linger(Wait):
    """Our links are about to go, with whatever is on them. A peer that lacks a receipt would wait in vain."""

    what = "pongs"
    needs_receipts = True

    def __init__(self, core: Core) -> None:
        super().__init__(core, deadline=core.context.now + _LINGER_SECONDS)
        self._pings_before = {peer: peer.last_ping for peer in core.peers.contacts() if peer.heard_at != NEVER}

    def _advance(self) -> bool:
        self._wait_for(filter(self._may_lack_receipts, self._pings_before))
        for peer in self.peers:
            if peer.last_ping == self._pings_before[peer] or self._context.now - peer.pinged_at > _LINGER_PING_SECONDS:
                peer.ping()
        return not self.peers

    def _may_lack_receipts(self, peer: Peer) -> bool:
        now = self._context.now
        is_there = now - self.began < COURTESY_SECONDS or now - peer.heard_at < _LINGER_SILENCE_SECONDS
        return is_there and peer.farewell is None and peer.had_receipts_at_ping <= self._pings_before[peer]


class Farewell(_Drain):
    """Sends the last receipts, and a goodbye or an abort. Nothing is received any more."""

    def __init__(self, core: Core, *, abort_reason: str | None = None, may_return: bool = True) -> None:
        super().__init__(core, COURTESY_SECONDS)
        self._reason, self._may_return = abort_reason, may_return

    def _check_open(self) -> None:
        """Last words are worth trying even after a failure."""

    def _check_our_side(self) -> None:
        """The deadline is sooner."""

    def _queue(self) -> None:
        core, config = self._core, self._context.config
        peers = core.peers.contacts()
        # A party that has yet to deal with us is told too, so that it does not wait out `timeouts.join`.
        # In a large federation that would be everyone telling everyone, which only an abort is worth.
        if self._reason is not None or len(config.everyone) - 1 - len(peers) <= _FEW_STRANGERS:
            peers = [core.peers[party] for party in config.everyone if party != config.party]
        for peer in peers:
            self._context.urgent[peer.name] = None
            if self._reason is None:
                peer.must_keep = self._may_return and peer.heard_at == NEVER
                peer.tell(Goodbye())
            elif peer.farewell is None:
                peer.meet(greet=False)
                peer.must_keep = self._may_return
                peer.tell(Abort(as_reason(self._reason), peer.incarnation))

    def _is_sent(self) -> bool:
        return not self._context.urgent

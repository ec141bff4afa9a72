"""Whether a wait has become hopeless, and what to say of it."""

from collections.abc import Sequence

from federation.config import Config
from federation.errors import BrokerError, ConfigError, FederationError, LimitError, PeerAbortedError, PeerLostError
from federation.protocol.clock import NEVER, Clock
from federation.protocol.ledger import Ledger
from federation.protocol.peers.broker import Broker
from federation.protocol.peers.membership import REMOVED
from federation.protocol.peers.presence import Peer
from federation.protocol.receive.drops import Drops
from federation.protocol.receive.inbox import Inbox
from federation.protocol.receive.space import Space
from federation.protocol.rows import Label
from federation.protocol.send.outbox import Outbox
from federation.wire.frames import Lane

_MISMATCH_SECONDS = 10.0
_DESCRIBED_PEERS = _LISTED_VALUES = 5


class Judge:
    def __init__(
        self,
        config: Config,
        clock: Clock,
        ledger: Ledger,
        broker: Broker,
        outbox: Outbox,
        inbox: Inbox,
        space: Space,
        drops: Drops,
    ) -> None:
        self._settings, self._clock, self._ledger, self._broker = config.broker, clock, ledger, broker
        self._outbox, self._inbox, self._space, self._drops = outbox, inbox, space, drops

    def deaf_since(self) -> float | None:
        return self._broker.stalled.get(Lane.CONTROL)

    def trouble_with_disk(self, began: float) -> FederationError | None:
        faults = self._ledger.faults.values()
        error = next((error for error, since in faults if self._ledger.is_hopeless(error, max(since, began))), None)
        return error and type(error)(error.args[0])

    def trouble_with_broker(self, since: float) -> BrokerError | None:
        if (cause := self._broker.why_away(since)) is None:
            return None
        limit = self._clock.timeouts.broker
        return BrokerError(f"the broker at {self._settings.address} is away (timeouts.broker is {limit:g} s): {cause}")

    def trouble_with(self, peer: Peer, since: float, what: str) -> FederationError | None:
        """Its silence counts from `since`."""
        broker = self._broker
        if not peer.is_listed:
            return PeerLostError(REMOVED)
        if (reason := peer.abort_reason()) is not None:
            return PeerAbortedError(f"the peer aborted: {reason}")
        if broker.echoed_at == NEVER:
            return None
        silence = broker.echoed_at - max(since, peer.heard_at, broker.echoed_since, broker.listening_since)
        key, limit = peer.silence_limit()
        if peer.mismatch and silence > min(limit, _MISMATCH_SECONDS):
            return ConfigError(peer.mismatch)
        if silence <= limit:
            return None
        peer.give_up()
        state = "never joined" if key == "join" else "closed its connection" if peer.farewell else "went silent"
        if key == "join" and self._settings.mode == "replication":
            state += ", or does not list us among its parties"  # It would have no link by which to say so.
        return PeerLostError(self.explain(f"the peer {state} (timeouts.{key} is {limit:g} s)", what, [peer]))

    def obstacle(self, peer: Peer, label: Label | None) -> object:
        """Stays the same for as long as our full staging keeps the peer's value away. With no label, any will do."""
        inbox, stalled_at = self._inbox, self._broker.stalled.get(Lane.DATA)
        held, awaited = inbox.arrivals.held[peer.name], inbox.arrivals.named.get(label) if label else None
        if awaited and (stalled_at is not None or all(arrival in held for arrival in awaited)):
            return stalled_at, *((arrival.attempt, arrival.room.size) for arrival in awaited)
        if held or (stalled_at is not None and inbox.arrivals.by_peer[peer.name]):
            if label is None:
                return sum(inbox.slices.values())
            if peer.is_online() and peer not in inbox.unblocked:  # It cannot get round to this value.
                return stalled_at, inbox.slices[peer]
        return object()

    def staging_is_full(self) -> LimitError:
        if self._space.capacity() < self._space.limit and not self._space.is_crowded():
            return LimitError(
                "the disk has no room for more values; fetch those first that have come, or free some of it"
            )
        values = f"{self._space.most_unfetched:,} values" if self._space.is_crowded() else "values"
        return LimitError(
            f"staging is full of {values} that were not fetched; fetch those first, or raise staging.limit"
        )

    def explain(self, problem: str, what: str, peers: Sequence[Peer]) -> str:
        facts = [f"{problem}, waiting for {what}", *map(self._describe, peers[:_DESCRIBED_PEERS])]
        if len(peers) > _DESCRIBED_PEERS:
            facts.append(f"and {len(peers) - _DESCRIBED_PEERS} more peers")
        if self._broker.fault:
            facts.append(f"the broker is away: {self._broker.fault}")
        if self._drops.last_error:
            facts.append(f"a message was dropped: {self._drops.last_error}")
        return "; ".join(facts)

    def _describe(self, peer: Peer) -> str:
        """With what came from the peer instead: a mistyped name or tag is the usual cause of a long wait."""
        state = "is online" if peer.is_online() else "has left" if peer.farewell else "is not answering"
        facts = [f"{peer.party} {state}", *filter(None, [peer.mismatch])]
        ready = [row for row in self._space.unfetched() if row.peer == peer.name]
        for label, values in (
            ("has sent, unfetched", ready),
            ("is sending", self._inbox.arrivals.by_peer[peer.name].values()),
        ):
            if named := [each for each in values if each.name is not None]:
                listed = [f"({each.name!r:.80}, {each.tag!r:.80})" for each in named[-_LISTED_VALUES:]]
                more = f" and {len(named) - len(listed)} more" if len(named) > len(listed) else ""
                facts.append(f"{label}: {' '.join(listed)}{more}")
        return ", ".join([*facts, *self._outbox.describe(peer)])

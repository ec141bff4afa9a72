"""Whether a wait has become hopeless."""

from federation.config import Config
from federation.errors import (
    FRESH_ADVICE,
    RERUN_ADVICE,
    BrokerError,
    ConfigError,
    CorruptDataError,
    DuplicateTransferError,
    FederationError,
    LimitError,
    PeerAbortedError,
    PeerLostError,
)
from federation.protocol.clock import GRACE_SECONDS, NEVER, Clock
from federation.protocol.ledger import Ledger
from federation.protocol.peers.broker import Broker
from federation.protocol.peers.membership import REMOVED
from federation.protocol.peers.presence import Peer
from federation.protocol.receive.inbox import Inbox
from federation.protocol.receive.space import Space
from federation.protocol.rows import Acquaintance, Label, Received, ReceiveState
from federation.protocol.waits.explaining import Explainer
from federation.wire.frames import Lane, Status

MISMATCH_SECONDS = 10.0
_ABSENCES = {Acquaintance.MET: "never joined", Acquaintance.ABORTED: "aborted earlier, and has not come back"}
_FAILURES: dict[Status, tuple[type[FederationError], str]] = {
    Status.CANCELLED: (PeerAbortedError, "the transfer was given up"),
    Status.DUPLICATE: (DuplicateTransferError, "the value was refused"),
    Status.TOO_LARGE: (LimitError, "the value was refused"),
    Status.CORRUPT: (CorruptDataError, "the value was refused"),
}


class Judge:
    def __init__(
        self,
        config: Config,
        clock: Clock,
        ledger: Ledger,
        broker: Broker,
        inbox: Inbox,
        space: Space,
        explainer: Explainer,
        run: str,
    ) -> None:
        self._run = run
        self._config, self._clock, self._ledger, self._broker = config, clock, ledger, broker
        self._inbox, self._space, self.explain = inbox, space, explainer.explain

    def deaf_since(self) -> float | None:
        return self._broker.stalled.get(Lane.CONTROL)

    def why_not_again(self, row: Received) -> str | None:
        """For a value that was fetched, or released."""
        if not row.process:
            return "`gather` or `latest` went on without this, and it is no longer staged (staging.keep_tags)"
        if row.is_spent:
            return "this was fetched before the last save(), which released it; put what you need of it in the state"
        if row.process == self._ledger.process:
            return "this name and tag were already fetched; keep the value, or use a new tag"
        if not self._config.resume:
            self._space.spare(self._space.values)
            return f"an earlier process already fetched this; {RERUN_ADVICE}"
        if row.state is ReceiveState.RELEASED and self._run:
            reasons = "`latest` has given a newer one, staging.keep_for has passed, or its room was needed"
            return f"an earlier process fetched this, and it is no longer staged: {reasons}; {FRESH_ADVICE}"
        if row.state is ReceiveState.RELEASED:
            return (
                "an earlier process fetched this, and it is no longer staged: only the last "
                f"{self._config.staging.keep_tags} tags of a name are (staging.keep_tags), while there is room, "
                "for no longer than staging.keep_for, and not after a connection without resume has closed"
            )
        return None

    def trouble_with_disk(self, began: float) -> FederationError | None:
        faults = self._ledger.faults.values()
        error = next((error for error, since in faults if self._ledger.is_hopeless(error, max(since, began))), None)
        return error and type(error)(error.args[0])

    def trouble_with_broker(self, since: float) -> BrokerError | None:
        if (cause := self._broker.why_away(since)) is None:
            return None
        address, limit = self._config.broker.address, self._clock.timeouts.broker
        return BrokerError(f"the broker at {address} is away (timeouts.broker is {limit:g} s): {cause}")

    def trouble_with(self, peer: Peer, since: float, what: str) -> FederationError | None:
        """Its silence counts from `since`."""
        broker = self._broker
        if not peer.is_listed:
            return PeerLostError(REMOVED)
        if (reason := peer.abort_reason()) is not None:
            return PeerAbortedError(f"the peer aborted: {reason}")
        if peer.has_finished() and self._has_nothing_more_for_us(peer, since):
            return PeerLostError(f"{self.explain('the peer has finished this run', what, [peer])}; {FRESH_ADVICE}")
        if broker.echoed_at == NEVER:
            return None
        silence = broker.echoed_at - max(since, peer.heard_at, broker.echoed_since, broker.listening_since)
        key, limit = peer.silence_limit()
        if peer.mismatch and silence > min(limit, MISMATCH_SECONDS):
            return ConfigError(peer.mismatch)
        if silence <= limit:
            return None
        peer.give_up()
        state = "closed its connection" if peer.farewell or peer.has_closed() else "went silent"
        if key == "join":
            state = _ABSENCES.get(peer.acquaintance, "has not come back")
        if key == "join" and self._config.broker.mode == "replication":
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

    def failure_of(self, row: Received) -> FederationError:
        kind, problem = _FAILURES.get(row.status, _FAILURES[Status.CORRUPT])
        advice = f"; or, {FRESH_ADVICE}" if self._run and row.status is Status.CORRUPT else ""
        return kind(f"{problem}: {row.reason}{advice}", None, row.name, row.tag)

    def staging_is_full(self) -> LimitError:
        if self._space.capacity() < self._space.limit and not self._space.is_crowded():
            return LimitError(
                "the disk has no room for more values; fetch those first that have come, or free some of it"
            )
        values = f"{self._space.most_unfetched:,} values" if self._space.is_crowded() else "values"
        return LimitError(
            f"staging is full of {values} that were not fetched; fetch those first, or raise staging.limit"
        )

    def _has_nothing_more_for_us(self, peer: Peer, since: float) -> bool:
        is_quiet = self._clock.now - max(since, peer.heard_at) >= GRACE_SECONDS
        return is_quiet and not self._inbox.arrivals.by_peer[peer.name]

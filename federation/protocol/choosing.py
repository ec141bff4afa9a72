"""`latest` and `incoming`: waits for a value whose tag, or even name, the caller does not know.

Each ends with a `choice`, which the driver then fetches as `get` would.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import chain

from federation.errors import FederationError
from federation.party import Party
from federation.protocol.context import GRACE_SECONDS, NEVER
from federation.protocol.core import Core
from federation.protocol.peers import Peer
from federation.protocol.rows import Received, ReceiveState
from federation.protocol.waiting import Wait
from federation.wire.frames import Goodbye, Lane

_PATIENCE_SHARE = 0.8
"""Of `timeouts.peer`, so that full staging is named rather than the silence of a sender that has left."""


class _Choosing(Wait):
    what = "a value"

    def __init__(self, core: Core, name: str | None, parties: Sequence[Party], deadline: float) -> None:
        super().__init__(core, name, None, deadline)
        self._asked = {str(party): core.peers[party] for party in parties}
        self.choice: tuple[Party, Received] | None = None

    def end(self) -> None:
        self._core.inbox.listeners.pop(self.wake, None)
        super().end()

    def _candidates(self) -> Iterator[Received]:
        """In order of arrival. Under `resume`, as with `get`, what an earlier process fetched is there again."""
        core, context = self._core, self._context
        core.inbox.listeners[self.wake] = None
        context.end_batching()
        again = core.space.fetched_before() if context.config.resume else ()
        for row in chain(again, core.space.unfetched()):
            is_taken = row.label in core.space.claimed or row.label in core.inbox.uncommitted
            if row.peer in self._asked and not is_taken:
                yield row

    def _choose(self, row: Received | None) -> bool:
        self.choice = (self._asked[row.peer].party, row) if row else None
        return row is not None

    def _trouble_with(self, peer: Peer) -> FederationError | None:
        core = self._core
        is_stuck = Lane.DATA in core.broker.stalled or any(each.is_held for each in core.inbox.arrivals.of(peer.name))
        progress = core.inbox.progress.total() if is_stuck else object()
        if self._has_stood(peer, progress, _PATIENCE_SHARE * self._context.config.timeouts.peer):
            raise self._staging_is_full(peer)
        return super()._trouble_with(peer)


class Latest(_Choosing):
    """A party that has just come back finds old values first, so it lets the peer catch up before it chooses."""

    def __init__(self, core: Core, name: str, party: Party, deadline: float) -> None:
        super().__init__(core, name, [party], deadline)
        self._peer, self._name = core.peers[party], name
        self._newer: set[bytes] | None = None
        """The attempts that were under way once we had caught up. Later ones could keep us waiting for ever."""
        self._superseded: int | None = None
        self._caught_up_at = NEVER
        self._is_pressed = False

    def _advance(self) -> bool:
        self._wait_for([self._peer])
        space = self._core.space
        rows = (row for row in self._candidates() if row.name == self._name)
        newest = max(
            (row for row in rows if not space.is_outdated(row.peer, row.header)), key=Received.age, default=None
        )
        if not self._is_pressed and (not self._has_caught_up() or (newest and self._is_newer_under_way(newest))):
            return False
        if newest:
            space.note_newest(newest)
        return self._choose(newest)

    def _has_caught_up(self) -> bool:
        """Our own ping comes back behind all that the broker held for us. The peer's answer may take longer."""
        core, now = self._core, self._context.now
        if self._peer.answered:
            return True
        if core.broker.echoed_at == NEVER:
            core.peers.me.ping_if_unsure()
            return core.broker.is_deaf
        self._caught_up_at = now if self._caught_up_at == NEVER else self._caught_up_at
        return self._peer.farewell is not None or now - min(self._caught_up_at, core.broker.echoed_at) > GRACE_SECONDS

    def _is_newer_under_way(self, newest: Received) -> bool:
        if self._superseded is None:
            self._superseded = self._core.inbox.superseded.get(newest.label[:2], 0)
        if 0 < newest.serial <= self._superseded:
            return True
        arrivals = [each for each in self._core.inbox.arrivals.of(self._peer.name) if each.name == self._name]
        newer = {
            each.attempt for each in arrivals if each.header and each.header.serial > newest.serial and not each.is_held
        }
        self._newer = newer if self._newer is None else self._newer & newer
        return bool(self._newer) or any(label[:2] == newest.label[:2] for label in self._core.inbox.uncommitted)

    def _on_trouble(self, peer: Peer, error: FederationError) -> None:
        self._on_timeout(error)

    def _on_timeout(self, error: FederationError) -> None:
        self._is_pressed = True
        if not self._advance():
            raise error


class Incoming(_Choosing):
    """Is over without a choice once every party has closed. A lost one matters only when the rest are gone too."""

    def __init__(self, core: Core, parties: Sequence[Party] | None, deadline: float, ignored_name: str) -> None:
        """With no `parties` it waits for all the others, and for those who join meanwhile."""
        super().__init__(core, None, parties or (), deadline)
        self._ignored_name, self._is_for_all = ignored_name, parties is None
        self._everyone: list[Party] = []

    def _advance(self) -> bool:
        config = self._context.config
        if self._is_for_all and self._everyone is not config.everyone:
            self._everyone = config.everyone
            self._asked |= {str(party): self._core.peers[party] for party in config.everyone if party != config.party}
        if self._choose(next((row for row in self._candidates() if row.name != self._ignored_name), None)):
            return True
        if len(self.peers) < len(self._asked):
            self._wait_for(self._asked.values())
        is_over = all(map(self._has_closed, self._asked.values())) and not self._core.inbox.uncommitted
        return self._has_stood(self, is_over, GRACE_SECONDS) and is_over

    def _has_closed(self, peer: Peer) -> bool:
        return isinstance(peer.farewell, Goodbye) and not self._core.inbox.arrivals.of(peer.name)

    def _judge(self) -> None:
        errors = [self._trouble_with(peer) for peer in self._asked.values() if not self._has_closed(peer)]
        if errors and None not in errors:
            raise next(filter(None, errors))


class Presence(Enum):
    ONLINE = auto()
    UNSURE = auto()
    """It has yet to answer, or has just restarted."""
    GONE = auto()


def presence(core: Core, parties: Sequence[Party]) -> dict[Party, Presence]:
    """Silence shows only while some call waits for these parties, and so has them pinged."""

    def of(peer: Peer) -> Presence:
        if peer.farewell is not None or peer.is_lost(core.broker.echoed_at):
            return Presence.GONE
        return Presence.ONLINE if peer.answered else Presence.UNSURE

    return {party: of(core.peers[party]) for party in parties}


def pass_over(core: Core, row: Received, error: FederationError) -> None:
    """A value that cannot be decoded must not keep a server from the others."""
    core.context.warn(f"going on without a value: {error}")
    if row.state is ReceiveState.READY:
        core.space.note_late(row.label)
    else:
        core.space.note_fetched(row)

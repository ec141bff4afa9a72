"""`latest` and `incoming`: waits for a value whose tag, or even name, the caller does not know.

Each ends with a choice, which the driver then fetches as `get` would.
"""

from collections.abc import Callable, Iterator
from itertools import chain

from federation.errors import DuplicateTransferError, FederationError
from federation.protocol.clock import GRACE_SECONDS, NEVER
from federation.protocol.effects import Answers
from federation.protocol.ledger import Ledger
from federation.protocol.listeners import ANSWERED, STAGED
from federation.protocol.peers.broker import Broker
from federation.protocol.peers.membership import Membership
from federation.protocol.peers.presence import Peer, Peers
from federation.protocol.receive.arrival import Arrival
from federation.protocol.receive.inbox import Inbox
from federation.protocol.receive.space import Space
from federation.protocol.rows import FAILED, Label, Received, ReceiveState
from federation.protocol.waits.waiting import Wait, Waits
from federation.wire.frames import Need, Status


class _Choosing(Wait[Answers]):
    what, need = "a value", Need.VALUE

    def __init__(
        self, waits: Waits, inbox: Inbox, space: Space, resumes: bool, name: str | None, deadline: float
    ) -> None:
        super().__init__(waits, name, None, deadline)
        self._inbox, self._space, self._resumes = inbox, space, resumes
        self._asked: dict[str, Peer] = {}
        self._choice: Received | None = None
        self._is_pressed = self._is_holding_back = False

    def end(self) -> None:
        for topic in STAGED, ANSWERED:
            self._listeners.remove(topic, self._wake)
        super().end()

    def _on_timeout(self, error: FederationError) -> None:
        self._is_pressed = True
        if not self._advance():
            raise error

    def _holds_back(self, row: Received) -> bool:
        if is_held := not self._is_pressed and self._inbox.repeats.holds_back(self._asked[row.peer], row):
            self._is_holding_back = True
            self._listeners.add(ANSWERED, self._wake)
        return is_held

    def _result(self) -> Answers:
        return [(self._asked[self._choice.peer].party, self._choice)] if self._choice else []

    def _candidates(self, peer: str, name: str | None = None) -> Iterator[Received]:
        """In order of arrival. Under `resume`, as with `get`, what an earlier process fetched is there again."""
        space = self._space
        for row in chain(space.fetched_before(peer, name) if self._resumes else (), space.unfetched(peer, name)):
            if not (row.label in space.claimed or row.label in self._inbox.uncommitted):
                yield row


class Latest(_Choosing):
    """A party that has just come back finds old values first, so it lets the peer catch up before it chooses."""

    def __init__(
        self,
        waits: Waits,
        inbox: Inbox,
        space: Space,
        resumes: bool,
        name: str,
        deadline: float,
        ledger: Ledger,
        broker: Broker,
        me: Peer,
        peer: Peer,
    ) -> None:
        super().__init__(waits, inbox, space, resumes, name, deadline)
        self._broker, self._me, self._peer, self._key = broker, me, peer, (peer.name, name)
        self._ledger, self._asked[peer.name] = ledger, peer
        self._newer: set[bytes] | None = None
        """The attempts that were under way once we had caught up. Later ones could keep us waiting for ever."""
        self._superseded: int | None = None

    def _advance(self) -> bool:
        if self._choice:
            return True
        if self._inbox.repeats.contested and (error := self._inbox.repeats.take_error(self._peer)):
            raise error
        self._wait_for([self._peer])
        self._listeners.add(STAGED, self._wake)
        rows = (row for row in self._candidates(*self._key) if not self._space.is_outdated(row.peer, row.header))
        newest = max(rows, key=Received.age, default=None)
        if not self._is_pressed and (not self._has_caught_up() or (newest and self._is_newer_under_way(newest))):
            return False
        if newest and self._holds_back(newest):
            return False
        if newest:
            self._space.note_newest(newest)
        self._choice = newest
        return newest is not None

    def _has_caught_up(self) -> bool:
        """Our own ping comes back behind all that the broker held for us. The peer's answer may take longer."""
        if self._peer.answered:
            return True
        if self._broker.echoed_at == NEVER:
            self._me.ping_if_unsure()
            return self._broker.is_deaf
        has_waited = self._has_stood(self, True, GRACE_SECONDS)
        return has_waited or self._peer.farewell is not None or self._clock.now - self._broker.echoed_at > GRACE_SECONDS

    def _is_newer_under_way(self, newest: Received) -> bool:
        if self._superseded is None:
            self._superseded = self._inbox.superseded.get(self._key, 0)
        held = self._inbox.arrivals.held[self._peer.name]
        newer = {each.attempt for each in self._newer_than(newest.serial) if each not in held}
        if 0 < newest.serial <= self._superseded:  # The one that superseded it may have failed in its turn.
            return bool(newer) or not self._is_quiet(self._superseded, self._clock.ping_interval)
        self._newer = newer if self._newer is None else self._newer & newer
        return bool(self._newer) or self._is_committing()

    def _newer_than(self, serial: int) -> list[Arrival]:
        arrivals = self._inbox.arrivals.by_peer[self._peer.name].values()
        return [each for each in arrivals if each.header and each.name == self.name and each.header.serial > serial]

    def _is_committing(self) -> bool:
        return any(label[:2] == self._key for label in self._inbox.uncommitted)

    def _is_quiet(self, subject: object, seconds: float) -> bool:
        """Whether the peer has had that long to begin a later value."""
        is_quiet = self._has_stood(subject, self._inbox.slices[self._peer], seconds + GRACE_SECONDS)
        return is_quiet and not self._is_committing()

    def _trouble_with(self, peer: Peer) -> FederationError | None:
        error = self._inquire(peer) or self._lack_of_room_for(peer, None) or self._why_none_comes()
        return error._about(peer.party, self.name, error.tag) if error else super()._trouble_with(peer)

    def _why_none_comes(self) -> FederationError | None:
        if (last := self._last_failure()) is None:
            return self._used_up()
        return self._waits.judge.failure_of(last) if self._is_quiet(last.attempt, self._clock.patience) else None

    def _last_failure(self) -> Received | None:
        """If the last value that the peer sent has failed."""
        last, given = self._ledger.find(FAILED, self._key), self._space.newest_serial(*self._key)
        # One with the very serial that was given is that value, which failed as it came again.
        if last is None or last.serial < max(given, 1) or self._newer_than(last.serial):
            return None
        has_value = self._inbox.has_value(last.label, but_for=last.attempt)
        return None if has_value and (self._resumes or last.status is not Status.DUPLICATE) else last

    def _used_up(self) -> FederationError | None:
        """Without `resume`, it may well be waiting for the next, unless the peer waits for us in turn."""
        losses, row = self._waits.losses, self._waits.losses.used_up.get(self._key)
        if row is None or self._space.is_outdated(row.peer, row.header) or self._newer_than(row.serial):
            return None
        is_stuck = self._resumes or losses.is_waiting_for_us(self._peer)
        if self._has_stood(losses, is_stuck, self._clock.patience) and is_stuck:
            return DuplicateTransferError(self._waits.judge.why_not_again(row) or "", None, row.name, row.tag)
        return None

    def _on_trouble(self, peer: Peer, error: FederationError) -> None:
        self._on_timeout(error)


class Incoming(_Choosing):
    """Is over without a choice once every party has closed.

    A lost one matters only when the rest are gone too, unless it `needs_all`, as that may be the one that was to send.
    """

    def __init__(
        self,
        waits: Waits,
        inbox: Inbox,
        space: Space,
        deadline: float,
        is_wanted: Callable[[Label], bool],
        membership: Membership,
        peers: Peers,
        asked: list[Peer] | None,
        *,
        needs_all: bool,
    ) -> None:
        """With none `asked` it waits for all the others, and for those who join meanwhile."""
        super().__init__(waits, inbox, space, membership.config.resume, None, deadline)
        self._is_wanted, self._membership, self._known = is_wanted, membership, peers
        self._asked = {peer.name: peer for peer in asked or ()}
        self._is_for_all, self._needs_all, self._listed_in = asked is None, needs_all, object()

    def _advance(self) -> bool:
        if self._is_for_all and self._listed_in is not self._membership.config:
            self._listed_in = self._membership.config
            self._asked |= {str(party): self._known[party] for party in self._membership.others()}
        self._listeners.add(STAGED, self._wake)
        self._is_holding_back = False
        firsts = sorted(filter(None, map(self._first_from, self._asked)), key=self._place)
        self._choice = next((row for row in firsts if not self._holds_back(row)), None)
        if self._choice:
            return True
        if len(self.peers) < len(self._asked):
            self._wait_for(self._asked.values())
        is_over = all(map(self._has_closed, self._asked.values())) and not (self._inbox.uncommitted or firsts)
        if is_over := self._has_stood(self, is_over, GRACE_SECONDS) and is_over:
            self._membership.note_served(self._asked.values())
        return is_over

    def _first_from(self, peer: str) -> Received | None:
        return next((row for row in self._candidates(peer) if self._is_wanted(row.label)), None)

    def _place(self, row: Received) -> tuple[bool, int]:
        return row.state is ReceiveState.READY, row.order

    def _has_closed(self, peer: Peer) -> bool:
        # A goodbye from the job before ours counts only once the peer has had time to come again.
        is_over = peer.has_closed() and self._clock.now >= peer.expected_until
        return is_over and not self._inbox.arrivals.by_peer[peer.name]

    def _trouble_with(self, peer: Peer) -> FederationError | None:
        if error := self._lack_of_room_for(peer, None):
            raise error
        return self._inquire(peer) or super()._trouble_with(peer)

    def _judge(self) -> None:
        errors = [self._trouble_with(peer) for peer in self._asked.values() if not self._has_closed(peer)]
        if any(errors) and (self._needs_all or (None not in errors and not self._is_holding_back)):
            raise next(filter(None, errors))

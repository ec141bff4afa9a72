"""The attempts that are on their way in, and which of them get room."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from federation.protocol.clock import NEVER, Clock
from federation.protocol.ledger import Ledger
from federation.protocol.peers.broker import Broker
from federation.protocol.peers.presence import Peer, Peers
from federation.protocol.receive.arrival import Arrival, RefusalError
from federation.protocol.receive.space import Space
from federation.protocol.rows import OMITTED, Label, Received, space_for
from federation.wire.frames import Status

MOST_ARRIVALS = 4096
"""From one peer at a time. Those that have no slice yet take no staging space, so nothing else bounds them."""
_UNKNOWN_SHARE = 16
"""Values whose whole size is not yet reserved may take `staging.limit` divided by this, unless there is only one."""


class Arrivals:
    def __init__(
        self,
        clock: Clock,
        ledger: Ledger,
        peers: Peers,
        broker: Broker,
        space: Space,
        evict: Callable[[Arrival, str], None],
    ) -> None:
        self._clock, self._ledger, self._space, self._evict = clock, ledger, space, evict
        self._peers, self._broker = peers, broker
        self.named: dict[Label, list[Arrival]] = {}
        self.by_peer: defaultdict[str, dict[bytes, Arrival]] = defaultdict(dict)
        self.held: defaultdict[str, dict[Arrival, float]] = defaultdict(dict)
        """By peer, those whose last slice was turned away, and since when."""
        self._offered_at: dict[str, float] = {}
        """By peer, when one of its slices last asked for room."""

    def __iter__(self) -> Iterator[Arrival]:
        return iter([arrival for arrivals in self.by_peer.values() for arrival in arrivals.values()])

    def add(self, row: Received) -> Arrival:
        arrival = self.by_peer[row.peer][row.attempt] = Arrival(row, self._clock.now)
        self._space.reserve_again(arrival.room, row.space, arrival.bytes_staged)
        if row.name is not None:
            self.name(arrival, row.name, row.tag or "")
        return arrival

    def name(self, arrival: Arrival, name: str, tag: str) -> None:
        arrival.on_named(name, tag)
        self.named.setdefault((arrival.peer, name, tag), []).append(arrival)

    def remove(self, arrival: Arrival, *, keeps_room: bool) -> None:
        del self.by_peer[arrival.peer][arrival.attempt]
        self.held[arrival.peer].pop(arrival, None)
        self._space.settle(arrival.room, is_kept=keeps_room)
        if arrival.name is not None:
            (alike := self.named[label := (arrival.peer, arrival.name, arrival.tag or "")]).remove(arrival)
            if not alike:
                del self.named[label]

    def may_open(self, peer: str) -> bool:
        """At the limit, the oldest attempt without a slice makes way, once the peer's slices have stopped coming."""
        if len(arrivals := self.by_peer[peer]) < MOST_ARRIVALS:
            return True
        oldest = next((each for each in arrivals.values() if not (each.room.size or each in self.held[peer])), None)
        if (
            oldest is None
            or self._clock.now - max(oldest.fed_at, self._offered_at.get(peer, NEVER)) <= self._clock.patience
        ):
            return False
        self._evict(oldest, f"the sender has more than {MOST_ARRIVALS:,} unfinished values")
        return True

    def make_room(self, arrival: Arrival, *, may_jump: bool, is_sender_there: bool) -> bool:
        """All of a value's known size is reserved at once, so that two values cannot each hold half.

        Values are mostly fetched in the order sent, so those that were turned away before have first call. Unless
        it `may_jump` them, a value does not begin in the room that they wait for.
        """
        space, held, is_behind = self._space, self.held[arrival.peer], False
        while arrival.wanted > arrival.room.size and (first := next(iter(held), arrival)) is not arrival:
            if not space.reserve(first.room, first.wanted):
                is_behind = not (may_jump or arrival.room.size)
                break
            del held[first]
        is_behind |= arrival.header is None and arrival.wanted > arrival.room.size and self._is_one_too_many(arrival)
        has_room = not is_behind and (
            space.reserve(arrival.room, arrival.wanted) or self._make_way(arrival, is_sender_there)
        )
        if has_room:
            held.pop(arrival, None)
        else:
            held.setdefault(arrival, self._clock.now)
        now = self._offered_at[arrival.peer] = self._clock.now
        # Whatever has filled the disk may yet free it. A sender that has left, or has saved since, would not try again.
        may_try_again = is_sender_there and not self._peers.own.run
        if has_room or arrival.wanted <= (capacity := space.capacity()):
            arrival.on_fitted(now)
        elif arrival.wanted > space.limit or (may_try_again and now - arrival.fitted_at > self._clock.patience):
            raise RefusalError(
                Status.TOO_LARGE,
                f"the value needs at least {arrival.wanted:,} bytes, and the receiver's staging.limit and "
                f"free disk allow {max(0, capacity):,}",
            )
        return has_room

    def lacks_disk(self, peer: str) -> bool:
        """Whether one of the peer's values is too large for the disk, though not for `staging.limit`."""
        return any(self._space.capacity() < each.wanted <= self._space.limit for each in self.held[peer])

    def blocks_for_good(self, peer: Peer, attempts: set[bytes]) -> bool:
        """Whether these wait for room that other unfinished values hold, whose slices may be behind them.

        A sender that was killed has left nothing to the broker's care. Its next process sends them again.
        """
        held = {each: since for each, since in self.held[peer.name].items() if each.attempt in attempts}
        if peer.farewell or peer.has_closed() or self._broker.is_deaf or not held:
            return False
        spare = self._space.capacity() - sum(each.room.size for each in self)
        return all(
            each.wanted - each.room.size > spare and self._clock.now - since > self._clock.timeouts.peer
            for each, since in held.items()
        )

    def _is_one_too_many(self, unknown: Arrival) -> bool:
        """For slices that have overtaken their header, which has the size. Many such could leave room for no whole."""
        others = (each for each in self if each is not unknown and (not each.header or each.room.size < each.wanted))
        taken = sum(each.room.size for each in others)
        return taken > 0 and taken + unknown.wanted > self._space.limit // _UNKNOWN_SHARE

    def _make_way(self, needy: Arrival, is_sender_there: bool) -> bool:
        """Values that have stopped halfway give up the room that they have not used, and then, if need be, the rest.

        That is only if their senders are silent, or `gather` has gone on without them. Nor is one given up whose
        slices may merely be stuck in the broker, behind those of a sender that is away.
        """
        since, space = self._clock.now - self._clock.patience, self._space
        stopped = [each for each in self if each.room.size and each is not needy and self._has_stopped(each, since)]
        for each in stopped:
            if each.room.size > space_for(each.reach):
                space.shrink(each.room, space_for(each.reach))
                self._ledger.put(each.row())
            self.held[each.peer].pop(each, None)
        stopped.sort(key=lambda each: each.fed_at)
        while stopped and is_sender_there and not self._broker.stalled and not space.reserve(needy.room, needy.wanted):
            if not space.would_fit(needy.wanted - needy.room.size, sum(each.room.size for each in stopped)):
                return False
            self._evict(stopped.pop(0), "it stopped halfway, and the receiver needed its room")
        return space.reserve(needy.room, needy.wanted)

    def _has_stopped(self, arrival: Arrival, since: float) -> bool:
        if arrival.fed_at >= since or arrival.is_checking:
            return False
        if self._peers.by_name[arrival.peer].heard_at < since:
            return True
        label = arrival.peer, arrival.name or "", arrival.tag or ""
        return arrival not in self.held[arrival.peer] and self._ledger.find(OMITTED, label) is not None

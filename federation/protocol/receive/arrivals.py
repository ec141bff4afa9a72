"""The attempts that are on their way in, and which of them get room."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from federation.protocol.clock import NEVER, Clock
from federation.protocol.ledger import Ledger
from federation.protocol.receive.arrival import Arrival, RefusalError
from federation.protocol.receive.space import Space
from federation.protocol.rows import OMITTED, Label, Received
from federation.wire.frames import Status

MOST_ARRIVALS = 4096
"""From one peer at a time. Those that have no slice yet take no staging space, so nothing else bounds them."""


class Arrivals:
    def __init__(self, clock: Clock, ledger: Ledger, space: Space, evict: Callable[[Arrival, str], bool]) -> None:
        self._clock, self._ledger, self._space, self._evict = clock, ledger, space, evict
        self.named: dict[Label, list[Arrival]] = {}
        self.by_peer: defaultdict[str, dict[bytes, Arrival]] = defaultdict(dict)
        self.held: defaultdict[str, dict[Arrival, None]] = defaultdict(dict)
        """By peer, those whose last slice was turned away."""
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
        return self._evict(oldest, f"the sender has more than {MOST_ARRIVALS:,} unfinished values")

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
        has_room = not is_behind and (
            space.reserve(arrival.room, arrival.wanted)
            or (self._drop_abandoned(arrival) and space.reserve(arrival.room, arrival.wanted))
        )
        if has_room:
            held.pop(arrival, None)
        else:
            held[arrival] = None
        now = self._offered_at[arrival.peer] = self._clock.now
        if has_room or arrival.wanted <= (capacity := space.capacity()):
            arrival.on_fitted(now)
        # Whatever has filled the disk may yet free it. A sender that has left could not try again.
        elif arrival.wanted > space.limit or (is_sender_there and now - arrival.fitted_at > self._clock.patience):
            raise RefusalError(
                Status.TOO_LARGE,
                f"the value needs at least {arrival.wanted:,} bytes, and the receiver's staging.limit and "
                f"free disk allow {max(0, capacity):,}",
            )
        return has_room

    def _drop_abandoned(self, needy: Arrival) -> bool:
        """Free the room of values that stopped halfway, and that `gather` has gone on without."""
        since, has_freed = self._clock.now - self._clock.patience, False
        for each in self:
            is_stopped = each.room.size and each.fed_at < since and not (each in self.held[each.peer] or each is needy)
            if (
                is_stopped
                and each.name is not None
                and self._ledger.find(OMITTED, (each.peer, each.name, each.tag or ""))
            ):
                has_freed |= self._evict(each, "it stopped halfway, and the receiver went on and needed its room")
        return has_freed

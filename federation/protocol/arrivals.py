"""The attempts that are on their way in, and which of them get room."""

from collections.abc import Callable, Iterator

from federation.protocol.arrival import Arrival, RefusalError
from federation.protocol.context import Context
from federation.protocol.rows import Label
from federation.protocol.space import Space
from federation.wire.frames import Status

MOST_ARRIVALS = 4096
"""From one peer at a time. Those that have no slice yet take no staging space, so nothing else bounds them."""


class Arrivals:
    def __init__(self, context: Context, space: Space, evict: Callable[[Arrival, str], bool]) -> None:
        self._context, self._space, self._evict = context, space, evict
        self.named: dict[Label, list[Arrival]] = {}
        self._by_peer: dict[str, dict[bytes, Arrival]] = {}
        self._held: dict[str, dict[bytes, Arrival]] = {}

    def __iter__(self) -> Iterator[Arrival]:
        return (arrival for arrivals in self._by_peer.values() for arrival in arrivals.values())

    def of(self, peer: str) -> list[Arrival]:
        return list(self._by_peer.get(peer, {}).values())

    def find(self, peer: str, attempt: bytes) -> Arrival | None:
        return self._by_peer.get(peer, {}).get(attempt)

    def add(self, arrival: Arrival) -> None:
        self._by_peer.setdefault(arrival.peer, {})[arrival.attempt] = arrival
        self._space.used += arrival.reserved
        self._space.unwritten += arrival.unwritten

    def name(self, arrival: Arrival, name: str, tag: str) -> None:
        arrival.is_omitted = self._context.find("omitted", arrival.peer, name, tag) is not None
        arrival.name, arrival.tag = name, tag
        self.named.setdefault((arrival.peer, name, tag), []).append(arrival)

    def remove(self, arrival: Arrival) -> None:
        """What it reserved stays taken."""
        del self._by_peer[arrival.peer][arrival.attempt]
        self._set_held(arrival, False)
        self._space.unwritten -= arrival.unwritten
        if arrival.name is not None:
            (alike := self.named[label := (arrival.peer, arrival.name, arrival.tag or "")]).remove(arrival)
            if not alike:
                del self.named[label]

    def may_open(self, peer: str) -> bool:
        """At the limit, the oldest attempt that has stood still without a slice makes way."""
        if len(arrivals := self._by_peer.get(peer, {})) < MOST_ARRIVALS:
            return True
        oldest = next((each for each in arrivals.values() if not (each.reserved or each.is_held)), None)
        if oldest is None or self._context.now - oldest.fed_at <= self._context.patience:
            return False
        return self._evict(oldest, f"the sender has more than {MOST_ARRIVALS:,} unfinished values")

    def make_room(self, arrival: Arrival, *, may_jump: bool) -> bool:
        """All of a value's known size is reserved at once, so that two values cannot each hold half.

        Values are mostly fetched in the order sent, so those that were turned away before have first call. Unless
        it `may_jump` them, a value does not begin in the room that they wait for.
        """
        is_behind = False
        while arrival.wanted > arrival.reserved and (held := self._held.get(arrival.peer)):
            if (first := next(iter(held.values()))) is arrival:
                break
            if not self._reserve(first):
                is_behind = not (may_jump or arrival.reserved)
                break
            self._set_held(first, False)
        has_room = not is_behind and (
            self._reserve(arrival) or (self._drop_abandoned(arrival) and self._reserve(arrival))
        )
        self._set_held(arrival, not has_room)
        now = self._context.now
        if has_room or arrival.wanted <= (capacity := self._space.capacity()):
            arrival.fitted_at = now
        # If something else has filled the disk, it may yet free it.
        elif arrival.wanted > self._space.limit or now - arrival.fitted_at > self._context.patience:
            raise RefusalError(
                Status.TOO_LARGE,
                f"the value needs at least {arrival.wanted:,} bytes, and the receiver's staging.limit and "
                f"free disk allow {max(0, capacity):,}",
            )
        return has_room

    def _reserve(self, arrival: Arrival) -> bool:
        space = self._space
        if (more := arrival.wanted - arrival.reserved) > 0:
            if arrival.wanted > space.capacity() or not space.reserve(more):
                return False
            space.unwritten -= arrival.unwritten
            arrival.reserved = arrival.wanted
            space.unwritten += arrival.unwritten
        return True

    def _set_held(self, arrival: Arrival, is_held: bool) -> None:
        if is_held:
            self._held.setdefault(arrival.peer, {})[arrival.attempt] = arrival
        elif arrival.is_held:
            del self._held[arrival.peer][arrival.attempt]
        arrival.is_held = is_held

    def _drop_abandoned(self, needy: Arrival) -> bool:
        """Free the room of values that stopped halfway, and that `gather` has gone on without."""
        since = self._context.now - self._context.patience
        abandoned = [each for each in self if each.is_omitted and each.reserved and each.fed_at < since]
        reason = "it stopped halfway, and the receiver went on and needed its room"
        return sum(self._evict(each, reason) for each in abandoned if not (each.is_held or each is needy)) > 0

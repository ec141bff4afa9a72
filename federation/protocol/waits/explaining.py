"""What a long or failed wait says of its peers.

A mistyped name or tag is the usual cause, or two parties that wait for each other. So it says what has come from each
peer instead, and what that peer waits for from us.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from federation.captions import Caption, caption
from federation.protocol.clock import Clock
from federation.protocol.peers.broker import Broker
from federation.protocol.peers.presence import Peer
from federation.protocol.peers.wants import Wants
from federation.protocol.receive.arrival import Arrival
from federation.protocol.receive.arrivals import Arrivals
from federation.protocol.receive.drops import Drops
from federation.protocol.receive.space import Space
from federation.protocol.rows import LOBBY, Received
from federation.protocol.send.outbox import Outbox
from federation.protocol.send.window import Windows
from federation.wire.frames import Need

_GROUPS, _NAMED_PEERS, _LISTED_VALUES = 4, 3, 5


class Explainer:
    def __init__(
        self,
        clock: Clock,
        broker: Broker,
        wants: Wants,
        windows: Windows,
        outbox: Outbox,
        arrivals: Arrivals,
        space: Space,
        drops: Drops,
    ) -> None:
        self._clock, self._broker, self._wants, self._drops = clock, broker, wants, drops
        self._windows, self._outbox, self._arrivals, self._space = windows, outbox, arrivals, space

    def explain(self, problem: str, what: str, peers: Sequence[Peer]) -> str:
        """Peers of which the same is to be said are named together, and the largest such groups come first."""
        alike = defaultdict[str, list[str]](list)
        for peer in peers:
            alike[", ".join(self._facts_of(peer))].append(peer.name)
        groups = sorted(alike.items(), key=lambda group: -len(group[1]))
        facts = [f"{problem}, waiting for {what}", *(f"{_subject(names)} {said}" for said, names in groups[:_GROUPS])]
        if rest := sum(len(names) for _, names in groups[_GROUPS:]):
            facts.append(f"and {rest} more peers")
        if self._broker.fault:
            facts.append(f"the broker is away: {self._broker.fault}")
        if self._drops.last_error:
            facts.append(f"a message was dropped: {self._drops.last_error}")
        return "; ".join(facts)

    def last_sent(self, peer: Peer) -> Caption | None:
        headers = [each.row.header for each in self._windows[peer].unacknowledged()]
        headers += filter(None, [self._outbox.last_acknowledged.get(peer)])
        last = max(headers, key=lambda header: header.serial, default=None)
        return caption(last.name, last.tag) if last else None

    def _facts_of(self, peer: Peer) -> Iterator[str]:
        yield self._state_of(peer)
        yield from filter(None, [peer.mismatch])
        if wanted := self._wants.in_words(peer):
            yield f"waits for {' and '.join(wanted)} from us"
        if any(want.need is Need.VALUE for want in self._wants.of(peer)) and (last := self.last_sent(peer)):
            yield f"was last sent {last.in_brief()}"
        yield from _listed("has sent, unfetched", self._space.unfetched(peer.name))
        yield from _listed("is sending", self._arrivals.by_peer[peer.name].values())
        yield from self._outbox.describe(peer)

    def _state_of(self, peer: Peer) -> str:
        if peer.other_run:
            return "is waiting to enter a run" if peer.other_run == LOBBY else f"is in run {peer.other_run}"
        if peer.farewell or peer.has_closed():
            return "has left"
        is_answering = peer.is_online() and not peer.has_ignored_pings(self._clock.ping_interval)
        return "is online" if is_answering else "is not answering"


def _subject(names: list[str]) -> str:
    if len(names) > _NAMED_PEERS:
        return f"each of {', '.join(names[:_NAMED_PEERS])} and {len(names) - _NAMED_PEERS} more"
    return f"each of {', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _listed(what: str, values: Iterable[Received | Arrival]) -> Iterator[str]:
    if named := [each for each in values if each.name is not None]:
        listed = [caption(each.name, each.tag).in_brief() for each in named[-_LISTED_VALUES:]]
        more = f" and {len(named) - len(listed)} more" if len(named) > len(listed) else ""
        yield f"{what}: {' '.join(listed)}{more}"

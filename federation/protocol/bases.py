"""The earlier values between us and each peer, against which later ones can travel as patches.

A value that we received is in staging anyway. One that we sent is kept after its receipts, while a line is slow. All
this is a cache: nothing of it is journalled, and a slice whose base turns out to be gone is sent again without one.
"""

from collections.abc import Sequence

from federation.protocol.context import Context
from federation.protocol.effects import KeptValue
from federation.protocol.peers import Peer, Peers
from federation.protocol.rows import Received, StoredSlice
from federation.protocol.space import Space

_PER_NAME, _PER_PEER = 2, 4
"""How many of the latest values are kept. A peer may still answer to the one before the newest."""


class Bases:
    def __init__(self, context: Context, peers: Peers, space: Space, limit: int) -> None:
        self._context, self._peers, self._space, self._limit = context, peers, space, limit
        self._kept: dict[bytes, KeptValue] = {}
        self._latest: dict[str, list[KeptValue]] = {}
        """By peer, oldest first."""
        self._used = 0

    def add(self, name: str, stored: StoredSlice, peers: Sequence[Peer]) -> None:
        """A slice of a value that is being sent."""
        frame = stored.frame
        if frame.position == 1 and any(peer.may_need_bases() for peer in peers):
            kept = self._kept[frame.attempt] = KeptValue(frame.attempt, name, frame.stride)
            for peer in peers:
                self._list(kept, peer.name)
        if value := self._kept.get(frame.attempt):
            value.slices[frame.position], value.size = stored, max(value.size, frame.offset + frame.size)

    def keep(self, stored: StoredSlice) -> bool:
        """Whether a slice that no receiver needs any more is to stay."""
        if (kept := self._kept.get(stored.frame.attempt)) is None:
            return False
        if not any(self._peers.by_name[name].may_need_bases() for name in kept.receivers):
            self.drop(kept.attempt)
        while self._used + stored.length > self._limit and kept.attempt in self._kept:
            self.drop(next(iter(self._kept)))
        if kept.attempt not in self._kept:
            return False
        kept.moved.append(stored)
        self._used += stored.length
        self._context.pending.to_keep.append(stored)
        return True

    def on_acknowledged(self, peer: Peer, attempt: bytes) -> None:
        if kept := self._kept.get(attempt):
            kept.holders.add(peer.name)

    def drop(self, attempt: bytes) -> None:
        if kept := self._kept.pop(attempt, None):
            for name in kept.receivers:
                self._latest[name].remove(kept)
            self._used -= sum(stored.length for stored in kept.moved)
            self._context.pending.unkept += kept.moved

    def drop_all(self) -> None:
        for attempt in list(self._kept):
            self.drop(attempt)

    def held_by(self, peers: Sequence[Peer], name: str) -> list[KeptValue | Received]:
        """The likeliest bases for a value of that name, among those that all these peers should have."""
        names = {peer.name for peer in peers}
        sent = [each for each in self._latest.get(peers[0].name, ()) if names <= each.holders]
        sent.sort(key=lambda each: each.name == name)
        received = self._space.latest_files(peers[0].name) if len(peers) == 1 else []
        bases: list[KeptValue | Received] = [*sent[-1:], *received]
        return [base for base in bases if not any(base.attempt in peer.lacks for peer in peers)]

    def find(self, peer: Peer, attempt: bytes) -> KeptValue | Received | None:
        """For the peer's patch. It may refer only to what passed between the two of us."""
        peer.sends_patches = True
        if (kept := self._kept.get(attempt)) and peer.name in kept.receivers:
            return kept
        return self._space.find(peer.name, attempt)

    def _list(self, kept: KeptValue, peer: str) -> None:
        latest = self._latest.setdefault(peer, [])
        latest.append(kept)
        kept.receivers.add(peer)
        alike = [each for each in latest if each.name == kept.name]
        for old in alike[:-_PER_NAME] or latest[:-_PER_PEER]:
            latest.remove(old)
            old.receivers.remove(peer)
            if not old.receivers:
                self.drop(old.attempt)

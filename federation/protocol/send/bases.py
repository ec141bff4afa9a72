"""The earlier values between us and each peer, against which later ones can travel as patches.

A value that we received is in staging anyway. One that we sent is kept after its receipts, while a line is slow. All
this is a cache: nothing of it is journalled, and a slice whose base turns out to be gone is sent again without one.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from msgspec import Struct

from federation.protocol.effects import Chore, KeptValue
from federation.protocol.ledger import Ledger
from federation.protocol.peers.presence import Identity, Peer
from federation.protocol.receive.space import Space
from federation.protocol.rows import Received, StoredSlice
from federation.protocol.send.window import Windows
from federation.wire.frames import Feature

_PER_NAME, _PER_PEER = 2, 4
"""How many of the latest values are kept. A peer may still answer to the one before the newest."""


class _Base(Struct, eq=False):
    value: KeptValue
    name: str
    moved: list[StoredSlice] = []
    receivers: dict[Peer, bool] = {}
    """Whether each has acknowledged it."""


class Bases:
    def __init__(self, own: Identity, ledger: Ledger, windows: Windows, space: Space, limit: int) -> None:
        self._own, self._ledger, self._windows, self._space, self._limit = own, ledger, windows, space, limit
        self._kept: dict[bytes, _Base] = {}
        self._latest: defaultdict[Peer, list[_Base]] = defaultdict(list)
        """Oldest first."""
        self._lacking: defaultdict[Peer, deque[bytes]] = defaultdict(lambda: deque(maxlen=16))
        """The bases that each has said it does not have."""
        self._patchers: set[Peer] = set()
        self._used = 0

    def add(self, name: str, stored: StoredSlice, peers: Sequence[Peer]) -> None:
        """A slice of a value that is being sent."""
        frame = stored.frame
        if frame.position == 1 and any(map(self._may_need_bases, peers)):
            self._kept[frame.attempt] = _Base(KeptValue(frame.attempt, frame.stride), name)
            for peer in peers:
                self._list(self._kept[frame.attempt], peer)
        if base := self._kept.get(frame.attempt):
            base.value.add(stored)

    def keep(self, stored: StoredSlice) -> bool:
        """Whether a slice that no receiver needs any more is to stay."""
        if (base := self._kept.get(attempt := stored.frame.attempt)) is None:
            return False
        if not any(map(self._may_need_bases, base.receivers)):
            self.drop(attempt)
        while self._used + stored.length > self._limit and attempt in self._kept:
            self.drop(next(iter(self._kept)))
        if attempt not in self._kept:
            return False
        base.moved.append(stored)
        self._used += stored.length
        self._ledger.dispose(stored, Chore.KEEP_AS_BASE)
        return True

    def on_acknowledged(self, peer: Peer, attempt: bytes) -> None:
        if (base := self._kept.get(attempt)) and peer in base.receivers:
            base.receivers[peer] = True

    def on_given_up(self, peer: Peer, attempt: bytes) -> None:
        if (base := self._kept.get(attempt)) and base.receivers.get(peer) is False:
            self._unlist(base, peer)

    def on_lacking(self, peer: Peer, attempt: bytes) -> None:
        self._lacking[peer].append(attempt)

    def drop(self, attempt: bytes) -> None:
        if base := self._kept.pop(attempt, None):
            for peer in base.receivers:
                self._latest[peer].remove(base)
            for stored in base.moved:
                self._used -= stored.length
                self._ledger.dispose(stored, Chore.REMOVE_BASE)

    def drop_all(self) -> None:
        for attempt in list(self._kept):
            self.drop(attempt)

    def held_by(self, peers: Sequence[Peer], name: str) -> list[KeptValue | Received]:
        """The likeliest bases for a value of that name, among those that all these peers should have."""
        sent = [each for each in self._latest[peers[0]] if all(map(each.receivers.get, peers))]
        sent.sort(key=lambda each: each.name == name)
        received = self._space.latest_files(peers[0].name) if len(peers) == 1 else []
        bases: list[KeptValue | Received] = [*(each.value for each in sent[-1:]), *received]
        return [base for base in bases if not any(base.attempt in self._lacking[peer] for peer in peers)]

    def find(self, peer: Peer, attempt: bytes) -> KeptValue | Received | None:
        """For the peer's patch. It may refer only to what passed between the two of us."""
        self._patchers.add(peer)
        if (base := self._kept.get(attempt)) and peer in base.receivers:
            return base.value
        return self._space.find(peer.name, attempt)

    def _may_need_bases(self, peer: Peer) -> bool:
        takes_patches = (peer.features if peer.answered else -1) & self._own.features & Feature.PATCH
        return bool(takes_patches) and (peer in self._patchers or self._windows[peer].speed.may_be_slow())

    def _list(self, base: _Base, peer: Peer) -> None:
        (latest := self._latest[peer]).append(base)
        base.receivers[peer] = False
        for old in [each for each in latest if each.name == base.name][:-_PER_NAME] or latest[:-_PER_PEER]:
            self._unlist(old, peer)

    def _unlist(self, base: _Base, peer: Peer) -> None:
        self._latest[peer].remove(base)
        del base.receivers[peer]
        if not base.receivers:
            self.drop(base.value.attempt)

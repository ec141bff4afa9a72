"""Labels in order of arrival. Finding those of one peer, or of one name, does not pass over the others."""

from collections import OrderedDict
from collections.abc import Iterable

from federation.protocol.rows import Label


class Shelf:
    def __init__(self) -> None:
        self.count = 0
        self._by_peer: dict[str, OrderedDict[Label, None]] = {}
        self._by_name: dict[tuple[str, str], OrderedDict[Label, None]] = {}

    def add(self, label: Label) -> None:
        if (alike := self._by_name.get(key := label[:2])) is None:
            alike = self._by_name[key] = OrderedDict()
        if (of_peer := self._by_peer.get(label[0])) is None:
            of_peer = self._by_peer[label[0]] = OrderedDict()
        alike[label] = of_peer[label] = None
        self.count += 1

    def discard(self, label: Label) -> None:
        if label in (alike := self._by_name.get(key := label[:2], ())):
            del self._by_name[key][label], self._by_peer[label[0]][label]
            self.count -= 1
            if not alike:
                del self._by_name[key]

    def of(self, peer: str, name: str | None = None) -> Iterable[Label]:
        return self._by_peer.get(peer, ()) if name is None else self._by_name.get((peer, name), ())

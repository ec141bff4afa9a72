"""Holds each party to a limit on what it has sent and nobody has yet taken.

It is charged to the sender, so that nobody can use up another's room. A record for each message would take too much
memory, and another relay may be the one that sees it taken. So messages are charged in batches, each with its last
message's place in its topics. Topics are read in order, so the count of what still waits shows which batches are gone.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable

import msgspec

from federation.relay.store import Store
from mq_backends import BackendError, RefusedError

MOST_MESSAGES = MOST_PLACES = 1 << 18
"""That one party may have waiting. These bound the relay's memory."""

_LEAST_BYTES = 4 << 10
_SMALL_BYTES, _SMALL_ALLOWANCE = 16 << 10, 1 + 1 / 16
"""A party that is over its quota can still answer its peers, and so receive."""
_BATCHES, _PLACES_FOR_A_BATCH = 1024, 15
_PATIENCE_SECONDS, _LONGEST_WAIT_SECONDS, _PAUSE_SECONDS = 2.0, 20.0, 0.25
_TRANSIT_SECONDS = 1.5
"""A message on its way from the broker to its reader here is counted by neither. It may take this long."""


class Batch(msgspec.Struct, array_like=True, gc=False):
    places: dict[str, int]
    size: int = 0
    messages: int = 0


class Counts(msgspec.Struct, array_like=True, gc=False):
    """Of one topic's messages that have passed through this relay."""

    published: int = 0
    taken: int = 0


class _Account:
    def __init__(self, batches: list[Batch]) -> None:
        self.batches = batches
        self.size, self.messages = sum(each.size for each in batches), sum(each.messages for each in batches)
        self.places = sum(_PLACES_FOR_A_BATCH + len(each.places) for each in batches)
        self.open: dict[tuple[str, ...], Batch] = {}


class Quota:
    def __init__(
        self,
        limit: int,
        store: Store,
        most_lent: Callable[[], dict[str, int]],
        batches: dict[str, list[Batch]],
        counts: dict[str, Counts],
    ) -> None:
        self._limit, self._store, self._most_lent, self._counts = limit, store, most_lent, counts
        self._accounts = {party: _Account(each) for party, each in batches.items()}
        self._lock = threading.Lock()
        self._free_bytes = math.inf
        self._unstored: Counter[str] = Counter()
        """By topic, the messages that are charged, and that the backend may not count yet."""
        self._stored_at: dict[str, float] = {}

    @property
    def charged_bytes(self) -> int:
        return sum(account.size for account in list(self._accounts.values()))

    def charge(
        self, party: str, names: tuple[str, ...], size: int, *, keep: bool, before_waiting: Callable[[], None]
    ) -> None:
        """Waits for room while its messages are being taken. `on_stored` must follow, even if storing fails."""
        began = progressed_at = time.monotonic()
        waiting = math.inf
        while not self._try_to_charge(party, names, size):
            before_waiting()
            self.look_at_disk()
            earlier, waiting = waiting, self.recount([party], may_peek=True)
            if self._try_to_charge(party, names, size):
                return
            progressed_at = time.monotonic() if waiting < earlier else progressed_at
            if time.monotonic() > min(progressed_at + _PATIENCE_SECONDS, began + _LONGEST_WAIT_SECONDS):
                # A message that is not kept is for a reader that is at work, so its sender may try again.
                raise (RefusedError if keep else BackendError)(self._complaint(party))
            time.sleep(_PAUSE_SECONDS)

    def on_stored(self, names: tuple[str, ...]) -> None:
        with self._lock:
            for name in names:
                self._stored_at[name] = time.monotonic()
                if left := self._unstored.pop(name) - 1:
                    self._unstored[name] = left

    def on_taken(self, name: str, count: float = math.inf) -> None:
        with self._lock:
            if counts := self._counts.get(name):
                counts.taken = int(min(counts.published, counts.taken + count))

    def look_at_disk(self) -> None:
        """A party may take no more than is free, which leaves at least as much again to the others."""
        self._free_bytes = math.inf if (free := self._store.free_bytes()) is None else free

    def recount(self, parties: Collection[str] | None = None, *, may_peek: bool = False) -> int:
        """Asks the backend, and frees the batches that are gone. Returns how many messages wait in their topics."""
        with self._lock:
            parties = list(self._accounts) if parties is None else parties
            counts = {name: self._counts[name] for name in self._names(parties)}
            stored = {name: each.published - self._unstored[name] for name, each in counts.items()}
            since = time.monotonic() - _TRANSIT_SECONDS
            self._stored_at = {name: at for name, at in self._stored_at.items() if at > since}
            recent = set(self._stored_at)
        lent = {name: MOST_MESSAGES if name in recent else most for name, most in self._most_lent().items()}
        waiting = {name: self._waiting(name, each, lent.get(name), may_peek) for name, each in counts.items()}
        with self._lock:
            gone = {name: stored[name] - waiting[name] for name in counts if self._counts.get(name) is counts[name]}
            for party in parties:
                account = self._accounts[party]
                for batch in account.batches:
                    batch.places = {name: at for name, at in batch.places.items() if at > gone.get(name, 0)}
                self._accounts[party] = _Account([batch for batch in account.batches if batch.places])
                self._accounts[party].open = {
                    names: batch for names, batch in account.open.items() if len(batch.places) == len(names)
                }
            self._counts = {name: self._counts[name] for name in self._names(self._accounts)}
        return sum(waiting.values())

    def snapshot(self, encode: Callable[[dict[str, list[Batch]], dict[str, Counts]], bytes]) -> bytes:
        with self._lock:
            return encode({party: each.batches for party, each in self._accounts.items()}, self._counts)

    def _names(self, parties: Iterable[str]) -> set[str]:
        return {name for party in parties for batch in self._accounts[party].batches for name in batch.places}

    def _waiting(self, name: str, counts: Counts, lent: int | None, may_peek: bool) -> int:
        if (waiting := self._store.count_waiting(name)) is not None:
            return max(waiting, min(waiting + (lent or 0), counts.published - counts.taken))
        if may_peek and counts.taken < counts.published and lent is None and self._store.seems_read(name):
            self.on_taken(name)
        return counts.published - counts.taken

    def _complaint(self, party: str) -> str:
        account, advice = self._accounts[party], "their receivers must take them, or drop them with `fedbus clean`"
        if account.messages >= MOST_MESSAGES:
            return f"{party} has {MOST_MESSAGES:,} messages waiting at the relay, which is the most; {advice}"
        if account.places >= MOST_PLACES:
            return f"{party} has messages waiting in too many topics of the relay; {advice}"
        limit = min(self._limit, self._free_bytes)
        cause = "its --quota is" if limit == self._limit else "the relay's disk has room for only"
        return f"{party} has messages of {account.size:,} bytes waiting at the relay, and {cause} {limit:,}; {advice}"

    def _try_to_charge(self, party: str, names: tuple[str, ...], size: int) -> bool:
        allowance, size = _SMALL_ALLOWANCE if size <= _SMALL_BYTES else 1, max(size, _LEAST_BYTES)
        with self._lock:
            account = self._accounts.get(party) or self._accounts.setdefault(party, _Account([]))
            batch = account.open.get(names)
            if (
                account.size + size > allowance * min(self._limit, self._free_bytes)
                or account.messages >= allowance * MOST_MESSAGES
                or account.places >= allowance * MOST_PLACES
            ):
                return False
            if batch is None or batch.size * _BATCHES >= self._limit or batch.messages * _BATCHES >= MOST_MESSAGES:
                batch = account.open[names] = Batch({})
                account.batches.append(batch)
                account.places += _PLACES_FOR_A_BATCH + len(names)
            for name in names:
                counts = self._counts.get(name) or self._counts.setdefault(name, Counts())
                batch.places[name] = counts.published = counts.published + 1
                self._unstored[name] += 1
            for each in batch, account:
                each.size += size
                each.messages += 1
            return True

"""Holds each party to a limit on what it has sent and nobody has yet taken.

It is charged to the sender, so that nobody can use up another's room. A record for each message would take too much
memory, and another relay may be the one that sees it taken. So messages are charged in batches, each with its last
message's place in its topics. Topics are read in order, so the count of what still waits shows which batches are gone.
"""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterable

import msgspec

from federation.relay.store import Store
from mq_backends import BackendError, RefusedError

MOST_MESSAGES, MOST_PLACES = 1 << 18, 1 << 14
"""That one party may have waiting. These bound the relay's memory."""

_LEAST_BYTES = 4 << 10
_SMALL_BYTES, _SMALL_ALLOWANCE = 16 << 10, 1 + 1 / 16
"""A party that is over its quota can still answer its peers, and so receive."""
_BATCHES = 1024
_PATIENCE_SECONDS, _PAUSE_SECONDS = 2.0, 0.25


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
        self.places = sum(len(each.places) for each in batches)
        self.open: dict[tuple[str, ...], Batch] = {}


class Quota:
    def __init__(
        self,
        limit: int,
        store: Store,
        is_read_here: Callable[[str], bool],
        batches: dict[str, list[Batch]],
        counts: dict[str, Counts],
    ) -> None:
        self._limit, self._store, self._is_read_here, self._counts = limit, store, is_read_here, counts
        self._accounts = {party: _Account(each) for party, each in batches.items()}
        self._lock = threading.Lock()
        self._free_bytes = math.inf

    @property
    def charged_bytes(self) -> int:
        return sum(account.size for account in list(self._accounts.values()))

    def charge(self, party: str, names: tuple[str, ...], size: int, *, keep: bool) -> None:
        """Waits a moment for room. A message that is not kept is for a reader that is at work, so it may come again."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._try_to_charge(party, names, size):
            self.look_at_disk()
            self.recount([party], may_peek=True)
            if self._try_to_charge(party, names, size):
                return
            if time.monotonic() > deadline:
                account, limit = self._accounts[party], min(self._limit, self._free_bytes)
                cause = "the relay's quota" if limit == self._limit else "as much as the relay's disk has free"
                raise (RefusedError if keep else BackendError)(
                    f"{party} has {account.size:,} bytes in {account.messages:,} messages waiting at the relay, and "
                    f"may have {limit:,} bytes ({cause}) in {MOST_MESSAGES:,} messages; their receivers must take "
                    "them first, or run `fedbus clean`"
                )
            time.sleep(_PAUSE_SECONDS)

    def on_taken(self, name: str, count: float = math.inf) -> None:
        with self._lock:
            if counts := self._counts.get(name):
                counts.taken = int(min(counts.published, counts.taken + count))

    def look_at_disk(self) -> None:
        """A party may take no more than is free, which leaves at least as much again to the others."""
        self._free_bytes = math.inf if (free := self._store.free_bytes()) is None else free

    def recount(self, parties: Collection[str] | None = None, *, may_peek: bool = False) -> None:
        """Asks the backend, and frees the batches that are gone."""
        with self._lock:
            parties = list(self._accounts) if parties is None else parties
            counts = {name: self._counts[name] for name in self._names(parties)}
            published = {name: each.published for name, each in counts.items()}
        gone = {name: published[name] - self._waiting(name, each, may_peek) for name, each in counts.items()}
        with self._lock:
            gone = {name: count for name, count in gone.items() if self._counts.get(name) is counts[name]}
            for party in parties:
                batches = self._accounts[party].batches
                left = [each for each in batches if any(gone.get(name, 0) < at for name, at in each.places.items())]
                if len(left) < len(batches):
                    self._accounts[party] = _Account(left)
            self._counts = {name: self._counts[name] for name in self._names(self._accounts)}

    def snapshot(self, encode: Callable[[dict[str, list[Batch]], dict[str, Counts]], bytes]) -> bytes:
        with self._lock:
            return encode({party: each.batches for party, each in self._accounts.items()}, self._counts)

    def _names(self, parties: Iterable[str]) -> set[str]:
        return {name for party in parties for batch in self._accounts[party].batches for name in batch.places}

    def _waiting(self, name: str, counts: Counts, may_peek: bool) -> int:
        if (waiting := self._store.count_waiting(name)) is not None:
            return waiting
        if (
            may_peek
            and counts.taken < counts.published
            and not self._is_read_here(name)
            and self._store.seems_read(name)
        ):
            self.on_taken(name)
        return counts.published - counts.taken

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
                account.places += len(names)
            for name in names:
                counts = self._counts.get(name) or self._counts.setdefault(name, Counts())
                batch.places[name] = counts.published = counts.published + 1
            for each in batch, account:
                each.size += size
                each.messages += 1
            return True

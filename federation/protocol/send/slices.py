"""Each slice in the outbox is kept once, for as long as anything holds it."""

from collections.abc import Iterable

from federation.protocol.clock import Clock
from federation.protocol.effects import Parcel
from federation.protocol.ledger import LATEST_SECONDS, Ledger
from federation.protocol.rows import StoredSlice
from federation.protocol.send.bases import Bases


class Slices:
    def __init__(self, clock: Clock, ledger: Ledger, bases: Bases) -> None:
        self._clock, self._ledger, self._bases = clock, ledger, bases
        self._holders: dict[Parcel, int] = {}
        self._recorded: set[Parcel] = set()
        """Those that have a row in the journal."""
        self._unsynced: dict[StoredSlice, float] = {}
        """Those of them whose files are not synced, oldest first."""

    def hold(self, parcel: Parcel, holders: int = 1) -> None:
        if parcel.slice:
            self._holders[parcel] = self._holders.get(parcel, 0) + holders

    def add_small(self, parcel: Parcel, stored: StoredSlice, body: bytes, holders: int) -> None:
        self._ledger.put(stored, body)
        self._holders[parcel] = holders
        self._recorded.add(parcel)

    def record(self, parcels: Iterable[Parcel]) -> None:
        """Of a finished value, the slices that are still held."""
        for parcel in parcels:
            if parcel.slice and parcel in self._holders:
                self._ledger.put(parcel.slice)
                self._recorded.add(parcel)
                self._unsynced[parcel.slice] = self._clock.now

    def restore(self, parcels: Iterable[Parcel]) -> None:
        """An earlier process recorded them. They are held once."""
        for parcel in parcels:
            self._recorded.add(parcel)
            self.hold(parcel)

    def free(self, parcels: Iterable[Parcel]) -> None:
        """One holder lets go of them."""
        for parcel in parcels:
            if holders := self._holders.pop(parcel, 1) - 1:
                self._holders[parcel] = holders
            elif stored := parcel.slice:
                if is_recorded := parcel in self._recorded:
                    self._recorded.remove(parcel)
                    self._ledger.drop(stored)
                if not stored.is_inline:
                    self._unsynced.pop(stored, None)
                    if not self._bases.keep(stored):
                        self._ledger.dispose(stored) if is_recorded else self._ledger.remove_unrecorded(stored)

    def due_for_sync(self, *, takes_all: bool) -> tuple[list[StoredSlice], bool]:
        """With whether that is all. Most are acknowledged within a second, and so need never reach the disk."""
        left = next(iter(self._unsynced.values()), -LATEST_SECONDS) + LATEST_SECONDS - self._clock.now
        if takes_all or left <= 0 or not self._unsynced:
            return list(self._unsynced), True
        self._ledger.sync_within(left)
        return [], False

    def on_synced(self, slices: Iterable[StoredSlice]) -> None:
        for stored in slices:
            self._unsynced.pop(stored, None)

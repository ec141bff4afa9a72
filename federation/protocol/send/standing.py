"""The newest value of each name that was sent with `supersede`. It stays, in case a receiver loses it."""

from msgspec import Struct

from federation.protocol.effects import Parcel
from federation.protocol.ledger import Ledger
from federation.protocol.rows import Sent, Standing
from federation.protocol.send.slices import Slices

_MOST_VALUES = 4096


class _Value(Struct, eq=False):
    parcels: list[Parcel] = []
    size: int = 0
    receivers: int = 0
    """Zero while it is being encoded."""


class StandingValues:
    def __init__(self, ledger: Ledger, slices: Slices, limit: int) -> None:
        self._ledger, self._slices, self._limit, self._used = ledger, slices, limit, 0
        self._values: dict[bytes, _Value] = {}
        """By attempt, oldest first."""
        self._rows: dict[str, dict[str, Sent]] = {}
        """By peer and name."""

    def of(self, peer: str) -> dict[str, Sent]:
        return self._rows.get(peer, {})

    def parcels_of(self, peer: str, name: str, attempt: bytes) -> list[Parcel] | None:
        row = self.of(peer).get(name)
        return self._values[attempt].parcels if row and row.header.attempt == attempt else None

    def begin(self, attempt: bytes) -> None:
        self._values[attempt] = _Value()

    def restore(self, attempt: bytes, parcels: list[Parcel]) -> None:
        self._values[attempt] = value = _Value()
        for parcel in parcels:
            self._hold(value, parcel)

    def add(self, attempt: bytes, parcel: Parcel) -> None:
        """One that is too large does not stand."""
        if value := self._values.get(attempt):
            self._hold(value, parcel)
            if value.size > self._limit:
                self._drop(attempt)

    def stand(self, row: Sent, *, is_stored: bool = False) -> None:
        """In place of the peer's earlier one."""
        attempt, earlier = row.header.attempt, self.of(row.peer).get(row.header.name)
        if earlier and earlier.header.serial > row.header.serial:
            return
        if earlier:
            self._forget(earlier)
        if value := self._values.get(attempt):
            self._rows.setdefault(row.peer, {})[row.header.name] = row
            value.receivers += 1
            if not is_stored:
                self._ledger.put(Standing(row))

    def end(self, attempt: bytes) -> None:
        """Its send is over, whether or not it was made."""
        if (value := self._values.get(attempt)) and not value.receivers:
            self._drop(attempt)
        while self._used > self._limit or len(self._values) > _MOST_VALUES:
            self._drop(next(iter(self._values)))

    def forget(self, peer: str, attempt: bytes | None = None) -> None:
        """By default, all that stands for the peer."""
        for row in list(self.of(peer).values()):
            if attempt in (None, row.header.attempt):
                self._forget(row)

    def drop_all(self) -> None:
        for attempt in list(self._values):
            self._drop(attempt)

    def _hold(self, value: _Value, parcel: Parcel) -> None:
        if parcel.slice:
            self._slices.hold(parcel)
            value.parcels.append(parcel)
            value.size, self._used = value.size + parcel.size, self._used + parcel.size

    def _forget(self, row: Sent) -> None:
        del self._rows[row.peer][row.header.name]
        self._ledger.drop(Standing(row))
        (value := self._values[row.header.attempt]).receivers -= 1
        if not value.receivers:
            self._drop(row.header.attempt)

    def _drop(self, attempt: bytes) -> None:
        if self._values[attempt].receivers:
            for peer in self._rows:
                self.forget(peer, attempt)
        else:
            self._used -= (value := self._values.pop(attempt)).size
            self._slices.free(value.parcels)

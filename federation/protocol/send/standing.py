"""The newest value of each name that was sent with `supersede`. It stays, in case a receiver loses it."""

from collections import defaultdict

from msgspec import Struct

from federation.protocol.effects import Parcel
from federation.protocol.ledger import Ledger
from federation.protocol.rows import Sent, Standing
from federation.protocol.send.slices import Slices

_MOST_VALUES = 4096


class _Value(Struct, eq=False):
    parcels: list[Parcel] = []
    size: int = 0
    rows: dict[str, Sent] = {}
    """By peer. It has none while it is being encoded."""


class StandingValues:
    def __init__(self, ledger: Ledger, slices: Slices, limit: int) -> None:
        self._ledger, self._slices, self._limit, self._used = ledger, slices, limit, 0
        self._values: dict[bytes, _Value] = {}
        """By attempt, oldest first."""
        self._rows: defaultdict[str, dict[str, Sent]] = defaultdict(dict)
        """By peer and name."""

    def of(self, peer: str) -> dict[str, Sent]:
        return self._rows[peer]

    def find(self, peer: str, attempt: bytes) -> tuple[Sent, list[Parcel]] | None:
        value = self._values.get(attempt)
        return (value.rows[peer], value.parcels) if value and peer in value.rows else None

    def stands_for(self, peer: str, attempt: bytes) -> bool:
        return self.find(peer, attempt) is not None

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
        if earlier := self._rows[row.peer].get(row.header.name):
            if earlier.header.serial > row.header.serial:
                return
            self.forget(row.peer, earlier.header.attempt)
        if value := self._values.get(row.header.attempt):
            self._rows[row.peer][row.header.name] = value.rows[row.peer] = row
            if not is_stored:
                self._ledger.put(Standing(row))

    def end(self, attempt: bytes) -> None:
        """Its send is over, whether or not it was made."""
        if (value := self._values.get(attempt)) and not value.rows:
            self._drop(attempt)
        while self._used > self._limit or len(self._values) > _MOST_VALUES:
            self._drop(next(iter(self._values)))

    def forget(self, peer: str, attempt: bytes) -> None:
        if (value := self._values.get(attempt)) and peer in value.rows:
            self._unlist(value.rows.pop(peer))
            if not value.rows:
                self._drop(attempt)

    def forget_all(self, peer: str) -> None:
        for row in list(self._rows[peer].values()):
            self.forget(peer, row.header.attempt)

    def forget_name(self, name: str) -> None:
        for row in [rows[name] for rows in self._rows.values() if name in rows]:
            self.forget(row.peer, row.header.attempt)

    def drop_all(self) -> None:
        for attempt in list(self._values):
            self._drop(attempt)

    def _hold(self, value: _Value, parcel: Parcel) -> None:
        if parcel.slice:
            self._slices.hold(parcel)
            value.parcels.append(parcel)
            value.size, self._used = value.size + parcel.size, self._used + parcel.size

    def _unlist(self, row: Sent) -> None:
        del self._rows[row.peer][row.header.name]
        self._ledger.drop(Standing(row))

    def _drop(self, attempt: bytes) -> None:
        self._used -= (value := self._values.pop(attempt)).size
        for row in value.rows.values():
            self._unlist(row)
        self._slices.free(value.parcels)

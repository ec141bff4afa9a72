"""The sends that failed after their calls had returned, until the caller hears of them. They outlast a restart."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from federation.errors import CorruptDataError, DuplicateTransferError, FederationError, LimitError, UnsafePayloadError
from federation.party import Party, as_party
from federation.protocol.ledger import Ledger
from federation.protocol.rows import Failure, Label

_MOST_FAILURES = 1000
"""Older ones are only counted, since the caller may never ask."""
_STORED = {kind.__name__: kind for kind in (CorruptDataError, DuplicateTransferError, LimitError)}
"""A value that was refused as unsafe was delivered all the same."""


class Failures(dict[tuple[str, bytes], FederationError]):
    """By peer and attempt."""

    def __init__(self, ledger: Ledger, is_sent: Callable[[Label], object]) -> None:
        self._ledger, self._is_sent = ledger, is_sent
        self._counted: Counter[tuple[Party, type[FederationError]]] = Counter()
        self._rows: dict[tuple[str, bytes], Failure] = {}
        self._inherited: list[Failure] = []

    def restore(self, rows: Iterable[Failure]) -> None:
        self._inherited = list(rows)
        for row in self._inherited:
            self._rows[key := (row.label[0], row.attempt)] = row
            self[key] = _STORED[row.error](row.problem, as_party(row.label[0]), *row.label[1:])

    def add(self, label: Label, attempt: bytes, error: FederationError) -> None:
        self[key := (label[0], attempt)] = error
        if type(error).__name__ in _STORED:
            self._rows[key] = Failure(label, attempt, type(error).__name__, error.args[0])
            self._ledger.put(self._rows[key])
        if len(self) > _MOST_FAILURES and (oldest := self.take_one(*next(iter(self)))):
            self._counted[oldest.peer, type(oldest)] += 1

    def take_one(self, peer: str, attempt: bytes) -> FederationError | None:
        if row := self._rows.pop((peer, attempt), None):
            self._ledger.drop(row)
        return self.pop((peer, attempt), None)

    def take(self, parties: Sequence[Party] | None, is_last_call: bool) -> FederationError | None:
        """Each is given once. The last call gets one error for all, but for values that were delivered."""

        def is_wanted(party: Party, kind: type[FederationError]) -> bool:
            return not (is_last_call and kind is UnsafePayloadError) and (parties is None or party in parties)

        self._drop_made_up_for()
        counted = [key for key in self._counted if is_wanted(*key)]
        keys = [key for key, error in self.items() if is_wanted(error.peer, type(error))]
        if is_last_call and keys:
            return self._take_all(keys, sum(map(self._counted.pop, counted)))
        for party, kind in counted:
            count = self._counted.pop((party, kind))
            return kind(f"{count:,} earlier sends failed, each with a refusal in the audit log", party)
        return self.take_one(*keys[0]) if keys else None

    def _take_all(self, keys: list[tuple[str, bytes]], earlier: int) -> FederationError:
        first, *others = filter(None, [self.take_one(*key) for key in keys])
        if not (more := len(others) + earlier):
            return first
        problem = f"{first.args[0]}; {more:,} more sends failed, each with a refusal in the audit log"
        return type(first)(problem, first.peer, first.name, first.tag)

    def _drop_made_up_for(self) -> None:
        """A resumed job sends again what an earlier process failed to."""
        for row in self._inherited:
            if self._is_sent(row.label):
                self.take_one(row.label[0], row.attempt)
        self._inherited = [row for row in self._inherited if (row.label[0], row.attempt) in self]

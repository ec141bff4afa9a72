"""The sends that failed after their calls had returned, until the caller hears of them."""

from collections import Counter
from collections.abc import Sequence

from federation.errors import FederationError, UnsafePayloadError
from federation.party import Party

_MOST_FAILURES = 1000
"""Older ones are only counted, since the caller may never ask."""


class Failures(dict[tuple[str, bytes], FederationError]):
    """By peer and attempt."""

    def __init__(self) -> None:
        self._counted: Counter[tuple[Party, type[FederationError]]] = Counter()

    def add(self, peer: str, attempt: bytes, error: FederationError) -> None:
        self[peer, attempt] = error
        if len(self) > _MOST_FAILURES:
            oldest = self.pop(next(iter(self)))
            self._counted[oldest.peer, type(oldest)] += 1

    def take_one(self, peer: str, attempt: bytes) -> FederationError | None:
        return self.pop((peer, attempt), None)

    def take(self, parties: Sequence[Party] | None, undelivered_only: bool) -> FederationError | None:
        """Each is given once. A value refused as unsafe was delivered, and can yet be fetched."""

        def is_wanted(party: Party, kind: type[FederationError]) -> bool:
            return not (undelivered_only and kind is UnsafePayloadError) and (parties is None or party in parties)

        for party, kind in self._counted:
            if is_wanted(party, kind):
                count = self._counted.pop((party, kind))
                return kind(f"{count:,} earlier sends failed, each with a refusal in the audit log", party)
        return next((self.pop(key) for key, error in self.items() if is_wanted(error.peer, type(error))), None)

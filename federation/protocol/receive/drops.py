"""Records the messages that were dropped. Anyone with access to the broker can cause these, so they are rationed."""

from collections import Counter

from federation.errors import FederationError
from federation.protocol import notes
from federation.protocol.ledger import Ledger

_RECORDED_SINGLY = 1000
_NAMED_STRANGERS = 16


class Drops:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._count = ledger, 0
        self._unrecorded: Counter[tuple[str | None, str]] = Counter()
        self._strangers: set[str | None] = set()
        self.last_error: str | None = None

    def note(self, peer: str | None, reason: str, *, may_record: bool = True) -> None:
        self._count += 1
        self._unrecorded[peer, reason] += 1
        if (may_record and self._count <= _RECORDED_SINGLY) or self._count.bit_count() == 1:
            self.record()

    def note_unopened(self, error: FederationError, *, is_stranger: bool) -> None:
        """A stranger's name costs nothing to make up, so only the first few are recorded."""
        peer = str(error.peer) if error.peer else None
        if is_stranger and len(self._strangers) < _NAMED_STRANGERS:
            self._strangers.add(peer)
        is_named = not is_stranger or peer in self._strangers
        self.note(peer if is_named else None, error.args[0], may_record=is_named)
        self.last_error = str(error)
        if self._count.bit_count() == 1:  # The 1st, 2nd, 4th and so on, so that junk cannot flood the log.
            self._ledger.log(f"dropped a message ({self._count} so far): {error}")

    def record(self) -> None:
        drops, self._unrecorded = self._unrecorded, Counter()
        for (peer, reason), count in drops.items():
            self._ledger.note(notes.Refusal(peer, reason=f"dropped a message: {reason}", repeats=count - 1))

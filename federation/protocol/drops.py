"""Records the messages that were dropped. Anyone with access to the broker can cause these, so they are rationed."""

from collections import Counter

from federation.errors import FederationError
from federation.protocol.context import Context

_RECORDED_SINGLY = 1000


class Drops:
    def __init__(self, context: Context) -> None:
        self._context, self._count = context, 0
        self._unrecorded: Counter[tuple[str | None, str]] = Counter()
        self.last_error: str | None = None

    def note(self, peer: str | None, reason: str) -> None:
        self._count += 1
        self._unrecorded[peer, reason] += 1
        if self._count <= _RECORDED_SINGLY or self._count.bit_count() == 1:
            self.record()

    def note_unopened(self, error: FederationError) -> None:
        self.note(str(error.peer) if error.peer else None, error.args[0])
        self.last_error = str(error)
        if self._count.bit_count() == 1:  # The 1st, 2nd, 4th and so on, so that junk cannot flood the log.
            self._context.warn(f"dropped a message ({self._count} so far): {error}")

    def record(self) -> None:
        drops, self._unrecorded = self._unrecorded, Counter()
        for (peer, reason), count in drops.items():
            self._context.audit("refusal", peer=peer, reason=f"dropped a message: {reason}", repeats=count - 1)

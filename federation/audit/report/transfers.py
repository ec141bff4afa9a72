"""The transfers in several logs, and what became of each."""

from collections.abc import Sequence
from dataclasses import dataclass

from federation.audit.forgone import is_superseded
from federation.audit.report.waits import Span
from federation.audit.verification import VerifiedLog
from federation.captions import caption
from federation.wire.statement import Statement


@dataclass
class Transfer:
    statement: Statement
    is_of_sum: bool
    sending: Span | None = None
    """Up to the receipt if there is one, and otherwise until the value was queued."""
    receiving: Span | None = None
    is_delivered: bool = False
    resent: int = 0

    @property
    def key(self) -> tuple[str, str, str]:
        return self.statement.sender, self.statement.receiver, self.statement.attempt

    @property
    def span(self) -> Span:
        """The longer view: the sender may have missed the receipt, and the receiver may have come late."""
        return max(filter(None, [self.sending, self.receiving]), key=lambda span: span.seconds)


def find_transfers(logs: Sequence[VerifiedLog]) -> list[Transfer]:
    """Each once, though both ends log it and a crash may repeat a record."""
    transfers: dict[Statement, Transfer] = {}
    for entry in (entry for log in logs for entry in log.entries):
        if (what := entry.transfer) is None:
            continue
        if (transfer := transfers.get(what)) is None:
            transfer = transfers[what] = Transfer(what, bool(caption(what.name, what.tag).step))
        if entry.kind == "receive":
            transfer.receiving = Span.ending_at(entry)
        elif transfer.sending is None or entry.seconds is not None:  # A later process cannot time the receipt.
            transfer.sending = Span.ending_at(entry)
        transfer.is_delivered |= entry.kind != "send"
        transfer.resent = max(transfer.resent, entry.resent)
    return list(transfers.values())


def superseded_attempts(logs: Sequence[VerifiedLog], transfers: Sequence[Transfer]) -> set[tuple[str, str, str]]:
    """The sender, receiver and attempt of each. One that got there all the same counts as delivered."""
    found = {
        (entry.sender or "", (entry.peer or "") if entry.sender == log.party else log.party, entry.attempt or "")
        for log in logs
        for entry in filter(is_superseded, log.entries)
    }
    return found - {each.key for each in transfers if each.is_delivered}

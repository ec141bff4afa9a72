"""The transfers and waits in several logs. Times are POSIX seconds, by the clock of the party that logged them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from federation.audit.entries import Entry
from federation.audit.reconciliation import reconcile
from federation.audit.report.incidents import Incident, find_incidents
from federation.audit.runs import choose_run, only_run, run_ids
from federation.audit.verification import VerifiedLog
from federation.errors import ConfigError
from federation.wire.statement import Statement

_SAME_CALL_SECONDS = 0.02
"""One `get` logs all of its peers together, as it returns."""


@dataclass(frozen=True)
class Span:
    start: float
    seconds: float

    @classmethod
    def ending_at(cls, entry: Entry) -> "Span":
        return cls(entry.time.timestamp() - (entry.seconds or 0), entry.seconds or 0)


@dataclass
class Transfer:
    statement: Statement
    sending: Span | None = None
    """Up to the receipt if there is one, and otherwise until the value was queued."""
    receiving: Span | None = None
    is_delivered: bool = False
    resent: int = 0

    @property
    def span(self) -> Span:
        """The longer view: the sender may have missed the receipt, and the receiver may have come late."""
        return max(filter(None, [self.sending, self.receiving]), key=lambda span: span.seconds)


@dataclass(frozen=True)
class Wait:
    party: str
    peer: str
    name: str
    tag: str
    span: Span
    alone_seconds: float
    """The part in which this was the only peer that the call still lacked."""
    failure: str | None


@dataclass(frozen=True)
class History:
    logs: Sequence[VerifiedLog]
    transfers: list[Transfer]
    waits: list[Wait]
    incidents: list[Incident]
    start: float
    seconds: float
    run: str
    other_runs: list[str]
    absent: list[str]
    """The parties whose logs have nothing of this run, and so are not among `logs`."""

    @property
    def has_runs(self) -> bool:
        return bool(self.run or self.other_runs)


def read_history(logs: Sequence[VerifiedLog], wanted_run: str | None = None) -> History:
    """Of one run, by default the last."""
    for log in logs:
        if not log.entries:
            raise ConfigError(f"{log.path} holds no records")
    ids = run_ids(logs)
    run = ids[-1] if wanted_run is None else choose_run(ids, wanted_run)
    logs = [only_run(log, run) for log in logs]
    discrepancies = reconcile(logs) if len(logs) > 1 else []
    logs, absent = [log for log in logs if log.entries], [log.party for log in logs if not log.entries]
    times = [entry.time.timestamp() for log in logs for entry in log.entries]
    waits = [wait for log in logs for call in _calls(log) for wait in _waits(log.party, call)]
    incidents = find_incidents(logs, discrepancies)
    start, others = min(times), [each for each in ids if each != run]
    return History(logs, _transfers(logs), waits, incidents, start, max(times) - start, run, others, absent)


def _transfers(logs: Sequence[VerifiedLog]) -> list[Transfer]:
    """Each once, though both ends log it and a crash may repeat a record."""
    transfers: dict[Statement, Transfer] = {}
    for entry in (entry for log in logs for entry in log.entries):
        if entry.transfer is None:
            continue
        transfer, span = transfers.setdefault(entry.transfer, Transfer(entry.transfer)), Span.ending_at(entry)
        if entry.kind == "receive":
            transfer.receiving = span
        elif transfer.sending is None or entry.seconds is not None:  # A later process cannot time the receipt.
            transfer.sending = span
        transfer.is_delivered |= entry.kind != "send"
        transfer.resent = max(transfer.resent, entry.resent)
    return list(transfers.values())


def _calls(log: VerifiedLog) -> Iterator[list[Entry]]:
    call: list[Entry] = []
    for entry in (entry for entry in log.entries if entry.kind == "fetch"):
        if call and not _is_same_call(call[-1], entry):
            yield call
            call = []
        call.append(entry)
    if call:
        yield call


def _is_same_call(earlier: Entry, later: Entry) -> bool:
    """`as_completed` logs each peer on its own, but counts from one start."""
    ends_apart = later.time.timestamp() - earlier.time.timestamp()
    starts_apart = Span.ending_at(later).start - Span.ending_at(earlier).start
    is_together = min(abs(ends_apart), abs(starts_apart)) < _SAME_CALL_SECONDS
    return is_together and (earlier.name, earlier.tag) == (later.name, later.tag)


def _waits(party: str, call: list[Entry]) -> Iterator[Wait]:
    start = min(Span.ending_at(entry).start for entry in call)
    next_longest = sorted([0, *(entry.seconds or 0 for entry in call)])[-2]
    for entry in call:
        span = Span(start, entry.seconds or 0)
        alone_seconds = max(0, span.seconds - next_longest)
        yield Wait(party, entry.peer or "", entry.name or "", entry.tag or "", span, alone_seconds, entry.reason)

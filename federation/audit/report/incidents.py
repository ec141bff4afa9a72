"""What went wrong in a session, and what was repaired."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from federation.audit.entries import Entry
from federation.audit.reconciliation import Discrepancy
from federation.audit.verification import VerifiedLog

Kind = Literal[
    "abort", "refusal", "incomplete", "repeat", "dropped", "gave up", "unmatched", "not closed", "restart", "repair"
]
RECOVERIES: tuple[Kind, ...] = "restart", "repair"


@dataclass(frozen=True)
class Incident:
    kind: Kind
    time: float
    party: str
    peer: str
    name: str
    tag: str
    detail: str
    count: int


def find_incidents(logs: Sequence[VerifiedLog], discrepancies: Sequence[Discrepancy]) -> list[Incident]:
    incidents = [incident for log in logs for incident in _incidents_of(log, discrepancies)]
    return sorted(incidents, key=lambda incident: incident.time)


def _incidents_of(log: VerifiedLog, discrepancies: Sequence[Discrepancy]) -> Iterator[Incident]:
    def incident(kind: Kind, entry: Entry, detail: str) -> Incident:
        about = entry.transfer or entry
        names = entry.peer or "", about.name or "", about.tag or ""
        return Incident(kind, entry.time.timestamp(), log.party, *names, detail, 1 + entry.repeats)

    unmatched = {each.transfer: each for each in discrepancies}
    for index, entry in enumerate(log.entries):
        if entry.kind == "refusal":
            # Dropped messages are a kind of their own, so that a flood of them cannot hide a refused value.
            kind: Kind = "dropped" if entry.name is None else "refusal"
            yield incident(kind, entry, (entry.reason or "") + _and_more(entry.repeats))
        elif entry.kind == "incomplete":
            moved = "Some" if entry.size is None else f"{entry.size:,} bytes"
            yield incident("incomplete", entry, f"{moved} of it had moved: {entry.reason}")
        elif entry.kind == "repeat":
            yield incident("repeat", entry, f"Not sent again: {entry.reason}")
        elif entry.kind == "abort":
            yield incident("abort", entry, f"{entry.peer or log.party} aborted: {entry.reason}")
        elif entry.kind == "fetch" and entry.reason:
            yield incident("gave up", entry, f"Stopped waiting: {entry.reason}")
        elif entry.kind == "sum" and entry.reason:
            yield incident("gave up", entry, f"Not summed: {entry.reason}")
        elif entry.resent:
            yield incident("repair", entry, f"{entry.resent:,} of its parcels had to be sent again")
        elif entry.kind == "connect" and index:
            had_closed = log.entries[index - 1].kind == "close"
            yield incident("restart", entry, f"Connected again after {'a close' if had_closed else 'a crash'}")
        if entry.transfer and (found := unmatched.pop(entry.transfer, None)):
            proof = ", though that party signed for it" if found.is_signed else ""
            yield incident("unmatched", entry, f"Not in the log of {found.missing_from}{proof}")
    if not log.is_closed:
        detail = "The party is running or was killed, or the end of its log was removed"
        yield Incident("not closed", log.entries[-1].time.timestamp(), log.party, "", "", "", detail, 1)


def _and_more(repeats: int) -> str:
    return f" (and {repeats:,} more)" if repeats else ""

"""What went wrong in a session, and what the job got over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from federation.audit.entries import Entry
from federation.audit.forgone import gone_on_without, is_superseded
from federation.audit.reconciliation import Discrepancy
from federation.audit.report.sums import LEFT_OUT
from federation.audit.verification import VerifiedLog
from federation.captions import caption
from federation.wire.statement import Statement

_Recovery = Literal["restart", "repair", "repeat", "interrupted", "left out"]
Kind = Literal["abort", "refusal", "incomplete", "dropped", "gave up", "unmatched", "not closed", _Recovery]
RECOVERIES: tuple[Kind, ...] = get_args(_Recovery)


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
    unmatched = {each.transfer: each for each in discrepancies}
    outcomes = _Outcomes(logs)
    incidents = [incident for log in logs for incident in _incidents_of(log, unmatched, outcomes)]
    return sorted(incidents, key=lambda incident: incident.time)


class _Outcomes:
    """What all the logs show to have come of a value, or of a sum."""

    def __init__(self, logs: Sequence[VerifiedLog]) -> None:
        self.owners = {log.party for log in logs}
        self.aborted = {log.party for log in logs for entry in log.entries if entry.kind == "abort" and not entry.peer}
        self.forgone = {(log.party, entry.number): entry for log in logs for entry in gone_on_without(log)}
        self.settled = {(each.peer, party, each.name, each.tag) for (party, _), each in self.forgone.items()}
        """The sender, receiver, name and tag of the values that arrived, or that the receiver went on without."""
        for what in (entry.transfer for log in logs for entry in log.entries if entry.kind != "send"):
            if what:
                self.settled.add((what.sender, what.receiver, what.name, what.tag))


def _incidents_of(log: VerifiedLog, unmatched: dict[Statement, Discrepancy], outcomes: _Outcomes) -> Iterator[Incident]:
    def incident(kind: Kind, entry: Entry, detail: str) -> Incident:
        about = entry.transfer or entry
        name, tag, step = caption(about.name, about.tag)
        names, detail = (entry.peer or "", name or "", tag or ""), detail + f" ({step})" * bool(step)
        return Incident(kind, entry.time.timestamp(), log.party, *names, detail, 1 + entry.repeats)

    for index, entry in enumerate(log.entries):
        if entry.kind == "connect" and index:
            had_closed = log.entries[index - 1].kind == "close"
            yield incident("restart", entry, f"Connected again after {'a close' if had_closed else 'a crash'}")
        elif found := _finding(entry, log.party, outcomes):
            yield incident(found[0], entry, found[1])
        if entry.transfer and (differing := unmatched.pop(entry.transfer, None)):
            proof = ", though that party signed for it" if differing.is_signed else ""
            yield incident("unmatched", entry, f"Not in the log of {differing.missing_from}{proof}")
    if not log.is_closed:
        detail = "The party is running or was killed, or the end of its log was removed"
        yield Incident("not closed", log.entries[-1].time.timestamp(), log.party, "", "", "", detail, 1)


def _finding(entry: Entry, party: str, outcomes: _Outcomes) -> tuple[Kind, str] | None:
    if entry.resent:
        return "repair", f"{entry.resent:,} of its parcels had to be sent again"
    if entry.kind == "abort":
        is_echo = entry.peer in outcomes.aborted  # Each party logs each other's abort.
        return None if is_echo else ("abort", f"{entry.peer or party} aborted: {entry.reason}")
    if (reason := entry.reason) is None or is_superseded(entry):
        return None
    if entry.kind == "refusal" and reason.startswith(LEFT_OUT):
        return "left out", f"Summed without it: {reason.removeprefix(LEFT_OUT)}"
    if entry.kind == "refusal":
        # Dropped messages are a kind of their own, so that a flood of them cannot hide a refused value.
        kind: Kind = "dropped" if entry.name is None else "refusal"
        return kind, reason + f" (and {entry.repeats:,} more)" * bool(entry.repeats)
    if caption(entry.name, entry.tag).step or (entry.kind == "sum" and entry.peer in outcomes.owners):
        return None  # The receiver's record of the sum says what came of it.
    if entry.kind == "sum":
        return ("left out", f"Summed without us: {reason}") if entry.parties else ("gave up", f"Not summed: {reason}")
    if entry.kind == "incomplete":
        receiver = entry.peer if entry.sender == party else party
        kind = "interrupted" if (entry.sender, receiver, entry.name, entry.tag) in outcomes.settled else "incomplete"
        return kind, f"{'Some' if entry.size is None else f'{entry.size:,} bytes'} of it had moved: {reason}"
    if entry.kind == "repeat":
        return "repeat", f"Not sent again: {reason}"
    if (party, entry.number) in outcomes.forgone:
        return "left out", f"Went on without it: {reason}"
    return ("gave up", f"Stopped waiting: {reason}") if entry.kind == "fetch" else None

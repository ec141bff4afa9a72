"""Compares the logs of several parties."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from federation.audit.entries import Entry
from federation.audit.forgone import Forgone
from federation.audit.runs import run_ids, runs_in
from federation.audit.signers import same_owner
from federation.audit.verification import VerifiedLog
from federation.errors import ConfigError, CorruptDataError
from federation.wire.statement import Statement


@dataclass(frozen=True)
class Discrepancy:
    transfer: Statement
    missing_from: str
    is_signed: bool
    """Whether the other log holds that party's own signature on the transfer."""


@dataclass(frozen=True)
class Verdict:
    run: str
    outcome: Literal["agree", "differ", "alone"]
    """The last if only one log has the run, and shows no dealings with the others' owners."""
    discrepancies: int
    parties: list[str]
    absent: list[str]
    """Those whose logs have nothing of it."""


@dataclass(frozen=True)
class Comparison:
    discrepancies: list[Discrepancy]
    forgone: list[Statement]
    """Both logs agree that they never arrived, and show why the job could do without them."""


def reconcile(logs: Sequence[VerifiedLog]) -> list[Discrepancy]:
    return compare(logs).discrepancies


def compare(logs: Sequence[VerifiedLog]) -> Comparison:
    """Finds the transfers between the logs' owners that one of them shows and the other does not."""
    _check_comparable(logs)
    shown, forgone, found = {log.party: _transfers(log) for log in logs}, Forgone(logs), Comparison([], [])
    for party, transfers in shown.items():
        for transfer, entry in transfers.items():
            other = transfer.receiver if transfer.sender == party else transfer.sender
            if other not in shown or transfer in shown[other]:
                continue
            if entry.kind == "send" and transfer in forgone:
                found.forgone.append(transfer)
            else:
                found.discrepancies.append(Discrepancy(transfer, other, bool(entry.peer_signature)))
    return found


def verdicts(logs: Sequence[VerifiedLog], discrepancies: Sequence[Discrepancy]) -> Iterator[Verdict]:
    """One for each run, oldest first."""
    counts = Counter(each.transfer.run for each in discrepancies)
    runs_of = {log.party: {run.id for run in runs_in(log.entries)} for log in logs}
    for run in run_ids(logs):
        parties = [party for party, runs in runs_of.items() if run in runs]
        absent = [party for party, runs in runs_of.items() if run not in runs]
        yield Verdict(
            run, "differ" if counts[run] else "agree" if parties[1:] else "alone", counts[run], parties, absent
        )


def _transfers(log: VerifiedLog) -> dict[Statement, Entry]:
    """Each once, though a crash can repeat a record. It has the record of its arrival, if there is one."""
    transfers: dict[Statement, Entry] = {}
    for entry in log.entries:
        if entry.transfer and entry.kind == "send":
            transfers.setdefault(entry.transfer, entry)
        elif entry.transfer and entry.kind in ("receipt", "receive"):
            transfers[entry.transfer] = entry
    return transfers


def _check_comparable(logs: Sequence[VerifiedLog]) -> None:
    if len(logs) < 2 or len({log.party for log in logs}) < len(logs) or len({log.session for log in logs}) > 1:
        raise ConfigError("give one log each for two or more parties of one session")
    for log in logs:
        for other in logs:
            if not _agree_on_key(log, other):
                raise CorruptDataError(f"{log.path} and {other.path} disagree on the key of {other.party!r}")


def _agree_on_key(log: VerifiedLog, other: VerifiedLog) -> bool:
    """Whether what `log` takes for the other party's keys are those of that party's own log."""
    ours, theirs, party = log.signers, other.signers, other.party
    if not (named := ours.ever_accepted.get(party)):
        return bool(ours.listed) == bool(theirs.listed)
    own = same_owner(theirs.ever_accepted.get(party, ()), [*ours.successions[party], *theirs.successions[party]])
    return not own.isdisjoint(named) and ours.used.get(party, set()) <= own

"""Compares the logs of several parties."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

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


def reconcile(logs: Sequence[VerifiedLog]) -> list[Discrepancy]:
    """Transfers between the logs' owners that one of them shows and the other does not.

    What was still on its way when its sender gave a run up is none.
    """
    _check_comparable(logs)
    shown = {log.party: _transfers(log) for log in logs}
    given_up = {
        (log.party, run.id) for log in logs for run in runs_in(log.entries)[:-1] if run.id and not run.is_finished
    }
    found = _discrepancies(shown)
    return [
        each
        for each in found
        if each.is_signed
        or each.missing_from == each.transfer.sender
        or (each.transfer.sender, each.transfer.run) not in given_up
    ]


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


def _discrepancies(shown: dict[str, dict[Statement, bool]]) -> Iterator[Discrepancy]:
    for party, transfers in shown.items():
        for transfer, is_signed in transfers.items():
            other = transfer.receiver if transfer.sender == party else transfer.sender
            if other in shown and transfer not in shown[other]:
                yield Discrepancy(transfer, other, is_signed)


def _transfers(log: VerifiedLog) -> dict[Statement, bool]:
    """A crash can repeat a record, so each transfer is taken once."""
    entries = [entry for entry in log.entries if entry.kind in ("send", "receipt", "receive")]
    signed = {entry.transfer for entry in entries if entry.peer_signature}
    return {entry.transfer: entry.transfer in signed for entry in entries if entry.transfer}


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

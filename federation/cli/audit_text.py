"""What the audit commands find, in words."""

from federation.audit.entries import Entry
from federation.audit.matching import Match
from federation.audit.reconciliation import Discrepancy, Verdict
from federation.audit.runs import OUTSIDE, LoggedRun, run_name
from federation.codec.contents import TableSummary
from federation.wire.statement import Statement

_HEAD_WIDTH = 40
"""Of a record's number, time and kind."""


class Narrator:
    """Describes a log's records in their order, and says where each run begins and ends."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._open_run: str | None = None

    def describe(self, entry: Entry) -> str:
        return f"{_describe_entry(entry):{_HEAD_WIDTH}} {self._turn(entry)}".rstrip()

    def _turn(self, entry: Entry) -> str:
        if entry.kind == "close" and entry.run:
            self._open_run = None
            return f"finishes run {run_name(entry.run)}" if entry.finished else _leaves(entry.run)
        if entry.kind != "connect":
            return ""
        cut_short, self._open_run = self._open_run, entry.run
        if entry.run:
            turn = f"{'goes on with' if entry.run in self._seen else 'begins'} run {run_name(entry.run)}"
            self._seen.add(entry.run)
        else:
            turn = "is outside runs" if self._seen else ""
        return f"{_leaves(cut_short)}, and {turn}" if cut_short and cut_short != entry.run else turn


def _leaves(run: str) -> str:
    return f"leaves run {run_name(run)} unfinished"


def describe_run(run: LoggedRun) -> str:
    state = "finished" if run.is_finished else "not finished"
    return f"Run {run_name(run.id)}, from {run.began:%Y-%m-%d %H:%M:%S}: {state}."


def describe_verdict(verdict: Verdict) -> str:
    if count := verdict.discrepancies:
        finding = f"the logs differ on {count:,} transfer{'s' * (count != 1)}."
    elif verdict.outcome == "agree":
        finding = "the logs agree."
    else:
        return f"{_heading(verdict.run)}: only in the log of {verdict.parties[0]}, which had no dealings with the rest."
    absent = f" Nothing of it is in the log of {', '.join(verdict.absent)}." if verdict.absent else ""
    return f"{_heading(verdict.run)}: {finding}{absent}"


def describe_forgone(count: int) -> str:
    return f"Superseded or given up on the way, and so only in the sender's log: {count:,} value{'s' * (count != 1)}."


def _heading(run: str) -> str:
    return "Outside runs" if run == OUTSIDE else f"Run {run_name(run)}"


def _describe_entry(entry: Entry) -> str:
    words: list[object] = [
        f"{entry.number:5}",
        f"{entry.time:%Y-%m-%d %H:%M:%S.%f}"[:-3],
        f"{entry.kind:10}",
        entry.peer or entry.party,
    ]
    if entry.transfer:
        words.append(_describe_transfer(entry.transfer))
    elif entry.name is not None:
        words.append(f"{entry.name!r:.80} {entry.tag!r:.80}")
    words += [entry.size is not None and f"{entry.size:,} bytes"]
    words += [f"[{each.rows:,} rows of {_describe_columns(each)}]" for each in (entry.tables or ())[:3]]
    words += [f"[sha256 {each.sha256}]" for each in (entry.files or ())[:1]]
    words += [
        _describe_sum(entry)
        if entry.kind in ("sum", "reveal")
        else entry.parties and f"with {len(entry.parties)} parties",
        entry.kind == "keys" and entry.peer and "has a new key",
    ]
    words += [entry.seconds and f"{entry.seconds:.3f} s", entry.resent and f"{entry.resent} resent"]
    words += [entry.reason, entry.repeats and f"and {entry.repeats} more"]
    return " ".join(str(word) for word in words if word).rstrip()


def _describe_sum(entry: Entry) -> str:
    return f"({'plain' if entry.masked is False else 'masked'}, of {', '.join(entry.parties or ['nobody'])})"


def _describe_columns(table: TableSummary) -> str:
    unnamed = f"{table.more_columns:,} unnamed column{'s' * (table.more_columns != 1)}"
    return " and ".join(filter(None, [f"{', '.join(table.columns):.200}", unnamed * bool(table.more_columns)]))


def describe_match(match: Match) -> str:
    transfer, signers = match.transfer, " and ".join(match.signed_by) or "nobody"
    what = f"{transfer.sender} -> {transfer.receiver} {transfer.name!r:.80} {transfer.tag!r:.80}"
    run = f", in run {run_name(transfer.run)}" if transfer.run else ""
    return f"Record {match.record}, {match.time:%Y-%m-%d %H:%M:%S}{run}: {what}, as {match.form}. Signed by {signers}."


def describe_discrepancy(each: Discrepancy) -> str:
    proof = ", though that party signed for it" if each.is_signed else ""
    what = f"{each.transfer.sender} -> {each.transfer.receiver} {_describe_transfer(each.transfer)}"
    run = f"{_heading(each.transfer.run)}: " if each.transfer.run else ""
    return f"{run}{what}: not in the log of {each.missing_from}{proof}"


def _describe_transfer(transfer: Statement) -> str:
    rows = f", {transfer.rows:,} rows" if transfer.rows else ""
    what = f"{transfer.dtype}{rows}, {transfer.bytes:,} bytes, digest {transfer.digest[:12]}"
    return f"{transfer.name!r:.80} {transfer.tag!r:.80} ({what})"

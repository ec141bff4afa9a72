"""Each run of a session in brief: who was in it, who came back, and how it ended."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from federation.audit.entries import Entry
from federation.audit.runs import OUTSIDE, run_ids
from federation.audit.verification import VerifiedLog

Ending = Literal["finished", "given up", "aborted", "unfinished", "closed"]
"""The last is for the records outside runs."""


@dataclass
class Run:
    id: str
    began: float
    seconds: float
    parties: list[str]
    """Those with a log, and the peers that a log shows to have taken part."""
    restarts: dict[str, int] = field(default_factory=dict)
    ending: Ending = "unfinished"
    unfinished_at: list[str] = field(default_factory=list)
    """If they are not all of its parties, it has finished without them."""
    abort: str | None = None


def find_runs(logs: Sequence[VerifiedLog]) -> list[Run]:
    """Oldest first."""
    entries: defaultdict[str, defaultdict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for log in logs:
        for entry in log.entries:
            entries[entry.run or OUTSIDE][log.party].append(entry)
    ids = run_ids(logs)
    return [_run(run, entries[run], is_last=run == ids[-1]) for run in ids]


def _run(name: str, by_party: dict[str, list[Entry]], *, is_last: bool) -> Run:
    if name and not is_last:
        by_party = {party: _without_last_visit(own) for party, own in by_party.items()}
    every = [entry for own in by_party.values() for entry in own]
    times = [entry.time.timestamp() for entry in every]
    heard = {entry.peer for entry in every if entry.peer and entry.kind in ("receive", "receipt")}
    run = Run(name, min(times), max(times) - min(times), sorted(heard.union(by_party)))
    for party, own in by_party.items():
        connects = [index for index, entry in enumerate(own) if entry.kind == "connect"]
        if connects[1:]:
            run.restarts[party] = len(connects) - 1
        aborts = [entry for entry in own[connects[-1] :] if entry.kind == "abort"]
        if not (own[-1].finished if name else own[-1].kind == "close" and not aborts):
            run.unfinished_at.append(party)
            run.abort = run.abort or next((f"{each.peer or party}: {each.reason}" for each in aborts), None)
    if len(run.unfinished_at) < len(by_party):
        run.ending = "finished" if name else "closed"
    elif name and not is_last:
        run.ending = "given up"
    elif run.abort:
        run.ending = "aborted"
    return run


def _without_last_visit(own: list[Entry]) -> list[Entry]:
    """A party connects once more to learn that its run was given up, perhaps days later. That is no restart."""
    last = max(index for index, entry in enumerate(own) if entry.kind == "connect")
    has_worked = any(entry.finished or entry.kind in ("send", "fetch", "save", "abort") for entry in own[last:])
    return own if has_worked or not last else own[:last]

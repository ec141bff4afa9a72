"""The runs in one or more logs, and how a user names one. A run's id is whatever a log says, so it is untrusted."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from federation.audit.entries import Entry
from federation.audit.verification import VerifiedLog
from federation.errors import ConfigError

OUTSIDE = ""
"""Stands for a run where records belong to none, as after a plain `connect`."""
_LAST, _NONE = "last", "none"
_PLAIN_ID = re.compile(r"[0-9A-Za-z_-]{1,64}")
_LISTED = 20


@dataclass
class LoggedRun:
    id: str
    began: datetime
    is_finished: bool = False


def runs_in(entries: Iterable[Entry]) -> list[LoggedRun]:
    """In the order in which they began, with `OUTSIDE` if any record is."""
    runs: dict[str, LoggedRun] = {}
    for entry in entries:
        if (run := entry.run or OUTSIDE) not in runs:
            runs[run] = LoggedRun(run, entry.time)
        runs[run].is_finished |= entry.kind == "close" and bool(entry.finished)
    return list(runs.values())


def run_ids(logs: Sequence[VerifiedLog]) -> list[str]:
    """Oldest first. The parties' clocks may differ, so they decide only what no log's own order does."""
    # Any number of connections may lie between the runs, so `OUTSIDE` has no place in their order.
    each_log = [{run.id: run.began for run in reversed(runs_in(log.entries))} for log in logs]
    ids = [OUTSIDE] if [runs.pop(OUTSIDE) for runs in each_log if OUTSIDE in runs] else []
    while each_log := list(filter(None, each_log)):
        heads = [next(reversed(runs.items())) for runs in each_log]
        is_early = {
            run: any(run in runs and run != head for runs, (head, _) in zip(each_log, heads, strict=True))
            for run, _ in heads
        }
        ids.append(min((is_early[run], began.timestamp(), run) for run, began in heads)[-1])
        for runs in each_log:
            runs.pop(ids[-1], None)
    return ids


def choose_run(ids: Sequence[str], wanted: str) -> str:
    """`wanted` is an id, the start of just one, `last`, or `none` for the records outside runs."""
    if wanted == _LAST:
        found = [run for run in ids if run != OUTSIDE][-1:]
    elif wanted == _NONE:
        found = [run for run in ids if run == OUTSIDE]
    else:
        found = [run for run in ids if wanted and (run == wanted if wanted in ids else run.startswith(wanted))]
    if len(found) == 1:
        return found[0]
    if found:
        raise ConfigError(f"more than one run begins with {wanted!r:.80}: {list_runs(found)}")
    known = f"the runs are {list_runs(ids)}" if any(ids) else "there are none, since only join() makes runs"
    raise ConfigError(f"there is no run {wanted!r:.80}; {known}")


def only_run(log: VerifiedLog, run: str) -> VerifiedLog:
    """Its records keep their numbers. There may be none."""
    entries = [entry for entry in log.entries if (entry.run or OUTSIDE) == run]
    return replace(log, entries=entries, is_torn=log.is_torn and bool(entries) and entries[-1] is log.entries[-1])


def run_name(run: str) -> str:
    """An odd id is quoted, so that it cannot pass for the words around it."""
    return _NONE if run == OUTSIDE else run if _PLAIN_ID.fullmatch(run) else f"{run[:64]!a}"


def describe_choice(run: str) -> str:
    return "only the records outside runs" if run == OUTSIDE else f"only run {run_name(run)}"


def list_runs(ids: Sequence[str]) -> str:
    names = [run_name(run) + " (the records outside runs)" * (run == OUTSIDE) for run in ids[-_LISTED:]]
    return ", ".join(names) + (f", and {len(ids) - _LISTED:,} earlier" if len(ids) > _LISTED else "")

"""Values that were sent, and that a job can do without.

Only a value that no log shows to have arrived is looked up here. So nothing that a party writes can hide one for which
its peer holds a signature.
"""

from collections.abc import Iterator, Sequence

from federation.audit.entries import Entry
from federation.audit.runs import OUTSIDE, run_ids, runs_in
from federation.audit.verification import VerifiedLog
from federation.captions import caption
from federation.wire.statement import Statement

_SUPERSEDED = "it was superseded"
"""How every release that can supersede begins the reason."""
SAME_CALL_SECONDS = 0.02
"""One call logs all of its peers together, as it returns."""

_Label = tuple[str, str | None, str | None, str | None]
"""The run, peer, name and tag."""


def is_superseded(entry: Entry) -> bool:
    return entry.kind == "incomplete" and (entry.reason or "").startswith(_SUPERSEDED)


def gone_on_without(log: VerifiedLog) -> Iterator[Entry]:
    """The failed fetches of the calls that returned with other peers' values.

    `as_completed` logs each value as it comes, and may still raise. So only the job's next step shows that it went on.
    """
    answered_at: dict[tuple[str | None, str | None], float] = {}
    undecided: list[Entry] = []
    for entry in log.entries:
        if entry.kind == "fetch" and entry.reason:
            since_answer = entry.time.timestamp() - answered_at.get((entry.name, entry.tag), 0)
            if abs(since_answer) < SAME_CALL_SECONDS:
                yield entry
            elif since_answer < (entry.seconds or 0) + SAME_CALL_SECONDS:
                undecided.append(entry)
        elif entry.kind == "abort" and not entry.peer:
            undecided.clear()
        elif entry.kind in ("fetch", "send", "save", "close"):
            if entry.kind == "fetch":
                answered_at[entry.name, entry.tag] = entry.time.timestamp()
            yield from undecided
            undecided.clear()


class Forgone:
    """Holds the transfers that one of their two ends has given up, or was free to."""

    def __init__(self, logs: Sequence[VerifiedLog]) -> None:
        runs = run_ids(logs)
        self._accounts = {log.party: _Account(log, runs) for log in logs}

    def __contains__(self, transfer: Statement) -> bool:
        sender, receiver = self._accounts[transfer.sender], self._accounts[transfer.receiver]
        run, name, tag = transfer.run, transfer.name, transfer.tag
        return (
            run in sender.ended_runs
            or run in receiver.ended_runs
            or (transfer.receiver, transfer.attempt) in sender.withdrawn
            or (run, transfer.receiver, name, tag) in sender.refused
            or (run, transfer.sender, name, tag) in receiver.unwanted
            or (run, name) in sender.superseding
            or (run, transfer.receiver) in sender.left_behind
            or bool(caption(name, tag).step)  # A sum goes on without a message, and its own records say with whom.
        )


class _Account:
    """What one party says that it has done without."""

    def __init__(self, log: VerifiedLog, all_runs: list[str]) -> None:
        own = [run for run in runs_in(log.entries) if run.id != OUTSIDE]
        earlier = all_runs[: all_runs.index(own[-1].id)] if own else []
        self.ended_runs = {*earlier, *(run.id for run in own if run.is_finished)} - {OUTSIDE}
        self.withdrawn: set[tuple[str | None, str | None]] = set()
        self.refused: set[_Label] = set()
        self.unwanted = set(map(_label, gone_on_without(log)))
        """It has gone on without them, or has another value under that name and tag."""
        self.superseding: set[tuple[str, str | None]] = set()
        """By run and name. The second release says so only once it has withdrawn a value."""
        self.left_behind: set[tuple[str, str | None]] = set()
        """By run, the peers that had stayed silent since a wait for them failed, when it closed in good order."""
        silent: set[tuple[str, str | None]] = set()
        for entry in log.entries:
            run, peer, name, _ = label = _label(entry)
            if entry.supersedes or (is_superseded(entry) and entry.sender == log.party):
                self.superseding.add((run, name))
            if entry.kind == "incomplete" and entry.sender == log.party:
                self.withdrawn.add((peer, entry.attempt))
            elif entry.kind == "refusal":
                self.refused.add(label)
            elif entry.kind == "fetch" and entry.reason:
                silent.add((run, peer))
            elif entry.kind == "receipt":
                silent.discard((run, peer))
            elif entry.kind == "receive":
                silent.discard((run, peer))
                self.unwanted.add(label)
            elif entry.kind == "abort" and not peer:
                silent.clear()
            elif entry.kind == "close":
                self.left_behind = set(silent)


def _label(entry: Entry) -> _Label:
    about = entry.transfer or entry
    return entry.run or OUTSIDE, entry.peer, about.name, about.tag

"""How long each call waited for each of its peers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low

from federation.audit.entries import Entry
from federation.audit.forgone import SAME_CALL_SECONDS
from federation.audit.verification import VerifiedLog
from federation.captions import caption


@dataclass(frozen=True)
class Span:
    start: float
    seconds: float

    @classmethod
    def ending_at(cls, entry: Entry) -> "Span":
        return cls(entry.time.timestamp() - (entry.seconds or 0), entry.seconds or 0)

    @property
    def end(self) -> float:
        return self.start + self.seconds


@dataclass(frozen=True)
class Wait:
    party: str
    peer: str
    name: str
    tag: str
    span: Span
    alone_seconds: float
    """The part in which this was the only peer that the call still lacked."""
    behind_seconds: float
    """The part in which the call had heard from half of its peers. It also shows a group of stragglers."""
    failure: str | None


def find_waits(log: VerifiedLog) -> Iterator[Wait]:
    """But for those within sums."""
    for call in _calls(log):
        start = min(Span.ending_at(entry).start for entry in call)
        yield from waits_of_call(log.party, start, [(entry, entry.seconds or 0) for entry in call])


def waits_of_call(party: str, start: float, fetches: Sequence[tuple[Entry, float]]) -> Iterator[Wait]:
    """Each fetch comes with its seconds since the `start`."""
    times = sorted(seconds for _, seconds in fetches)
    next_longest, usual = [0, *times][-2], median_low(times)
    for entry, seconds in fetches:
        names = entry.peer or "", entry.name or "", entry.tag or ""
        lateness = max(0, seconds - next_longest), max(0, seconds - usual)
        yield Wait(party, *names, Span(start, seconds), *lateness, entry.reason)


def _calls(log: VerifiedLog) -> Iterator[list[Entry]]:
    call: list[Entry] = []
    for entry in log.entries:
        if entry.kind != "fetch" or caption(entry.name, entry.tag).step:
            continue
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
    is_together = min(abs(ends_apart), abs(starts_apart)) < SAME_CALL_SECONDS
    return is_together and (earlier.name, earlier.tag) == (later.name, later.tag)

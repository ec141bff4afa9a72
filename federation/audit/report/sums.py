"""The sums in several logs, each put together from the records of its steps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from federation.audit.entries import Entry
from federation.audit.report.waits import Span, Wait, waits_of_call
from federation.audit.verification import VerifiedLog
from federation.captions import caption

LEFT_OUT = "left out of the sum: "
"""How the reason begins in the `refusal` that the receiver of a sum logs for a site."""
_REPLY = "a reply"

_Key = tuple[str, str, str]
"""The receiver, name and tag."""


@dataclass
class Part:
    """One party's call, as its own log shows it."""

    party: str
    key: _Key
    entries: list[Entry] = field(default_factory=list)

    @property
    def is_receivers(self) -> bool:
        return self.party == self.key[0]

    @property
    def outcome(self) -> Entry | None:
        return self.entries[-1] if self.entries[-1].kind == "sum" else None

    @cached_property
    def span(self) -> Span:
        start = min(Span.ending_at(entry).start for entry in self.entries)
        return Span(start, self.entries[-1].time.timestamp() - start)

    @cached_property
    def waits(self) -> list[Wait]:
        """One for each peer, over all the steps."""
        steps: defaultdict[str | None, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            if entry.kind == "fetch":
                steps[entry.tag].append(entry)
        by_peer: defaultdict[str, list[Wait]] = defaultdict(list)
        for step in steps.values():
            start = Span.ending_at(step[0]).start  # Each later fetch counts only from the one before.
            for wait in waits_of_call(self.party, start, [(each, each.time.timestamp() - start) for each in step]):
                by_peer[wait.peer].append(wait)
        return [
            Wait(
                self.party,
                peer,
                *self.key[1:],
                Span(self.span.start, sum(each.span.seconds for each in waits)),
                sum(each.alone_seconds for each in waits),
                sum(each.behind_seconds for each in waits),
                waits[-1].failure,
            )
            for peer, waits in by_peer.items()
        ]


@dataclass(frozen=True)
class Sum:
    receiver: str
    name: str
    tag: str
    masked: bool | None
    """None if no log at hand shows its end."""
    counted: list[str]
    left_out: dict[str, str]
    """With the reasons."""
    failure: str | None
    slowest: str | None
    """The counted site that the receiver waited for longest."""
    span: Span


def find_parts(log: VerifiedLog) -> Iterator[Part]:
    under_way: dict[_Key, Part] = {}
    made: set[_Key] = set()
    for entry in log.entries:
        if entry.kind == "connect":
            under_way = {key: part for key, part in under_way.items() if key not in made}
        if (key := _sum_of(entry, log.party)) is None:
            continue
        under_way.setdefault(key, Part(log.party, key)).entries.append(entry)
        if entry.kind == "sum":
            yield under_way.pop(key)
            made.update([key] if entry.parties else [])
    # What follows a sum that was made is a straggler's reply, which the receiver clears away.
    yield from (part for key, part in under_way.items() if key not in made)


def find_sums(parts: Sequence[Part]) -> list[Sum]:
    """Oldest first. A call that failed is listed apart from its repeat."""
    by_key: defaultdict[_Key, list[Part]] = defaultdict(list)
    for part in parts:
        by_key[part.key].append(part)
    sums = []
    for alike in by_key.values():
        sums += [_as_received(part) for part in alike if part.is_receivers] or [_as_sites_saw(alike)]
    return sorted(sums, key=lambda each: each.span.start)


def _sum_of(entry: Entry, party: str) -> _Key | None:
    """Of the receiver's transfers, its fetches alone say when it was in the call."""
    peer, about = entry.peer or "", entry.transfer or entry
    if entry.kind == "sum":
        return peer or party, entry.name or "", entry.tag or ""
    if entry.kind == "refusal" and (entry.reason or "").startswith(LEFT_OUT):
        return party, entry.name or "", entry.tag or ""
    if entry.kind in ("send", "fetch") and (shown := caption(about.name, about.tag)).step:
        is_reply = shown.step.startswith(_REPLY)
        if is_reply or entry.kind == "fetch":
            return party if is_reply and entry.kind == "fetch" else peer, shown.name or "", shown.tag or ""
    return None


def _as_received(part: Part) -> Sum:
    refusals = (entry for entry in part.entries if entry.kind == "refusal")
    left_out = {entry.peer or "": (entry.reason or "").removeprefix(LEFT_OUT) for entry in refusals}
    if (outcome := part.outcome) is None:
        return Sum(*part.key, None, [], left_out, None, None, part.span)
    counted = outcome.parties or []
    if outcome.reason:
        left_out |= {wait.peer: wait.failure for wait in part.waits if wait.failure}
    waited = {wait.peer: wait.span.seconds for wait in part.waits if wait.peer in counted}
    slowest = max(waited, key=waited.__getitem__, default=None)
    return Sum(*part.key, outcome.masked, counted, left_out, outcome.reason, slowest, part.span)


def _as_sites_saw(parts: Sequence[Part]) -> Sum:
    """A site is told who was counted, and only of itself why it was not."""
    outcomes = {part.party: part.outcome for part in parts if part.outcome}
    span = max((part.span for part in parts), key=lambda span: span.seconds)
    if (told := max(outcomes.values(), key=lambda each: bool(each.parties), default=None)) is None:
        return Sum(*parts[0].key, None, [], {}, None, None, span)
    left_out = {party: each.reason for party, each in outcomes.items() if each.reason and told.parties}
    failure = None if told.parties else told.reason
    return Sum(*parts[0].key, told.masked, told.parties or [], left_out, failure, None, span)

"""What the page's script draws: for each party that has a log, a list of marks."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from federation.audit.report.history import History
from federation.audit.report.incidents import RECOVERIES
from federation.audit.report.sums import Part
from federation.audit.report.totals import Summary
from federation.audit.report.waits import Span
from federation.audit.report.wording import in_order, size, visible

_HUES = ["#2f6fde", "#e8871e", "#14a085", "#9b59d0", "#d9579b", "#7a9a1f", "#1aa7d6", "#96663c"]
GREY = "#8d96a8"


class _Mark(NamedTuple):
    """timeline.js reads these by position."""

    party: str
    lane: str
    peer: str
    name: str
    tag: str
    note: str
    span: Span


def party_colours(history: History, summary: Summary) -> dict[str, str]:
    """More hues could not be told apart, so they go to the busiest party and to those that stand out."""
    parties = [each.party for each in summary.parties]
    if len(parties) <= len(_HUES):
        parties = in_order(parties)
    else:
        parties.sort(key=max(history.logs, key=lambda log: len(log.entries)).party.__ne__)
    return {party: _HUES[index] if index < len(_HUES) else GREY for index, party in enumerate(parties)}


def timeline_json(history: History, colours: Mapping[str, str]) -> str:
    texts: dict[str, int] = {}
    marks = [
        [
            *(texts.setdefault(text, len(texts)) for text in mark[:-1]),
            round(mark.span.start - history.start, 4),
            round(mark.span.seconds, 4),
        ]
        for mark in _marks(history)
    ]
    owners = {log.party for log in history.logs}
    facts = {
        "seconds": history.seconds,
        "parties": [visible(party) for party in colours if party in owners],
        "colours": [(visible(party), colour) for party, colour in colours.items()],
        "texts": [visible(str(text)) for text in texts],
        "marks": marks,
    }
    # A script element's text is not escaped, and only `<` could end it.
    return json.dumps(facts, separators=(",", ":")).replace("<", r"\u003c")


def _marks(history: History) -> Iterator[_Mark]:
    for wait in history.waits:
        yield _Mark(wait.party, "wait", wait.peer, wait.name, wait.tag, wait.failure or "", wait.span)
    for transfer in (each for each in history.transfers if not each.is_of_sum):
        what = transfer.statement
        about = what.name, what.tag, size(what.bytes) + ("" if transfer.is_delivered else ", not known to have arrived")
        if transfer.sending:
            yield _Mark(
                what.sender, "send" if transfer.is_delivered else "offer", what.receiver, *about, transfer.sending
            )
        if transfer.receiving:
            yield _Mark(what.receiver, "receive", what.sender, *about, transfer.receiving)
    for part in history.parts:
        yield _Mark(part.party, "sum", *part.key, _outcome(part), part.span)
    for each in history.incidents:
        lane = "recovery" if each.kind in RECOVERIES else "problem"
        yield _Mark(each.party, lane, each.peer, each.name, each.tag, each.detail, Span(each.time, 0))


def _outcome(part: Part) -> str:
    if (outcome := part.outcome) is None:
        return "not ended"
    return outcome.reason or f"{len(outcome.parties or ()):,} counted"

"""The sections that say where the time and the bytes went, and which logs say so."""

import heapq
from collections.abc import Sequence, Sized
from xml.etree.ElementTree import Element

from federation.audit.report.cells import Cells, count, value
from federation.audit.report.history import History
from federation.audit.report.markup import number, row, section, table
from federation.audit.report.totals import Link, Waiting
from federation.audit.report.wording import duration, in_order, size
from federation.audit.runs import runs_in
from federation.audit.verification import VerifiedLog

_RANKED_ROWS, _LISTED_PAIRS = 20, 200


def waiting(pairs: Sequence[Waiting], cells: Cells) -> Element:
    rows = (
        row(
            cells.party(pair.party),
            cells.party(pair.peer),
            cells.bar(pair.peer, pairs[0].seconds, pair.alone_seconds, pair.seconds - pair.alone_seconds),
            number(duration(pair.seconds)),
            number(duration(pair.alone_seconds)),
        )
        for pair in pairs[:_LISTED_PAIRS]
    )
    return section(
        "waiting",
        "Who waited for whom",
        f"Alone, the solid part, is the time in which no other peer was still missing.{_cut(pairs)}",
        table(["Party", "Waited for", "", "In all", "Alone"], rows, "These logs show no fetches."),
    )


def links(found: Sequence[Link], cells: Cells) -> Element:
    rows = (
        row(
            cells.party(link.sender),
            cells.party(link.receiver),
            cells.bar(link.sender, found[0].bytes, link.bytes),
            number(size(link.bytes)),
            number("" if link.uploaded is None else size(link.uploaded)),
            count(link.transfers),
            count(link.unconfirmed),
        )
        for link in found[:_LISTED_PAIRS]
    )
    return section(
        "links",
        "Bytes per link",
        "Delivered is the size of the values and sums that arrived. Uploaded is what left for them or was withdrawn, "
        f"after compression and patching. What the broker copied counts for one receiver.{_cut(found)}",
        table(["From", "To", "", "Delivered", "Uploaded", "Values", "Unconfirmed"], rows, "These logs show none."),
    )


def longest_waits(history: History, cells: Cells) -> Element:
    rows = (
        row(
            value(wait.name, wait.tag),
            cells.party(wait.party),
            cells.party(wait.peer),
            number(duration(wait.span.seconds)),
            **cells.zooming_to(wait.party, wait.span),
        )
        for wait in heapq.nlargest(_RANKED_ROWS, history.waits, lambda wait: wait.span.seconds)
    )
    return section(
        "longest",
        "Longest waits",
        "Choose a row to see it on the timeline.",
        table(["Name and tag", "Party", "Waited for", "Time"], rows, "These logs show no fetches."),
    )


def slowest(history: History, cells: Cells) -> Element:
    values = (each for each in history.transfers if each.is_delivered and not each.is_of_sum)
    rows = (
        row(
            value(each.statement.name, each.statement.tag),
            cells.party(each.statement.sender),
            cells.party(each.statement.receiver),
            number(size(each.statement.bytes)),
            number(duration(each.span.seconds)),
            **cells.zooming_to(each.statement.receiver, each.span),
        )
        for each in heapq.nlargest(_RANKED_ROWS, values, lambda each: each.span.seconds)
    )
    return section(
        "slowest",
        "Slowest transfers",
        "From the send to its receipt, so time for which the receiver was away counts too.",
        table(["Name and tag", "From", "To", "Bytes", "Time"], rows, "These logs show no value that arrived."),
    )


def logs(history: History, cells: Cells) -> Element:
    given, rows = {log.party: log for log in history.logs}, []
    for party in [*in_order(given), *history.absent, *in_order(cells.colours.keys() - given - set(history.absent))]:
        if log := given.get(party):
            signed = sum(entry.number < log.signed_records for entry in log.entries)
            facts = f"{len(log.entries):,}", f"{signed:,}" if log.signers.listed else "no keys", _ending(log)
        else:
            facts = ("0", "", "Nothing of this run") if party in history.absent else ("", "", "No log given")
        rows.append(row(cells.party(party), *map(number, facts[:2]), facts[2]))
    return section(
        "logs",
        "Logs",
        "Each one's chain and signatures were checked. A party with no log appears only as its peers saw it.",
        table(["Party", "Records", "Under a signature", "Ends in"], rows, ""),
    )


def _cut(pairs: Sized) -> str:
    return f" These are the first {_LISTED_PAIRS} of {len(pairs):,}." * (len(pairs) > _LISTED_PAIRS)


def _ending(log: VerifiedLog) -> str:
    (run,), ending = runs_in(log.entries), "A close" if log.is_closed else "No close"
    return f"{ending}, with the run {'finished' if run.is_finished else 'unfinished'}" if run.id else ending

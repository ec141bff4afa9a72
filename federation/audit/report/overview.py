"""The sections that say how the job went: its parties, runs, sums and incidents."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from federation.audit.report.cells import Cells, badge, count, value
from federation.audit.report.history import History
from federation.audit.report.incidents import RECOVERIES, Incident
from federation.audit.report.markup import element, number, row, section, table
from federation.audit.report.runs import Run
from federation.audit.report.sums import Sum
from federation.audit.report.totals import Standing
from federation.audit.report.waits import Span
from federation.audit.report.wording import duration, moment
from federation.audit.runs import OUTSIDE, run_name

_INCIDENTS_OF_A_KIND, _LISTED_SUMS = 100, 200
_MOODS = {"given up": ".recovery", "unfinished": ".recovery", "aborted": ".problem"}


def parties(standings: Sequence[Standing], cells: Cells) -> Element:
    longest = max(each.behind_seconds for each in standings)
    rows = (
        row(
            cells.party(each.party),
            count(each.left_out),
            number(duration(each.behind_seconds) if each.behind_seconds else ""),
            cells.bar(each.party, longest, each.behind_seconds),
            count(each.counted),
            count(each.skipped),
            count(each.restarts),
            element("td", *(part for kind in each.failures for part in (" ", badge(kind)))),
        )
        for each in standings
    )
    return section(
        "parties",
        "Parties",
        "Behind is how long calls still waited for a party once half of their peers had answered. Skipped values "
        "were superseded before they reached it.",
        table(["Party", "Left out", "Behind", "", "In sums", "Skipped", "Restarts", "Failures"], rows, ""),
    )


def runs(history: History, cells: Cells) -> Element:
    rows = (
        row(
            element("code", "outside runs" if run.id == OUTSIDE else run_name(run.id)),
            _ending(run, cells),
            moment(run.began),
            number(duration(run.seconds)),
            element("td.text", cells.parties(run.parties)),
            count(sum(run.restarts.values())),
            element("td.text", cells.parties(run.restarts)),
            **({"aria_current": "true"} if run.id == history.run else {}),
        )
        for run in reversed(history.runs)
    )
    return section(
        "runs",
        "Runs",
        "The latest first. This page shows the marked one." + " For another, give --run." * bool(history.other_runs),
        table(["Run", "Ending", "Began", "Took", "Parties", "Restarts", "Restarted"], rows, ""),
    )


def _ending(run: Run, cells: Cells) -> Element:
    cell = element("td.text", element(f"span.badge{_MOODS.get(run.ending, '')}", run.ending))
    if run.unfinished_at and run.ending in ("finished", "closed"):
        cell.append(element("div", "but not at", cells.parties(run.unfinished_at)))
    if run.abort:
        cell.append(element("div.tag", run.abort))
    return cell


def sums(found: Sequence[Sum], cells: Cells) -> Element:
    notable = heapq.nlargest(
        _LISTED_SUMS, found, lambda each: (not each.counted, len(each.left_out), each.span.seconds)
    )
    rows = (
        row(
            value(each.name, each.tag),
            _counted(each, cells),
            _left_out(each, cells),
            number(duration(each.span.seconds)),
            cells.party(each.slowest or ""),
            {True: "masked", False: "plain", None: ""}[each.masked],
            cells.party(each.receiver),
            **cells.zooming_to(each.receiver, each.span),
        )
        for each in sorted(notable, key=lambda each: each.span.start)
    )
    some = f" These are the {len(notable)} that lacked most or took longest, of {len(found):,}."
    return section(
        "sums",
        "Sums",
        "A sum lasts from its receiver's call, so the sites' own work counts too." + some * (len(notable) < len(found)),
        table(["Name and tag", "Counted", "Left out", "Time", "Slowest counted", "Kind", "Receiver"], rows, ""),
    )


def _counted(each: Sum, cells: Cells) -> Element:
    if each.failure:
        return element("td.text", badge("failed"), " ", each.failure)
    return element("td.text", cells.parties(each.counted) if each.counted else badge("not ended"))


def _left_out(each: Sum, cells: Cells) -> Element:
    by_reason: defaultdict[str, list[str]] = defaultdict(list)
    for party, reason in each.left_out.items():
        by_reason[reason].append(party)
    lines = (element("div", cells.parties(some), " ", element("span.tag", why)) for why, some in by_reason.items())
    return element("td.text", *lines)


def failures(history: History, cells: Cells) -> Element:
    found = [each for each in history.incidents if each.kind not in RECOVERIES]
    return _incidents("failures", "Failures and refusals", found, cells)


def recoveries(history: History, cells: Cells) -> Element:
    found = [each for each in history.incidents if each.kind in RECOVERIES]
    return _incidents("recoveries", "What the job got over", found, cells)


def _incidents(identifier: str, title: str, incidents: Sequence[Incident], cells: Cells) -> Element:
    rows: list[Element] = []
    seen: Counter[str] = Counter()
    for each in incidents:
        seen[each.kind] += 1
        if seen[each.kind] <= _INCIDENTS_OF_A_KIND:
            rows.append(
                row(
                    cells.at(each.time),
                    badge(each.kind),
                    cells.party(each.party),
                    cells.party(each.peer),
                    value(each.name, each.tag),
                    element("td.text.long", each.detail),
                    **cells.zooming_to(each.party, Span(each.time, 0)),
                )
            )
    unlisted = len(incidents) - len(rows)
    return section(
        identifier,
        title,
        f"The first {_INCIDENTS_OF_A_KIND} of each kind. The other {unlisted:,} are on the timeline."
        if unlisted
        else "In order of time. Each is a diamond on the timeline.",
        table(["At", "Kind", "Logged by", "Peer", "Name and tag", "What happened"], rows, "There were none."),
    )

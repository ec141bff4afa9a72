"""Lays out the report. Everything but the timeline can be read without its script."""

import base64
import hashlib
import heapq
from collections import Counter
from datetime import UTC, datetime
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from federation.audit.report.history import History, Span
from federation.audit.report.incidents import RECOVERIES
from federation.audit.report.markup import element, number, row, section, table
from federation.audit.report.timeline import party_colours, timeline_json
from federation.audit.report.totals import summarise
from federation.audit.report.wording import duration, size
from federation.audit.runs import describe_choice, run_name, runs_in
from federation.audit.verification import VerifiedLog

_RANKED_ROWS = 20
_INCIDENTS_OF_A_KIND = 100


def render_page(history: History) -> str:
    page = _Page(history)
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "timeline.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=policy),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", f"{page.summary.session} · fedbus audit report"),
        _verbatim("style", style),
    )
    marks = _verbatim("script", timeline_json(history, page.colours), type="application/json", id="marks")
    body = element("body", page.header(), page.main(), marks, _verbatim("script", script))
    return "<!doctype html>\n" + tostring(element("html", head, body, lang="en"), "unicode", method="html")


def _verbatim(tag: str, text: str, **attributes: str) -> Element:
    node = element(tag, **attributes)
    node.text = text
    return node


class _Page:
    def __init__(self, history: History) -> None:
        self._history, self.summary, self.colours = history, summarise(history), party_colours(history)

    def header(self) -> Element:
        history, summary = self._history, self.summary
        recoveries = sum(summary.incidents.get(kind, 0) for kind in RECOVERIES)
        problems = sum(summary.incidents.values()) - recoveries
        figures = [
            ("timeline", duration(history.seconds), "from first record to last", ""),
            ("slowest", f"{len(history.transfers):,}", "transfers", ""),
            ("links", size(sum(link.bytes for link in summary.links)), "sent", ""),
            ("incidents", f"{recoveries:,}", "repairs and restarts", ".recovery" * bool(recoveries)),
            ("incidents", f"{problems:,}", "refusals and failures", ".problem" * bool(problems)),
        ]
        began = f"{datetime.fromtimestamp(history.start, UTC):%Y-%m-%d %H:%M:%S} UTC"
        return element(
            "header",
            element("p.note", f"fedbus audit report · {began}"),
            element("h1", summary.session),
            *self._runs(),
            element(
                "nav",
                *(
                    element(f"a{mood}", element("strong", figure), label, href=f"#{target}")
                    for target, figure, label, mood in figures
                ),
            ),
        )

    def main(self) -> Element:
        pairs = self._waiting(), self._links(), self._longest_waits(), self._slowest()
        return element("main", self._timeline(), element("div.pairs", *pairs), self._incidents(), self._logs())

    def _runs(self) -> list[Element]:
        history = self._history
        if not history.has_runs:
            return []
        shown = element("p", f"This page shows {describe_choice(history.run)}.", id="run")
        if not history.other_runs:
            return [shown]
        names = (part for run in history.other_runs for part in (" ", element("code", run_name(run))))
        return [shown, element("p.note", "For another, give --run with one of:", *names, id="other-runs")]

    def _timeline(self) -> Element:
        controls = element(
            "div.controls",
            element("div.legend", *map(self._party, self.colours)),
            element("input", id="find", type="search", placeholder="Find a name or tag", aria_label="Find"),
            element("button", "Zoom in", id="zoom-in"),
            element("button", "Zoom out", id="zoom-out"),
            element("button", "Show all", id="show-all"),
        )
        return section(
            "timeline",
            "Timeline",
            "A bar has the colour of the peer at the other end. Drag to zoom, shift-drag to move, and point for "
            "details. Each party is drawn by its own clock.",
            controls,
            element("canvas", "A timeline of each party's waits and transfers. It needs JavaScript.", role="img"),
            element("div", id="tip", hidden=""),
            element("div", id="in-view", aria_live="polite"),
        )

    def _waiting(self) -> Element:
        longest = max((pair.seconds for pair in self.summary.waiting), default=0)
        rows = (
            row(
                self._party(pair.party),
                self._party(pair.peer),
                self._bar(pair.peer, longest, pair.alone_seconds, pair.seconds - pair.alone_seconds),
                number(duration(pair.seconds)),
                number(duration(pair.alone_seconds)),
            )
            for pair in self.summary.waiting
        )
        return section(
            "waiting",
            "Who waited for whom",
            "Alone, the solid part, is the time in which no other peer was still missing.",
            table(["Party", "Waited for", "", "In all", "Alone"], rows, "These logs show no fetches."),
        )

    def _links(self) -> Element:
        most = max((link.bytes for link in self.summary.links), default=0)
        rows = (
            row(
                self._party(link.sender),
                self._party(link.receiver),
                self._bar(link.sender, most, link.bytes),
                number(size(link.bytes)),
                number(f"{link.transfers:,}" + f" ({link.unconfirmed:,} unconfirmed)" * bool(link.unconfirmed)),
            )
            for link in self.summary.links
        )
        return section(
            "links",
            "Bytes per link",
            "As encoded, before compression and without resends.",
            table(["From", "To", "", "Bytes", "Transfers"], rows, "These logs show no transfers."),
        )

    def _longest_waits(self) -> Element:
        rows = (
            row(
                _value(wait.name, wait.tag),
                self._party(wait.party),
                self._party(wait.peer),
                number(duration(wait.span.seconds)),
                **self._zooming_to(wait.span),
            )
            for wait in heapq.nlargest(_RANKED_ROWS, self._history.waits, lambda wait: wait.span.seconds)
        )
        return section(
            "longest",
            "Longest waits",
            "Choose a row to see it on the timeline.",
            table(["Name and tag", "Party", "Waited for", "Time"], rows, "These logs show no fetches."),
        )

    def _slowest(self) -> Element:
        rows = (
            row(
                _value(each.statement.name, each.statement.tag),
                self._party(each.statement.sender),
                self._party(each.statement.receiver),
                number(size(each.statement.bytes)),
                number(duration(each.span.seconds)),
                **self._zooming_to(each.span),
            )
            for each in heapq.nlargest(_RANKED_ROWS, self._history.transfers, lambda each: each.span.seconds)
        )
        return section(
            "slowest",
            "Slowest transfers",
            "From the send to its receipt, so time for which the receiver was away counts too.",
            table(["Name and tag", "From", "To", "Bytes", "Time"], rows, "These logs show no transfers."),
        )

    def _incidents(self) -> Element:
        rows: list[Element] = []
        seen: Counter[str] = Counter()
        for each in self._history.incidents:
            seen[each.kind] += 1
            if seen[each.kind] <= _INCIDENTS_OF_A_KIND:
                rows.append(
                    row(
                        number(duration(each.time - self._history.start)),
                        element("span.badge.recovery" if each.kind in RECOVERIES else "span.badge.problem", each.kind),
                        self._party(each.party),
                        self._party(each.peer),
                        _value(each.name, each.tag),
                        element("td.text", each.detail),
                        **self._zooming_to(Span(each.time, 0)),
                    )
                )
        unlisted = sum(seen.values()) - len(rows)
        return section(
            "incidents",
            "Repairs and refusals",
            f"The first {_INCIDENTS_OF_A_KIND} of each kind. The other {unlisted:,} are on the timeline."
            if unlisted
            else "In order of time. Each is a diamond on the timeline.",
            table(["At", "Kind", "Logged by", "Peer", "Name and tag", "What happened"], rows, "There were none."),
        )

    def _logs(self) -> Element:
        rows = [
            row(
                self._party(log.party),
                number(f"{len(log.entries):,}"),
                number(f"{_signed_records(log):,}" if log.signers.listed else "no keys"),
                _ending(log),
            )
            for log in self._history.logs
        ]
        absent = self._history.absent
        rows += [row(self._party(party), number("0"), number(""), "Nothing of this run") for party in absent]
        others = sorted(self.colours.keys() - {log.party for log in self._history.logs} - set(absent))
        rows += [row(self._party(party), number(""), number(""), "No log given") for party in others]
        return section(
            "logs",
            "Logs",
            "Each one's chain and signatures were checked. A party with no log appears only as its peers saw it.",
            table(["Party", "Records", "Under a signature", "Ends in"], rows, ""),
        )

    def _party(self, party: str) -> Element:
        if party not in self.colours:
            return element("span", party)
        return element("span.party", party, style=f"--colour:{self.colours[party]}")

    def _bar(self, party: str, full: float, *parts: float) -> Element:
        pieces = (element("i", style=f"width:{part / (full or 1):.1%}") for part in parts)
        return element("td.bar", element("div", *pieces, style=f"--colour:{self.colours.get(party, 'grey')}"))

    def _zooming_to(self, span: Span) -> dict[str, object]:
        return {"data_start": round(span.start - self._history.start, 6), "data_seconds": span.seconds, "tabindex": 0}


def _signed_records(log: VerifiedLog) -> int:
    return sum(entry.number < log.signed_records for entry in log.entries)


def _ending(log: VerifiedLog) -> str:
    (run,), ending = runs_in(log.entries), "A close" if log.is_closed else "No close"
    return f"{ending}, with the run {'finished' if run.is_finished else 'unfinished'}" if run.id else ending


def _value(name: str, tag: str) -> Element:
    return element("td.text", element("bdi", name), " ", element("bdi.tag", tag))

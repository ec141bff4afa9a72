"""Lays out the report. Everything but the timeline can be read without its script."""

import base64
import hashlib
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from federation.audit.report import details, overview
from federation.audit.report.cells import Cells
from federation.audit.report.history import History
from federation.audit.report.incidents import RECOVERIES
from federation.audit.report.markup import element, section
from federation.audit.report.timeline import GREY, party_colours, timeline_json
from federation.audit.report.totals import Summary
from federation.audit.report.wording import duration, moment, size
from federation.audit.runs import describe_choice


def render_page(history: History, summary: Summary) -> str:
    cells = Cells(history.start, party_colours(history, summary))
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "timeline.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=policy),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", f"{summary.session} · fedbus audit report"),
        _verbatim("style", style),
    )
    marks = _verbatim("script", timeline_json(history, cells.colours), type="application/json", id="marks")
    content = _header(history, summary), _main(history, summary, cells)
    body = element("body", *content, marks, _verbatim("script", script))
    return "<!doctype html>\n" + tostring(element("html", head, body, lang="en"), "unicode", method="html")


def _verbatim(tag: str, text: str, **attributes: str) -> Element:
    node = element(tag, **attributes)
    node.text = text
    return node


def _header(history: History, summary: Summary) -> Element:
    left_out = summary.incidents.get("left out", 0)
    recoveries = sum(summary.incidents.get(kind, 0) for kind in RECOVERIES) - left_out
    problems = sum(summary.incidents.values()) - recoveries - left_out
    values, sums = sum(link.transfers for link in summary.links), sum(bool(each.counted) for each in summary.sums)
    carried = _counted(values, "value") + f", {_counted(sums, 'sum')}" * bool(sums)
    figures = [
        ("failures", f"{problems:,}", "failures and refusals", ".problem" * bool(problems)),
        ("parties", f"{left_out:,}", "times a party was left out", ".recovery" * bool(left_out)),
        ("recoveries", f"{recoveries:,}", "repairs and restarts", ".recovery" * bool(recoveries)),
        ("timeline", duration(history.seconds), "from first record to last", ""),
        ("links", size(sum(link.bytes for link in summary.links)), f"delivered: {carried}", ""),
    ]
    facts = "fedbus audit report", moment(history.start), describe_choice(history.run) * history.has_runs
    return element(
        "header",
        element("p.note", " · ".join(filter(None, facts))),
        element("h1", summary.session),
        element(
            "nav",
            *(
                element(f"a{mood}", element("strong", figure), label, href=f"#{target}")
                for target, figure, label, mood in figures
            ),
        ),
    )


def _counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def _main(history: History, summary: Summary, cells: Cells) -> Element:
    """What an operator looks for first comes first."""
    has_failed = any(kind not in RECOVERIES for kind in summary.incidents)
    sections = [
        overview.parties(summary.parties, cells),
        *[overview.runs(history, cells)] * history.has_runs,
        *[overview.sums(summary.sums, cells)] * bool(summary.sums),
        _timeline(cells),
        element(
            "div.pairs",
            details.waiting(summary.waiting, cells),
            details.links(summary.links, cells),
            details.longest_waits(history, cells),
            details.slowest(history, cells),
        ),
        overview.recoveries(history, cells),
    ]
    sections.insert(0 if has_failed else len(sections), overview.failures(history, cells))
    return element("main", *sections, details.logs(history, cells))


def _timeline(cells: Cells) -> Element:
    legend = [cells.party(party) for party, colour in cells.colours.items() if colour != GREY]
    if len(legend) < len(cells.colours):
        legend.append(element("span.party", "the others"))
    controls = element(
        "div.controls",
        element("div.legend", *legend),
        element("input", id="find", type="search", placeholder="Find a name, tag or party", aria_label="Find"),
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
        element("canvas", "A timeline of each party's waits, transfers and sums. It needs JavaScript.", role="img"),
        element(
            "div.controls",
            element("button", "Previous parties", id="previous"),
            element("button", "Next parties", id="next"),
            element("span.tag", id="drawn"),
            id="paging",
            hidden="",
        ),
        element("div", id="tip", hidden=""),
        element("div", id="in-view", aria_live="polite"),
    )

"""The pieces of which the page's tables are made."""

from collections.abc import Iterable, Mapping
from xml.etree.ElementTree import Element

from federation.audit.report.incidents import RECOVERIES
from federation.audit.report.markup import element, number
from federation.audit.report.timeline import GREY
from federation.audit.report.waits import Span
from federation.audit.report.wording import duration, in_order, visible

_NAMED_PARTIES = 4


class Cells:
    def __init__(self, start: float, colours: Mapping[str, str]) -> None:
        self._start, self.colours = start, colours

    def party(self, party: str) -> Element:
        if party not in self.colours:
            return element("span", party)
        colour = self.colours[party]
        return element("span.party", party, **({} if colour == GREY else {"style": f"--colour:{colour}"}))

    def parties(self, parties: Iterable[str]) -> Element:
        """Many are folded away."""
        if len(names := in_order(parties)) <= _NAMED_PARTIES:
            return element("span.parties", *(part for name in names for part in (" ", self.party(name))))
        listed = (f"{name} " for name in names)
        return element("details", element("summary", f"{len(names):,} parties"), *listed)

    def bar(self, party: str, full: float, *parts: float) -> Element:
        pieces = (element("i", style=f"width:{part / (full or 1):.1%}") for part in parts)
        return element("td.bar", element("div", *pieces, style=f"--colour:{self.colours.get(party, GREY)}"))

    def at(self, time: float) -> Element:
        return number(duration(max(0, time - self._start)))

    def zooming_to(self, party: str, span: Span) -> dict[str, object]:
        start, seconds = round(span.start - self._start, 6), round(span.seconds, 6)
        return {"data_party": visible(party), "data_start": start, "data_seconds": seconds, "tabindex": 0}


def value(name: str, tag: str) -> Element:
    return element("td.text", element("bdi", name), " ", element("bdi.tag", tag))


def count(amount: int) -> Element:
    """Zeros would hide the figures that matter."""
    return number(f"{amount:,}" if amount else "")


def badge(kind: str) -> Element:
    return element("span.badge.recovery" if kind in RECOVERIES else "span.badge.problem", kind)

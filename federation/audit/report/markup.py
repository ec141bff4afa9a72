"""HTML as a tree. Text enters it only as text nodes and attribute values, which the serialiser escapes."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from federation.audit.report.wording import visible

Content = Element | str


def element(selector: str, *children: Content, **attributes: object) -> Element:
    """`selector` is a tag and its classes, as in `td.number`."""
    tag, *classes = selector.split(".")
    node = Element(tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()})
    if classes:
        node.set("class", " ".join(classes))
    for child in children:
        if isinstance(child, Element):
            node.append(child)
        elif len(node):
            node[-1].tail = (node[-1].tail or "") + visible(child)
        else:
            node.text = (node.text or "") + visible(child)
    return node


def number(text: str) -> Element:
    return element("td.number", text)


def row(*cells: Content, **attributes: object) -> Element:
    made = (cell if isinstance(cell, Element) and cell.tag == "td" else element("td", cell) for cell in cells)
    return element("tr", *made, **attributes)


def table(headings: Sequence[str], rows: Iterable[Element], if_empty: str) -> Element:
    """Each heading takes its column's alignment. A column with a heading and nothing under it is hidden."""
    if not (body := list(rows)):
        return element("p.empty", if_empty)
    head = [
        element("th.number" if cell.get("class") == "number" else "th", heading)
        for heading, cell in zip(headings, body[0], strict=True)
    ]
    for column in zip(head, *body, strict=True):
        if column[0].text and not any("".join(cell.itertext()).strip() for cell in column[1:]):
            for cell in column:
                cell.set("hidden", "")
    return element("div.scroll", element("table", element("thead", element("tr", *head)), element("tbody", *body)))


def section(identifier: str, title: str, explanation: str, *content: Element) -> Element:
    return element("section", element("h2", title), element("p.note", explanation), *content, id=identifier)

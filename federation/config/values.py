"""Parsers for the values of a party file. Each takes a `Node` and says what fits when the value does not."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_type_hints
from urllib.parse import urlsplit

from federation.config.sources import BASE, Node
from federation.errors import ConfigError
from federation.party import Party, as_party

T = TypeVar("T")
Parser = Callable[[Node], T]

_SIZE_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in [("b", 1000), ("ib", 1024)]
}
_TIME_UNITS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def text(node: Node) -> str:
    if not (value := node.text()):
        raise node.error("must not be empty")
    return value


def path(node: Node) -> Path:
    return node.folder / os.path.expanduser(text(node))


def existing_file(node: Node) -> Path:
    if not (file := path(node)).is_file():
        raise node.error(f"there is no file {file}")
    return file


def identifier(node: Node) -> str:
    """Safe as part of a topic's name or a URL's path."""
    if not re.fullmatch(r"\w[\w.-]*", name := node.text(), re.ASCII):
        raise node.error(f"expected letters, digits, '-', '_' or '.', not {node.value!r}")
    return name


def boolean(node: Node) -> bool:
    return _TRUTH[one_of(*_TRUTH)(node)]


def count(node: Node) -> int:
    return int(_quantity(node, r"\d{1,15}", {"": 1}, "a whole number, 0 or more"))


def duration_or_zero(node: Node, fits: str = "a duration such as 0, 30s, 2m or 1h") -> float:
    return _quantity(node, r"\d{1,9}(?:\.\d+)?", _TIME_UNITS, fits)


def duration(node: Node) -> float:
    fits = "a duration above zero, such as 30s, 2m or 1h"
    if not (seconds := duration_or_zero(node, fits)):
        raise node.error(f"expected {fits}")
    return seconds


def size(at_least: int) -> Parser[int]:
    def parse(node: Node) -> int:
        amount = int(_quantity(node, r"\d{1,15}(?:\.\d+)?", _SIZE_UNITS, "a size such as 512KiB, 1MiB or 2GB"))
        if amount < at_least:
            raise node.error(f"expected at least {at_least} bytes, not {amount}")
        return amount

    return parse


def one_of(*choices: str) -> Parser[str]:
    def parse(node: Node) -> str:
        if (choice := node.text().lower()) not in choices:
            raise node.error(f"expected one of {', '.join(choices)}, not {node.value!r}")
        return choice

    return parse


def url(node: Node) -> str:
    """The error leaves the value out, since a URL may hold a password."""
    value = text(node)
    try:
        parts = urlsplit(value)
        stray_login = parts.netloc and "@" in parts.path + parts.query + parts.fragment
        if "://" in value and parts.scheme and parts.port != 0 and not stray_login:
            return value
    except ValueError:
        pass
    raise node.error(
        "expected a URL such as https://relay.example.org or amqp://user:${PASSWORD}@host:5672; "
        "a password with / ? or # must be percent-encoded or come from a variable"
    )


def party(node: Node) -> Party:
    written = node.text()
    try:
        return as_party(written)
    except ConfigError as error:
        raise node.error(str(error)) from None


def list_of(parse_item: Parser[T]) -> Parser[tuple[T, ...]]:
    def parse(node: Node) -> tuple[T, ...]:
        if not isinstance(node.value, list):
            raise node.error("expected a list, as in [first, second]")
        return tuple(map(parse_item, node.value))

    return parse


def one_or_more(parse_item: Parser[T]) -> Parser[tuple[T, ...]]:
    def parse(node: Node) -> tuple[T, ...]:
        if node.value == []:
            raise node.error("must not be empty")
        return list_of(parse_item)(node) if isinstance(node.value, list) else (parse_item(node),)

    return parse


def mapping_of(parse_item: Parser[T]) -> Parser[dict[str, T]]:
    return lambda node: {key: parse_item(item) for key, item in _entries(node).items()}


def section(shape: type[T]) -> Parser[T]:
    """Parses a mapping into a dataclass whose fields are `Annotated[type, parser]`."""

    def parse(node: Node) -> T:
        parsers = {key: hint.__metadata__[0] for key, hint in get_type_hints(shape, include_extras=True).items()}
        given: dict[str, Any] = {}
        for key, item in _entries(node).items():
            if key not in parsers:
                known = [*parsers] if node.key else [*parsers, BASE]
                hint = "".join(f" (did you mean {close}?)" for close in get_close_matches(key.lower(), known, n=1))
                raise item.error(f"unknown key{hint}; the keys here are {', '.join(known)}")
            if item.value is not None:
                given[key] = parsers[key](item)
        for field in dataclasses.fields(shape):  # type: ignore[arg-type]
            if field.name not in given and field.default is field.default_factory is dataclasses.MISSING:
                raise node.child(field.name).error("is required")
        return shape(**given)

    return parse


def _entries(node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise node.error("expected keys and values, as in {key: value}")
    return node.value


def _quantity(node: Node, number: str, units: Mapping[str, float], fits: str) -> float:
    match = re.fullmatch(rf"({number})\s*([a-z]*)", node.text().strip().lower().replace("_", ""))
    if not match or match[2] not in units:
        raise node.error(f"expected {fits}, not {node.value!r}")
    return float(match[1]) * units[match[2]]

"""The party file's `egress`: what its operator allows to leave."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated

from federation.config import values
from federation.config.sources import Node
from federation.party import Party

Patterns = tuple[str, ...]
"""In each, `*` stands for any text."""


def receiver(node: Node) -> str:
    return str(values.party(node)) if ":" in node.text() else values.text(node)


@dataclass(frozen=True)
class Rule:
    to: Annotated[Patterns, values.one_or_more(receiver)]
    names: Annotated[Patterns, values.one_or_more(values.text)]
    max_size: Annotated[int | None, values.size(at_least=1)] = None
    columns: Annotated[Patterns | None, values.one_or_more(values.text)] = None
    code: Annotated[bool, values.boolean] = False
    masked: Annotated[bool, values.boolean] = False

    def covers(self, party: Party, name: str) -> bool:
        return is_among(party, self.to) and matches(name, self.names)


def is_among(party: Party, receivers: Patterns) -> bool:
    return matches(party.role, receivers) or matches(str(party), receivers)


def matches(text: str, patterns: Patterns) -> bool:
    """Brackets and question marks stand for themselves, as in the column `weight [kg]`."""
    return text in patterns or any(
        fnmatchcase(text, re.sub(r"[?\[]", r"[\g<0>]", pattern)) for pattern in patterns if "*" in pattern
    )

"""Checks what a caller passes, before anything happens."""

import math
import operator
from collections.abc import Collection, Iterable
from numbers import Real

from federation.errors import ConfigError
from federation.party import Party, as_party

Parties = Party | str | Iterable[Party | str]
"""One party or several, each a `Party` or its text, such as `"guest:9999"`."""
Tag = str | int


def as_parties(parties: Parties, known: Collection[Party]) -> list[Party]:
    is_several = type(parties) is list or (isinstance(parties, Iterable) and not isinstance(parties, str))
    listed = list(map(as_party, parties if is_several else [parties]))  # type: ignore[arg-type]
    for party in listed:
        if party not in known:
            raise ConfigError(f"{party} is not among the parties: {', '.join(map(str, known))}", party)
    if len(listed) > 1 and len(set(listed)) < len(listed):
        raise ConfigError(f"a party is listed twice in {', '.join(map(str, listed))}")
    return listed


def check_waiting(timeout: object, progress: object) -> None:
    if not (timeout is None or (isinstance(timeout, Real) and not math.isnan(timeout))):
        raise ConfigError("the timeout must be a number of seconds, or None")
    if not (progress is None or callable(progress)):
        raise ConfigError("progress must be a function that takes a Progress")


def as_tag(tag: Tag) -> str:
    return str(operator.index(tag)) if hasattr(tag, "__index__") else as_text(tag, "tag")


def as_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise ConfigError(f"the {what} must be text, not {type(text).__name__}")
    try:
        return text.encode().decode()  # Also turns a subclass, such as an enum member, into plain text.
    except UnicodeEncodeError:
        raise ConfigError(f"the {what} holds half of a surrogate pair, which is not text") from None

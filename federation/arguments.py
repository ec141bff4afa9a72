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
    listed = []
    for each in parties if is_several else [parties]:  # type: ignore[union-attr]
        listed.append(party := each if isinstance(each, Party) else as_party(each))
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


def as_quorum(at_least: int | None, grace: float | None, parties: int, fewest: int = 0) -> tuple[int, float]:
    if (needed := parties if at_least is None else at_least) not in range(fewest, parties + 1):
        raise ConfigError(f"at_least must be a whole number from {fewest} to {parties}, the number of parties")
    if not (grace is None or (isinstance(grace, Real) and float(grace) >= 0)):
        raise ConfigError("grace must be a number of seconds, 0 or more, or None")
    return int(needed), math.inf if grace is None else float(grace)


def as_label(name: str, tag: Tag) -> tuple[str, str]:
    if hasattr(tag, "__index__"):
        tag = str(operator.index(tag))
    if type(name) is type(tag) is str and (name + tag).isascii():
        return name, tag
    return as_text(name, "name"), as_text(tag, "tag")


def as_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise ConfigError(f"the {what} must be text, not {type(text).__name__}")
    try:
        return text.encode().decode()  # Also turns a subclass, such as an enum member, into plain text.
    except UnicodeEncodeError:
        raise ConfigError(f"the {what} holds half of a surrogate pair, which is not text") from None

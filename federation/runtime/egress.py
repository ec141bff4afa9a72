"""Holds a value against what the party file lets leave. Under `egress`, one rule must allow all of it for each peer."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from federation.codec.contents import Contents
from federation.config import Config
from federation.config.egress import Rule, is_among, matches
from federation.errors import PolicyError
from federation.party import Party

_LISTED, _NAME_CHARS = 20, 120
_FORBIDDEN = "egress forbids this send: "
_CODE_ADVICE = "put it in a module that the peer has too, or give the rule `code: true`"


class Breach(NamedTuple):
    receiver: Party
    reason: str
    """For the audit log, which must not get the names of columns."""
    details: str = ""

    def error(self) -> PolicyError:
        return PolicyError(self.reason + self.details, self.receiver)


def barred_from_code(config: Config, name: str, receivers: Iterable[Party]) -> list[Party]:
    """Where there is `egress`, it alone decides, since a program may override `serialization`."""
    rules, others = config.egress, dict.fromkeys(receivers)
    others.pop(config.party, None)
    named = config.serialization.send_code_to
    if rules is not None:
        named = tuple(each for rule in rules if rule.code and matches(name, rule.names) for each in rule.to)
    return [party for party in others if not is_among(party, named)] if named else list(others)


def code_breach(config: Config, receiver: Party, problem: str) -> Breach:
    if config.egress is None:
        advice = f"put it in a module that the peer has too, or add {receiver} to serialization.send_code_to"
        return Breach(receiver, f"the value cannot go: {problem}, with all the globals that the code uses; {advice}")
    return Breach(receiver, f"{_FORBIDDEN}{problem}; {_CODE_ADVICE}")


class Permit:
    def __init__(self, rules: Sequence[Rule], name: str, receivers: Iterable[Party]) -> None:
        self._receivers: dict[tuple[Rule, ...], list[Party]] = {}
        """By the rules that cover them."""
        for party in receivers:
            self._receivers.setdefault(tuple(rule for rule in rules if rule.covers(party, name)), []).append(party)

    def breaches(self, contents: Contents, size: int, *, is_masked: bool = False) -> list[Breach]:
        """One for each receiver that may not have a value with these contents, of at least this size."""
        breaches = []
        for rules, receivers in self._receivers.items():
            if all(objections := [_objection(rule, contents, size, is_masked) for rule in rules]):
                reason = "; under another rule, ".join(dict.fromkeys(objections)) or "no rule has this peer and name"
                unlisted = [each for each in _columns(contents) if not all(_lists(rule, each) for rule in rules)]
                details = f". The columns that are not listed are {_listed(unlisted)}" if unlisted else ""
                breaches += [Breach(party, _FORBIDDEN + reason, details) for party in receivers]
        return breaches


def _objection(rule: Rule, contents: Contents, size: int, is_masked: bool) -> str:
    if rule.masked and not is_masked:
        return "it may leave only within a masked sum, by `contribute`"
    if contents.code and not rule.code:
        return f"it holds the code of {_listed(contents.code)}; {_CODE_ADVICE}"
    if contents.tables and rule.columns is None:
        return "it holds a table or frame, and the rule lists no `columns`"
    if forbidden := sum(not _lists(rule, column) for column in _columns(contents)):
        return f"the rule does not list {forbidden:,} of its columns"
    if contents.has_files and "*" not in (rule.columns or ()):
        return 'it holds a file, whose columns cannot be seen, and the rule lacks `columns: "*"`'
    if not all(_lists(rule, label) for label in contents.labels):
        return "it holds a pandas series or index with a name or an index that the rule does not list among `columns`"
    if rule.max_size is not None and size > rule.max_size:
        return f"it is larger than the rule's max_size of {rule.max_size:,} bytes"
    return ""


def _columns(contents: Contents) -> Iterable[str]:
    return dict.fromkeys(column for table in contents.tables for column in table)


def _lists(rule: Rule, column: str) -> bool:
    return matches(column, rule.columns or ())


def _listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.{_NAME_CHARS}}" for name in names]
    return ", ".join(shown[:_LISTED]) + (f" and {len(shown) - _LISTED:,} more" if len(shown) > _LISTED else "")

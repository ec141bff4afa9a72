"""Holds a value against the operator's `egress` rules. For each receiver, one rule must allow all of it."""

from collections.abc import Iterable, Sequence

from federation.codec.contents import Contents
from federation.config.egress import Rule, matches
from federation.errors import PolicyError
from federation.party import Party

_LISTED, _NAME_CHARS = 20, 120


class Permit:
    def __init__(self, rules: Sequence[Rule], name: str, receivers: Iterable[Party]) -> None:
        self._receivers: dict[tuple[Rule, ...], list[Party]] = {}
        """By the rules that cover them."""
        for party in receivers:
            self._receivers.setdefault(tuple(rule for rule in rules if rule.covers(party, name)), []).append(party)

    def breaches(self, contents: Contents, size: int) -> list[PolicyError]:
        """One for each receiver that may not have a value with these contents, of at least this size."""
        errors = []
        for rules, receivers in self._receivers.items():
            if all(objections := [_objection(rule, contents, size) for rule in rules]):
                reason = "; under another rule, ".join(dict.fromkeys(objections)) or "no rule has this peer and name"
                errors += [PolicyError(f"egress forbids this send: {reason}", party) for party in receivers]
        return errors


def _objection(rule: Rule, contents: Contents, size: int) -> str:
    if contents.code and not rule.code:
        advice = "put it in a module that the peer has too, or give the rule `code: true`"
        return f"it holds the code of {_listed(contents.code)}; {advice}"
    columns = dict.fromkeys(column for table in contents.tables for column in table)
    if rule.columns is None:
        if contents.tables:
            return f"it holds a table or frame, with the columns {_listed(columns)}, and the rule lists no `columns`"
    elif forbidden := [column for column in columns if not matches(column, rule.columns)]:
        return f"the rule does not list the columns {_listed(forbidden)}"
    elif contents.has_files and "*" not in rule.columns:
        return "it holds a file, whose columns cannot be seen, and the rule limits `columns`"
    if not all(matches(label, rule.columns or ()) for label in contents.labels):
        return "it holds a pandas series or index with a name or an index that the rule does not list among `columns`"
    if rule.max_size is not None and size > rule.max_size:
        return f"it is larger than the rule's max_size of {rule.max_size:,} bytes"
    return ""


def _listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.{_NAME_CHARS}}" for name in names]
    return ", ".join(shown[:_LISTED]) + (f" and {len(shown) - _LISTED:,} more" if len(shown) > _LISTED else "")

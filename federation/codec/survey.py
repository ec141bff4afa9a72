"""Lists all that a value names, without importing or building any of it, so that one refusal can say it all."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from federation.codec import instances, shipping
from federation.codec.allowlist import BUILT_IN
from federation.codec.layout import Manifest, PairsEntry, Pickled, section
from federation.codec.opcodes import PickleFile, check_opcodes
from federation.codec.policy import Policy, can_be_listed, is_printable_name
from federation.codec.presets import preset_for
from federation.codec.risks import risk_of
from federation.errors import UnsafePayloadError

_MAX_LISTED = 200
_OURS = {(instances.__name__, instances.set_state.__name__), ("federation.codec.values", "table_at")}


@dataclass(frozen=True)
class Needs:
    """What a receiver's `serialization` must say before a value can arrive."""

    allow: list[str]
    """The entries for `allow`."""
    code: list[str]
    """What travels only as code, for which the sender must be in `trust_code_from`."""
    globals: list[str] = field(default_factory=list)
    """The variables whose values would go along with the code, to a party in the sender's `send_code_to`."""


def survey(stream: memoryview, manifest: Manifest, policy: Policy) -> Needs:
    """What is needed beyond `policy`. Of a malformed pickle, it lists what comes before the fault."""
    named: set[tuple[str, str]] = set()
    code: set[tuple[str, str]] = set()
    for pickled in _pickles(manifest):
        named.update(name.rpartition(".")[::2] for name in pickled.classes)
        with suppress(Exception):
            check_opcodes(data := section(stream, pickled.pickle))
            unpickler = _Survey(PickleFile(data), buffers=repeat(b""), fix_imports=False)
            unpickler.named, unpickler.code = named, code
            unpickler.load()
    missing = {pair for pair in named if not (policy.permits(*pair) or policy.check_for(*pair))}
    listed = {pair for pair in missing if can_be_listed(".".join(pair))}
    code |= missing - listed
    return Needs(*(sorted(set(filter(is_printable_name, map(".".join, pairs)))) for pairs in (listed, code)))


def complete(refusal: UnsafePayloadError, needs: Needs) -> None:
    """Add to a refusal whatever else would be refused next."""
    first = str(refusal._refused)
    allow = sorted({*needs.allow, first} - set(needs.code))
    others = [name for name in (*allow, *needs.code) if name != first]
    presets = sorted(set(filter(None, map(preset_for, allow))))
    advice = []
    if presets:
        advice.append(f"For a fitted model, try {' and '.join(presets)} in serialization.allow")
    if risky := [name for name in allow if risk_of(name)]:
        advice.append(f"To allow {_listed(risky)} is to trust the peer with everything")
    if needs.code and others:
        advice.append(f"These can only travel as code, which needs trust_code_from: {_listed(needs.code)}")
    if allow and (others or presets):
        advice.append(f"All the names that serialization.allow lacks are: [{_listed(allow)}]")
    refusal.args = (". ".join([refusal.args[0], *advice]),)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED]) + f", and {len(names) - _MAX_LISTED:,} more" * (len(names) > _MAX_LISTED)


def _pickles(manifest: Manifest) -> Iterator[Pickled]:
    yield manifest.root
    for table in manifest.tables:
        if isinstance(table, PairsEntry):
            yield from (batch for _, batch in table.batches)


class _Survey(pickle.Unpickler):
    named: set[tuple[str, str]]
    code: set[tuple[str, str]]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (shipping.__name__, shipping.shipped.__name__):
            return self._note_shipped
        if (module, name) not in BUILT_IN and (module, name) not in _OURS:
            self.named.add((module, name))
        return _Anything

    def _note_shipped(self, module: Any, name: Any, has_name: Any, _code: Any) -> type:
        if type(module) is type(name) is str:
            (self.named if has_name else self.code).add((module, name))
        return _Anything


class _Absorbing(type):
    def __setitem__(cls, key: Any, value: Any) -> None:
        pass

    def extend(cls, items: Any) -> None:
        pass


class _Anything(metaclass=_Absorbing):
    """A class, a function and an instance at once."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        return cls

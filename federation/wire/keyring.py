"""The keys that a party uses and accepts, while keys change.

We accept a peer's listed key and those that follow from it by successions, and none that came before. So editing the
party file cuts off a stolen key, along with whatever it has vouched for. We write to a peer's newest key, and seal
and sign with our own newest. A peer that lists an older one learns the rest from `Envelopes.preamble`.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import msgspec

from federation.party import Party
from federation.wire.keys import PrivateKey, PublicKey

MOST_KEYS = 256
"""Of one party, in a line of successions."""

_LABEL = b"fedbus succession 1\0"


class Succession(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Two keys have one owner. Both sign, so that nobody can claim another's key as their old or their new one."""

    old: bytes
    new: bytes
    old_signature: bytes
    new_signature: bytes

    @classmethod
    def between(cls, old: PrivateKey, new: PrivateKey) -> "Succession":
        form = _LABEL + old.public.raw + new.public.raw
        return cls(old.public.raw, new.public.raw, old.sign(form), new.sign(form))

    def is_proven(self) -> bool:
        form, signatures = _LABEL + self.old + self.new, {self.old: self.old_signature, self.new: self.new_signature}
        return all(len(key) == 64 and PublicKey(key).has_signed(form, mark) for key, mark in signatures.items())


Successions = Mapping[str, Sequence[Succession]]
"""By party."""


def lineage(key: PublicKey, successions: Iterable[Succession]) -> list[PublicKey]:
    """The key and those that follow it, oldest first. Only the first successor of a key counts."""
    following = {each.old: each.new for each in reversed(list(successions))}
    keys = [key]
    while successor := following.pop(keys[-1].raw, None):
        keys.append(PublicKey(successor))
    return keys


class _Lineages(dict[Party, list[PublicKey]]):
    """The keys that we accept of each party, oldest first. One that is not listed has none."""

    def __init__(self, listed: Mapping[Party, PublicKey], successions: Successions) -> None:
        self._listed, self._successions = listed, successions

    def __missing__(self, party: Party) -> list[PublicKey]:
        key = self._listed.get(party)
        return self.setdefault(party, lineage(key, self._successions.get(str(party), ())) if key else [])


class Keyring:
    def __init__(
        self, me: Party, own: Sequence[PrivateKey], listed: Mapping[Party, PublicKey], learnt: Successions | None = None
    ) -> None:
        """`own` are oldest first."""
        self.own, self.listed = own, listed
        self.own_successions = [Succession.between(old, new) for old, new in pairwise(own)]
        self.successions = {**(learnt or {}), str(me): self.own_successions}
        self._lineages = _Lineages(listed, self.successions)
        self.accepted = self._lineages.__getitem__

    def changed_to(self, me: Party, fresh: "Keyring") -> "Keyring":
        """The keys of a party file that was read again, with what we have learnt."""
        return Keyring(me, fresh.own, fresh.listed, self.successions)

    def would_extend(self, party: Party, succession: Succession) -> bool:
        keys = self.accepted(party)
        is_next = 0 < len(keys) < MOST_KEYS and keys[-1].raw == succession.old
        return is_next and all(key.raw != succession.new for key in keys) and succession.is_proven()

    def extend(self, party: Party, succession: Succession) -> None:
        known = [*self.successions.get(str(party), ()), succession]
        self.successions = {**self.successions, str(party): known}
        self._lineages[party] = lineage(self.listed[party], known)

"""Whose keys a log names, as they change, and which of them a party file confirms."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from federation.audit.entries import Entry
from federation.errors import CorruptDataError
from federation.wire.keyring import Succession, lineage
from federation.wire.keys import PublicKey

TrustedKeys = Mapping[str, Sequence[PublicKey]]
"""Each party's present and former keys."""


class Signers:
    def __init__(self) -> None:
        self.listed: dict[str, PublicKey] = {}
        """By the latest record that lists any."""
        self.ever_accepted: dict[str, dict[PublicKey, None]] = defaultdict(dict)
        """A peer's signature can be logged long after it was made."""
        self.successions: dict[str, dict[Succession, None]] = defaultdict(dict)
        self.used: dict[str, set[PublicKey]] = defaultdict(set)
        self.by_record: dict[int, PublicKey] = {}
        """The key of each peer's signature."""

    def take(self, entry: Entry, owner: str) -> None:
        """From a `connect` or `keys` record."""
        for party, successions in (entry.successions or {}).items():
            if not all(each in self.successions[party] or each.is_proven() for each in successions):
                raise CorruptDataError(f"was changed: the keys of {party!r} did not vouch for each other")
            self.successions[party] |= dict.fromkeys(successions)
        if entry.kind == "connect" or entry.peer is None:
            if (self.listed or entry.public_keys) and owner not in (entry.public_keys or {}):
                raise CorruptDataError("lists no key for the log's owner")
            self.listed = {party: PublicKey.parse(key) for party, key in (entry.public_keys or {}).items()}
        for party in self.listed:
            self.ever_accepted[party] |= dict.fromkeys(self.accepted(party))

    def accepted(self, party: str) -> list[PublicKey]:
        return lineage(self.listed[party], self.successions[party])

    def doubtful(self, trusted: TrustedKeys) -> list[str]:
        """The parties for which some signature was made with a key that is not confirmed."""
        return [party for party, keys in self.used.items() if not keys <= self.confirmed(party, trusted)]

    def confirmed(self, party: str, trusted: TrustedKeys) -> set[PublicKey]:
        return same_owner(trusted.get(party, ()), self.successions[party])

    def check_latest(self, owner: str, trusted: TrustedKeys) -> None:
        """Otherwise anyone could add a record with a key of their own, and sign for all that came before."""
        for party in {owner, *self.listed}.intersection(trusted):
            if self.listed.get(party) not in self.confirmed(party, trusted):
                advice = "if that is a key it used to have, add it to that party's former_keys"
                raise CorruptDataError(f"lists other public keys than the party file does, for {party!r}; {advice}")
        if trusted and not self.listed:
            raise CorruptDataError("lists no public keys, and the party file does")


def same_owner(keys: Iterable[PublicKey], successions: Iterable[Succession]) -> set[PublicKey]:
    """These keys, and those that are joined to them by successions in either direction."""
    joined: dict[bytes, list[bytes]] = defaultdict(list)
    for each in successions:
        joined[each.old].append(each.new)
        joined[each.new].append(each.old)
    found = [key.raw for key in keys]
    for key in found:
        found += joined.pop(key, ())
    return set(map(PublicKey, found))

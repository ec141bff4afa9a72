"""Who takes part in a job."""

from dataclasses import dataclass
from operator import attrgetter

from federation.errors import ConfigError


@dataclass(frozen=True, order=True, init=False)
class Party:
    """A role held by an organisation, written `guest:9999`. One id may hold several roles."""

    role: str
    party_id: str

    def __init__(self, role: str, party_id: str | int) -> None:
        if not _is_word(role) or ":" in role or not (type(party_id) is int or _is_word(party_id)):
            raise ConfigError(f"role {role!r} and id {party_id!r} do not make a party such as guest:9999")
        object.__setattr__(self, "role", role)
        object.__setattr__(self, "party_id", str(party_id))

    # Parties are looked up a dozen times for each value, and a method in Python would take twice as long.
    __hash__ = property(attrgetter("party_id.__hash__"))

    def __str__(self) -> str:
        return f"{self.role}:{self.party_id}"


def as_party(party: object) -> Party:
    if isinstance(party, Party):
        return party
    if isinstance(party, str) and ":" in party:
        role, _, party_id = party.partition(":")
        return Party(role.strip(), party_id.strip())
    raise ConfigError(f"{party!r} is not a party; write role:id, as in guest:9999")


def _is_word(text: object) -> bool:
    return isinstance(text, str) and text.isprintable() and text == text.strip() != ""

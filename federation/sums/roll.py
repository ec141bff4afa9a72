"""Which sites the arbiter still counts on, why not on the others, and whether another attempt could do better."""

from collections import Counter
from collections.abc import Iterable

from federation.errors import ConfigError, FederationError, PeerAbortedError, PeerLostError
from federation.party import Party
from federation.sums.messages import Absent
from federation.wire.frames import as_reason

_MOST_STRIKES, _LISTED = 3, 5


class TooFewError(Exception):
    """This attempt cannot go on."""


class Roll:
    def __init__(self, sites: list[Party], met: dict[str, bytes]) -> None:
        self.sites, self.met = sites, met
        """With the process of each that has been in this sum. If that does not answer at once, it has gone on."""
        self.reasons: dict[Party, FederationError] = {}
        """Of those who are out of this attempt, the latest last. One that names no peer is fit to tell the site."""
        self._excluded: set[Party] = set()
        """From all the attempts of this call."""
        self._strikes, self._accusations = Counter[Party](), dict[Party, list[str]]()
        self._is_under_way = self._has_changed = False

    def begin_attempt(self) -> None:
        self.reasons = {party: error for party, error in self.reasons.items() if party in self._excluded}
        self._is_under_way = self._has_changed = False

    def on_all_invited(self) -> None:
        """Those who were late may make up for a loss from here on."""
        self._is_under_way = True

    def present(self, parties: Iterable[Party]) -> list[Party]:
        return [party for party in parties if party not in self.reasons]

    def leave_out(self, party: Party, error: FederationError) -> None:
        """Of this attempt."""
        self.reasons.pop(party, None)
        self.reasons[party] = error

    def strike(self, party: Party, error: FederationError) -> None:
        """It may be in the next attempt, but cannot spoil every one."""
        self._strikes[party] += 1
        self._has_changed = True
        (self.leave_out if self._strikes[party] < _MOST_STRIKES else self.exclude)(party, error)

    def exclude(self, party: Party, error: FederationError) -> None:
        self._excluded.add(party)
        self._has_changed |= self._is_under_way
        self.leave_out(party, error)

    def on_absent(self, party: Party, absent: Absent) -> None:
        if absent.accused:
            self._accusations[party] = absent.accused
        if absent.may_return:
            self.strike(party, PeerLostError(as_reason(absent.reason)))
        else:
            self.exclude(party, PeerAbortedError(as_reason(absent.reason)))

    def may_retry(self, needed: int) -> bool:
        self._settle_accusations()
        return self._has_changed and len(set(self.sites) - self._excluded) >= needed

    def failure(self) -> FederationError:
        latest = list(reversed(self.reasons.items()))[:_LISTED]
        told = "".join(f"; {party}: {error.args[0]}" for party, error in latest)
        kind, party = (type(latest[0][1]), latest[0][0]) if latest else (PeerLostError, None)
        return kind(f"too few sites are left for the sum{told}", party)

    def _settle_accusations(self) -> None:
        """Nobody can tell who is right, so the site with the most quarrels goes, and among equals an accuser."""
        accusers, self._accusations = self._accusations, {}
        quarrels = [(one, other) for one, names in accusers.items() for other in self.sites if str(other) in names]
        while quarrels:
            counts = Counter(site for pair in quarrels for site in pair)
            worst = max(counts, key=lambda site: (counts[site], site in accusers))
            accuser = next((one for one, other in quarrels if other == worst), None)
            problem = ConfigError(f"{accuser} has no key for it, or cannot open its shares")
            self.exclude(worst, problem if accuser else self.reasons[worst])
            quarrels = [pair for pair in quarrels if worst not in pair]

"""Which sites the arbiter still counts on, why not on the others, and whether another attempt could do better."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from federation.errors import ConfigError, FederationError, PeerAbortedError, PeerLostError, TransferTimeoutError
from federation.party import Party
from federation.sums.messages import Absent
from federation.wire.frames import as_reason

_MOST_STRIKES, _LISTED = 3, 5
_PLAINLY = {
    TransferTimeoutError: "it did not answer in time",
    PeerAbortedError: "it aborted",
    PeerLostError: "it was lost",
}


class TooFewError(Exception):
    """This attempt cannot go on."""


class Roll:
    def __init__(self, sites: list[Party], met: dict[str, bytes]) -> None:
        self.sites, self.met = sites, met
        """With the process of each that has been in this sum. If that does not answer at once, it has gone on."""
        self.reasons: dict[Party, FederationError] = {}
        """Of those who are out of this attempt, the latest last."""
        self._excluded: set[Party] = set()
        """From all the attempts of this call."""
        self._strikes, self._accusations = Counter[Party](), dict[Party, list[Party]]()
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
        if accused := [site for site in self.sites if str(site) in absent.accused and site not in self._excluded]:
            self._accusations[party], self._has_changed = accused, True
            self.leave_out(party, PeerLostError(as_reason(absent.reason)))
        elif absent.may_return:
            self.strike(party, PeerLostError(as_reason(absent.reason)))
        else:
            self.exclude(party, PeerAbortedError(as_reason(absent.reason)))

    def may_retry(self, needed: int) -> bool:
        self._settle_accusations()
        return self._has_changed and len(set(self.sites) - self._excluded) >= needed

    def plain_reason(self, party: Party) -> str:
        """Fit to tell the site. The transport's own errors speak of other sites too."""
        error = self.reasons[party]
        return _PLAINLY.get(type(error), f"the arbiter met {type(error).__name__}") if error.peer else error.args[0]

    def failure(self) -> FederationError:
        sharing = defaultdict[str, list[str]](list)  # One timeout is the reason for all who were late.
        for site, error in reversed(self.reasons.items()):
            sharing[error.args[0]].append(str(site))
        told = "".join(f"; {', '.join(names)}: {why}" for why, names in list(sharing.items())[:_LISTED])
        party = next(reversed(self.reasons), None)
        kind = type(self.reasons[party]) if party else PeerLostError
        return kind(f"too few sites are left for the sum{told}", party)

    def _settle_accusations(self) -> None:
        """Nobody can tell who is right, so the site with the most quarrels goes, and among equals an accuser."""
        accusers, self._accusations = self._accusations, {}
        quarrels = [(one, other) for one, others in accusers.items() for other in others]
        while quarrels:
            counts = Counter(site for pair in quarrels for site in pair)
            worst = max(counts, key=lambda site: (counts[site], site in accusers))
            accuser = next((one for one, other in quarrels if other == worst), None)
            problem = ConfigError(f"{accuser} has no key for it, or cannot open its shares")
            self.exclude(worst, problem if accuser else self.reasons[worst])
            quarrels = [pair for pair in quarrels if worst not in pair]

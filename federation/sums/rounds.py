"""The arbiter's way through one masked sum, from the keys to the revealed shares."""

from typing import Any, Self

from federation.errors import ConfigError, CorruptDataError
from federation.party import Party, as_party
from federation.sums.asking import Questions
from federation.sums.fixed_point import Bounds
from federation.sums.groups import OTHER_LAYOUT, too_small, willing
from federation.sums.layout import Layout
from federation.sums.masking import view_of
from federation.sums.masks import Lengths, Pause, Vector
from federation.sums.messages import (
    Delivery,
    Keys,
    Phase,
    Request,
    Revealed,
    Roster,
    Shares,
    Signature,
    Start,
    Survivors,
    Upload,
)
from federation.sums.roll import TooFewError
from federation.sums.site import Place
from federation.sums.unmasking import Tally


class MaskedSum:
    """Each step raises `TooFewError` unless `needed` sites are left, and as many as the shares need."""

    def __init__(self, questions: Questions, place: Place, layout: bytes, phase: Phase) -> None:
        """`layout` is a digest."""
        self._questions, self._context, self._digest = questions, place.context(layout, phase), layout
        self.tally, self._needed, self._shares = Tally(phase, []), 0, dict[Party, Shares]()

    def share(self, sites: list[Party], needed: int) -> Self:
        """Collects the keys, and then the shares."""
        questions, phase = self._questions, self.tally.phase
        keys = questions.ask(Start(phase), sites, Keys, max(1, needed), self._check_keys)
        members = willing({party: each.min_parties for party, each in keys.items()})
        for party in (each for each in keys if each not in members):
            questions.roll.strike(party, too_small(keys[party].min_parties))
        if not members:
            raise TooFewError
        self.tally.roster = [keys[party] for party in members]
        self._needed = max(needed, self.tally.threshold)
        self._shares = questions.ask(
            Roster(phase, self.tally.roster), members, Shares, self._needed, self._check_shares
        )
        return self

    def layout(self) -> Layout:
        """As the first site has it, for which a sum of bounds asks."""
        return Layout.decode(next(iter(self._shares.values())).layout)

    def upload(self, lengths: Lengths, bounds: Bounds | None = None) -> Vector:
        """The sum of what comes, with masks left in it."""
        tally, total, shares = self.tally, Vector.zeros(lengths), self._shares
        tally.sharers = list(map(str, shares))
        tally.view = view_of(self._context, tally.roster, tally.sharers, bounds)
        deliveries: dict[Party, Request] = {}
        for site in shares:
            sealed = {str(sender): each.sealed[str(site)] for sender, each in shares.items() if sender != site}
            deliveries[site] = Delivery(tally.phase, sealed, bounds)

        def add(party: Party, reply: Upload, parts: Any) -> None:
            total.add(Vector.received(parts, lengths))

        uploads = self._questions.ask(deliveries, shares, Upload, self._needed, add, is_upload=tally.phase == "values")
        tally.survivors = list(map(str, uploads))
        return total

    def certify(self) -> None:
        """Has the survivors sign their list. That also shows that enough are still there to reveal their shares."""
        tally, request = self.tally, Survivors(self.tally.phase, self.tally.survivors)
        self._questions.ask(
            request, survivors_of(tally), Signature, tally.threshold, tally.add_signature, needs_all=False
        )

    def bounds(self, layout: Layout, pause: Pause) -> Bounds:
        """The rest of a sum of bounds."""
        total = self.upload(Bounds.lengths(layout))
        self.certify()
        total.apply(self.tally.last_masks(reveal(self._questions, self.tally)), pause)
        return Bounds.summed(total, len(self.tally.survivors))

    def _check_keys(self, party: Party, keys: Keys, _: Any) -> None:
        if keys.party != str(party):
            raise CorruptDataError("it has sent keys in another's name")
        if keys.layout != self._digest:  # It was restarted with another value.
            raise ConfigError(OTHER_LAYOUT)

    def _check_shares(self, party: Party, reply: Shares, _: Any) -> None:
        if reply.sealed.keys() != {keys.party for keys in self.tally.roster} - {str(party)}:
            raise CorruptDataError("its shares are not for the sites of the sum")
        if self.tally.phase == "bounds" and Layout.decode(reply.layout).digest != self._digest:
            raise CorruptDataError("its keys and shapes are not those that it had announced")


def survivors_of(tally: Tally) -> list[Party]:
    return list(map(as_party, tally.survivors))


def reveal(questions: Questions, tally: Tally) -> dict[str, bytes]:
    """The secrets that remove the last masks. A site that has missed the signing may still help."""
    sites = survivors_of(tally)
    revealed = questions.ask(
        tally.certificate(), sites, Revealed, tally.threshold, tally.check_revealed, needs_all=False
    )
    return tally.secrets({str(party): each for party, each in revealed.items()})

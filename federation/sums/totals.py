"""One attempt at the arbiter, from the invitation to a total that it can store."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from federation.errors import ConfigError, CorruptDataError, LimitError
from federation.party import Party, as_party
from federation.sums.asking import Questions
from federation.sums.fixed_point import Bounds, Scale
from federation.sums.groups import Groups
from federation.sums.layout import Layout
from federation.sums.masks import Pause, Vector
from federation.sums.messages import Hello, Phase
from federation.sums.plain import PlainSum
from federation.sums.results import Aggregate, LeafSum, aggregate_of, check_libraries
from federation.sums.roll import TooFewError
from federation.sums.rounds import MaskedSum, survivors_of
from federation.sums.site import Place
from federation.sums.unmasking import Tally
from federation.sums.update import Update


class Summary(msgspec.Struct, array_like=True):
    layout: bytes
    counted: list[str]
    reasons: dict[str, str]
    """Why the others are not."""
    bounds: Bounds | None = None
    tally: Tally | None = None
    """If masks are left in the numbers."""


class Total(NamedTuple):
    summary: Summary
    numbers: Any

    def result(self, secrets: dict[str, bytes], pause: Pause) -> Aggregate:
        """It uses the numbers up, so that they and the result are not in memory side by side."""
        layout, tally, bounds = Layout.decode(self.summary.layout), self.summary.tally, self.summary.bounds
        parties = list(map(as_party, self.summary.counted))
        if tally and bounds:
            (vector := Vector(*self.numbers)).apply(tally.last_masks(secrets), pause)
            return aggregate_of(layout, *Scale(layout, bounds).decode(vector, len(parties)), parties, pause)
        (sums, weight) = self.numbers
        sums.reverse()
        return aggregate_of(layout, (LeafSum(*sums.pop()) for _ in layout.leaves), weight, parties, pause)


class Terms(NamedTuple):
    place: Place
    parties: list[Party]
    at_least: int
    is_masked: bool
    own: Update | None
    """What the arbiter contributes."""
    staging_limit: int


class Attempt:
    def __init__(self, questions: Questions, terms: Terms, pause: Pause, on_invited: Callable[[], None]) -> None:
        self._questions, self._roll, self._terms, self._pause = questions, questions.roll, terms, pause
        self._me, self._on_invited = as_party(terms.place.arbiter), on_invited

    def total(self) -> Total:
        """Raises `TooFewError` if another attempt is called for."""
        return self._masked() if self._terms.is_masked else self._plain()

    def _invite(self, add: Callable[[Party, Update], None] | None) -> tuple[bytes, list[Party]]:
        """The layout that wins, and who has it. `add` takes each value of a plain sum."""
        terms, groups = self._terms, Groups(self._terms.parties, self._me, self._terms.at_least)
        if terms.own:
            groups.add(self._me, terms.own.layout.digest)

        def take(party: Party, hello: Hello, value: Any) -> None:
            if hello.is_masked != terms.is_masked:
                raise ConfigError(f"it has masked={hello.is_masked}, and the arbiter has masked={terms.is_masked}")
            if add:
                if not (isinstance(value, tuple) and len(value) == 2):
                    raise CorruptDataError("its value is malformed")
                if (update := Update(*value)).layout.digest != hello.layout:
                    raise CorruptDataError("its keys and shapes are not those that it has announced")
                add(party, update)
            groups.add(party, hello.layout, hello.min_parties if terms.is_masked else 0)

        try:
            self._questions.invite(self._roll.sites, take, groups.missing, wants_values=not terms.is_masked)
        finally:
            for party, error in groups.left_out().items():
                self._roll.leave_out(party, error)
        self._on_invited()
        return groups.chosen()

    def _plain(self) -> Total:
        sums, layouts = dict[bytes, PlainSum](), dict[Party, Layout]()

        def add(party: Party, update: Update) -> None:
            layouts[party] = update.layout
            if (digest := update.layout.digest) not in sums:
                sums[digest] = PlainSum(update.layout)
            sums[digest].add(update, self._pause)

        if self._terms.own:
            add(self._me, self._terms.own)
        digest, counted = self._invite(add)
        return Total(self._summary(layouts[counted[0]], counted), sums.pop(digest).numbers())

    def _masked(self) -> Total:
        (digest, members), terms, pause = self._invite(None), self._terms, self._pause
        own, sites = terms.own if self._me in members else None, [party for party in members if party != self._me]
        if own and not sites:
            (alone := PlainSum(own.layout)).add(own, pause)
            return Total(self._summary(own.layout, members), alone.numbers())

        def begin(phase: Phase, sites: list[Party], needed: int = terms.at_least - bool(own)) -> MaskedSum:
            return MaskedSum(self._questions, terms.place, digest, phase).share(sites, needed)

        def with_own(bounds: Bounds) -> Bounds:
            return bounds.plus(Bounds.of(own)) if own else bounds

        measuring = begin("bounds", sites)
        check_libraries(layout := own.layout if own else measuring.layout())
        scale = Scale(layout, bounds := with_own(measuring.bounds(layout, pause)))
        if (size := 4 * scale.lengths.short + 8 * scale.lengths.long) > terms.staging_limit:
            raise LimitError(f"one masked value takes {size:,} bytes, and staging.limit is {terms.staging_limit:,}")
        summing = begin("values", measured := survivors_of(measuring.tally))
        vector, survivors = summing.upload(scale.lengths, bounds), survivors_of(summing.tally)
        if survivors != measured and not scale.suits(with_own(begin("check", survivors, 1).bounds(layout, pause))):
            raise TooFewError  # For this scale. The next attempt finds that of the sites that are left.
        summing.certify()
        if own:
            vector.add(scale.encode(own, str(self._me), pause))
        counted = [party for party in members if party in survivors or party == self._me]
        return Total(self._summary(layout, counted, bounds, summing.tally), vector.parts())

    def _summary(
        self, layout: Layout, counted: list[Party], bounds: Bounds | None = None, tally: Tally | None = None
    ) -> Summary:
        reasons = {str(party): self._roll.plain_reason(party) for party in self._terms.parties if party not in counted}
        return Summary(layout.encoded, list(map(str, counted)), reasons, bounds, tally)

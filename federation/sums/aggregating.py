"""`aggregate`: makes attempts until a sum comes out, and stores what a later process needs to give the same.

Until the sites are asked for their shares, a new attempt costs only time. After that they join no other, so the masked
total is stored first.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from federation.errors import (
    ConfigError,
    CorruptDataError,
    DuplicateTransferError,
    FederationError,
    LimitError,
    PeerAbortedError,
    TransferTimeoutError,
    advice_to_start_over,
)
from federation.party import Party, as_party
from federation.protocol import notes
from federation.runtime import log
from federation.runtime.calls import Call
from federation.runtime.dialogue import Dialogue, Subject
from federation.sums.asking import Arrivals, Questions
from federation.sums.fixed_point import Bounds, Scale
from federation.sums.groups import OTHER_LAYOUT, Groups
from federation.sums.layout import Layout
from federation.sums.masks import Vector
from federation.sums.messages import SUM_PREFIX, Hello, Phase, Verdict, decode, encode
from federation.sums.plain import PlainSum
from federation.sums.results import Aggregate, Total, aggregate_of, check_libraries
from federation.sums.roll import Roll, TooFewError
from federation.sums.rounds import MaskedSum, reveal, survivors_of
from federation.sums.site import Place
from federation.sums.unmasking import Tally
from federation.sums.update import Update

_PLAINLY = {TransferTimeoutError: "it did not answer in time", PeerAbortedError: "it aborted"}


class Record(msgspec.Struct, array_like=True):
    """What the arbiter must remember of a sum."""

    attempt: int = -1
    met: dict[str, bytes] = {}
    kept: str | None = None
    """The tag of its stored total."""
    secrets: dict[str, bytes] = {}
    counted: list[str] = []
    """Once it is over."""


class _Kept(msgspec.Struct, array_like=True):
    """What goes with a total's numbers."""

    layout: bytes
    counted: list[str]
    reasons: dict[str, str]
    """Why the others are not."""
    bounds: Bounds | None = None
    tally: Tally | None = None


def subject_of(name: str, tag: str) -> Subject:
    return "sum", name, tag


class Aggregation:
    def __init__(
        self,
        dialogue: Dialogue,
        call: Call,
        parties: list[Party],
        at_least: int,
        grace: float,
        own: Update | None,
        record: Record,
        *,
        is_masked: bool,
    ) -> None:
        self._dialogue, self._call, self._parties, self._at_least = dialogue, call, parties, at_least
        self._own, self._record, self._is_masked = own, record, is_masked
        self._me, self._pause = dialogue.config.party, dialogue.system.caller().pause
        self._place = Place(dialogue.config.session, dialogue.run, str(self._me), call.name, call.tag)
        self._roll = Roll([party for party in parties if party != self._me], record.met)
        self._questions = Questions(dialogue, call, self._roll, grace)
        self._kept_name = f"{SUM_PREFIX} total: {call.name}"
        self._total: tuple[_Kept, Any] | None = None
        if self._me in parties and own is None:
            self._roll.exclude(
                self._me, ConfigError("it must call contribute before aggregate, to be among the parties")
            )

    def run(self) -> Aggregate:
        record, dialogue = self._record, self._dialogue
        if record.kept is not None and (stored := dialogue.kept(self._kept_name, record.kept)):
            self._total = decode(stored[0], _Kept), stored[1]
        if record.counted:
            if not self._total:
                problem = "this sum was made before, and is no longer kept; save its result, or use a new tag"
                raise DuplicateTransferError(f"{problem}; {advice_to_start_over(dialogue.run)}")
            kept, result = self._total[0], self._result(*self._total)
        else:
            try:
                kept, numbers = self._make_attempts()
                result = self._result(kept, numbers)
            except BaseException as error:
                with suppress(FederationError):
                    self._tell_failure(error)
                raise
            record.counted = kept.counted
            self._report(kept)
        self._remember(syncs=dialogue.config.resume)
        self._tell_verdicts(kept)
        return result

    def _make_attempts(self) -> tuple[_Kept, Any]:
        while True:
            self._record.attempt += 1
            self._remember(syncs=True)  # No two attempts may have the same tags.
            self._questions.begin_attempt(self._record.attempt)
            with suppress(TooFewError):
                if self._total is None:
                    self._total = self._keep(*(self._masked_total() if self._is_masked else self._plain_total()))
                elif tally := self._total[0].tally:
                    self._invite_holders(tally)
                if tally := self._total[0].tally:
                    self._record.secrets = reveal(self._questions, tally)
                return self._total
            if not self._roll.may_retry(1 if self._total else self._at_least - bool(self._own)):
                raise self._roll.failure()

    def _invite_holders(self, tally: Tally) -> None:
        came = Arrivals(tally.threshold)
        self._questions.invite(survivors_of(tally), came.take, came.missing, needs_all=False)

    def _invite(self, add: Callable[[Party, Update], None] | None) -> tuple[bytes, list[Party]]:
        """The layout that wins, and who has it. `add` takes each value of a plain sum."""
        groups = Groups(self._parties, self._me, self._at_least)
        if self._own:
            groups.add(self._me, self._own.layout.digest)

        def take(party: Party, hello: Hello, value: Any) -> None:
            if hello.is_masked != self._is_masked:
                raise ConfigError(f"it has masked={hello.is_masked}, and the arbiter has masked={self._is_masked}")
            if add:
                if not (isinstance(value, tuple) and len(value) == 2):
                    raise CorruptDataError("its value is malformed")
                if (update := Update(*value)).layout.digest != hello.layout:
                    raise CorruptDataError("its keys and shapes are not those that it has announced")
                add(party, update)
            groups.add(party, hello.layout, hello.min_parties if self._is_masked else 0)

        try:
            self._questions.invite(self._roll.sites, take, groups.missing, wants_values=not self._is_masked)
        finally:
            for party, error in groups.left_out().items():
                self._roll.leave_out(party, error)
        self._remember(syncs=False)  # Whom we have met.
        return groups.chosen()

    def _plain_total(self) -> tuple[_Kept, Any]:
        sums, layouts = dict[bytes, PlainSum](), dict[Party, Layout]()

        def add(party: Party, update: Update) -> None:
            layouts[party] = update.layout
            if (digest := update.layout.digest) not in sums:
                sums[digest] = PlainSum(update.layout)
            sums[digest].add(update, self._pause)

        if self._own:
            add(self._me, self._own)
        digest, counted = self._invite(add)
        return self._describe(layouts[counted[0]], counted), sums[digest].numbers()

    def _masked_total(self) -> tuple[_Kept, Any]:
        digest, members = self._invite(None)
        own, sites = self._own if self._me in members else None, [party for party in members if party != self._me]
        if own and not sites:
            (alone := PlainSum(own.layout)).add(own, self._pause)
            return self._describe(own.layout, members), alone.numbers()

        def begin(phase: Phase, sites: list[Party], needed: int = self._at_least - bool(own)) -> MaskedSum:
            return MaskedSum(self._questions, self._place, digest, phase).share(sites, needed)

        measuring = begin("bounds", sites)
        check_libraries(layout := own.layout if own else measuring.layout())
        bounds = _with_own(measuring.bounds(layout, self._pause), own)
        scale, measured = Scale(layout, bounds), survivors_of(measuring.tally)
        if (size := 4 * scale.lengths.short + 8 * scale.lengths.long) > (limit := self._dialogue.config.staging.limit):
            raise LimitError(f"one masked value takes {size:,} bytes, and staging.limit is {limit:,}")
        total = (summing := begin("values", measured)).upload(scale.lengths, bounds)
        if len(survivors := survivors_of(summing.tally)) < len(measured):
            rest = _with_own(begin("check", survivors, 1).bounds(layout, self._pause), own)
            if not scale.suits(rest):
                raise TooFewError  # For this scale. The next attempt finds that of the sites that are left.
        summing.certify()
        if own:
            total.add(scale.encode(own, str(self._me), self._pause))
        counted = [party for party in members if party in survivors or party == self._me]
        return self._describe(layout, counted, bounds, summing.tally), total.parts()

    def _describe(self, layout: Layout, counted: list[Party], *masking: Any) -> _Kept:
        """It warns of those who are left out."""
        reasons = {}
        for party in (each for each in self._parties if each not in counted):
            error = self._roll.reasons[party]
            log.warning("%s", FederationError(f"the sum goes on without a party: {error.args[0]}", party, *self._label))
            reasons[str(party)] = _reason_for_site(error)
        return _Kept(layout.encoded, list(map(str, counted)), reasons, *masking)

    def _keep(self, kept: _Kept, numbers: Any) -> tuple[_Kept, Any]:
        dialogue, tag = self._dialogue, f"{self._call.tag}#{self._record.attempt}"
        may_be_wanted = kept.tally or dialogue.config.resume or dialogue.system.caller().can_be_cancelled
        if may_be_wanted and dialogue.keep((encode(kept), numbers), self._kept_name, tag):
            self._record.kept = tag
            self._remember(syncs=dialogue.config.resume)
        elif dialogue.config.resume:
            log.warning("staging has no room to keep the sum %r, tag %r, so a crash may lose it", *self._label)
        return kept, numbers

    def _result(self, kept: _Kept, numbers: Any) -> Aggregate:
        layout = Layout.decode(kept.layout)
        if kept.tally and kept.bounds:
            (total := Vector(*numbers)).apply(kept.tally.last_masks(self._record.secrets), self._pause)
            totals, weight = Scale(layout, kept.bounds).decode(total, len(kept.counted))
        else:
            totals, weight = [Total(*each) for each in numbers[0]], numbers[1]
        return aggregate_of(layout, totals, weight, list(map(as_party, kept.counted)), self._pause)

    def _report(self, kept: _Kept) -> None:
        for party, reason in kept.reasons.items():
            self._dialogue.note(notes.Refusal(party, *self._label, reason=f"left out of the sum: {reason}"))
        self._dialogue.note(notes.Sum(None, *self._label, parties=kept.counted, masked=self._is_masked))

    def _tell_verdicts(self, kept: _Kept) -> None:
        by_reason, questions = defaultdict[str, list[Party]](list), self._questions
        for party in self._roll.sites:
            by_reason[kept.reasons.get(str(party), "")].append(party)
        for reason, parties in by_reason.items():
            verdict = Verdict(kept.counted, reason, kept.layout if reason == OTHER_LAYOUT else b"")
            questions.tell(verdict, parties, self._record.attempt, self._call.tag)
        for party, tag in questions.sweep(lambda tag: bool(self._record_of(tag).counted)):
            record = self._record_of(tag)
            questions.tell(
                Verdict(record.counted, "it is not among the parties of the sum"), [party], record.attempt, tag
            )

    def _tell_failure(self, error: BaseException) -> None:
        dialogue, reason = self._dialogue, f"the sum has failed with {type(error).__name__}"
        dialogue.note(notes.Sum(None, *self._label, parties=[], masked=self._is_masked, reason=reason))
        self._remember(syncs=False)
        for party in self._roll.sites:
            detail = f", and {_reason_for_site(own)}" if (own := self._roll.reasons.get(party)) else ""
            verdict = Verdict([], reason + detail, b"", dialogue.incarnation_of(self._me) or b"")
            self._questions.tell(verdict, [party], self._record.attempt, self._call.tag)

    def _record_of(self, tag: str) -> Record:
        found = self._dialogue.recall(subject_of(self._call.name, tag))
        return decode(found[0], Record) if found else Record()

    def _remember(self, *, syncs: bool) -> None:
        self._dialogue.remember(subject_of(*self._label), encode(self._record))
        self._dialogue.commit(syncs=syncs)

    @property
    def _label(self) -> tuple[str, str]:
        return self._call.name, self._call.tag


def _reason_for_site(error: FederationError) -> str:
    """The transport's own errors tell of other sites too."""
    return _PLAINLY.get(type(error), f"the arbiter met {type(error).__name__}") if error.peer else str(error.args[0])


def _with_own(bounds: Bounds, own: Update | None) -> Bounds:
    return bounds.plus(Bounds.of(own)) if own else bounds

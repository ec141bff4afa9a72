"""`aggregate`: makes attempts until a sum comes out, and stores what a later process needs to give the same.

Until the sites are asked for their shares, a new attempt costs only time. After that they join no other, so the masked
total is stored first.
"""

from collections import defaultdict
from contextlib import suppress
from functools import partial

import msgspec

from federation.errors import (
    ConfigError,
    DuplicateTransferError,
    FederationError,
    TransferTimeoutError,
    advice_to_start_over,
)
from federation.party import Party, as_party
from federation.protocol.notes import Refusal
from federation.runtime import log
from federation.runtime.calls import Call
from federation.runtime.dialogue import Dialogue, Subject
from federation.sums.asking import Arrivals, Questions
from federation.sums.groups import OTHER_LAYOUT
from federation.sums.messages import Verdict, decode, encode, total_name
from federation.sums.notes import Sum
from federation.sums.results import Aggregate
from federation.sums.roll import Roll, TooFewError
from federation.sums.rounds import reveal, survivors_of
from federation.sums.totals import Attempt, Summary, Terms, Total


class Record(msgspec.Struct, array_like=True):
    """What the arbiter must remember of a sum."""

    attempt: int = -1
    met: dict[str, bytes] = {}
    kept: str | None = None
    """The tag of its stored total."""
    secrets: dict[str, bytes] = {}
    counted: list[str] = []
    """Once it is over."""


def subject_of(name: str, tag: str) -> Subject:
    return "sum", name, tag


class Aggregation:
    def __init__(self, dialogue: Dialogue, call: Call, terms: Terms, grace: float, record: Record) -> None:
        self._dialogue, self._terms, self._record, self._label = dialogue, terms, record, (call.name, call.tag)
        self._me, self._pause = dialogue.config.party, dialogue.system.caller().pause
        self._roll = Roll([party for party in terms.parties if party != self._me], record.met)
        self._questions, self._kept_name = Questions(dialogue, call, self._roll, grace), total_name(call.name)
        if self._me in terms.parties and terms.own is None:
            self._roll.exclude(self._me, ConfigError("it must call contribute before aggregate, to be counted"))

    def run(self) -> Aggregate:
        record, dialogue, total = self._record, self._dialogue, None
        if record.kept is not None and (stored := dialogue.kept(self._kept_name, record.kept)):
            total = Total(decode(stored[0], Summary), stored[1])
        if record.counted:
            if total is None:
                problem = "this sum was made before, and is no longer kept; save its result, or use a new tag"
                raise DuplicateTransferError(f"{problem}; {advice_to_start_over(dialogue.run)}")
            result = total.result(record.secrets, self._pause)
        else:
            try:
                total = self._make_attempts(total)
                result = total.result(record.secrets, self._pause)
            except BaseException as error:
                with suppress(FederationError):
                    self._tell_failure(error)
                raise
            record.counted = total.summary.counted
            self._report(total.summary)
        self._remember(syncs=dialogue.config.resume)
        self._tell_verdicts(total.summary)
        return result

    def _make_attempts(self, total: Total | None) -> Total:
        """With a `total`, only its masks are left to remove."""
        questions, terms = self._questions, self._terms
        while True:
            self._record.attempt += 1
            self._remember(syncs=True)  # No two attempts may have the same tags.
            questions.begin_attempt(self._record.attempt)
            with suppress(TooFewError):
                if total is None:
                    remember_whom_we_met = partial(self._remember, syncs=False)
                    self._keep(total := Attempt(questions, terms, self._pause, remember_whom_we_met).total())
                elif tally := total.summary.tally:
                    came = Arrivals(tally.threshold)
                    questions.invite(survivors_of(tally), came.take, came.missing, needs_all=False)
                if tally := total.summary.tally:
                    self._record.secrets = reveal(questions, tally)
                return total
            if not self._roll.may_retry(1 if total else terms.at_least - bool(terms.own)):
                raise self._roll.failure()

    def _keep(self, total: Total) -> None:
        dialogue, tag = self._dialogue, f"{self._label[1]}#{self._record.attempt}"
        may_be_wanted = total.summary.tally or dialogue.config.resume or dialogue.system.caller().can_be_cancelled
        if may_be_wanted and dialogue.keep((encode(total.summary), total.numbers), self._kept_name, tag):
            self._record.kept = tag
            self._remember(syncs=dialogue.config.resume)
        elif dialogue.config.resume:
            log.warning("staging has no room to keep the sum %r, tag %r, so a crash may lose it", *self._label)

    def _report(self, summary: Summary) -> None:
        for name, reason in summary.reasons.items():
            self._dialogue.note(Refusal(name, *self._label, reason=f"left out of the sum: {reason}"))
            error = self._roll.reasons.get(party := as_party(name))
            detail = error.args[0] if error and not isinstance(error, TransferTimeoutError) else reason
            log.warning("%s", FederationError(f"the sum goes on without a party: {detail}", party, *self._label))
        self._dialogue.note(Sum(None, *self._label, parties=summary.counted, masked=self._terms.is_masked))

    def _tell_verdicts(self, summary: Summary) -> None:
        by_reason, questions = defaultdict[str, list[Party]](list), self._questions
        for party in self._roll.sites:
            by_reason[summary.reasons.get(str(party), "")].append(party)
        for reason, parties in by_reason.items():
            verdict = Verdict(summary.counted, reason, summary.layout if reason == OTHER_LAYOUT else b"")
            questions.tell(verdict, parties, self._record.attempt, self._label[1])
        for party, tag in questions.sweep(lambda tag: bool(self._record_of(tag).counted)):
            verdict = Verdict((record := self._record_of(tag)).counted, "it is not among the parties of the sum")
            questions.tell(verdict, [party], record.attempt, tag)

    def _tell_failure(self, error: BaseException) -> None:
        dialogue, roll, reason = self._dialogue, self._roll, f"the sum has failed with {type(error).__name__}"
        dialogue.note(Sum(None, *self._label, parties=[], masked=self._terms.is_masked, reason=reason))
        self._remember(syncs=False)
        for party in roll.sites:
            detail = f", and {roll.plain_reason(party)}" if party in roll.reasons else ""
            verdict = Verdict([], reason + detail, b"", dialogue.incarnation_of(self._me) or b"")
            self._questions.tell(verdict, [party], self._record.attempt, self._label[1])

    def _record_of(self, tag: str) -> Record:
        found = self._dialogue.recall(subject_of(self._label[0], tag))
        return decode(found[0], Record) if found else Record()

    def _remember(self, *, syncs: bool) -> None:
        self._dialogue.remember(subject_of(*self._label), encode(self._record))
        self._dialogue.commit(syncs=syncs)

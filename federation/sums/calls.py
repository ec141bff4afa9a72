"""A connection's sums: which are under way or over, and what the arbiter contributes itself."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from federation.errors import RERUN_ADVICE, ConfigError, DuplicateTransferError, FederationError
from federation.party import Party
from federation.runtime.calls import Call
from federation.runtime.dialogue import Dialogue, Subject
from federation.sums.aggregating import Aggregation, Record, subject_of
from federation.sums.contributing import Contribution
from federation.sums.messages import asks_name, decode
from federation.sums.results import Aggregate
from federation.sums.site import Place, Pledge
from federation.sums.totals import Terms
from federation.sums.update import Update

_STANDING_SUMS = 2
"""The latest verdicts stay, for a site that loses its disk just then."""
_POLL_SECONDS = 0.02


class Sums:
    def __init__(self, dialogue: Dialogue) -> None:
        self._dialogue = dialogue
        self._under_way: dict[Subject, Call] = {}
        self._untaken: set[Subject] = set()
        """Those that are over, though their callers have not learnt how."""
        self._own: dict[Subject, Update] = {}
        self._last_failed: Subject = ()
        self._standing: deque[str] = deque()

    def contribute(self, call: Call, value: Any, arbiter: Party, weight: object, *, is_masked: bool) -> bool:
        if arbiter == self._dialogue.config.party:
            self._own[subject_of(call.name, call.tag)] = Update(value, weight).copy()
            return True
        contribution = Contribution(self._dialogue, call, arbiter, is_masked=is_masked)
        with self._taking(contribution.subject, call, arbiter) as (content, is_ours):
            pledge = decode(content, Pledge) if content else Pledge()
            if pledge.is_counted is None:
                return contribution.run(value, weight, pledge)
            self._check_repeat(contribution.subject, is_ours)
            return pledge.is_counted

    def aggregate(self, call: Call, parties: list[Party], at_least: int, grace: float, *, is_masked: bool) -> Aggregate:
        dialogue, config = self._dialogue, self._dialogue.config
        with self._taking(subject := subject_of(call.name, call.tag), call, None) as (content, is_ours):
            record = decode(content, Record) if content else Record()
            if record.counted or (record.kept and not is_ours):
                self._check_repeat(subject, is_ours)
            if subject in self._own and config.party not in parties:
                raise ConfigError(f"we have contributed to this sum, so list {config.party} among its parties")
            is_wanted = config.party in parties and record.kept is None
            own = self._await_own(subject, call) if is_wanted else None
            place = Place(config.session, dialogue.run, str(config.party), call.name, call.tag)
            terms = Terms(place, parties, at_least, is_masked, own, config.staging.limit)
            try:
                result = Aggregation(dialogue, call, terms, grace, record).run()
            except BaseException:
                if subject != self._last_failed:  # Only the latest is likely to be tried again.
                    self._own.pop(self._last_failed, None)
                self._last_failed = subject
                raise
            self._own.pop(subject, None)
            self._standing.append(asks_name(call.name, call.tag))
            while len(self._standing) > _STANDING_SUMS:
                dialogue.forget(config.party, self._standing.popleft())
            return result

    @contextmanager
    def _taking(self, subject: Subject, call: Call, peer: Party | None) -> Iterator[tuple[bytes, bool]]:
        """Yields what is remembered of it. Errors get the caller's name and tag, in place of a step's."""
        if self._under_way.setdefault(subject, call) is not call:
            raise DuplicateTransferError("another thread is in this sum", peer, call.name, call.tag)
        caller = self._dialogue.system.caller()
        try:
            yield self._dialogue.recall(subject) or (b"", False)
            caller.on_return(partial(self._untaken.discard, subject))
        except FederationError as error:
            error._about(error.peer or peer, call.name, call.tag)
            if not isinstance(error, DuplicateTransferError):
                self._untaken.add(subject)
            raise
        except BaseException:
            self._untaken.add(subject)
            raise
        finally:
            del self._under_way[subject]
        caller.if_cancelled(partial(self._untaken.add, subject))

    def _check_repeat(self, subject: Subject, is_ours: bool) -> None:
        if is_ours and subject not in self._untaken:
            raise DuplicateTransferError("the sum with this name and tag is over; use a new tag")
        if not (is_ours or self._dialogue.config.resume):
            raise DuplicateTransferError(f"an earlier process has made this sum; {RERUN_ADVICE}")

    def _await_own(self, subject: Subject, call: Call) -> Update | None:
        """Another thread or task may be about to contribute it."""
        system = self._dialogue.system
        signal, until = system.signal(), min(call.deadline, call.began + self._dialogue.config.timeouts.peer)
        while subject not in self._own and system.now() < until:
            self._dialogue.check_open()
            signal.sleep(_POLL_SECONDS)
        return self._own.get(subject)

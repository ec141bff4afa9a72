"""The arbiter's questions to its sites, and how long it waits for each answer."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from federation.errors import (
    BrokerError,
    ConfigError,
    CorruptDataError,
    EncodingError,
    FederationError,
    LimitError,
    PeerLostError,
    TransferTimeoutError,
)
from federation.party import Party
from federation.runtime.calls import Call
from federation.runtime.dialogue import Dialogue
from federation.runtime.download import Awaited
from federation.sums.messages import (
    INVITATION,
    ROLL_CALL,
    VERDICT,
    Absent,
    Ask,
    Hello,
    Invitation,
    Message,
    Position,
    Reply,
    Request,
    Verdict,
    asks_name,
    decode,
    encode,
    replies_name,
)
from federation.sums.roll import Roll, TooFewError

LEAST_GRACE_SECONDS = 3.0
"""For a site that has come in time, in each later step."""
_PATIENCE = 1.5
"""Times `timeouts.peer`, for a reply that takes no work. A site that is silent is found lost before that."""

_ARE_YOU_THERE = Invitation(wants_value=False)

_Reply = TypeVar("_Reply", bound=Reply)


class Arrivals(list[Party]):
    """Counts those who answer, for a step whose replies say nothing else."""

    def __init__(self, needed: int) -> None:
        self._needed = needed

    def take(self, party: Party, *_: object) -> None:
        self.append(party)

    def missing(self) -> int:
        return self._needed - len(self)


class _Step(NamedTuple):
    request: Request | Mapping[Party, Request]
    kind: type[Message]
    take: Callable[[Party, Any, Any], object]
    """It gets the reply and its numbers, and may raise to leave the site out."""
    missing: Callable[[], int]
    grace: float
    seconds: float
    on_timeout: Callable[[Party, FederationError], None]


class Questions:
    def __init__(self, dialogue: Dialogue, call: Call, roll: Roll, grace: float) -> None:
        self._dialogue, self._name, self._tag, self.roll, self._grace = dialogue, call.name, call.tag, roll, grace
        self._timeout, self._replies = call.deadline - call.began, replies_name(call.name)
        self._patience = _PATIENCE * dialogue.config.timeouts.peer
        self._position = Position(0, ROLL_CALL)

    def begin_attempt(self, attempt: int) -> None:
        self._position = Position(attempt, ROLL_CALL)
        self.roll.begin_attempt()
        if attempt:  # An earlier process may have left uploads on their way.
            self.sweep(lambda tag: tag == self._tag)
            for step in range(VERDICT):
                self._dialogue.omit(self._replies, Position(attempt - 1, step).tag(self._tag), self.roll.sites)

    def invite(
        self,
        sites: list[Party],
        take: Callable[[Party, Hello, Any], object],
        missing: Callable[[], int],
        *,
        wants_values: bool = False,
        needs_all: bool = True,
    ) -> None:
        """It waits for as long as the sites may be training."""
        attempt, grace = self._position.attempt, self._grace if needs_all else LEAST_GRACE_SECONDS
        if attempt:
            self._call_roll(sites, missing(), grace)
        self._position = Position(attempt, INVITATION)
        step = _Step(Invitation(wants_values), Hello, take, missing, grace, self._timeout, self.roll.leave_out)
        self._take_step(step, sites, is_unasked=not attempt)
        self.roll.on_all_invited()

    def ask(
        self,
        requests: Request | Mapping[Party, Request],
        sites: Iterable[Party],
        kind: type[_Reply],
        needed: int,
        check: Callable[[Party, _Reply, Any], object],
        *,
        is_upload: bool = False,
        needs_all: bool = True,
    ) -> dict[Party, _Reply]:
        """`check` may raise to leave a site out. Unless it `needs_all`, a site may miss this step and stay."""
        asked, replies = self.roll.present(sites), dict[Party, _Reply]()

        def take(party: Party, reply: _Reply, numbers: Any) -> None:
            check(party, reply, numbers)
            replies[party] = reply

        def on_timeout(party: Party, error: FederationError) -> None:
            if is_upload:  # It would be as slow the next time.
                self.roll.exclude(party, error)
            elif needs_all or len(replies) < needed:
                self.roll.strike(party, error)

        limits = self._limits(self._grace if needs_all else 0, math.inf if is_upload else self._patience)
        self._take_step(_Step(requests, kind, take, lambda: needed - len(replies), *limits, on_timeout), asked)
        return {party: replies[party] for party in asked if party in replies}

    def tell(self, verdict: Verdict, sites: list[Party], attempt: int, tag: str) -> None:
        """A site that was told before is not told again."""
        self._send(Ask(Position(attempt, VERDICT), verdict), sites, tag)

    def sweep(self, is_over: Callable[[str], bool]) -> list[tuple[Party, str]]:
        """Drops the replies that nobody is going to wait for. Returns who had sent them, and for which sum."""
        swept = []
        for party, label in self._dialogue.unfetched(self._replies):
            if is_over(tag := Position.sum_of(label)):
                swept.append((party, tag))
                with suppress(FederationError):
                    fetched = self._dialogue.next(self._replies, label, Awaited({party: None}, 0), -math.inf)
                    if fetched and tag == self._tag:
                        self._opened(party, fetched.value)
        return list(dict.fromkeys(swept))

    def _limits(self, grace: float, seconds: float) -> tuple[float, float]:
        return max(grace, LEAST_GRACE_SECONDS), min(max(self._timeout, LEAST_GRACE_SECONDS), seconds)

    def _call_roll(self, sites: list[Party], needed: int, grace: float) -> None:
        """A process that was in an earlier attempt is not training, so if it is still in the sum it answers at once."""
        roll = self.roll

        def is_same(party: Party) -> bool:
            return str(party) in roll.met and self._dialogue.incarnation_of(party) in (None, roll.met[str(party)])

        def on_timeout(party: Party, error: FederationError) -> None:
            if is_same(party):
                roll.exclude(party, PeerLostError("it has gone on without this sum, and does not contribute again"))

        asked = list(filter(is_same, candidates := roll.present(sites)))
        came, limits = Arrivals(needed - len(candidates) + len(asked)), self._limits(grace, self._patience)
        with suppress(TooFewError):  # Those who have restarted meanwhile may yet come.
            self._take_step(_Step(_ARE_YOU_THERE, Hello, came.take, came.missing, *limits, on_timeout), asked)

    def _take_step(self, step: _Step, sites: list[Party], *, is_unasked: bool = False) -> None:
        position, left = self._position, dict[Party, Absent]()
        self._position = position.next()
        assert position.step < VERDICT
        self._collect(step, position, sites, left, is_unasked=is_unasked)
        if left:
            self._collect(step, position.again(2), self._those_back(left, position.again(1)), None)
        if step.missing() > 0:
            raise TooFewError

    def _those_back(self, left: dict[Party, Absent], position: Position) -> list[Party]:
        """A site whose call raised may have made it again since."""
        back = Arrivals(0)
        step = _Step(_ARE_YOU_THERE, Hello, back.take, back.missing, math.inf, LEAST_GRACE_SECONDS, lambda *_: None)
        self._collect(step, position, list(left), None)
        for party in (each for each in self.roll.present(left) if each not in back):
            self.roll.on_absent(party, left[party])
        return back

    def _collect(
        self,
        step: _Step,
        position: Position,
        sites: list[Party],
        left: dict[Party, Absent] | None,
        *,
        is_unasked: bool = False,
    ) -> None:
        """The sites that say that they have left go into `left`, if that is given."""
        dialogue, tag = self._dialogue, position.tag(self._tag)
        if isinstance(step.request, Mapping):
            for party in self.roll.present(sites):
                self._send(Ask(position, step.request[party]), [party], self._tag)
        elif not is_unasked:
            self._send(Ask(position, step.request), self.roll.present(sites), self._tag)
        awaited = Awaited(dict.fromkeys(self.roll.present(sites)), 0, step.grace)
        deadline = dialogue.system.now() + step.seconds
        try:
            while (missing := step.missing()) <= len(awaited.pending) + len(left or ()):
                awaited.missing = min(missing, len(awaited.pending))
                if not (fetched := dialogue.next(self._replies, tag, awaited, deadline)):
                    break
                self._take(step, fetched.party, fetched.value, left)
                del fetched  # Its value may be large.
        except FederationError as error:
            if error.peer not in awaited.pending or error._may_pass or isinstance(error, BrokerError):
                raise
            failed = awaited.pending if isinstance(error, TransferTimeoutError) else [error.peer]
            awaited.failures |= dict.fromkeys(failed, error)
        finally:
            with suppress(FederationError):
                dialogue.omit(self._replies, tag, awaited.pending)
        for party, failure in awaited.failures.items():
            (step.on_timeout if isinstance(failure, TransferTimeoutError) else self.roll.exclude)(party, failure)

    def _take(self, step: _Step, party: Party, value: Any, left: dict[Party, Absent] | None) -> None:
        try:
            reply, numbers = self._opened(party, value)
            if isinstance(reply, step.kind):
                step.take(party, reply, numbers)
            elif not isinstance(reply, Absent):
                raise CorruptDataError("its reply is not what was asked for")
            elif reply.has_left and left is not None:
                left[party] = reply
            else:
                self.roll.on_absent(party, reply)
        except (ConfigError, CorruptDataError, EncodingError, LimitError) as error:
            self.roll.exclude(party, error)

    def _opened(self, party: Party, value: Any) -> tuple[Reply, Any]:
        head, numbers = value if isinstance(value, tuple) and len(value) == 2 else (None, None)
        reply: Reply = decode(head, Reply)
        if isinstance(reply, Hello | Absent):
            self.roll.met[str(party)] = reply.incarnation
        return reply, numbers

    def _send(self, ask: Ask, sites: list[Party], tag: str) -> None:
        label, deadline = (
            (asks_name(self._name, tag), ask.position.tag("")),
            self._dialogue.system.now() + self._patience,
        )
        try:
            if sites:
                self._dialogue.send(encode(ask), *label, sites, deadline, stands=True)
        except FederationError as error:
            if error.peer not in sites or isinstance(error, BrokerError):
                raise
            self.roll.exclude(error.peer, error)
            self._send(ask, [party for party in sites if party != error.peer], tag)

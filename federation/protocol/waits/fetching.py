"""One `get` or `gather`: who has answered, who has failed, and whether that is enough.

A value counts as fetched only in `finish`, after the driver has decoded it. So a call that raises takes nothing.
"""

import math
from collections.abc import Iterable, Mapping

from federation.codec.contents import Summary
from federation.config import Config
from federation.errors import (
    CorruptDataError,
    DuplicateTransferError,
    FederationError,
    PeerLostError,
    TransferTimeoutError,
)
from federation.party import Party
from federation.progress import Progress
from federation.protocol import notes
from federation.protocol.clock import GRACE_SECONDS
from federation.protocol.effects import Answers, Request
from federation.protocol.ledger import Ledger
from federation.protocol.listeners import ANSWERED, STAGED
from federation.protocol.peers.broker import Broker
from federation.protocol.peers.presence import Peer
from federation.protocol.receive.inbox import Inbox
from federation.protocol.receive.space import Space
from federation.protocol.rows import DELIVERED, FAILED, OMITTED, Label, Received, ReceiveState
from federation.protocol.waits.waiting import Wait, Waits
from federation.wire.frames import Need


class Fetch(Wait[Answers]):
    """Is over when each peer has answered or failed. It holds the answers until `finish` or `abandon`.

    One that only watches is over with the first answer, and is finished only if it has none.
    """

    what, need = "a value", Need.VALUE

    def __init__(
        self,
        waits: Waits,
        config: Config,
        ledger: Ledger,
        broker: Broker,
        inbox: Inbox,
        space: Space,
        request: Request,
    ) -> None:
        super().__init__(waits, request.name, request.tag, request.deadline)
        self._config, self._ledger, self._broker, self._inbox, self._space = config, ledger, broker, inbox, space
        self._request, self._dispensable, self._only_watches = request, 0, request.only_watches
        self._grace = request.grace
        """Until it has begun."""
        self._asked: dict[Label, Peer] = {}
        self._answers: dict[Label, tuple[Received, float]] = {}
        """With the time at which each was found."""
        self._failures: dict[Label, FederationError] = {}
        self._given_up: list[Label] = []
        """The failures that a value can still undo, if it comes while others are awaited."""
        self._pending: dict[Label, Peer] = {}
        self._unlooked: list[Label] = []
        self._claimed: list[Label] = []
        self._doubted: dict[Label, None] = {}
        """The answers that their senders may be about to replace."""

    def start(self, peers: Iterable[Peer]) -> None:
        request = self._request
        self.began = self._since = self._polled_at = self._judged_at = self._clock.now
        for peer in peers:
            self._asked[peer.name, request.name, request.tag] = peer
        self._dispensable = len(self._asked) - request.at_least
        if self._waits.scheduler.bursts:
            self._waits.scheduler.end_batching()
        try:
            if self._inbox.repeats.contested:
                self._raise_if_contested()
            self._look_for_all()
        except FederationError as error:
            self.give_up(error)
            raise
        if not (self._pending or self._doubted):
            self._result()

    def end(self) -> None:
        for topic in ANSWERED, STAGED:
            self._listeners.remove(topic, self._wake)
        super().end()

    def on_discarded(self, label: Label) -> None:
        if self._answers.pop(label, None):
            self._doubted.pop(label, None)
            self._unlooked.append(label)
            self._wake()

    def progress(self) -> list[Progress]:
        news = [
            Progress(self._asked[label].party, *label[1:], row.extent, row.extent)
            for label, (row, _) in self._answers.items()
        ]
        for label, peer in self._pending.items():
            for arrival in self._inbox.arrivals.named.get(label, ()):
                news.append(Progress(peer.party, *label[1:], *arrival.row().bytes_staged()))
        return news

    def give_up(self, error: BaseException) -> None:
        """The wait that ended a job is the one that its audit report most needs."""
        if isinstance(error, FederationError) and error.peer:
            self._note_failure(str(error.peer), error)
        self.end()

    def fail(self, party: Party, error: FederationError) -> None:
        """Raises the error if too few peers are left."""
        if len(self._failures) >= self._dispensable:
            raise error
        self._answers.pop(label := (str(party), self._request.name, self._request.tag), None)
        self._doubted.pop(label, None)
        self._release(self._asked[label])
        self._failures[label] = error

    def finish(self, summaries: Mapping[str, Summary]) -> dict[Party, FederationError]:
        """Returns why it has gone on without some peers."""
        is_transient = self._request.is_transient
        for label, (_, found_at) in self._answers.items():
            self._ledger.note_soon(notes.Fetch(*label, found_at - self._request.began, **summaries.get(label[0], {})))
            self._space.note_used(label) if is_transient else self._space.note_fetched(label)
        for label, error in self._failures.items():
            if not is_transient:  # That caller says so in its own words.
                self._ledger.log(f"going on without an answer: {error}")
            self._note_failure(label[0], error)
            self._space.omit([label])
            self._space.unclaim([label])
        self._claimed = []
        if self._space.is_trim_due:
            self._space.trim()
        return {self._asked[label].party: error for label, error in self._failures.items()}

    def abandon(self) -> None:
        self.end()
        self._space.unclaim(self._claimed)
        self._claimed = []

    def _advance(self) -> bool:
        for label in list(self._given_up):
            if label in self._space.values and label not in self._inbox.uncommitted:
                self._given_up.remove(label)
                del self._failures[label]
                self._look_for(label)
        for label in list(self._doubted):  # One that takes nothing has no claim, and so is not told.
            if self._space.find(label[0], self._answers[label][0].attempt) is None:
                self.on_discarded(label)
        while self._unlooked:
            self._look_for(self._unlooked.pop())
        if self._inbox.repeats.contested:
            self._raise_if_contested()
        if self._is_grace_due():
            self._deadline, self._grace = min(self._deadline, self._clock.now + self._grace), math.inf
        if self._doubted and self._holds_back():
            return False
        if not (self._pending and (self._answers or self._dispensable) and self._is_over()):
            return not self._pending
        for peer in () if self._only_watches and self._answers else list(self._pending.values()):
            key, limit = peer.silence_limit()
            problem = f"the peer has been silent for longer than timeouts.{key}, which is {limit:g} s"
            self.fail(peer.party, PeerLostError(problem, peer.party, self.name, self.tag))
        return True

    def _is_grace_due(self) -> bool:
        return self._grace < math.inf and len(self._answers) >= self._request.at_least

    def _holds_back(self) -> bool:
        for topic in ANSWERED, STAGED:
            self._listeners.add(topic, self._wake)
        for label in list(self._doubted):
            if not self._inbox.repeats.holds_back(self._asked[label], self._answers[label][0]):
                del self._doubted[label]
        return bool(self._doubted) and not self._makes_do()

    def _makes_do(self) -> bool:
        """One that only watches can leave the doubted answers for later, if it has another."""
        return self._only_watches and len(self._doubted) < len(self._answers)

    def _raise_if_contested(self) -> None:
        """One that can do without some parties leaves that to `flush` or `close`."""
        if not (self._dispensable or self._request.is_chosen):
            for error in filter(None, map(self._inbox.repeats.take_error, self._asked.values())):
                raise error

    def _is_over(self) -> bool:
        """With enough answers, it does not wait again for those who are known to be lost."""
        if self._only_watches and self._answers:
            return True
        if len(self._failures) + len(self._pending) > self._dispensable:
            return not self._pending
        return not self._pending or all(peer.is_lost(self._broker.echoed_at) for peer in self._pending.values())

    def _result(self) -> Answers:
        answers, left_out = [], self._doubted if self._doubted and self._makes_do() else ()
        for label, peer in self._asked.items():
            if label in self._answers and label not in left_out:
                answers.append((peer.party, self._answers[label][0]))
        self.result = answers
        return answers

    def _look_for_all(self) -> None:
        if not self._only_watches:
            for label, peer in self._asked.items():
                if label in self._space.claimed:
                    raise DuplicateTransferError("another thread is fetching this", peer.party, self.name, self.tag)
            self._claimed = list(self._asked)
            self._space.claim(self._claimed, self, is_sure=self._request.is_sure and len(self._asked) == 1)
        for label, peer in self._asked.items():
            # A resumed `gather` must give what it gave before, since what was computed from that has been sent.
            may_omit = self._config.resume and len(self._failures) < self._dispensable
            if may_omit and (omitted := self._ledger.find(OMITTED, label)) and omitted.process < self._ledger.process:
                problem = "an earlier process went on without it"
                self.fail(peer.party, TransferTimeoutError(problem, peer.party, self.name, self.tag))
            else:
                self._look_for(label)

    def _look_for(self, label: Label) -> None:
        row, peer = self._space.values.get(label) or self._ledger.find(DELIVERED, label), self._asked[label]
        if row is None or label in self._inbox.uncommitted:
            self._pending[label] = peer
            self._listeners.add(label, self._on_staged)
            self._await(peer)
        elif row.state is ReceiveState.RELEASED and row.reason and not row.process:
            raise CorruptDataError(row.reason, peer.party, self.name, self.tag)
        elif row.state >= ReceiveState.FETCHED and (problem := self._waits.judge.why_not_again(row)):
            raise DuplicateTransferError(problem, peer.party, self.name, self.tag)
        else:
            self._take(peer, row)

    def _take(self, peer: Peer, row: Received) -> None:
        self._answers[label := row.label] = row, self._clock.now
        is_current = peer.answered and not peer.farewell and row.header and row.header.origin == peer.origin
        if not (is_current or self._request.is_chosen) and self._inbox.repeats.holds_back(peer, row):
            self._doubted[label] = None
            if label in self._claimed:  # It must not be recorded as fetched meanwhile.
                self._space.unclaim([label])
                self._space.claim([label], self, is_sure=False)

    def _on_staged(self, label: Label) -> None:
        self._release(peer := self._asked[label])
        if row := self._space.values.get(label):
            self._take(peer, row)
        else:  # It was late, and released at once, or it was replaced.
            self._unlooked.append(label)
        if not (self._unlooked or self._pending or self._given_up or self._doubted or ANSWERED in self._listeners):
            self._result()
            self._wake(ends=True)
        elif self._unlooked or self._is_over() or self._is_grace_due():
            self._wake()

    def _release(self, peer: Peer) -> None:
        super()._release(peer)
        if self._pending.pop(label := (peer.name, self._request.name, self._request.tag), None):
            self._listeners.remove(label, self._on_staged)

    def _trouble_with(self, peer: Peer) -> FederationError | None:
        label = peer.name, self._request.name, self._request.tag
        if error := self._lack_of_room_for(peer, label) or self._inquire(peer):
            return error
        is_coming = label in self._inbox.arrivals.named or label in self._inbox.uncommitted
        last = None if is_coming else self._ledger.find(FAILED, label)
        if last and (last.is_superseded or self._has_stood(label, last.attempt, GRACE_SECONDS)):
            return self._waits.judge.failure_of(last)._about(peer.party, self.name, self.tag)
        return super()._trouble_with(peer)

    def _on_trouble(self, peer: Peer, error: FederationError) -> None:
        self.fail(peer.party, error)
        self._given_up.append((peer.name, self._request.name, self._request.tag))

    def _judge(self) -> None:
        if not (self._only_watches and self._answers):
            super()._judge()

    def _on_timeout(self, error: FederationError) -> None:
        for peer in () if self._only_watches and self._answers else list(self._pending.values()):
            self.fail(peer.party, error)

    def _note_failure(self, peer: str, error: FederationError) -> None:
        if asked := self._asked.get((peer, self._request.name, self._request.tag)):
            asked.excuse()
        seconds = self._clock.now - self._request.began
        self._ledger.note_soon(notes.Fetch(peer, self.name, self.tag, seconds=seconds, reason=type(error).__name__))

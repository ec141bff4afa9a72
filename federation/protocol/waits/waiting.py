"""Every call that blocks is a `Wait`, and ends with a reason when it has become hopeless."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from federation.captions import caption
from federation.errors import CorruptDataError, FederationError, TransferTimeoutError
from federation.progress import Progress
from federation.protocol.clock import GRACE_SECONDS, NEVER, Clock
from federation.protocol.effects import Emit, Pause, Result, Ticket, Wake
from federation.protocol.listeners import Listeners
from federation.protocol.peers.presence import Peer
from federation.protocol.peers.wants import Wants, want_of_value
from federation.protocol.receive.losses import Losses
from federation.protocol.rows import Label
from federation.protocol.send.scheduler import Scheduler
from federation.protocol.waits.judge import Judge
from federation.wire.frames import Need, Want

_FIRST_REPORT_SECONDS = 30.0
_SUSPENDED_SECONDS = 3.0
_FIRST_PAUSE_SECONDS, _JUDGING_SECONDS = 0.1, 0.05
_FULL_SHARE = 0.8
"""Of `timeouts.peer`, so that full staging is named rather than the silence of a sender that has left."""


class Waits(dict["Wait[Any]", Wake]):
    """Those that are under way, each with what wakes its call."""

    def __init__(
        self,
        clock: Clock,
        emit: Emit,
        listeners: Listeners,
        scheduler: Scheduler,
        judge: Judge,
        losses: Losses,
        wants: Wants,
    ) -> None:
        self.clock, self.emit, self.listeners, self.scheduler = clock, emit, listeners, scheduler
        self.judge, self.losses, self.wants = judge, losses, wants
        self.seconds: defaultdict[Peer, float] = defaultdict(float)
        """Spent waiting for each peer."""

    def wake_all(self) -> None:
        for wake in self.values():
            self.emit(wake)

    def awaited(self) -> dict[Peer, float]:
        """Since when each has been."""
        found: dict[Peer, float] = {}
        for wait in self:
            for peer, since in wait.peers.items():
                found[peer] = min(since, found.get(peer, since))
        return found

    def tell(self, peer: Peer) -> None:
        """What we wait for from it. A wait of a fast exchange is over before it would be told."""
        latest, wants = self.clock.now - self.clock.tick, dict[Hashable, Want]()
        for wait in self:
            if wait.need is not None and wait.peers.get(peer, math.inf) <= latest:
                is_named = wait.need is Need.VALUE  # The peer may never be meant to learn of what we are sending.
                wants[wait] = want_of_value(caption(wait.name, wait.tag)) if is_named else Want(wait.need)
        self.wants.tell(peer, wants)


class Wait(Ticket[Result]):
    what = ""
    need: Need | None = None
    """What its peers are told that it waits for."""
    is_brisk = False
    """Whether it is polled at each tick."""
    outlives_failure = False
    _pause, _reports, _asked_for = _FIRST_PAUSE_SECONDS / 2, 0, NEVER

    def __init__(self, waits: Waits, name: str | None, tag: str | None, deadline: float = math.inf) -> None:
        self._waits, self._clock, self._listeners = waits, waits.clock, waits.listeners
        self.name, self.tag, self._deadline = name, tag, deadline
        self.began = self._since = self._polled_at = self._judged_at = waits.clock.now
        self.peers: dict[Peer, float] = {}
        """Those waited for, and since when."""
        self._standing: dict[object, tuple[object, float]] = {}

    def poll(self, wake: Wake) -> Result | Pause:
        now, report, until = self._clock.now, None, math.inf
        if now - self._polled_at > _SUSPENDED_SECONDS:
            self._since = now  # We were the ones who were away.
        self._polled_at, self._waits[self] = now, wake
        if self._waits.scheduler.bursts:
            self._waits.scheduler.end_batching()
        is_over = self._advance()
        if not is_over and (now - self._judged_at >= _JUDGING_SECONDS or now >= self._deadline):
            self._judged_at = now
            self._check_our_side()
            self._judge()
            is_over = self._advance()
        if not is_over and now >= self._deadline:
            self._on_timeout(self._explained(TransferTimeoutError, f"timed out after {now - self.began:.1f} s"))
        if is_over or now >= self._deadline:
            self.end()
            return self._result()
        if now - self.began >= self._clock.tick:
            if now >= self._report_at():
                self._reports += 1
                report = self._explained(FederationError, f"{now - self.began:.0f} s so far")
            until = self._ask_ahead()
        longest = self._clock.tick if self.is_brisk else self._clock.idle_tick
        self._pause = min(2 * self._pause, max(longest, _FIRST_PAUSE_SECONDS))
        return Pause(min(now + self._pause, self._deadline, until), report)

    def progress(self) -> list[Progress]:
        return []

    def give_up(self, error: BaseException) -> None:
        self.end()

    def end(self) -> None:
        """It may be called again."""
        self._waits.pop(self, None)
        for peer in list(self.peers):
            self._release(peer)

    def _advance(self) -> bool:
        """Whether it is over. If not, it has said whom it waits for."""
        raise NotImplementedError

    def _result(self) -> Result:
        return None  # type: ignore[return-value]

    def _wake(self, topic: object = None, *, ends: bool = False) -> None:
        """With `ends`, it waits for no peer any more, and has its `result`."""
        if wake := self._waits.pop(self, None) if ends else self._waits.get(self):
            self._waits.emit(wake)

    def _report_at(self) -> float:
        return self.began + min(_FIRST_REPORT_SECONDS, self._clock.patience) * (1 << self._reports)

    def _ask_ahead(self) -> float:
        """Asks its peers just before it must explain itself, so that it says what is so. Returns when to be polled."""
        due_at = min(self._report_at(), self._deadline)
        if self._clock.now < (asks_at := due_at - min(GRACE_SECONDS, (due_at - self.began) / 2)):
            return asks_at
        if due_at != self._asked_for:
            self._asked_for = due_at
            for peer in self.peers:
                self._waits.wants.ask(peer)
        return math.inf

    def _judge(self) -> None:
        for peer in list(self.peers):
            if error := self._trouble_with(peer):
                self._on_trouble(peer, error)

    def _on_trouble(self, peer: Peer, error: FederationError) -> None:
        raise error

    def _on_timeout(self, error: FederationError) -> None:
        """It can wait no longer for any peer. If this returns, it makes do with what it has."""
        raise error

    def _wait_for(self, peers: Iterable[Peer]) -> None:
        wanted = dict.fromkeys(peers)
        for peer in list(self.peers):
            if peer not in wanted:
                self._release(peer)
        for peer in wanted:
            if peer not in self.peers:
                self._await(peer)

    def _await(self, peer: Peer) -> None:
        self.peers[peer] = self._clock.now
        if peer.met_at is None:
            peer.meet()
        peer.ping_if_unsure()
        if peer.farewell or not peer.is_listed:  # Otherwise nothing can be amiss so soon.
            self._judged_at = NEVER

    def _release(self, peer: Peer) -> None:
        self._waits.seconds[peer] += self._clock.now - self.peers.pop(peer, self._clock.now)
        if peer in (told := self._waits.wants.told) and self in told[peer]:
            self._waits.wants.take_back(peer, self)

    def _trouble_with(self, peer: Peer) -> FederationError | None:
        error = self._waits.judge.trouble_with(peer, max(self._since, self.peers.get(peer, NEVER)), self.what)
        return error and error._about(peer.party, self.name, self.tag)

    def _inquire(self, peer: Peer) -> FederationError | None:
        """For a wait for a value. It is hopeless if the peer has lost that value, or what it was to answer."""
        losses, problem = self._waits.losses, None
        losses.inquire(peer, self.name, self.tag, is_endless=self._deadline == math.inf)
        if lost := losses.lost_request(peer):
            problem = f"our {caption(lost.name, lost.tag)}, and it waits for us; send that again under a new tag"
        elif lost := losses.lost_value(peer, self.name, self.tag):
            tag = caption(lost.name, lost.tag).tag
            problem = f"its value with tag {tag!r:.80} halfway, and it waits for us; it must send that again"
        if self._has_stood((losses, peer), problem, self._clock.patience) and problem:
            return CorruptDataError(f"the peer's state_dir has lost {problem}", peer.party, self.name, self.tag)
        return None

    def _lack_of_room_for(self, peer: Peer, label: Label | None) -> FederationError | None:
        judge = self._waits.judge
        if self._has_stood(peer, judge.obstacle(peer, label), _FULL_SHARE * self._clock.timeouts.peer):
            return judge.staging_is_full()._about(peer.party, self.name, self.tag)
        return None

    def _has_stood(self, subject: object, fact: object, seconds: float) -> bool:
        """Whether this wait has seen the same `fact` about `subject` for that long."""
        now = self._clock.now
        earlier, since = self._standing.get(subject, (fact, now))
        self._standing[subject] = fact, since if earlier == fact else now
        return earlier == fact and now - since >= seconds

    def _check_our_side(self) -> None:
        judge, party = self._waits.judge, next((peer.party for peer in self.peers), None)
        if error := judge.trouble_with_disk(self.began):
            raise error._about(None, self.name, self.tag)
        if error := judge.trouble_with_broker(self._since):
            raise error._about(party, self.name, self.tag)
        deaf_since = judge.deaf_since()
        if deaf_since is not None and self._has_stood(judge, deaf_since, self._clock.timeouts.peer):
            self._on_timeout(judge.staging_is_full()._about(party, self.name, self.tag))

    def _explained(self, kind: type[FederationError], problem: str, peers: list[Peer] | None = None) -> FederationError:
        peers = peers or list(self.peers)
        text = self._waits.judge.explain(problem, self.what, peers)
        return kind(text, peers[0].party if peers else None, self.name, self.tag)

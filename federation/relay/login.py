"""One party's login to one session: what it may do, and its connection to the backend."""

import hmac
import ssl
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from federation.party import Party
from federation.relay import log
from federation.relay.intake import Intake
from federation.relay.members import Members
from federation.relay.metrics import Metrics
from federation.relay.outlet import Outlet
from federation.relay.quota import Quota
from federation.relay.request import BadRequestError, Request, hung_up
from federation.relay.spool import Held, Spool
from federation.relay.store import behind_the_relay, flush
from federation.wire.keys import PublicKey
from mq_backends import Backend, BackendError, RefusedError, Topic, TopicBusyError
from mq_backends.https.proofs import Secret
from mq_backends.https.protocol import HOLD_SECONDS, UNLISTED, WINDOW

_LATE_SECONDS, _EXPLAINING_SECONDS, _UNSEEN_SECONDS = 10, 5, 2
_REMEMBERED_NUMBERS, _MOST_UNLISTED = 1 << 14, 1024


@dataclass(frozen=True)
class Shared:
    """What all logins use."""

    members: Members
    quota: Quota
    spool: Spool
    metrics: Metrics


class Login:
    def __init__(
        self,
        party: Party,
        session: str,
        key: PublicKey,
        secret: Secret,
        heartbeat: float,
        backend: Backend,
        shared: Shared,
    ) -> None:
        self.name, self.party, self.session, self.key = secret.login, party, session, key
        self._secret, self._backend, self._shared = secret, backend, shared
        self._heartbeat, self._heard_at = heartbeat, time.monotonic()
        self._highest = self._seen = 0
        """The latter has a bit for each number of a request, counting down from the highest."""
        self.fault: BackendError | None = None
        self._lock, self._changing = threading.Lock(), threading.RLock()
        self.intake = Intake(partial(shared.spool.hold, party), self._store, self._flush)
        self._outlets: dict[int, Outlet] = {}
        self._numbers = count(1)
        self._known: dict[str, tuple[Party, Topic]] = {}
        self._unflushed: list[tuple[str, ...]] = []
        self.unlisted: dict[str, bool] = {}

    def deadline(self) -> float:
        """One that has ended stays a moment, to say why."""
        return self._heard_at + (_EXPLAINING_SECONDS if self.fault else 2 * self._heartbeat + _LATE_SECONDS)

    def accepts(self, proof: str, number: int, target: str) -> bool:
        """Each number counts once, and requests may overtake each other."""
        if not hmac.compare_digest(proof.encode(), self._secret.proof(number, target).encode()):
            return False
        with self._lock:
            if number > self._highest:
                step = min(number - self._highest, _REMEMBERED_NUMBERS)
                self._highest, self._seen = number, (self._seen << step) & ((1 << _REMEMBERED_NUMBERS) - 1)
            if (age := self._highest - number) >= _REMEMBERED_NUMBERS or self._seen >> age & 1:
                return False
            self._seen |= 1 << age
        if not self.fault:
            self._heard_at = time.monotonic()
        return True

    def check(self) -> None:
        if self.fault:
            raise type(self.fault)(str(self.fault))  # The same one would gather the frames of each thread.
        with behind_the_relay():
            self._backend.check()

    def outlets(self) -> list[Outlet]:
        return list(self._outlets.values())

    def reads(self, name: str) -> bool:
        return any(outlet.topic.name == name for outlet in self.outlets())

    def requests(self) -> list[Request]:
        """Those that are reading."""
        return [request for outlet in self.outlets() if (request := outlet.request)]

    def seems_dead(self) -> bool:
        """A party that is between two reads reports often, so that a restarted one need not wait for the deadline."""
        if requests := self.requests():
            return bool(hung_up(requests))
        return time.monotonic() - self._heard_at > _UNSEEN_SECONDS

    def subscribe(self, name: str) -> int:
        topic = self._own(name)
        with self._changing:
            self.check()
            if self.reads(name):
                raise TopicBusyError(f"{name} already has a reader")
            with behind_the_relay():
                loan = self._backend.borrow(topic, WINDOW)
            self._outlets[number := next(self._numbers)] = Outlet(topic, loan, self._shared.metrics.on_sent)
            return number

    def read(self, request: Request, number: int, received: int) -> None:
        if (outlet := self._outlets.get(number)) is None:
            raise TopicBusyError("that topic was released")
        try:
            outlet.serve(request, received, min(HOLD_SECONDS, self._heartbeat))
        except (BackendError, OSError) as error:
            if not outlet.is_closed:
                log.info(
                    "%s stopped reading: %s", self.party, "it has hung up" if isinstance(error, ssl.SSLError) else error
                )
                self.end(BackendError("the relay could not pass messages on"))
            if isinstance(error, OSError):
                raise
            if not request.is_answered:
                raise BackendError("the relay could not pass messages on") from None
        request.end_stream()

    def report(self, taken: dict[int, int], streaming: Sequence[int]) -> None:
        for number, outlet in list(self._outlets.items()):
            if number in streaming:
                outlet.on_streaming()
            if number in taken:
                with behind_the_relay():
                    self._shared.quota.on_taken(outlet.topic.name, outlet.settle(taken[number]))

    def release(self, number: int) -> None:
        with self._changing, behind_the_relay():
            if outlet := self._outlets.pop(number, None):
                outlet.close()
                self._backend.release(outlet.topic)

    def remove(self, names: Sequence[str]) -> None:
        topics = [self._own(name) for name in dict.fromkeys(names)]
        with self._changing:
            self.check()
            self._close_outlets()
            with behind_the_relay():
                self._backend.remove(topics)
        for topic in topics:
            self._shared.quota.on_taken(topic.name)

    def diagnose(self, name: str) -> str | None:
        found = self._find(name)
        if found is None or found[0] not in self._shared.members.keys:
            return UNLISTED
        return self._backend.diagnose(found[1])

    def end(self, fault: BackendError) -> None:
        """What was sent to it and not reported stays in the backend."""
        with self._lock:
            if is_first := self.fault is None:
                self.fault, self._heard_at = fault, time.monotonic()
        with self._changing:
            if is_first:
                self._close_outlets()
                self._backend.close()

    def close(self) -> None:
        """It waits for an upload that is being stored."""
        self.end(BackendError("the login has ended"))
        self.intake.close()
        with self._changing:
            self._on_flushed()

    def _close_outlets(self) -> None:
        while self._outlets:
            self._outlets.popitem()[1].close()

    def _find(self, name: str) -> tuple[Party, Topic] | None:
        if name not in self._known and (found := self._shared.members.find(self.session, name)):
            self._known[name] = found
        return self._known.get(name)

    def _own(self, name: str) -> Topic:
        if (found := self._find(name)) is None or found[0] != self.party:
            raise RefusedError(f"{name:.100} is not a topic of {self.party} in this session")
        return found[1]

    def _receivers(self, names: list[str], keep: bool) -> list[Topic]:
        """One party that is not listed must not end a job with the others, so its sender is only told."""
        members, topics = self._shared.members, []
        for name in dict.fromkeys(names):
            found = self._find(name)
            if keep and not (found and found[0] in members.keys) and name not in self.unlisted:
                members.follow()  # It may have been added just now.
                found = self._find(name)
            if found and found[0] in members.keys:
                topics.append(found[1])
            elif keep and len(self.unlisted) < _MOST_UNLISTED:
                self.unlisted[name[:100]] = found is not None
            elif keep:
                raise RefusedError("the relay's file lists too few of this party's peers")
        return topics

    def _store(self, names: list[str], message: Held, keep: bool) -> None:
        if self.fault:
            self.check()
        if keep and len(names) != 1:
            raise BadRequestError("a message that is kept has one topic")
        if not (topics := self._receivers(names, keep)):
            return
        charged = tuple([topic.name for topic in topics])
        self._shared.quota.charge(str(self.party), charged, message.size, keep=keep, before_waiting=self._flush)
        self._unflushed.append(charged)
        with message.whole() as content, behind_the_relay():
            if len(topics) > 1:
                self._backend.share(topics, content)
            else:
                self._backend.publish(topics[0], content, keep=keep)
        self._shared.metrics.on_stored(message.size)

    def _flush(self) -> None:
        with behind_the_relay():
            flush(self._backend)
        self._on_flushed()

    def _on_flushed(self) -> None:
        while self._unflushed:
            self._shared.quota.on_stored(self._unflushed.pop())

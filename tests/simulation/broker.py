"""A broker in memory, and a backend that reaches it over a line of limited speed."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from mq_backends import Backend, BackendError, Handler, Settings, Taken, Topic, TopicBusyError
from tests.simulation.tasks import Process, Scheduler, SimulatedSignal

_HEARTBEAT_SECONDS = 3.0

Mangler = Callable[[str, Topic, bytes], list[tuple[float, bytes]]]
"""From a sender, a topic and a message to what the topic gets, each after a delay."""
Hook = Callable[[Sequence[Topic], bytes], None]


@dataclass
class Line:
    """One party's, to the broker."""

    party: str
    upload: float = math.inf
    usual_upload: float = math.inf
    download: float = math.inf
    latency: float = 0.001
    free_at: float = 0
    """When its latest upload will have crossed."""
    is_down: bool = False
    refuses_from: float = math.inf
    """The broker rejects this party's messages of at least that size."""
    connections: list["SimulatedBackend"] = field(default_factory=list)

    def cut(self) -> None:
        for connection in list(self.connections):
            connection.break_off("the connection was reset")


class Broker:
    def __init__(self, scheduler: Scheduler, mangle: Mangler = lambda sender, topic, message: [(0, message)]) -> None:
        self.scheduler, self.mangle = scheduler, mangle
        self.queues: dict[str, deque[tuple[bytes, bool]]] = {}
        """Each message with whether it outlasts a restart."""
        self.readers: dict[str, SimulatedSignal] = {}

    def put(self, topic: str, message: bytes, keep: bool) -> None:
        if keep or topic in self.queues:
            self.queues.setdefault(topic, deque()).append((message, keep))
            if reader := self.readers.get(topic):
                reader.set()

    def restart(self, *, is_wiped: bool) -> None:
        kept = {topic: deque(each for each in queue if each[1]) for topic, queue in self.queues.items()}
        self.queues = {} if is_wiped else kept


class SimulatedBackend(Backend):
    asks_keeper = True

    def __init__(self, settings: Settings, broker: Broker, line: Line, process: Process, before: Hook) -> None:
        """`before` is called for each message that it is given, and may kill."""
        super().__init__(settings)
        self._broker, self._line, self._process, self._before = broker, line, process, before
        process.sleep(2 * line.latency)
        if line.is_down:
            raise BackendError("connection refused")
        self._topics: dict[str, SimulatedSignal] = {}
        self._unconfirmed, self._free_at = 0, 0.0
        self._confirmed = SimulatedSignal(process)
        self._is_swallowed = False
        line.connections.append(self)

    def subscribe(self, topic: Topic, handler: Handler, *, prefetch: int | None = None) -> None:
        self._process.check()
        self.check()
        if topic.name in self._broker.readers:
            raise TopicBusyError(topic.name)
        self._broker.queues.setdefault(topic.name, deque())
        signal = self._broker.readers[topic.name] = self._topics[topic.name] = SimulatedSignal(self._process)
        self._process.spawn(lambda: self._read(topic.name, handler, signal))

    def release(self, topic: Topic) -> None:
        if signal := self._topics.pop(topic.name, None):
            del self._broker.readers[topic.name]
            signal.set()

    def publish(self, topic: Topic, message: bytes, *, keep: bool) -> None:
        self._send([topic], message, keep)

    def can_share(self) -> bool:
        return True

    def share(self, topics: Sequence[Topic], message: bytes) -> None:
        self._send(topics, message, keep=False)

    def _send(self, topics: Sequence[Topic], message: bytes, keep: bool) -> None:
        self._before(topics, message)
        self.check()
        now = self._broker.scheduler.now
        self._free_at = self._line.free_at = max(now, self._free_at) + len(message) / self._line.upload
        self._unconfirmed += 1
        self._broker.scheduler.later(
            self._free_at + self._line.latency - now, lambda: self._arrive(topics, message, keep)
        )

    def flush(self, timeout: float) -> bool:
        if self._unconfirmed and not self._fault:
            self._confirmed.sleep(timeout)
        self._process.check()
        self.check()
        return not self._unconfirmed

    def unconfirmed(self) -> int:
        return self._unconfirmed

    def is_prompt(self) -> bool:
        return self._line.upload == math.inf

    def remove(self, topics: Sequence[Topic], *, links: bool = True) -> None:
        self.check()
        for topic in topics:
            self.release(topic)
            self._broker.queues.pop(topic.name, None)

    def close(self) -> None:
        self.break_off("the connection is closed")

    def break_off(self, why: str) -> None:
        self._fail(BackendError(why))
        for name in list(self._topics):
            self.release(Topic(name))
        if self in self._line.connections:
            self._line.connections.remove(self)
        self._confirmed.set()

    def swallow(self, *, is_noticed: bool) -> None:
        """It carries nothing any more. Unless its heartbeats notice, only the product's own pings can."""
        self._is_swallowed = True
        if is_noticed:
            self._broker.scheduler.later(_HEARTBEAT_SECONDS, lambda: self.break_off("its heartbeats stopped"))

    def _arrive(self, topics: Sequence[Topic], message: bytes, keep: bool) -> None:
        broker = self._broker
        if self._fault or self._is_swallowed:
            return
        if len(message) >= self._line.refuses_from:
            return self._fail(BackendError("the broker could not store a message"))
        for topic in topics:
            for delay, each in broker.mangle(self._line.party, topic, message):
                if delay:
                    broker.scheduler.later(delay, partial(broker.put, topic.name, each, keep))
                else:
                    broker.put(topic.name, each, keep)
        self._unconfirmed -= 1
        if not self._unconfirmed:
            self._confirmed.set()

    def _read(self, topic: str, handler: Handler, signal: SimulatedSignal) -> None:
        def forget(entry: tuple[bytes, bool]) -> None:
            if self._topics.get(topic) is signal and (queue := self._broker.queues.get(topic)) and queue[0] is entry:
                queue.popleft()

        taken = Taken[tuple[bytes, bool]](self.keeper, forget)
        while self._topics.get(topic) is signal:
            if self._is_swallowed or len(queue := self._broker.queues.get(topic) or deque()) <= len(taken):
                taken.forget()
                signal.sleep(1 if taken else math.inf)
                continue
            entry = queue[len(taken)]
            if self._line.download < math.inf:
                self._process.sleep(len(entry[0]) / self._line.download)
            if self._topics.get(topic) is not signal or not handler(entry[0]):
                return
            taken.add(entry)

"""A topic is a durable queue on the default exchange, so client mode needs no admin rights.

A memory or disk alarm blocks a connection that publishes, and a slow handler one that reads. So publishing has a
connection of its own, and so has each topic that is read.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from pika import spec

from mq_backends.base import Backend, BackendError, Handler, Loan, RefusedError, Risk, TopicBusyError
from mq_backends.rabbitmq.connection import CLOSE_SECONDS, Connection, close_all
from mq_backends.rabbitmq.consuming import Borrower, Consumer
from mq_backends.rabbitmq.locking import connect_with_lock
from mq_backends.rabbitmq.management import management_api, policy_risks
from mq_backends.rabbitmq.naming import EXISTING_QUORUM_ARGUMENTS, QUEUE_ARGUMENTS, outbound_queue, queue_of
from mq_backends.rabbitmq.refusals import LimitError, MissingQueueError, QueueTypeError
from mq_backends.rabbitmq.shovels import Shovels
from mq_backends.settings import Replication, Settings, Topic

_UPKEEP_SECONDS, _STEP_SECONDS = 1.0, 0.01
_UNREAD_BYTES = 32 << 10
"""Confirms are left in the socket until this much is published. Reading each at once would hold up a reply."""

_Call = Callable[[Any], Any]


class RabbitBackend(Backend):
    asks_keeper = True
    can_lend = can_replicate = is_fork_safe = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._declared: set[str] = set()
        self._makes_quorum_queues = settings.queue_type == "quorum" and not settings.exchange
        self._consumers: dict[Topic, Consumer | Borrower] = {}
        self._admin = management_api(settings)
        self._shovels: Shovels | None = None
        self._queue_for = partial(queue_of, replication=settings.replication)
        self._unread_bytes = 0
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        """Unlike an event, it has no lock that Ctrl-C could leave held."""
        self._writing = Connection(settings, self._fail)
        try:
            self._writing.call(spec.Confirm.Select())
            threading.Thread(target=self._keep_up, name="fedbus-rabbitmq", daemon=True).start()
            if settings.replication:
                self._link(settings.replication)
        except BaseException:
            self.close()
            raise

    def subscribe(self, topic: Topic, handler: Handler, *, prefetch: int | None = None) -> None:
        with self._reading(topic) as connection:
            prefetch = prefetch or self.settings.prefetch
            self._consumers[topic] = Consumer(connection, topic.name, handler, self.keeper, prefetch)

    def borrow(self, topic: Topic, window: int) -> Loan:
        with self._reading(topic) as connection:
            borrower = self._consumers[topic] = Borrower(connection, topic.name, window)
        return borrower

    def release(self, topic: Topic) -> None:
        if consumer := self._consumers.pop(topic, None):
            consumer.stop(time.monotonic() + CLOSE_SECONDS)
            close_all([consumer.connection])

    def publish(self, topic: Topic, message: bytes, *, keep: bool) -> None:
        if self._fault:
            raise self._fault
        queue = self._queue_for(topic) if self.settings.replication else topic.name
        if keep and queue not in self._declared and not self.settings.exchange:
            if self._makes_quorum_queues:
                self._declare_quorum(queue, self._call_aside)
            else:
                # The broker takes a channel's frames in order, and an answer could be minutes away on a slow line.
                self._writing.tell(self._declaration(queue, nowait=True))
            self._declared.add(queue)
        self._writing.publish(queue, message, keep=keep)
        self._unread_bytes += len(message)
        if self._writing.unsent:
            self._wake_ups.put(None)

    def can_share(self) -> bool:
        return True

    def share(self, topics: Sequence[Topic], message: bytes) -> None:
        self.check()
        queues = list(map(self._queue_for, topics))
        for start in range(0, len(queues), step := self._writing.most_copies):
            first, *others = queues[start : start + step]
            self._writing.publish(first, message, keep=False, copies=others)
            self._unread_bytes += len(message)
        if self._writing.unsent:
            self._wake_ups.put(None)

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        self.check()
        while self._writing.confirms:
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._writing.read(min(left, _STEP_SECONDS))
            self.check()
        return True

    def unconfirmed(self) -> int:
        if self._unread_bytes >= _UNREAD_BYTES:
            self._writing.read(0)
            if not self._writing.confirms:
                self._unread_bytes = 0
        return len(self._writing.confirms.open)

    def is_prompt(self) -> bool:
        # The first publish to a quorum queue waits for the broker to declare it.
        return not (self._writing.unsent or self._makes_quorum_queues)

    def count_waiting(self, topic: Topic) -> int:
        with suppress(MissingQueueError), self._aside() as call:
            return int(call(spec.Queue.Declare(queue=topic.name, passive=True)).message_count)
        return 0

    def remove(self, topics: Sequence[Topic], *, links: bool = True) -> None:
        queues, replication = [topic.name for topic in topics], self.settings.replication
        for topic in list(self._consumers):
            self.release(topic)
        with self._aside() as call:
            if links and replication and replication.manage_links and self._shovels:
                outbound = [outbound_queue(topic, replication) for topic in replication.far_topics]
                self._await_shovelled(outbound)
                self._shovels.delete()
                queues += outbound
            for queue in queues:
                call((spec.Queue.Purge if self.settings.exchange else spec.Queue.Delete)(queue=queue))

    def close(self) -> None:
        self._fail(BackendError("the connection is closed"))
        consumers, self._consumers, deadline = list(self._consumers.values()), {}, time.monotonic() + CLOSE_SECONDS
        for consumer in consumers:
            consumer.stop(deadline)
        close_all([self._writing, *(consumer.connection for consumer in consumers)])
        self._wake_ups.put(None)

    def diagnose(self, topic: Topic) -> str | None:
        is_far = self._queue_for(topic) != topic.name
        return self._writing.alarm or (self._shovels.trouble(topic) if is_far and self._shovels else None)

    def review(self, topics: Sequence[Topic]) -> list[Risk] | None:
        queues = list(map(self._queue_for, topics))
        risks = policy_risks(self._admin, self.settings, queues) if self._admin else None
        try:  # A check reads one topic, and a job two.
            close_all([self._spare_connection()])
        except LimitError as error:
            return [
                Risk(str(error), "have the broker's operator raise it, unless this party's job is running"),
                *(risks or ()),
            ]
        return risks

    def count_nodes(self) -> int:
        with suppress(BackendError):  # It takes the `monitoring` tag.
            if self._admin:
                return len(self._admin.call("GET", "/api/nodes"))
        return 1

    def _keep_up(self) -> None:
        """Does for each connection whatever its user is not there to do."""
        writing, pause = self._writing, min(_UPKEEP_SECONDS, self.settings.heartbeat / 4)
        with suppress(BackendError):  # The connection has reported it.
            while True:
                if writing.unsent:
                    writing.push(pause)
                else:
                    with suppress(Empty):
                        self._wake_ups.get(timeout=pause)
                writing.keep_alive(unread_seconds=0)
                for consumer in list(self._consumers.values()):
                    with suppress(BackendError):  # It may have been released just now.
                        consumer.keep_up()

    def _link(self, replication: Replication) -> None:
        if not self.settings.exchange:
            self._declare_outbound([outbound_queue(topic, replication) for topic in replication.far_topics])
        if self._admin:
            self._shovels = Shovels(self._admin, self.settings, replication, self._writing.version)
            if replication.manage_links:
                self._shovels.create()

    def _declare_outbound(self, queues: list[str]) -> None:
        """One of another type serves as well. It may hold messages, and only our own shovel reads it."""
        self._declared.update(queues)
        while queues:
            with self._aside() as call, suppress(QueueTypeError):
                while queues:
                    call(self._declaration(queues.pop()))

    def _declare_quorum(self, queue: str, call_aside: _Call) -> None:
        """A queue that exists refuses other arguments than its own."""
        *earlier, last = (
            spec.Queue.Declare(queue=queue, durable=True, arguments=arguments)
            for arguments in (QUEUE_ARGUMENTS["quorum"], *EXISTING_QUORUM_ARGUMENTS)
        )
        try:
            for declaration in earlier:
                with suppress(QueueTypeError):
                    call_aside(declaration)
                    return
            call_aside(last)
        except BackendError as fault:
            self._fail(fault)
            raise

    def _await_shovelled(self, queues: Sequence[str]) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        with suppress(BackendError), self._aside() as call:  # Someone may have deleted one.
            try:
                for queue in queues:
                    look = spec.Queue.Declare(queue=queue, passive=True)
                    while call(look).message_count and time.monotonic() < deadline:
                        time.sleep(0.02)
            except RefusedError:  # RabbitMQ 4.2.6 and 4.3.0 let only those look who may configure the queue.
                time.sleep(max(0, deadline - time.monotonic()))

    def _declaration(self, queue: str, *, nowait: bool = False) -> spec.Queue.Declare:
        arguments = QUEUE_ARGUMENTS[self.settings.queue_type]
        return spec.Queue.Declare(queue=queue, durable=True, nowait=nowait, arguments=arguments)

    @contextmanager
    def _reading(self, topic: Topic) -> Iterator[Connection]:
        """A connection for the topic's reader. It stays open unless the block fails."""

        def fail(fault: BackendError) -> None:
            if not isinstance(fault, TopicBusyError):
                self._fail(fault)

        if self.settings.queue_type == "quorum":
            connection = connect_with_lock(self.settings, topic.name, fail)
        else:
            connection = Connection(self.settings, fail)
        try:
            if self._makes_quorum_queues:
                self._declare_quorum(topic.name, connection.call_aside)
            elif not self.settings.exchange:  # RabbitMQ 4.2.6 and 4.3.0 would refuse even a passive declaration.
                connection.call(self._declaration(topic.name))
            if self.settings.exchange and topic.is_occasional:  # It has outlasted its last reader.
                connection.call(spec.Queue.Purge(queue=topic.name))
            yield connection
        except BaseException:
            close_all([connection])
            raise

    def _call_aside(self, method: Any) -> Any:
        with self._aside() as call:
            return call(method)

    @contextmanager
    def _aside(self) -> Iterator[_Call]:
        """For calls that should neither wait behind our messages nor, if they are refused, end a connection in use.

        On a full broker they do wait behind them, since parties that each waited for a spare would all stay stuck.
        """
        spare = None
        with suppress(LimitError):
            spare = self._spare_connection()
        try:
            yield spare.call if spare else self._writing.call_aside
        finally:
            close_all([spare] if spare else [])

    def _spare_connection(self) -> Connection:
        # Nothing keeps it alive, and the admin calls in between may take a while.
        return Connection(replace(self.settings, heartbeat=600), lambda fault: None)

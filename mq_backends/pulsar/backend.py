"""A topic is a persistent topic with one exclusive subscription, so client mode needs no admin rights."""

import atexit
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import pulsar

from mq_backends.admin import AdminApi
from mq_backends.base import Backend, BackendError, Handler, Loan, RefusedError, Risk
from mq_backends.confirms import Confirms
from mq_backends.pulsar.connecting import (
    MissingTopicError,
    UnansweredError,
    connect,
    disconnect,
    explain,
    subscribe,
    token_of,
)
from mq_backends.pulsar.links import Links
from mq_backends.pulsar.naming import (
    SUBSCRIPTION,
    address_of,
    is_far,
    is_neighbour,
    namespace_of,
    path_of,
    producer_name,
)
from mq_backends.pulsar.policies import check_namespace, check_topic, policy_risks
from mq_backends.pulsar.reader import Borrower, Content, Reader, Subscription
from mq_backends.pulsar.replicators import Replicators
from mq_backends.pulsar.routes import read_routes
from mq_backends.pulsar.sharing import POINTER, Fetcher, new_shared_topic
from mq_backends.pulsar.writer import Writer, first_position
from mq_backends.settings import Settings, Topic

_STOP_SECONDS, _RELOAD_SECONDS = 1.0, 30.0
_LOAN_PREFETCH = 4

_open_backends: set["PulsarBackend"] = set()
_exiting = threading.Event()


@atexit.register
def _close_all() -> None:
    """A native thread that calls into a dying interpreter aborts the process."""
    _exiting.set()
    for backend in list(_open_backends):
        backend.close()


class PulsarBackend(Backend):
    asks_keeper = True
    can_lend = can_replicate = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if _exiting.is_set():
            raise BackendError("the interpreter is exiting")
        self._name = producer_name(settings)
        self._confirms = Confirms()
        self._readers: dict[Topic, Subscription] = {}
        self._created: set[Topic] = set()
        self._writers: dict[Topic, Writer] = {}
        self._shared_topic: Topic | None = new_shared_topic()
        self._fetchers: dict[Topic, Fetcher] = {}
        self._closing = threading.Lock()
        self._admin = _admin_api(settings)
        self._links: Links | None = None
        routes = read_routes(settings)
        self._client = connect(settings)
        self._replicators = Replicators(self._client, settings)
        _open_backends.add(self)
        try:
            if not settings.replication:
                with self._explained():
                    check_namespace(self._client, f"{settings.tenant}/{settings.namespace}")
            elif self._admin:
                self._links = Links(self._admin, settings, settings.replication, routes)
        except BaseException:
            self.close()
            raise

    def subscribe(self, topic: Topic, handler: Handler, *, prefetch: int | None = None) -> None:
        consumer, content = self._consume(topic, prefetch or self.settings.prefetch)
        self._readers[topic] = Reader(consumer, content, self._fail, handler, self.keeper)

    def borrow(self, topic: Topic, window: int) -> Loan:
        borrower = self._readers[topic] = Borrower(*self._consume(topic, _LOAN_PREFETCH), self._fail)
        return borrower

    def release(self, topic: Topic) -> None:
        if reader := self._readers.pop(topic, None):
            reader.stop(_STOP_SECONDS)
            reader.close()
            reader.join(_STOP_SECONDS)
            self._fetchers.pop(topic).close()

    def publish(self, topic: Topic, message: bytes, *, keep: bool) -> None:
        self._send(topic, message, keep, None)

    def can_share(self) -> bool:
        return not self.settings.replication  # A pointer means nothing on another cluster.

    def share(self, topics: Sequence[Topic], message: bytes) -> None:
        properties = None
        if shared_topic := self._shared_topic:
            try:
                writer = self._writer_for(shared_topic, False)
            except (MissingTopicError, RefusedError):  # The operator allows only the topics that they made.
                self._shared_topic = None
            else:
                writer.send(message, keep=False)
                self._confirms.wait(math.inf, self.check)
                message, properties = writer.last_stored, {POINTER: shared_topic.name}
        for topic in topics:
            self._send(topic, message, False, properties)

    def flush(self, timeout: float) -> bool:
        if not self._confirms.wait(timeout, self.check):
            return False
        try:
            for writer in list(self._writers.values()):
                writer.secure_sent()
        except BackendError as fault:
            self._fail(fault)
            raise
        return True

    def check(self) -> None:
        for reader in list(self._readers.values()):
            reader.check()
        for topic, writer in list(self._writers.items()):
            if not is_neighbour(topic, self.settings):
                writer.check()
        super().check()

    def unconfirmed(self) -> int:
        return len(self._confirms)

    def count_waiting(self, topic: Topic) -> int | None:
        if self._admin is None:
            return None
        stats = self._admin.call("GET", f"/{path_of(topic, self.settings)}/stats", tolerate=[404]) or {}
        return int(stats.get("subscriptions", {}).get(SUBSCRIPTION, {}).get("msgBacklog", 0))

    def remove(self, topics: Sequence[Topic], *, links: bool = True) -> None:
        self._replicators.stop(_RELOAD_SECONDS)
        for reader in list(self._readers.values()):
            reader.stop(_STOP_SECONDS)
        for writer in self._writers.values():
            writer.close()
        if self._links and self._links.is_managed:
            self._links.remove(topics, outbound=links)
        elif self._admin and not self.settings.replication:
            self._delete(self._admin, [*topics, *(each for each in self._writers if each == self._shared_topic)])
        else:
            # The broker collects an idle topic that has no subscription.
            for reader in list(self._readers.values()):
                reader.unsubscribe()

    def close(self) -> None:
        with self._closing:
            if self not in _open_backends:
                return
            was_working = self._fault is None
            self._fail(BackendError("the connection is closed"))
            if was_working:
                self._replicators.finish()
            self._replicators.stop(_STOP_SECONDS)
            for reader in list(self._readers.values()):
                reader.stop(_STOP_SECONDS)
            disconnect(self._client)
            for reader in list(self._readers.values()):
                reader.join(_STOP_SECONDS)
            _open_backends.remove(self)

    def diagnose(self, topic: Topic) -> str | None:
        return self._links.describe(topic) if self._links and is_far(topic, self.settings) else None

    def review(self, topics: Sequence[Topic]) -> list[Risk] | None:
        namespaces = {namespace_of(topic, self.settings) for topic in topics}
        return policy_risks(self._admin, namespaces) if self._admin else None

    def _consume(self, topic: Topic, prefetch: int) -> tuple[pulsar.Consumer, Content]:
        fetcher = self._fetchers[topic] = Fetcher(self._client, self.settings)

        def content(message: pulsar.Message) -> bytes | None:
            if self.settings.replication:
                self._replicators.on_message_from(message.producer_name(), self._writers, self._links)
            shared_topic = message.properties().get(POINTER)
            return fetcher.fetch(shared_topic, message.data()) if shared_topic else message.data()

        if self._links and topic not in self._created:
            self._links.create_local(topic)
            self._created.add(topic)
        with self._explained():
            check_topic(self._client, address := address_of(topic, self.settings))
            position = first_position(self.settings)
            return subscribe(self._client, address, receiver_queue_size=prefetch, initial_position=position), content

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnansweredError as error:
            raise (self._fault or explain(error, self.settings)) from None

    def _send(self, topic: Topic, message: bytes, keep: bool, properties: dict[str, str] | None) -> None:
        self._confirms.wait(math.inf, self.check, at_most=self.settings.prefetch - 1)
        try:
            self._writer_for(topic, keep).send(message, keep=keep, properties=properties)
        except MissingTopicError:
            if keep or is_far(topic, self.settings):
                raise
        super().check()  # A client that is shut down meanwhile may not complain.

    def _writer_for(self, topic: Topic, keep: bool) -> Writer:
        if is_neighbour(topic, self.settings) and topic in self._writers and not self._writers[topic].is_connected():
            # The reader may have taken its namespace away, and the client would wait for it to return.
            self._writers.pop(topic).close()
        if topic not in self._writers:
            if self._links and keep and is_neighbour(topic, self.settings):
                self._links.create_local(topic)
            elif self._links and topic.is_occasional and is_far(topic, self.settings):
                self._links.create_occasional(topic)
            with self._explained():
                writer = Writer(self._client, topic, self.settings, self._name, self._confirms, self._fail)
            self._writers[topic] = writer
        return self._writers[topic]

    def _delete(self, admin: AdminApi, topics: Sequence[Topic]) -> None:
        for reader in list(self._readers.values()):
            reader.unsubscribe()  # Or the client would bring the topic back.
        for topic in topics:
            # A peer that leaves too may be deleting it, and the broker answers 500 until that is done.
            admin.call("DELETE", f"/{path_of(topic, self.settings)}?force=true", tolerate=[404], retry=[500])
        # Our producers have brought back the topics of peers that left before us.
        for topic in self._writers.keys() - set(topics):
            path = f"/{path_of(topic, self.settings)}"
            with suppress(BackendError):  # In use, or being deleted: the last to leave does it.
                if admin.call("GET", f"{path}/subscriptions") == []:
                    admin.call("DELETE", path)


def _admin_api(settings: Settings) -> AdminApi | None:
    if settings.admin_url is None:
        return None
    url = f"{settings.admin_url.rstrip('/')}/admin/v2"
    return AdminApi(url, settings.tls, lambda: (token := token_of(settings)) and f"Bearer {token}")

"""Gets the replicators to a site going again, when a party there has just connected.

A replicator whose far topic was missing waits up to a minute between attempts, but the broker starts it whenever
a producer joins its topic. One whose far topic vanished under it never recovers until its topic is reloaded.
Reloading drops whole connections and can upset a replicator that is starting, so it is the last resort.
"""

import threading
import time
from collections.abc import Container
from contextlib import suppress

import pulsar

from mq_backends.base import BackendError
from mq_backends.pulsar.links import Links
from mq_backends.pulsar.naming import address_of, site_of
from mq_backends.settings import Settings, Topic

_STARTING_SECONDS = 3.0


class Replicators:
    def __init__(self, client: pulsar.Client, settings: Settings) -> None:
        self._client, self._settings = client, settings
        self._far_topics = settings.replication.far_topics if settings.replication else ()
        self._producers: set[str] = set()
        self._leaving, self._stopped = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []

    def on_message_from(self, producer: str, written: Container[Topic], links: Links | None) -> None:
        """A party subscribes before it publishes, so its topics exist by the time we hear from it."""
        if producer in self._producers or not (site := site_of(producer)):
            return
        self._producers.add(producer)
        at_its_site = [topic for topic in self._far_topics if topic.site == site]
        topics = [topic for topic in at_its_site if not topic.is_occasional or topic in written]
        for topic in topics:
            with suppress(pulsar.PulsarException):
                self._client.create_producer(address_of(topic, self._settings)).close()
        if links and links.is_managed and topics:
            thread = threading.Thread(target=self._reload, args=(links, topics), name="fedbus-replicators", daemon=True)
            thread.start()
            self._threads = [thread, *(each for each in self._threads if each.is_alive())]

    def finish(self) -> None:
        """Stay for the reloads that messages depend on."""
        self._leaving.set()
        self._join(_STARTING_SECONDS + 1)

    def stop(self, timeout: float) -> None:
        """Lets a reload that is under way end."""
        self._stopped.set()
        self._leaving.set()
        self._join(timeout)

    def _join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _reload(self, links: Links, topics: list[Topic]) -> None:
        due = time.monotonic() + _STARTING_SECONDS
        with suppress(BackendError):
            if self._leaving.wait(_STARTING_SECONDS) and not self._stopped.is_set():
                topics = [topic for topic in topics if links.is_down(topic, with_backlog=True)]
            for topic in topics:
                if not self._stopped.wait(due - time.monotonic()) and links.is_down(topic):
                    links.reload(topic)

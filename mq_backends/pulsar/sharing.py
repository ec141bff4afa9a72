"""One message for several topics. Pulsar copies nothing between topics, so it is stored once, and pointed to.

Each connection that shares has a topic of its own. A reader's topic gets a small pointer, in its proper place among
the other messages, and the reader fetches what that points to. The shared topic has no subscription, so the broker
keeps at least its current ledger, and removes it once its connection has gone. What is gone counts as lost.
"""

import re
import secrets
from contextlib import suppress

import pulsar

from mq_backends.base import BackendError
from mq_backends.pulsar.connecting import translated
from mq_backends.pulsar.naming import address_of
from mq_backends.settings import Settings, Topic

POINTER = "fedbus-shared"
"""The property of a pointer that names the topic. Its content is the message's id."""

_TOPIC = re.compile(r"fedbus-shared-[0-9a-f]{32}")
_FETCH_MILLISECONDS, _OPEN_READERS = 30_000, 8


def new_shared_topic() -> Topic:
    return Topic(f"fedbus-shared-{secrets.token_hex(16)}")


class Fetcher:
    """For one reading thread."""

    def __init__(self, client: pulsar.Client, settings: Settings) -> None:
        self._client, self._settings = client, settings
        self._readers: dict[str, tuple[pulsar.Reader, tuple[int, int]]] = {}
        """By topic, each with the ledger and entry that it should give next."""

    def fetch(self, topic: str, pointer: bytes) -> bytes | None:
        """None if it is gone, or the pointer is false."""
        if not _TOPIC.fullmatch(topic):
            return None
        reader, following = self._readers.pop(topic, (None, None))
        with suppress(BackendError, ValueError), translated(address := address_of(Topic(topic), self._settings)):
            wanted = pulsar.MessageId.deserialize(pointer)
            place = wanted.ledger_id(), wanted.entry_id()
            if reader is None or place != following:
                _close(reader)
                reader = self._client.create_reader(
                    address, wanted, receiver_queue_size=1, start_message_id_inclusive=True
                )
            if reader.has_message_available():
                message = reader.read_next(_FETCH_MILLISECONDS)
                if (message.message_id().ledger_id(), message.message_id().entry_id()) == place:
                    self._readers[topic] = reader, (place[0], place[1] + 1)
                    if len(self._readers) > _OPEN_READERS:
                        _close(self._readers.pop(next(iter(self._readers)))[0])
                    return bytes(message.data())
        _close(reader)
        return None

    def close(self) -> None:
        while self._readers:
            _close(self._readers.popitem()[1][0])


def _close(reader: pulsar.Reader | None) -> None:
    if reader:
        with suppress(pulsar.PulsarException):
            reader.close()

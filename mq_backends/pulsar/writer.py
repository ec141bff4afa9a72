"""Publishes to one topic, and sees to it that a subscription holds the messages that must be kept."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import pulsar

from mq_backends.base import BackendError, TopicBusyError
from mq_backends.confirms import Confirms
from mq_backends.pulsar.connecting import subscribe, translate, translated
from mq_backends.pulsar.naming import address_of, is_far
from mq_backends.settings import Settings, Topic

_TRUST_SECONDS = 5.0  # Producers are not told when a reader unsubscribes, so we look again this often.
_ABSENCE_SECONDS = 5.0
_SHORTEST_SEND_SECONDS = 15


def first_position(settings: Settings) -> pulsar.InitialPosition:
    """Where a new subscription starts.

    A sender on the same broker subscribes before it sends, so older messages are those of a destroyed job.
    A sender on another broker cannot.
    """
    return pulsar.InitialPosition.Earliest if settings.replication else pulsar.InitialPosition.Latest


class Writer:
    def __init__(
        self,
        client: pulsar.Client,
        topic: Topic,
        settings: Settings,
        name: str,
        confirms: Confirms,
        fail: Callable[[BackendError], None],
    ) -> None:
        self._client, self._settings, self._confirms, self._fail = client, settings, confirms, fail
        self._address = address_of(topic, settings)
        self._is_far = is_far(topic, settings)  # Then the replicator's cursor holds the messages.
        self._subscribed_at, self._absent_since = -math.inf, math.inf
        self._ledger: int | None = None
        self._entry = -1
        self.last_stored = b""
        """The id of the latest message that the broker has confirmed."""
        self._may_be_recreated = self._is_closing = False
        with translated(self._address):
            self._producer = client.create_producer(
                self._address,
                producer_name=name,
                batching_enabled=False,
                max_pending_messages=0,  # The caller bounds them, in a wait that can be interrupted.
                send_timeout_millis=round(1000 * max(_SHORTEST_SEND_SECONDS, 4 * settings.heartbeat)),
            )

    def send(self, message: bytes, *, keep: bool, properties: dict[str, str] | None = None) -> None:
        self.secure_sent()
        if keep and not self._is_far and time.monotonic() - self._subscribed_at > _TRUST_SECONDS:
            self._subscribe(first_position(self._settings))
        self._producer.send_async(message, partial(self._on_confirm, self._confirms.issue(), keep), properties)

    def secure_sent(self) -> None:
        """The client silently creates a deleted topic again, without the subscription."""
        if self._may_be_recreated:
            self._may_be_recreated = False
            self._subscribe(pulsar.InitialPosition.Earliest)

    def check(self) -> None:
        """A moment's absence is normal: a peer deleted its topic, or we reloaded it."""
        now = time.monotonic()
        if self._is_closing or self.is_connected():
            self._absent_since = math.inf
        elif now - self._absent_since > _ABSENCE_SECONDS:
            self._fail(BackendError(f"{self._address} was deleted, or the broker went away"))
        else:
            self._absent_since = min(self._absent_since, now)

    def is_connected(self) -> bool:
        return bool(self._producer.is_connected())

    def close(self) -> None:
        self._is_closing = True
        with translated(self._address), suppress(pulsar.AlreadyClosed):
            self._producer.close()

    def _subscribe(self, position: pulsar.InitialPosition) -> None:
        # Busy means that it exists. A shared consumer is told so at once, even while the reader is frozen.
        options = {"consumer_type": pulsar.ConsumerType.Shared, "receiver_queue_size": 0, "initial_position": position}
        with suppress(TopicBusyError), translated(self._address):
            subscribe(self._client, self._address, **options).close()
        self._subscribed_at = time.monotonic()

    def _on_confirm(self, number: int, keep: bool, result: pulsar.Result, message_id: pulsar.MessageId) -> None:
        if result != pulsar.Result.Ok:
            if keep or not self._is_closing:
                self._fail(translate(result.name, self._address))
        elif keep and not self._is_far:
            # A new topic has a new ledger. So has an old one now and then, which costs a needless look.
            # A wiped broker may give out the same ledger again, and count its entries from the start.
            ledger, entry = message_id.ledger_id(), message_id.entry_id()
            if self._ledger not in (None, ledger) or entry <= self._entry:
                self._may_be_recreated = True
            self._ledger, self._entry = ledger, entry
        self.last_stored = message_id.serialize()
        self._confirms.settle(number)

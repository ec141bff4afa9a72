"""A topic is a durable queue on the default exchange, so client mode needs no admin rights."""

import time
from collections.abc import Sequence
from typing import Any

import pika
from pika.adapters.thread_safe_connection import Channel
from pika.exceptions import ChannelClosedByClient

from mq_backends.base import Backend, BackendError, Handler, TopicBusyError
from mq_backends.confirms import Confirms
from mq_backends.rabbitmq.connecting import connect, translate, translated
from mq_backends.rabbitmq.consuming import Consumer
from mq_backends.rabbitmq.shovels import Shovels, outbound_queue
from mq_backends.settings import Replication, Settings, Topic

_CLOSE_SECONDS = 2
_QUEUE_ARGUMENTS: dict[str, dict[str, Any]] = {
    "classic": {"x-queue-type": "classic"},
    # By default a quorum queue drops a message that has been delivered 20 times.
    "quorum": {"x-queue-type": "quorum", "x-delivery-limit": -1},
}
_PERSISTENT = pika.BasicProperties(delivery_mode=pika.DeliveryMode.Persistent)


class RabbitBackend(Backend):
    can_replicate = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._confirms = Confirms()
        self._declared: set[str] = set()
        self._alarm: str | None = None
        self._connections: list[pika.Connection] = []
        self._consumers: dict[Topic, Consumer] = {}
        self._queue_arguments = _QUEUE_ARGUMENTS[settings.queue_type]
        self._shovels: Shovels | None = None
        try:
            # A memory or disk alarm blocks a connection that publishes, so reading gets its own.
            self._reading, self._writing = self._connect(), self._connect()
            with translated():
                self._writing.add_on_connection_blocked_callback(self._on_alarm)
                self._writing.add_on_connection_unblocked_callback(self._on_alarm)
                self._publisher = self._open_channel(self._writing)
                self._publisher.add_on_return_callback(self._on_return)
                self._publisher.confirm_delivery(self._on_confirm)
                if settings.replication:
                    self._link(settings.replication)
        except BaseException:
            self.close()
            raise

    def subscribe(self, topic: Topic, handler: Handler, *, prefetch: int | None = None) -> None:
        prefetch = prefetch or self.settings.prefetch
        with translated():
            channel = self._open_channel(self._reading)
            if self._declare(channel, topic.name).consumer_count:
                channel.close()
                raise TopicBusyError(f"{topic.name} already has a consumer")
            channel.add_on_cancel_callback(lambda _: self._fail(BackendError(f"{topic.name} was deleted")))
            channel.basic_qos(prefetch_count=prefetch)
            consumer = self._consumers[topic] = Consumer(self._reading, channel, handler, prefetch)
            channel.basic_consume(topic.name, consumer.on_message, exclusive=True)

    def release(self, topic: Topic) -> None:
        if consumer := self._consumers.pop(topic, None):
            with translated():
                consumer.close(_CLOSE_SECONDS)

    def publish(self, topic: Topic, message: bytes, *, keep: bool) -> None:
        self.check()
        queue = self._queue_for(topic)
        with translated():
            if keep and queue not in self._declared:
                self._declare(self._publisher, queue)
            self._confirms.issue()
            self._publisher.basic_publish("", queue, message, _PERSISTENT if keep else None, mandatory=keep)

    def flush(self, timeout: float) -> bool:
        return self._confirms.wait(timeout, self.check)

    def unconfirmed(self) -> int:
        return len(self._confirms)

    def remove(self, topics: Sequence[Topic], *, links: bool = True) -> None:
        queues, replication = [topic.name for topic in topics], self.settings.replication
        with translated():
            channel = self._reading.channel()
            if links and replication and replication.manage_links and self._shovels:
                outbound = [outbound_queue(topic, replication) for topic in replication.far_topics]
                self._await_shovelled(channel, outbound)
                self._shovels.delete()
                queues += outbound
            for queue in queues:
                channel.queue_delete(queue)

    def close(self) -> None:
        self._fail(BackendError("the connection is closed"))
        for consumer in list(self._consumers.values()):
            consumer.acknowledge()
        while self._connections:
            self._connections.pop().abort(timeout=_CLOSE_SECONDS)

    def diagnose(self, topic: Topic) -> str | None:
        is_far = self._queue_for(topic) != topic.name
        return self._alarm or (self._shovels.trouble(topic) if is_far and self._shovels else None)

    def _queue_for(self, topic: Topic) -> str:
        replication = self.settings.replication
        return outbound_queue(topic, replication) if replication and topic.site != replication.site else topic.name

    def _link(self, replication: Replication) -> None:
        for topic in replication.far_topics:
            self._declare(self._publisher, outbound_queue(topic, replication))
        if self.settings.admin_url:
            self._shovels = Shovels(self.settings, replication, self.settings.admin_url, self._queue_arguments)
            if replication.manage_links:
                self._shovels.create()

    def _await_shovelled(self, channel: Channel, queues: Sequence[str]) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        for queue in queues:
            while self._declare(channel, queue).message_count and time.monotonic() < deadline:
                time.sleep(0.02)

    def _connect(self) -> pika.Connection:
        self._connections.append(connect(self.settings))
        return self._connections[-1]

    def _open_channel(self, connection: pika.Connection) -> Channel:
        channel = connection.channel()
        # Only the inner channel tells why it, or its connection, was closed.
        inner = channel._channel
        connection.add_callback_threadsafe(lambda: inner.add_on_close_callback(self._on_channel_closed))
        return channel

    def _declare(self, channel: Channel, queue: str) -> Any:
        answer = channel.queue_declare(queue, durable=True, arguments=self._queue_arguments).method
        self._declared.add(queue)
        return answer

    def _on_channel_closed(self, _channel: Any, reason: Exception) -> None:
        if not isinstance(reason, ChannelClosedByClient):
            self._fail(translate(reason))

    def _on_confirm(self, frame: Any) -> None:
        if isinstance(frame.method, pika.spec.Basic.Nack):
            self._fail(BackendError("the broker could not store a message"))
        self._confirms.settle(frame.method.delivery_tag, and_earlier=frame.method.multiple)

    def _on_return(self, _channel: Channel, method: Any, _properties: Any, _message: bytes) -> None:
        # The broker confirms a message that it has just returned, so the confirm alone proves nothing.
        self._fail(BackendError(f"{method.routing_key} was deleted"))

    def _on_alarm(self, _connection: pika.Connection, frame: Any) -> None:
        reason = getattr(frame.method, "reason", None)
        self._alarm = reason and f"the broker blocks publishers: {reason}"

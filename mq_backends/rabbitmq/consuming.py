"""Reads one queue on a connection and a thread of its own, and acknowledges several messages at a time."""

import threading
import time
from contextlib import suppress

from pika import spec

from mq_backends.base import BackendError, Handler, Keeper
from mq_backends.rabbitmq.connection import Connection

_IDLE_SECONDS = 3


class Consumer:
    def __init__(self, connection: Connection, queue: str, handler: Handler, keeper: Keeper, prefetch: int) -> None:
        self.connection, self._handler, self._keeper = connection, handler, keeper
        self._batch = max(1, prefetch // 2)
        self._handling, self._acknowledging = threading.Lock(), threading.Lock()
        self._is_taking = True
        self._taken = self._acknowledged = 0
        connection.call(spec.Basic.Qos(prefetch_count=prefetch))
        connection.call(spec.Basic.Consume(queue=queue, exclusive=True))
        threading.Thread(target=self._run, name="fedbus-rabbitmq-reader", daemon=True).start()

    def acknowledge(self, *, may_wait: bool = False) -> None:
        taken = self._taken
        if self._keeper.is_behind() and not (may_wait and self._keeper.catch_up()):
            return
        with self._acknowledging:
            if taken > self._acknowledged:
                self._acknowledged = taken
                self.connection.tell(spec.Basic.Ack(self._acknowledged, multiple=True))

    def stop(self, deadline: float) -> None:
        self._is_taking = False
        if self._handling.acquire(timeout=max(0, deadline - time.monotonic())):
            self._handling.release()
        with suppress(BackendError):
            self.acknowledge(may_wait=True)

    def _run(self) -> None:
        deliveries = self.connection.deliveries
        with suppress(BackendError):  # The connection has reported it.
            while self._is_taking and not self.connection.fault:
                if not deliveries:
                    if self._keeper.is_behind():
                        self.acknowledge(may_wait=True)
                    self.connection.read(_IDLE_SECONDS, unless=deliveries)
                    continue
                tag, message = deliveries.popleft()
                with self._handling:
                    if not (self._is_taking and self._handler(message)):
                        return
                    self._taken = tag
                del message  # So that its buffer can take the next.
                if tag - self._acknowledged >= self._batch:
                    self.acknowledge(may_wait=True)

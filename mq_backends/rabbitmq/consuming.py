"""Reads one queue on a connection of its own, and acknowledges several messages at a time."""

import math
import threading
import time
from contextlib import suppress
from io import BytesIO
from typing import BinaryIO

from pika import spec

from mq_backends.base import BackendError, Handler, Keeper, Loan
from mq_backends.rabbitmq.connection import Connection

_IDLE_SECONDS = 3
_BATCH_BYTES = 2 << 20
"""What is taken and not yet acknowledged counts against the prefetch, and so leaves a long line idle."""


class Consumer:
    """Calls a handler, on a thread of its own."""

    def __init__(self, connection: Connection, queue: str, handler: Handler, keeper: Keeper, prefetch: int) -> None:
        self.connection, self._handler, self._keeper = connection, handler, keeper
        self._batch = max(1, prefetch // 2)
        self._handling, self._acknowledging = threading.Lock(), threading.Lock()
        self._is_taking = True
        self._taken = self._acknowledged = self._owed_bytes = 0
        _consume(connection, queue, prefetch)
        threading.Thread(target=self._run, name="fedbus-rabbitmq-reader", daemon=True).start()

    def acknowledge(self, *, may_wait: bool = False) -> None:
        taken = self._taken
        if self._keeper.is_behind() and not (may_wait and self._keeper.catch_up()):
            return
        with self._acknowledging:
            if taken > self._acknowledged:
                self._acknowledged, self._owed_bytes = taken, 0
                self.connection.tell(spec.Basic.Ack(self._acknowledged, multiple=True))

    def keep_up(self) -> None:
        self.acknowledge()
        # A broker gives up a reader whose socket stays full. The prefetch bounds what this takes in.
        self.connection.keep_alive(unread_seconds=1)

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
                    self._taken, self._owed_bytes = tag, self._owed_bytes + len(message)
                del message  # So that its buffer can take the next.
                if tag - self._acknowledged >= self._batch or self._owed_bytes >= _BATCH_BYTES:
                    self.acknowledge(may_wait=True)


class Borrower(Loan):
    def __init__(self, connection: Connection, queue: str, window: int) -> None:
        self.connection, self._settled = connection, 0
        _consume(connection, queue, window)

    def next(self, seconds: float) -> BinaryIO | None:
        deliveries = self.connection.deliveries
        while not deliveries and self.connection.read(seconds, unless=deliveries):
            pass
        return BytesIO(deliveries.popleft()[1]) if deliveries else None

    def settle(self, count: int) -> None:
        if count:
            self._settled += count  # A channel numbers its deliveries from 1.
            self.connection.tell(spec.Basic.Ack(self._settled, multiple=True))

    def keep_up(self) -> None:
        """It takes nothing in, since a relay has too many readers to hold a window in memory for each."""
        self.connection.keep_alive(unread_seconds=math.inf)

    def stop(self, deadline: float) -> None:
        """Closing its connection is enough."""


def _consume(connection: Connection, queue: str, prefetch: int) -> None:
    connection.call(spec.Basic.Qos(prefetch_count=prefetch))
    connection.call(spec.Basic.Consume(queue=queue, exclusive=True))

"""Reads one topic: for a handler, on a thread of its own, or for a borrower."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from typing import BinaryIO

import pulsar

from mq_backends.base import BackendError, Handler, Keeper, Loan, Taken
from mq_backends.pulsar.connecting import translated

_POLL_MILLISECONDS = 100

Content = Callable[[pulsar.Message], bytes | None]
"""None for a pointer to what is gone."""


class Subscription:
    def __init__(self, consumer: pulsar.Consumer, content: Content, fail: Callable[[BackendError], None]) -> None:
        self._consumer, self._content, self._fail = consumer, content, fail
        self._address: str = consumer.topic()
        self._stopping = False
        # Held from delivery to acknowledgement, so that closing does not come between the two.
        self._handling = threading.Lock()

    def check(self) -> None:
        """The client would subscribe again by itself, and hide that the broker may have lost messages."""
        if not self._consumer.is_connected() and not self._stopping:
            self._fail(BackendError(f"{self._address} was deleted or moved, or the broker went away"))

    def stop(self, timeout: float) -> None:
        self._stopping = True
        if self._handling.acquire(timeout=timeout):
            try:
                with suppress(BackendError), translated(self._address):  # They come again.
                    self._acknowledge_rest()
            finally:
                self._handling.release()

    def join(self, timeout: float) -> None:
        pass

    def close(self) -> None:
        with translated(self._address):
            self._consumer.close()

    def unsubscribe(self) -> None:
        with translated(self._address):
            self._consumer.unsubscribe()

    def _acknowledge_rest(self) -> None:
        pass


class Reader(Subscription):
    def __init__(
        self,
        consumer: pulsar.Consumer,
        content: Content,
        fail: Callable[[BackendError], None],
        handler: Handler,
        keeper: Keeper,
    ) -> None:
        super().__init__(consumer, content, fail)
        self._handler, self._taken = handler, Taken[pulsar.Message](keeper, consumer.acknowledge)
        self._thread = threading.Thread(target=self._run, name="fedbus-pulsar-reader", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self._stopping = True
            with suppress(BackendError):
                self.close()
            raise

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _acknowledge_rest(self) -> None:
        self._taken.forget()

    def _run(self) -> None:
        try:
            with translated(self._address):
                while not self._stopping and self._deliver_next():
                    pass
        except BackendError as fault:
            if not self._stopping:
                self._fail(fault)

    def _deliver_next(self) -> bool:
        with suppress(pulsar.Timeout):
            message = self._consumer.receive(_POLL_MILLISECONDS)
            with self._handling:
                if self._stopping or not ((content := self._content(message)) is None or self._handler(content)):
                    return False
                self._taken.add(message)
                return True
        with self._handling:
            self._taken.forget()
        self.check()
        return True


class Borrower(Subscription, Loan):
    def __init__(self, consumer: pulsar.Consumer, content: Content, fail: Callable[[BackendError], None]) -> None:
        super().__init__(consumer, content, fail)
        self._lent: deque[pulsar.MessageId] = deque()

    def next(self, seconds: float) -> BinaryIO | None:
        with translated(self._address), suppress(pulsar.Timeout):
            while not self._stopping:
                message = self._consumer.receive(max(1, round(1000 * seconds)))
                with self._handling:
                    if not self._stopping and (content := self._content(message)) is not None:
                        self._lent.append(message.message_id())
                        return BytesIO(content)
                    if not self._stopping:
                        self._consumer.acknowledge(message)
        return None

    def settle(self, count: int) -> None:
        with translated(self._address):
            for _ in range(count):
                self._consumer.acknowledge(self._lent.popleft())

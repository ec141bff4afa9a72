"""Feeds one topic to its handler, on a thread of its own."""

import threading
from collections.abc import Callable
from contextlib import suppress

import pulsar

from mq_backends.base import BackendError, Keeper, Taken
from mq_backends.pulsar.connecting import translated

_POLL_MILLISECONDS = 100


class Reader:
    def __init__(
        self,
        consumer: pulsar.Consumer,
        take: Callable[[pulsar.Message], bool],
        keeper: Keeper,
        fail: Callable[[BackendError], None],
    ) -> None:
        self._consumer, self._take, self._fail = consumer, take, fail
        self._address: str = consumer.topic()
        self._stopping, self._taken = False, Taken[pulsar.Message](keeper, consumer.acknowledge)
        # Held from delivery to acknowledgement, so that closing does not come between the two.
        self._handling = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="fedbus-pulsar-reader", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self._stopping = True
            with suppress(BackendError):
                self.close()
            raise

    def check(self) -> None:
        """The client would subscribe again by itself, and hide that the broker may have lost messages."""
        if not self._consumer.is_connected() and not self._stopping:
            self._fail(BackendError(f"{self._address} was deleted or moved, or the broker went away"))

    def stop(self, timeout: float) -> None:
        self._stopping = True
        if self._handling.acquire(timeout=timeout):
            try:
                with suppress(BackendError), translated(self._address):  # They come again.
                    self._taken.forget()
            finally:
                self._handling.release()

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def close(self) -> None:
        with translated(self._address):
            self._consumer.close()

    def unsubscribe(self) -> None:
        with translated(self._address):
            self._consumer.unsubscribe()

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
                if self._stopping or not self._take(message):
                    return False
                self._taken.add(message)
                return True
        with self._handling:
            self._taken.forget()
        self.check()
        return True

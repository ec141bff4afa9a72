"""The connections for a login's short requests. There are as many as are needed at once."""

import math
import threading
import time
from collections.abc import Sequence

from mq_backends.base import BackendError
from mq_backends.https.connection import Address, Connection

_IDLE_SECONDS = 30
"""After this, a firewall may have forgotten a connection without a word."""


class Pool:
    def __init__(self, address: Address) -> None:
        self._address, self._lock, self._is_closed = address, threading.Lock(), False
        self._idle: list[tuple[Connection, float]] = []
        """Each with the time since when, the newest last."""
        self._busy: set[Connection] = set()
        self.most_kept = 2
        self.round_trip = math.inf
        """The shortest so far."""

    def ask(self, target: str, body: Sequence[bytes | memoryview] = (), *, seconds: float) -> bytes:
        with self._lock:
            if self._is_closed:
                raise BackendError("the connection is closed")
            self._tidy()
            self._busy.add(connection := self._idle.pop()[0] if self._idle else Connection(self._address))
        try:
            began, answer = time.monotonic(), connection.ask(target, body, seconds=seconds)
            self.round_trip = min(self.round_trip, time.monotonic() - began)
            return answer
        finally:
            with self._lock:
                self._busy.remove(connection)
                self._idle.append((connection, time.monotonic()))
                self._tidy()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for connection in self._busy:
                connection.cut()
            self._tidy()

    def _tidy(self) -> None:
        while self._idle and (
            self._is_closed or len(self._idle) > self.most_kept or time.monotonic() - self._idle[0][1] > _IDLE_SECONDS
        ):
            self._idle.pop(0)[0].close()

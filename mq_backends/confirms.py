"""Counts the messages that a broker has yet to confirm."""

import threading
import time
from collections.abc import Callable

_CHECK_SECONDS = 0.1


class Confirms:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        """Taken directly, since Ctrl-C within a condition's own `with` can leave it held."""
        self._changed = threading.Condition(self._lock)
        self._issued = 0
        self._open: dict[int, None] = {}  # An ordered set.

    def __len__(self) -> int:
        return len(self._open)

    def issue(self) -> int:
        """Number the next message, from 1."""
        with self._lock:
            self._issued += 1
            self._open[self._issued] = None
            return self._issued

    def settle(self, number: int, *, and_earlier: bool = False) -> None:
        with self._lock:
            self._open.pop(number, None)
            while and_earlier and self._open and (oldest := next(iter(self._open))) < number:
                del self._open[oldest]
            self._changed.notify_all()

    def wait(self, timeout: float, check: Callable[[], None], *, at_most: int = 0) -> bool:
        """Wait until `at_most` messages are unconfirmed. `check` raises if the connection has failed."""
        deadline = time.monotonic() + timeout
        with self._lock:
            while True:
                check()
                if len(self._open) <= at_most:
                    return True
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._changed.wait(min(left, _CHECK_SECONDS))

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
        self._issued = self._waiting = 0
        self.open: dict[int, None] = {}  # An ordered set.

    def __len__(self) -> int:
        return len(self.open)

    def issue(self) -> int:
        """Number the next message, from 1."""
        with self._lock:
            self._issued += 1
            self.open[self._issued] = None
            return self._issued

    def settle(self, number: int, *, and_earlier: bool = False) -> None:
        with self._lock:
            self.open.pop(number, None)
            while and_earlier and self.open and (oldest := next(iter(self.open))) < number:
                del self.open[oldest]
            if self._waiting:
                self._changed.notify_all()

    def wait(self, timeout: float, check: Callable[[], None], *, at_most: int = 0) -> bool:
        """Wait until `at_most` messages are unconfirmed. `check` raises if the connection has failed."""
        deadline = time.monotonic() + timeout
        with self._lock:
            while True:
                check()
                if len(self.open) <= at_most:
                    return True
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._waiting += 1  # If Ctrl-C leaves it too high, that costs only time.
                self._changed.wait(min(left, _CHECK_SECONDS))
                self._waiting -= 1

"""Feeds one topic to its handler, on a connection and a thread of its own."""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPResponse

from mq_backends.base import BackendError, Handler, Keeper
from mq_backends.https.connection import CUT_SHORT, Connection, as_fault
from mq_backends.https.protocol import DOWNLOAD_HEAD, MAX_MESSAGE_BYTES, TRIAL, WINDOW

_UNREPORTED_BYTES = 8 << 20


class Download:
    def __init__(
        self, connection: Connection, number: int, handler: Handler, keeper: Keeper, report_soon: Callable[[], None]
    ) -> None:
        self._connection, self._handler, self._keeper, self._report_soon = connection, handler, keeper, report_soon
        self.number = number
        self._taken = self._reported = self._unreported_bytes = 0
        self._is_taking, self._saw_trial = True, False
        self._handling, self._is_cut = threading.Lock(), threading.Event()

    def start(self, silent_seconds: float, fail: Callable[[BackendError], None]) -> None:
        def run() -> None:
            with closing(self._connection):
                while self._is_taking:
                    target = f"read?reader={self.number}&received={self._taken}"
                    with self._connection.answer_to(target, seconds=silent_seconds) as response:
                        self._read(response)
                        if not self._is_taking:
                            self._is_cut.wait()  # The relay would take hanging up for our death.

        def fail_unless_stopped(fault: BackendError) -> None:
            if self._is_taking:
                fail(fault)

        threading.Thread(target=as_fault(fail_unless_stopped, run), name="fedbus-relay-reader", daemon=True).start()

    @property
    def is_listening(self) -> bool:
        """If not, the relay cannot tell from this connection that we are alive."""
        return self._is_taking and not self._handling.locked()

    def news(self) -> list[str]:
        """What to report. It may wait until the keeper has caught up."""
        news, taken = [], self._taken
        if self._saw_trial:
            self._saw_trial = False
            news.append(f"streams={self.number}")
        if taken > self._reported and (not self._keeper.is_behind() or self._keeper.catch_up()):
            self._reported, self._unreported_bytes = taken, 0
            news.append(f"{self.number}={taken}")
        return news

    def stop(self, deadline: float) -> list[str]:
        """Returns the last report. It repeats the one before, which another thread may not have sent yet."""
        self._is_taking = False
        if self._handling.acquire(timeout=max(0, deadline - time.monotonic())):
            self._handling.release()
        self.news()
        return [f"{self.number}={self._reported}"] if self._reported else []

    def cut(self) -> None:
        self._is_taking = False
        self._connection.cut()
        self._is_cut.set()

    def _read(self, response: HTTPResponse) -> None:
        while self._is_taking and (head := response.read(DOWNLOAD_HEAD.size)):
            if head == TRIAL:
                self._saw_trial = True
                self._report_soon()
                continue
            size = int.from_bytes(head)
            if len(head) < DOWNLOAD_HEAD.size or size > MAX_MESSAGE_BYTES or len(message := response.read(size)) < size:
                raise BackendError(CUT_SHORT)
            with self._handling:
                if not (self._is_taking and self._handler(message)):
                    self._is_taking = False
                    return
                self._taken += 1
            self._unreported_bytes += size
            is_full = self._taken - self._reported >= WINDOW // 2 or self._unreported_bytes >= _UNREPORTED_BYTES
            if is_full or self._keeper.is_behind():
                self._report_soon()

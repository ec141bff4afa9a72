"""Passes one topic's messages on to its reader, and lets the backend forget them only on the reader's word."""

import os
import threading
import time
from collections.abc import Callable

from federation.relay.request import BadRequestError, Request
from mq_backends import BackendError, Loan, Topic
from mq_backends.https.protocol import DOWNLOAD_HEAD, TRIAL, WINDOW

_TRIAL_SECONDS, _LOOK_SECONDS = 1.0, 5.0
_POLLED_BYTES = 8 << 20
"""Ends an answer that a proxy holds back."""


class Outlet:
    def __init__(self, topic: Topic, loan: Loan, on_sent: Callable[[int], None]) -> None:
        self.topic, self._loan, self._on_sent = topic, loan, on_sent
        self._sent = self._settled = 0
        self._serving, self._changed = threading.Lock(), threading.Condition()
        self._streams: bool | None = None
        """None until the trial is over."""
        self.is_closed = self._is_hungry = False
        self.request: Request | None = None
        """The one that is being answered."""

    @property
    def most_lent(self) -> int:
        """Unless we are waiting for a message, a broker may have sent us some that we have not seen."""
        return self._sent - self._settled if self._is_hungry else WINDOW

    def serve(self, request: Request, received: int, seconds: float) -> None:
        """Leaves the answer open."""
        if not self._serving.acquire(timeout=1):
            raise BackendError("another request is reading this topic")
        try:
            if received != self._sent:
                raise BackendError("messages were lost on the way from the relay")
            self.request = request
            request.begin_stream()
            if self._streams is not None or self._try_streaming(request):
                self._send(request, time.monotonic() + seconds)
        finally:
            self.request = None
            self._serving.release()

    def on_streaming(self) -> None:
        with self._changed:
            if self._streams is None:
                self._streams = True
                self._changed.notify()

    def settle(self, taken: int) -> int:
        """Returns how many more that is."""
        with self._changed:
            if taken > self._sent:
                raise BadRequestError("more was reported than was sent")
            count = 0 if self.is_closed else max(0, taken - self._settled)
            self._loan.settle(count)
            self._settled += count
            self._changed.notify()
            return count

    def close(self) -> None:
        """Call it before the topic is released."""
        with self._changed:
            self.is_closed = True
            self._changed.notify()

    def _try_streaming(self, request: Request) -> bool:
        request.stream(TRIAL)
        with self._changed:
            self._changed.wait_for(lambda: self._streams or self.is_closed, _TRIAL_SECONDS)
            self._streams = bool(self._streams)
            return self._streams

    def _send(self, request: Request, deadline: float) -> None:
        held_back = 0
        while not self.is_closed and held_back < _POLLED_BYTES and (left := deadline - time.monotonic()) > 0:
            seconds = 0 if held_back else min(left, _LOOK_SECONDS)
            self._is_hungry = self._has_room(seconds) and not self.is_closed
            message = self._loan.next(seconds) if self._is_hungry else None
            self._is_hungry = False
            if message:
                with message:
                    size = message.seek(0, os.SEEK_END)
                    message.seek(0)
                    self._sent += 1
                    request.stream(DOWNLOAD_HEAD.pack(size), message, size)
                self._on_sent(size)
                held_back += 0 if self._streams else DOWNLOAD_HEAD.size + size
            elif held_back:
                return

    def _has_room(self, seconds: float) -> bool:
        if self._sent - self._settled < WINDOW:
            return True
        with self._changed:
            self._changed.wait_for(lambda: self._sent - self._settled < WINDOW or self.is_closed, seconds)
            return self._sent - self._settled < WINDOW

"""Sends what is published as one stream of bytes, in pieces of which several are under way at once."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue

import msgspec

from mq_backends.base import BackendError
from mq_backends.confirms import Confirms
from mq_backends.https.connection import TooLargeError, as_fault
from mq_backends.https.pool import Pool
from mq_backends.https.protocol import MAX_REQUEST_BYTES, MOST_PIECES, UPLOAD_HEAD, Confirm

_TOP_BYTES_PER_SECOND = 600e6
"""More pieces than would fill the line at this speed only get in each other's way."""
_QUEUED_BYTES, _LEAST_PIECE_BYTES = 2 << 20, 8 << 10
_MOST_SHORT_PIECES = 4
"""Beyond these, small messages wait to share a request."""
_FIRST_PIECES, _CURRENT_SECONDS, _ANSWER_SECONDS = 2, 2, 120
_decode = msgspec.msgpack.Decoder(Confirm).decode


class Uploads:
    def __init__(
        self, pool: Pool, fail: Callable[[BackendError], None], on_unlisted: Callable[[str, bool], None]
    ) -> None:
        self._pool, self._fail, self._on_unlisted = pool, fail, on_unlisted
        self._piece_bytes = MAX_REQUEST_BYTES
        self.confirms = Confirms()
        self._lock = threading.Lock()
        self._unsent: deque[memoryview] = deque()
        self._added = self._sent = self._confirmed = 0
        """Offsets in the stream."""
        self._message_ends: deque[tuple[int, int]] = deque()
        """Of the unconfirmed ones, each with its number."""
        self._piece_ends: deque[int] = deque()
        self._most_pieces, self._was_full_at = _FIRST_PIECES, -math.inf
        self._threads = self._busy_threads = 0
        self._is_closed = False
        self._told: set[tuple[str, bool]] = set()
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        """Unlike an event, it has no lock that Ctrl-C could leave held."""
        self._add_thread()

    def has_room(self) -> bool:
        return self._added - self._confirmed < self._most_pieces * self._piece_bytes + _QUEUED_BYTES

    def add(self, names: Sequence[str], message: bytes, keep: bool, check: Callable[[], None]) -> None:
        while not self.has_room():
            self.confirms.wait(math.inf, check, at_most=max(0, len(self.confirms) - 1))
        joined = " ".join(names).encode()
        head = UPLOAD_HEAD.pack(keep, len(joined), len(message)) + joined
        with self._lock:
            self._unsent += memoryview(head), memoryview(message)
            self._added += len(head) + len(message)
            self._message_ends.append((self._added, self.confirms.issue()))
        self._wake_ups.put(None)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._unsent.clear()
        self._wake_ups.put(None)

    def _add_thread(self) -> None:
        threading.Thread(target=as_fault(self._fail, self._run), name="fedbus-relay-upload", daemon=True).start()
        self._threads += 1

    def _run(self) -> None:
        while not self._is_closed:
            self._wake_ups.get()
            while piece := self._take():
                self._send(*piece)
                with self._lock:
                    self._busy_threads -= 1
        self._wake_ups.put(None)

    def _is_due(self) -> bool:
        most = self._most_pieces
        if self._added - self._sent < self._piece_bytes:
            most = min(most, _MOST_SHORT_PIECES)
        return self._sent < self._added and len(self._piece_ends) < most and not self._is_closed

    def _take(self) -> tuple[int, list[memoryview]] | None:
        with self._lock:
            if not self._is_due():
                return None
            offset, room, parts = self._sent, self._piece_bytes, []
            while room and self._unsent:
                if len(part := self._unsent.popleft()) > room:
                    self._unsent.appendleft(part[room:])
                parts.append(part[:room])
                room -= len(parts[-1])
            self._sent += self._piece_bytes - room
            self._piece_ends.append(self._sent)
            if not room:
                if time.monotonic() - self._was_full_at > _CURRENT_SECONDS:  # Many may be starting at this moment.
                    self._most_pieces = min(self._most_pieces, _FIRST_PIECES)
                self._was_full_at = time.monotonic()
            self._busy_threads += 1
            if self._threads == self._busy_threads < MOST_PIECES:
                with suppress(RuntimeError):  # The interpreter is ending, and those that there are will do.
                    self._add_thread()
            if self._is_due():
                self._wake_ups.put(None)
            return offset, parts

    def _send(self, offset: int, parts: list[memoryview]) -> None:
        try:
            confirm = _decode(self._pool.ask(f"publish?offset={offset}", parts, seconds=_ANSWER_SECONDS))
        except msgspec.DecodeError:
            raise BackendError("an answer of the relay was damaged") from None
        except TooLargeError:
            if len(whole := memoryview(b"".join(parts))) < 2 * _LEAST_PIECE_BYTES:
                raise
            return self._send_smaller(offset, whole)
        for news in confirm.unlisted.items() - self._told:  # Each confirm repeats them all.
            self._on_unlisted(*news)
            self._told.add(news)
        with self._lock:
            self._confirmed = max(self._confirmed, min(confirm.offset, self._sent))
            useful = _FIRST_PIECES + math.ceil(self._pool.round_trip * _TOP_BYTES_PER_SECOND / self._piece_bytes)
            self._most_pieces, number = min(max(1, confirm.pieces), useful, MOST_PIECES), 0
            self._pool.most_kept = self._most_pieces + 1  # One is for reports.
            while self._piece_ends and self._piece_ends[0] <= self._confirmed:
                self._piece_ends.popleft()
            while self._message_ends and self._message_ends[0][0] <= self._confirmed:
                _, number = self._message_ends.popleft()
        if number:
            self.confirms.settle(number, and_earlier=True)

    def _send_smaller(self, offset: int, piece: memoryview) -> None:
        """For a proxy with a lower limit. It waits for its turn, since the relay holds only so many early pieces."""
        with self._lock:
            self._piece_bytes = min(self._piece_bytes, len(piece) // 2)
        while self._confirmed < offset and not self._is_closed:
            time.sleep(0.01)
        while piece:
            part, piece = piece[: (size := self._piece_bytes)], piece[size:]
            self._send(offset, [part])
            offset += len(part)

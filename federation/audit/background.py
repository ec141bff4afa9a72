"""Takes the writing of records off the caller's path."""

import threading
from contextlib import suppress
from typing import Self

from federation.audit.writer import RecordWriter
from federation.storage.records import FilePath, check_size


class RecordFileWriter:
    """Queues records, and writes them periodically, on `flush`, and when the queue is full.

    Whoever needs the queue empty writes it out, rather than waiting for the background thread, so no call can
    hang on that thread. Records whose write failed stay queued, and every call raises until they are written.
    """

    def __init__(
        self,
        path: FilePath,
        *,
        checked: bool = True,
        max_queue: int = 1024,
        flush_seconds: float = 1.0,
        fsync: bool = False,
    ) -> None:
        self._writer = RecordWriter(path, checked=checked)
        self._max_queue, self._fsync = max_queue, fsync
        self._lock = threading.RLock()
        self._queue: list[bytes] = []
        self._has_failed = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[flush_seconds], name="fedbus-records", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self._closed.set()
            self._writer.close()
            raise

    def write(self, record: bytes) -> None:
        """If this raises, the record was not taken."""
        check_size(record)
        with self._lock:
            if self._closed.is_set():
                raise ValueError("the record file is closed")
            if self._has_failed or len(self._queue) >= self._max_queue:
                self.flush()
            self._queue.append(bytes(record))

    def flush(self) -> None:
        with self._lock:
            if self._queue:
                self._has_failed = True
                self._writer.write(*self._queue)
                self._queue, self._has_failed = [], False
                if self._fsync:
                    self._writer.sync()

    def close(self) -> None:
        """Raises if queued records could not be written. A second call does nothing."""
        try:
            with self._lock, self._writer:
                self._closed.set()
                try:
                    self.flush()
                finally:
                    self._queue = []
        finally:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, flush_seconds: float) -> None:
        while not self._closed.wait(flush_seconds):
            with suppress(OSError):  # The next call tries again, and raises to a caller.
                self.flush()

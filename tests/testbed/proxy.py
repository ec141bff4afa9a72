"""A TCP proxy between two loopback ports, which can slow, delay, reset or swallow its connections."""

import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from urllib.parse import urlsplit

from tests.testbed.servers import free_port

_LEEWAY_SECONDS = 0.005


class Proxy:
    def __init__(self, url: str, bytes_per_second: float = float("inf"), delay: float = 0, port: int = 0) -> None:
        """`self.url` is `url`, by way of the proxy. The delay is in seconds, each way."""
        self._delay = delay
        self._target, self._rate, port = urlsplit(url).port or 0, bytes_per_second, port or free_port()
        self.url = url.replace(f":{self._target}", f":{port}")
        self._listener = socket.create_server(("127.0.0.1", port))
        self._lock = threading.Lock()
        self._open: set[socket.socket] = set()
        self._swallowed: set[socket.socket] = set()
        self._is_down = False
        self.uploaded = 0
        """The bytes that have gone towards `url`."""
        self._free_at = [0.0, 0.0]
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self) -> None:
        with self._lock:
            doomed, self._open = self._open, set()
        for each in doomed:
            with suppress(OSError):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                each.shutdown(socket.SHUT_RD)  # Wakes its thread, whose close then sends the reset.

    def black_hole(self) -> None:
        """Open connections stay open, and carry nothing ever again. New ones work."""
        with self._lock:
            self._swallowed |= self._open

    def go_down(self) -> None:
        self._is_down = True
        self.reset()

    def come_back(self) -> None:
        self._is_down = False

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                self._serve(self._listener.accept()[0])

    def _serve(self, near: socket.socket) -> None:
        try:
            if self._is_down:
                raise ConnectionRefusedError
            far = socket.create_connection(("127.0.0.1", self._target))
        except OSError:
            return near.close()
        with self._lock:
            self._open |= {near, far}
        for way, (source, sink) in enumerate([(near, far), (far, near)]):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._relay, args=(source, sink, way), daemon=True).start()

    def _pause_for(self, size: int, way: int) -> float:
        """All connections share the line. A sleep that took too long is made up for."""
        with self._lock:
            self.uploaded += size * (way == 0)
            now = time.monotonic()
            self._free_at[way] = max(self._free_at[way], now - _LEEWAY_SECONDS) + size / self._rate
            return max(0.0, self._free_at[way] - now)

    def _relay(self, source: socket.socket, sink: socket.socket, way: int) -> None:
        with (
            source,
            suppress(OSError),
            _delayed(sink, self._delay) if self._delay else nullcontext(sink.sendall) as send,
        ):
            while (data := source.recv(1 << 20 if self._delay else 1 << 16)) and source in self._open:
                if source not in self._swallowed:
                    time.sleep(self._pause_for(len(data), way))
                    send(data)
        with self._lock:
            self._open.discard(source)
        if source not in self._swallowed:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)


@contextmanager
def _delayed(sink: socket.socket, seconds: float) -> Iterator[Callable[[bytes], None]]:
    """Any amount may be under way, as on a long and wide line."""
    line: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

    def deliver() -> None:
        with suppress(OSError):
            for due, data in iter(line.get, None):
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                sink.sendall(data)

    (thread := threading.Thread(target=deliver, daemon=True)).start()
    try:
        yield lambda data: line.put((time.monotonic() + seconds, data))
    finally:
        line.put(None)
        thread.join()

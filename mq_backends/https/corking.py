"""TLS writes 16 KiB at a time, and a packet for each write would take half as much processor time again."""

import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_LEAST_BYTES = 64 << 10


def corked(connection: socket.socket, size: int) -> AbstractContextManager[None]:
    """Linux sends only full packets until the block, which writes `size` bytes, has ended."""
    return _corked(connection) if size >= _LEAST_BYTES and hasattr(socket, "TCP_CORK") else nullcontext()


@contextmanager
def _corked(connection: socket.socket) -> Iterator[None]:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    yield
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)

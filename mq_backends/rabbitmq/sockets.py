"""A socket to the broker, with or without TLS, on which one thread can send while another receives."""

import select
import socket
import ssl
import threading
from collections.abc import Sequence
from contextlib import suppress

import pika

from mq_backends.base import BackendError, RefusedError
from mq_backends.forking import release_in_children
from mq_backends.proxies import open_socket
from mq_backends.rabbitmq.naming import virtual_host
from mq_backends.rabbitmq.refusals import SILENT_LIMIT
from mq_backends.settings import Settings

CONNECT_SECONDS = 8
_NOT_READY = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError


def parameters_of(settings: Settings) -> pika.URLParameters:
    try:
        parameters = pika.URLParameters(settings.url)
    except (ValueError, TypeError, SyntaxError):
        raise RefusedError("pika does not accept the options in the URL") from None
    parameters.virtual_host = virtual_host(settings.url)
    return parameters


class Socket:
    def __init__(self, settings: Settings, parameters: pika.URLParameters) -> None:
        try:
            tls = settings.tls.context() if parameters.ssl_options else None
        except OSError as error:
            raise RefusedError(f"cannot load the files in broker.tls: {error}") from None
        try:
            address = parameters.host, parameters.port
            plain = (
                open_socket(*address, CONNECT_SECONDS) if tls else socket.create_connection(address, CONNECT_SECONDS)
            )
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket = tls.wrap_socket(plain, server_hostname=parameters.host) if tls else plain
        except (ssl.SSLCertVerificationError, UnicodeError) as error:
            raise RefusedError(str(error)) from None
        except OSError as error:
            is_unanswered = isinstance(error, TimeoutError) and "handshake" in str(error)
            raise BackendError(f"{error}; {SILENT_LIMIT}" if is_unanswered else str(error)) from None
        self.can_gather = tls is None
        """Whether `send` takes more than one part."""
        self._socket.setblocking(False)
        release_in_children(self._socket, socket.socket.close)
        self._in_use = threading.Lock()
        """TLS keeps one state for both directions."""
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._writable.register(self._socket, select.POLLOUT)

    def send(self, parts: Sequence[bytes | memoryview], seconds: float) -> int:
        """As much as it takes now. If that is nothing, it first waits up to `seconds` for the next try."""
        try:
            with self._in_use:
                return self._socket.send(parts[0]) if len(parts) == 1 else self._socket.sendmsg(parts)
        except _NOT_READY:
            self._writable.poll(seconds * 1000)
            return 0
        except OSError as error:
            raise BackendError(str(error)) from None

    def receive_into(self, buffer: memoryview, seconds: float) -> int:
        """0 if nothing came in that time."""
        try:
            if seconds and not (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()):
                self._readable.poll(seconds * 1000)
            with self._in_use:
                size = self._socket.recv_into(buffer)
        except _NOT_READY:
            return 0
        except OSError as error:
            raise BackendError(str(error)) from None
        if not size:
            raise BackendError("the broker closed the connection")
        return size

    def close(self) -> None:
        """Also ends the waits of other threads."""
        with self._in_use:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._socket.close()

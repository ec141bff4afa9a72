"""One HTTP connection to a relay, which opens itself whenever it is needed."""

import http.client
import os
import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count
from typing import Any
from urllib.parse import quote, urlsplit

from mq_backends.base import BackendError, RefusedError
from mq_backends.forking import release_in_children
from mq_backends.https.corking import corked
from mq_backends.https.proofs import Secret
from mq_backends.https.protocol import PROOF_HEADER, STATUSES, VERSION, VERSION_HEADER
from mq_backends.proxies import open_socket
from mq_backends.settings import Settings

CONNECT_SECONDS = 8
CUT_SHORT = "the relay, or a proxy on the way, closed the connection"

_GATHERED_BYTES, _ANSWER_BYTES, _REASON_BYTES = 16 << 10, 1 << 20, 500
_ERRORS = {status: kind for kind, status in STATUSES.items()}


class TooLargeError(RefusedError):
    pass


class Address:
    """What all connections of one login share."""

    def __init__(self, settings: Settings) -> None:
        url = urlsplit(settings.url)
        self.has_tls, self._files = url.scheme == "https", settings.tls
        self.host, self.port = url.hostname or "", url.port or (443 if self.has_tls else 80)
        self.path = quote(url.path.rstrip("/"), safe="/%")
        self.secret: Secret | None = None
        self.next_number = count(1).__next__

    def reach(self) -> socket.socket:
        """Without TLS as yet."""
        with translated():
            if self.has_tls:
                return open_socket(self.host, self.port, CONNECT_SECONDS)
            return socket.create_connection((self.host, self.port), CONNECT_SECONDS)

    def secure(self, plain: socket.socket) -> socket.socket:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not self.has_tls:
            return plain
        with translated(), plain:  # It hands its descriptor over.
            return self._tls.wrap_socket(plain, server_hostname=self.host)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        try:
            return self._files.context()
        except OSError as error:
            raise RefusedError(f"cannot load the files in broker.tls: {error}") from None


class Connection(http.client.HTTPConnection):
    """For one thread at a time, but for `cut`."""

    def __init__(self, address: Address) -> None:
        super().__init__(address.host, address.port)
        self.default_port = 443 if address.has_tls else 80
        self._address, self._is_cut, self._gathered = address, False, bytearray()
        self._socket: socket.socket | None = None
        """Unlike `sock`, it is still here while an answer that ends the connection is read."""

    def ask(self, target: str, body: Sequence[bytes | memoryview] = (), *, seconds: float) -> bytes:
        with self.answer_to(target, body, seconds=seconds) as response:
            return response.read(_ANSWER_BYTES)

    @contextmanager
    def answer_to(
        self, target: str, body: Sequence[bytes | memoryview] = (), *, seconds: float
    ) -> Iterator[http.client.HTTPResponse]:
        """Fails once the relay has been silent for that long."""
        try:
            with translated(), self._respond(target, body, seconds) as response:
                _check(response, has_worked=self._address.secret is not None)
                yield response
        except BaseException:
            self.close()
            raise

    def cut(self) -> None:
        """Ends whatever it is waiting for, and all later requests."""
        self._is_cut = True
        if (open_one := self._socket) is not None:
            with suppress(OSError):  # That of TLS would go on in the clear.
                socket.socket.shutdown(open_one, socket.SHUT_RDWR)

    def connect(self) -> None:
        if not self._is_cut:
            self.sock = self._socket = self._address.secure(self._address.reach())
            release_in_children(self._socket, _drop)
        if self._is_cut:
            raise BackendError("the connection is closed")

    def send(self, data: Any) -> None:
        """The library writes a request's head by itself, and each write would wake the relay."""
        if len(data) <= _GATHERED_BYTES:
            self._gathered += data
        else:
            self._flush()
            self.sock.sendall(data)

    def _respond(self, target: str, body: Sequence[bytes | memoryview], seconds: float) -> http.client.HTTPResponse:
        if self.sock is not None:
            # A proxy may have closed it as idle. If it did arrive, the repeat is harmless, or fails.
            with suppress(ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
                return self._try(target, body, seconds)
            self.close()
        self.connect()
        return self._try(target, body, seconds)

    def _try(self, target: str, body: Sequence[bytes | memoryview], seconds: float) -> http.client.HTTPResponse:
        address, self._gathered = self._address, bytearray()
        self.sock.settimeout(seconds)
        self.putrequest("POST", f"{address.path}/{target}", skip_accept_encoding=True)
        self.putheader("Content-Length", size := sum(map(len, body)))
        if address.secret:
            self.putheader(PROOF_HEADER, address.secret.proof(address.next_number(), target))
        with suppress(ConnectionError, ssl.SSLEOFError), corked(self.sock, size):  # Whoever hung up may have said why.
            self.endheaders(body)
            self._flush()
        return self.getresponse()

    def _flush(self) -> None:
        if gathered := self._gathered:
            self._gathered = bytearray()
            self.sock.sendall(gathered)


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise RefusedError(f"certificate verify failed: {error.verify_message}") from None
    except UnicodeError as error:
        raise RefusedError(str(error)) from None
    except (ssl.SSLEOFError, http.client.IncompleteRead, http.client.RemoteDisconnected):
        raise BackendError(CUT_SHORT) from None
    except OSError as error:
        raise BackendError(str(error)) from None
    except http.client.HTTPException:
        raise BackendError("it does not answer in HTTP; check the port and the scheme") from None


def as_fault(fail: Callable[[BackendError], None], work: Callable[[], None]) -> Callable[[], None]:
    """For a thread, whose errors must end the connection."""

    def run() -> None:
        try:
            work()
        except BackendError as fault:
            fail(fault)
        except BaseException as error:
            fail(BackendError(type(error).__name__))
            raise

    return run


def _check(response: http.client.HTTPResponse, *, has_worked: bool) -> None:
    status, version = response.status, response.getheader(VERSION_HEADER, "")
    if not version.isdecimal():
        if status == http.client.REQUEST_ENTITY_TOO_LARGE:
            raise TooLargeError("a proxy on the way refuses even small requests as too large (413)")
        if has_worked or status >= 500 or status in (http.client.REQUEST_TIMEOUT, http.client.TOO_MANY_REQUESTS):
            raise BackendError(f"a proxy on the way could not pass a request on to the relay ({status})")
        raise RefusedError(
            f"what answers ({status}) is not a fedbus relay; check the URL's path, and any proxy's rules"
        )
    if version != str(VERSION):
        who = "we must upgrade fedbus" if len(version) > 9 or int(version) > VERSION else "it must upgrade fedbus"
        raise RefusedError(f"the relay speaks version {version:.9}, and we speak {VERSION}, so {who}")
    if status != http.client.OK:
        raise _ERRORS.get(status, RefusedError)(as_line(response.read(_REASON_BYTES)))


def as_line(answer: bytes) -> str:
    """The relay's words end up in our errors and logs."""
    return "".join(char if char.isprintable() else " " for char in answer.decode(errors="replace").strip())


def _drop(inherited: socket.socket) -> None:
    """`close` would wait for the answer that reads from it."""
    if (descriptor := inherited.detach()) >= 0:
        os.close(descriptor)

"""Accepts connections, and bounds how many there are and how long each may last."""

import math
import socket
import ssl
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import closing, suppress
from ipaddress import ip_address

from federation.relay import log
from federation.relay.request import BadRequestError, Request
from mq_backends.https.protocol import MAX_REQUEST_BYTES

STRANGER_SECONDS, MOST_STRANGERS = 10, 512
STRANGERS_A_SECOND = 300
"""Requests and TLS handshakes, of all strangers together. Twice as many may come at once."""
MOST_CONNECTIONS = 2048
"""Of parties that have logged in."""

_IDLE_SECONDS, _TICK_SECONDS = 75, 0.5


class Crowd:
    """Connections by group. A newcomer that finds it full takes the place of the largest group's oldest."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._groups: dict[Hashable, dict[Caller, None]] = {}
        self._group_of: dict[Caller, Hashable] = {}

    def __len__(self) -> int:
        return len(self._group_of)

    def callers(self) -> list["Caller"]:
        with self._lock:
            return list(self._group_of)

    def is_full(self) -> bool:
        return len(self) >= self._limit

    def add(self, caller: "Caller", group: Hashable) -> None:
        with self._lock:
            if self._group_of.get(caller) == group:
                return
            self._discard(caller)
            if self.is_full():
                largest = max(self._groups.values(), key=len)
                self._discard(oldest := next(iter(largest)))
                oldest.cut()
            self._group_of[caller] = group
            self._groups.setdefault(group, {})[caller] = None

    def discard(self, caller: "Caller") -> None:
        with self._lock:
            self._discard(caller)

    def _discard(self, caller: "Caller") -> None:
        if (group := self._group_of.pop(caller, None)) is not None:
            del self._groups[group][caller]
            if not self._groups[group]:
                del self._groups[group]


class Caller:
    """One connection. It is a stranger's until a request on it proves a login."""

    def __init__(self, server: "Server", connection: socket.socket, host: str) -> None:
        self._server, self.socket = server, connection
        address = ip_address(host)
        self._network = (getattr(address, "ipv4_mapped", None) or address).packed[:8]  # With IPv6, anyone has a /64.
        self._closing, self._is_cut = threading.Lock(), False
        self.is_stranger = self._has_taken_turn = False
        self.as_stranger()

    def as_stranger(self) -> None:
        if not self.is_stranger:
            self.is_stranger = True
            self._allow(STRANGER_SECONDS)
            self._server.members.discard(self)
            self._server.strangers.add(self, self._network)

    def wait_for_turn(self) -> None:
        """Before work for a stranger, so that strangers can take only a share of the processor."""
        self.as_stranger()
        while not self._server.turns.acquire(timeout=1):
            if self._is_cut:
                raise ConnectionError("its time is up")
        self._has_taken_turn = True

    def as_member(self, party: Hashable, deadline: Callable[[], float]) -> None:
        if self._has_taken_turn:
            self._server.add_turns(1)
        self.deadline, self.is_stranger, self._has_taken_turn = deadline, False, False
        self._server.strangers.discard(self)
        self._server.members.add(self, party)

    def rest(self) -> None:
        if not self.is_stranger:
            self._allow(_IDLE_SECONDS)

    def cut(self) -> None:
        """From any thread. The connection's own then closes it."""
        self._is_cut = True
        with self._closing, suppress(OSError):  # That of TLS would go on in the clear.
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._server.strangers.discard(self)
        self._server.members.discard(self)
        with self._closing:
            self.socket.close()

    def _allow(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.deadline = lambda: deadline


class Server:
    def __init__(self, host: str, port: int, tls: Callable[[], ssl.SSLContext] | None) -> None:
        """Listens at once, and answers from `run` on."""
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self._listener = socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=host == "::")
        self._listener.settimeout(_TICK_SECONDS)
        self.port: int = self._listener.getsockname()[1]
        self._tls = tls
        self.strangers, self.members = Crowd(MOST_STRANGERS), Crowd(MOST_CONNECTIONS)
        self.turns = threading.BoundedSemaphore(2 * STRANGERS_A_SECOND)

    def add_turns(self, count: int) -> None:
        with suppress(ValueError):  # There are enough.
            self.turns.release(count)

    def run(self, serve: Callable[[Caller, Request], None], is_stopped: Callable[[], bool]) -> None:
        looked_at = -math.inf
        while not is_stopped():
            try:
                self._accept(serve)
            except (TimeoutError, ConnectionError):
                pass
            except (OSError, RuntimeError) as error:  # Out of files or threads, until some connection ends.
                log.warning("cannot take a connection: %s", error)
                time.sleep(_TICK_SECONDS)
            if (now := time.monotonic()) - looked_at >= _TICK_SECONDS:
                looked_at = now
                self.add_turns(round(STRANGERS_A_SECOND * _TICK_SECONDS))
                self._cut(lambda caller: caller.deadline() < time.monotonic())

    def close(self) -> None:
        self._listener.close()
        self._cut(lambda caller: True)

    def _cut(self, is_over: Callable[[Caller], bool]) -> None:
        for caller in filter(is_over, [*self.strangers.callers(), *self.members.callers()]):
            caller.cut()

    def _accept(self, serve: Callable[[Caller, Request], None]) -> None:
        if self.strangers.is_full():  # Those that make way need a moment to end.
            time.sleep(1 / STRANGERS_A_SECOND)
        connection, (host, *_) = self._listener.accept()
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                connection = self._tls().wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        except OSError:  # It has hung up already.
            return connection.close()
        caller = Caller(self, connection, host)
        try:
            threading.Thread(target=_converse, args=(caller, serve), name="fedbus-relay-caller", daemon=True).start()
        except RuntimeError:
            caller.close()
            raise


def _converse(caller: Caller, serve: Callable[[Caller, Request], None]) -> None:
    with closing(caller), suppress(OSError):
        if isinstance(caller.socket, ssl.SSLSocket):
            caller.wait_for_turn()
        while True:
            with closing(Request(caller.socket)) as request:
                try:
                    request.read_head()
                    serve(caller, request)
                except BadRequestError as error:
                    caller.wait_for_turn()
                    request.answer(f"{error}\n".encode(), error.status, "text/plain")
            if not request.may_go_on:
                return None if request.is_whole else _linger(caller)
            caller.rest()


def _linger(caller: Caller) -> None:
    """Closing on unread bytes resets the connection, which can cost the other side our answer."""
    caller.as_stranger()
    left = 2 * MAX_REQUEST_BYTES
    while left > 0 and (size := len(caller.socket.recv(16 << 10))):
        left -= size

"""The server's requests, as a client is to run them: in the order of their tags, and only while they count.

They may arrive in any order, and only the server knows which have expired. So in doubt, the client joins again.
"""

import logging
import secrets
import time
from collections.abc import Iterator

from federation.connection import Federation
from federation.errors import ConfigError, TransferTimeoutError
from federation.integrations.flower import messages
from federation.integrations.flower.app import App, node_id
from federation.integrations.flower.messages import Request, Welcome, serial_of
from federation.party import Party
from federation.protocol.views import Presence
from federation.wire.frames import as_reason

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5.0
"""How long we wait for a request that was overtaken, before we ask whether it is still coming."""


class Requests:
    def __init__(self, fed: Federation, app: App, server: Party, pending: dict[str, Request]) -> None:
        """`pending` holds the ones that are fetched and not yet given."""
        self._fed, self._app, self._server, self._pending = fed, app, server, pending
        self._joins: dict[str, float] = {}
        """When we sent each that may yet be answered."""
        self._welcome: Welcome | None = None
        self._clock_offset = 0.0
        """At most this much, added to our monotonic clock, gives the server's time."""
        self._last_serial = -1

    def __iter__(self) -> Iterator[tuple[str, Request]]:
        self._join()
        while self._receive():
            while (tag := self._next_tag()) is not None:
                if has_finished(self._fed, self._server):
                    log.warning("the run ended before we had answered all that %s asked", self._server)
                    return
                self._last_serial = max(self._last_serial, serial_of(tag))
                self._check_app(self._pending[tag].app)
                yield tag, self._pending.pop(tag)
        if self._welcome is None:
            log.warning("%s ended its run without us", self._server)

    def _receive(self) -> bool:
        """False once the server has finished."""
        timeout = _PATIENCE_SECONDS if self._welcome and self._pending else None
        try:
            if (arrived := next(self._fed.incoming(self._server, timeout=timeout), None)) is None:
                return False
        except TransferTimeoutError:
            self._join()
            return True
        _, name, tag, value = arrived
        if name == messages.REQUEST:
            self._pending[tag] = messages.from_value(value, Request)
            if not self._welcome:  # A server that was killed just after a save has forgotten that we asked.
                self._join()
        elif name == messages.WELCOME and (welcome := messages.from_value(value, Welcome)).join_tag in self._joins:
            self._check_app(welcome.app)
            self._welcome, self._clock_offset, self._joins = welcome, welcome.now - self._joins[welcome.join_tag], {}
            if lost := [each for each in welcome.delivered if each not in self._pending]:
                self._fed.remote(lost, messages.LOST, secrets.token_hex(8), self._server)
                welcome.awaited = [each for each in welcome.awaited if each not in lost]
        return True

    def _next_tag(self) -> str | None:
        while (welcome := self._welcome) and self._pending:
            request = self._pending[tag := min(self._pending, key=serial_of)]
            earlier = filter(welcome.wants, [*welcome.awaited, request.after.get(node_id(self._fed.party), "")])
            if not welcome.wants(tag):
                del self._pending[tag]
            elif request.created_at + request.ttl <= time.monotonic() + self._clock_offset:
                self._join()
            elif any(self._last_serial < serial_of(each) < serial_of(tag) for each in earlier):
                break
            else:
                return tag
        return None

    def _join(self) -> None:
        self._welcome, self._joins[tag := secrets.token_hex(8)] = None, time.monotonic()
        self._fed.remote(None, messages.JOIN, tag, self._server)

    def _check_app(self, theirs: str) -> None:
        if theirs != self._app.name:
            raise ConfigError(f"the server runs the app {as_reason(theirs)}, but this site was given {self._app.name}")


def has_finished(fed: Federation, server: Party) -> bool:
    return fed._presence([server])[server] is Presence.CLOSED

"""Answers each kind of request."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from http import HTTPStatus

import msgspec

from federation.relay import log
from federation.relay.login import Login, Shared
from federation.relay.logins import Logins
from federation.relay.metrics import TOKEN_FILE
from federation.relay.request import BadRequestError, Request, as_number
from federation.relay.server import Caller, Server
from mq_backends import BackendError, RefusedError, TopicBusyError
from mq_backends.https.proofs import SignedClaim
from mq_backends.https.protocol import MAX_REQUEST_BYTES, MOST_PIECES, PROOF_HEADER, STATUSES, Confirm

MAX_LOGIN_BYTES = 32 << 10

_TEXT = "text/plain; charset=utf-8"
_PIECES_FOR_ALL, _SHORT_BYTES, _UPLOADING_SECONDS = 128, 32 << 10, 10
"""Each piece takes a connection, so the logins that are uploading share them."""


class _Recent:
    """Counts those that were seen a short while ago."""

    def __init__(self) -> None:
        self._seen_at, self._lock = OrderedDict[str, float](), threading.Lock()

    def count(self, seen: str | None) -> int:
        with self._lock:
            if seen:
                self._seen_at[seen] = time.monotonic()
                self._seen_at.move_to_end(seen)
            while self._seen_at and next(iter(self._seen_at.values())) < time.monotonic() - _UPLOADING_SECONDS:
                self._seen_at.popitem(last=False)
            return len(self._seen_at)


class Routes:
    def __init__(self, server: Server, logins: Logins, shared: Shared, is_healthy: Callable[[], bool]) -> None:
        self._server, self._logins, self._shared, self._is_healthy = server, logins, shared, is_healthy
        self._uploaders = _Recent()
        self._for_strangers: dict[str, Callable[[Caller, Request], None]] = {
            "GET health": self._health,
            "HEAD health": self._health,
            "GET metrics": self._metrics,
            "POST challenge": self._challenge,
            "POST login": self._login,
        }
        self._for_members: dict[str, Callable[[Login, Request], None]] = {
            "POST publish": self._publish,
            "POST subscribe": self._subscribe,
            "POST read": self._read,
            "POST report": self._report,
            "POST release": self._release,
            "POST diagnose": self._diagnose,
            "POST remove": self._remove,
            "POST logout": self._logout,
        }

    def serve(self, caller: Caller, request: Request) -> None:
        try:
            self._serve(caller, request, f"{request.method} {request.action}")
        except BadRequestError:
            self._shared.metrics.count("refusals_total")
            raise
        except BackendError as error:
            if not isinstance(error, TopicBusyError):
                self._shared.metrics.count("refusals_total")
            status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
            request.answer(f"{error}\n".encode(), status, _TEXT)

    def _serve(self, caller: Caller, request: Request, route: str) -> None:
        proof = request.headers.get(PROOF_HEADER, "")
        if route in self._for_members and (login := self._logins.find(proof, request.target)):
            caller.as_member(login.party, login.deadline)
            return self._serve_member(login, request, route)
        if route not in self._for_members and route not in self._for_strangers:
            raise BadRequestError("this is a fedbus relay, which has no such page", HTTPStatus.NOT_FOUND)
        caller.wait_for_turn()
        if route in self._for_strangers:
            return self._for_strangers[route](caller, request)
        if not proof:
            raise RefusedError("this request needs a login")
        raise BackendError("the relay does not know this login; it has ended, or the relay has restarted")

    def _serve_member(self, login: Login, request: Request, route: str) -> None:
        try:
            login.check()
            if route != "POST publish":
                request.body(0)
            self._for_members[route](login, request)
        except (BackendError, BadRequestError) as error:
            if not (isinstance(error, TopicBusyError) or login.fault):
                log.warning("ended a login of %s: %r", login.party, str(error))
                login.end(type(error)(str(error)) if isinstance(error, BackendError) else RefusedError(str(error)))
            elif login.fault and not isinstance(error, BadRequestError):
                login.check()  # The first fault is the cause of the others.
            raise

    def _health(self, caller: Caller, request: Request) -> None:
        if self._is_healthy():
            request.answer(b"ok\n", kind=_TEXT)
        else:
            request.answer(b"the backend is unavailable\n", HTTPStatus.SERVICE_UNAVAILABLE, _TEXT)

    def _metrics(self, caller: Caller, request: Request) -> None:
        if not self._shared.metrics.admits(request.headers.get("Authorization", "")):
            raise RefusedError(f"send `Authorization: Bearer` and the {TOKEN_FILE} in the relay's state folder")
        gauges = {
            "parties": len(self._shared.members.keys),
            "logins": len(self._logins.open_ones()),
            "connections": len(self._server.members),
            "strangers": len(self._server.strangers),
            "charged_bytes": self._shared.quota.charged_bytes,
        }
        request.answer(self._shared.metrics.page(gauges).encode(), kind="text/plain; version=0.0.4")

    def _challenge(self, caller: Caller, request: Request) -> None:
        request.body(0)
        request.answer(msgspec.msgpack.encode(self._logins.challenge()))

    def _login(self, caller: Caller, request: Request) -> None:
        try:
            signed = msgspec.msgpack.decode(request.body(MAX_LOGIN_BYTES), type=SignedClaim)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise BadRequestError("this is not a login") from None
        party, key = self._logins.identify(signed)
        caller.as_member(party, lambda: math.inf)
        self._logins.admit(signed.claim, party, key)
        caller.rest()
        request.answer()

    def _publish(self, login: Login, request: Request) -> None:
        offset, size = request.number("offset"), request.open_body(MAX_REQUEST_BYTES)
        uploaders = self._uploaders.count(login.name if size > _SHORT_BYTES else None)
        piece = self._shared.spool.hold(login.party, size)
        try:
            piece.fill(request.read_into)
        except BaseException:
            piece.close()
            raise
        offset = login.intake.add(offset, piece)
        pieces = max(1, min(MOST_PIECES, _PIECES_FOR_ALL // max(1, uploaders)))
        request.answer(msgspec.msgpack.encode(Confirm(offset, pieces, dict(login.unlisted))))

    def _subscribe(self, login: Login, request: Request) -> None:
        self._logins.end_dead_reader(name := request.text("topic"))
        request.answer(login.subscribe(name).to_bytes(8))

    def _read(self, login: Login, request: Request) -> None:
        login.read(request, request.number("reader"), request.number("received"))

    def _report(self, login: Login, request: Request) -> None:
        _take_report(login, request)
        request.answer()

    def _release(self, login: Login, request: Request) -> None:
        login.release(request.number("reader"))
        request.answer()

    def _diagnose(self, login: Login, request: Request) -> None:
        request.answer((login.diagnose(request.text("topic")) or "").encode())

    def _remove(self, login: Login, request: Request) -> None:
        login.remove(request.arguments().get("topic", []))
        self._logins.forget(login)
        request.answer()

    def _logout(self, login: Login, request: Request) -> None:
        _take_report(login, request)
        self._logins.forget(login)
        request.answer()


def _take_report(login: Login, request: Request) -> None:
    arguments = request.arguments()
    streaming = list(map(as_number, arguments.pop("streams", [])))
    login.report({as_number(reader): as_number(taken[0]) for reader, taken in arguments.items()}, streaming)

"""A broker's HTTP admin API."""

import http.client
import json
import re
import ssl
import time
from collections.abc import Callable, Collection
from contextlib import closing
from typing import Any
from urllib.parse import SplitResult, urljoin, urlsplit

from mq_backends.base import BackendError, RefusedError
from mq_backends.proxies import open_socket
from mq_backends.settings import Tls, redact

_TIMEOUT_SECONDS, _MOST_REDIRECTS = 15, 10
_PAUSE_SECONDS, _BUSY_PAUSE_SECONDS = 0.05, 0.5
_BUSY = {429: "it is at its limit of requests", 503: "it is overloaded, starting or stopping"}
_LIMIT = re.compile(rb"maximum number of (tenants|namespace|topics)")


class AdminApi:
    def __init__(self, url: str, tls: Tls, authorization: Callable[[], str | None]) -> None:
        self._address, self._tls, self._authorization = redact(url).rstrip("/"), tls, authorization

    def call(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        tolerate: Collection[int] = (),
        retry: Collection[int] = (),
        decode: Callable[[bytes], Any] = json.loads,
    ) -> Any:
        """The decoded answer, or None for an empty one or a status in `tolerate`. One in `retry` may pass with time."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        status, answer = self.request(method, path, body)
        while (status in retry or status in _BUSY) and time.monotonic() < deadline:
            time.sleep(_BUSY_PAUSE_SECONDS if status in _BUSY else _PAUSE_SECONDS)
            status, answer = self.request(method, path, body)
        if status in tolerate:
            return None
        if status >= 300:
            # The answer is left out, since it may repeat a route's password.
            kind = RefusedError if status in (400, 401, 403, 405) else BackendError
            raise kind(f"the admin API at {self._address} answered {status} to {method} {path}{_cause(status, answer)}")
        try:
            return decode(answer or b"null")
        except ValueError:
            raise RefusedError(f"{self._address} is not the broker's admin API; check admin_url") from None

    def request(self, method: str, path: str, body: Any = None) -> tuple[int, bytes]:
        """Follows a broker that says which node of its cluster owns the thing."""
        url, content = urlsplit(self._address + path), None if body is None else json.dumps(body)
        for _ in range(_MOST_REDIRECTS):
            status, location, answer = self._ask(method, url, content)
            if status not in (307, 308) or not location:
                return status, answer
            try:
                earlier, url = url, urlsplit(urljoin(url.geturl(), location))
            except ValueError:
                break
            if url.scheme not in ("https", earlier.scheme):
                raise RefusedError(f"the admin API at {self._address} redirects to a URL without TLS")
        raise BackendError(f"the admin API at {self._address} redirects {method} {path} without end")

    def _ask(self, method: str, url: SplitResult, content: str | None) -> tuple[int, str | None, bytes]:
        headers = {"Content-Type": "application/json"}
        if authorization := self._authorization():
            headers["Authorization"] = authorization
        try:
            with closing(self._connect(url)) as connection:
                connection.request(method, url._replace(scheme="", netloc="").geturl(), content, headers)
                response = connection.getresponse()
                return response.status, response.getheader("Location"), response.read()
        except (OSError, http.client.HTTPException) as error:
            kind = RefusedError if isinstance(error, ssl.SSLCertVerificationError) else BackendError
            raise kind(f"cannot reach the admin API at {url.scheme}://{url.netloc}: {error}") from None

    def _connect(self, url: SplitResult) -> http.client.HTTPConnection:
        if url.scheme != "https":
            return http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_SECONDS)
        connection = http.client.HTTPSConnection(url.netloc, context=(context := self._tls.context()))
        tunnel = open_socket(connection.host, connection.port, _TIMEOUT_SECONDS)
        connection.sock = context.wrap_socket(tunnel, server_hostname=connection.host)
        return connection


def _cause(status: int, answer: bytes) -> str:
    if status in _BUSY:
        return f": {_BUSY[status]}"
    if limit := _LIMIT.search(answer):
        return f": the broker is at its limit of {limit[1].decode().removesuffix('s')}s"
    return ""

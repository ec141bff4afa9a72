"""Reaches a host that speaks TLS, through the proxy that `HTTPS_PROXY` names unless `NO_PROXY` exempts it."""

import base64
import http.client
import socket
from contextlib import ExitStack, closing, suppress
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from mq_backends.base import BackendError, RefusedError
from mq_backends.settings import login_of


class Proxy(NamedTuple):
    host: str
    port: int
    login: tuple[str, str] | None

    def __repr__(self) -> str:
        return f"the proxy at {address_of(self.host, self.port)}"


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def proxy_for(host: str, port: int) -> Proxy | None:
    variables = getproxies_environment()
    if not (url := variables.get("https", "").strip()) or _is_exempt(host, port, variables.get("no", "")):
        return None
    url = url if "://" in url else f"http://{url}"
    with suppress(ValueError):
        parts = urlsplit(url)
        is_whole = "@" not in parts.path + parts.query + parts.fragment
        if parts.scheme == "http" and parts.hostname and parts.port != 0 and is_whole:
            return Proxy(parts.hostname.encode("idna").decode(), parts.port or 80, login_of(url))
    # The value is left out, since it may hold a password.
    raise RefusedError(
        "HTTPS_PROXY must name an HTTP proxy, as in http://user:password@proxy:3128; "
        "a password with / ? or # must be percent-encoded"
    )


def open_socket(host: str, port: int, seconds: float) -> socket.socket:
    """Raises `BackendError` for what a proxy causes, and `OSError` otherwise."""
    if (proxy := proxy_for(host, port)) is None:
        return socket.create_connection((host, port), seconds)
    target = address_of(host.encode("idna").decode(), port)
    lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
    if proxy.login:
        lines.append(f"Proxy-Authorization: Basic {base64.b64encode(':'.join(proxy.login).encode()).decode()}")
    with ExitStack() as undo:
        try:
            tunnel = undo.enter_context(socket.create_connection((proxy.host, proxy.port), seconds))
            tunnel.sendall("\r\n".join([*lines, "", ""]).encode())
            with closing(http.client.HTTPResponse(tunnel, method="CONNECT")) as response:
                response.begin()
        except OSError as error:
            raise BackendError(f"cannot reach {proxy}, which HTTPS_PROXY names: {error}") from None
        except http.client.HTTPException:
            raise BackendError(f"{proxy}, which HTTPS_PROXY names, does not answer as an HTTP proxy") from None
        _check_answer(proxy, target, response.status)
        undo.pop_all()
    return tunnel


def _check_answer(proxy: Proxy, target: str, status: int) -> None:
    if status == http.client.PROXY_AUTHENTICATION_REQUIRED:
        problem = "refuses the user name and password in" if proxy.login else "wants a user name and password in"
        raise RefusedError(f"{proxy} {problem} HTTPS_PROXY")
    if status == http.client.FORBIDDEN:
        raise RefusedError(f"{proxy} forbids connections to {target}")
    if status // 100 != 2:
        raise BackendError(f"{proxy} answered {status} when asked for {target}")


def _is_exempt(host: str, port: int, listed: str) -> bool:
    entries = listed.replace(",", " ").replace(";", " ").split()
    for entry in entries:
        with suppress(ValueError):  # The library knows names, and no ranges.
            if ip_address(host) in ip_network(entry.strip("[]").replace("]/", "/"), strict=False):
                return True
    names = ",".join(entry.removeprefix("*") for entry in entries)
    return "*" in entries or bool(proxy_bypass_environment(address_of(host, port), {"no": names}))

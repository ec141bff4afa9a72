"""Checks the address and the login before pulsar-client connects.

The client retries a closed port, a bad certificate and a bad token alike until it times out, and never says
which it was. So we send the first command of Pulsar's protocol ourselves, and read the answer.
"""

import socket
import struct
from contextlib import ExitStack
from urllib.parse import urlsplit

from mq_backends.base import BackendError, RefusedError
from mq_backends.settings import Settings, Tls, redact

DEFAULT_PORTS = {"pulsar": 6650, "pulsar+ssl": 6651}
CONNECT_SECONDS = 5

# Numbers from PulsarApi.proto. A command's type is also the number of the field that holds it.
_TYPE, _CONNECT, _CONNECTED, _ERROR = 1, 2, 3, 14
_CLIENT_VERSION, _AUTH_DATA, _PROTOCOL_VERSION, _AUTH_METHOD = 1, 3, 4, 5
_PROTOCOL = 15  # A proxy hangs up on a client that names none.
_SIZES = struct.Struct(">II")


def check_login(settings: Settings, token: str | None) -> None:
    """Raises unless one of the URL's brokers lets us in."""
    url = urlsplit(redact(settings.url))
    fault = BackendError()
    for address in url.netloc.split(","):
        try:
            broker = urlsplit(f"//{address}")
            answer = _ask(
                broker.hostname or "", broker.port or DEFAULT_PORTS[url.scheme], url.scheme, settings.tls, token
            )
        except ValueError as error:  # A failed certificate check is one too.
            raise RefusedError(str(error)) from None
        except OSError as error:
            fault = BackendError(str(error))
            continue
        if answer == _number(_TYPE, _CONNECTED):
            return
        if answer == _number(_TYPE, _ERROR):
            raise RefusedError("the login was refused; check the token")
        fault = BackendError("it did not answer as a Pulsar broker; check the port, scheme and client certificate")
    raise fault


def _ask(host: str, port: int, scheme: str, tls: Tls, token: str | None) -> bytes:
    """The first field of the broker's answer, which is its type."""
    login = _text(_CLIENT_VERSION, "fedbus") + _number(_PROTOCOL_VERSION, _PROTOCOL)
    if token:
        login += _text(_AUTH_DATA, token) + _text(_AUTH_METHOD, "token")
    command = _number(_TYPE, _CONNECT) + _nested(_CONNECT, login)
    with ExitStack() as stack:
        connection = stack.enter_context(socket.create_connection((host, port), CONNECT_SECONDS))
        if scheme == "pulsar+ssl":
            connection = stack.enter_context(tls.context().wrap_socket(connection, server_hostname=host))
        connection.sendall(_SIZES.pack(len(command) + 4, len(command)) + command)
        return stack.enter_context(connection.makefile("rb")).read(_SIZES.size + 2)[_SIZES.size :]


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _text(field: int, value: str) -> bytes:
    return _nested(field, value.encode())


def _nested(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)

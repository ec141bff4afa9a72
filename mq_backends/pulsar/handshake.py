"""Checks the address and the login before pulsar-client connects, and finds out why it could not.

The client retries a closed port, a bad certificate, a full broker and a bad token alike until it times out, and never
says which it was. So we send the first commands of Pulsar's protocol ourselves, and read the answers.
"""

import socket
import ssl
import struct
from contextlib import ExitStack, suppress
from typing import BinaryIO
from urllib.parse import urlsplit

from mq_backends.base import BackendError, RefusedError
from mq_backends.pulsar.protobuf import Fields, decode, nested, number, text
from mq_backends.settings import Settings, Tls, redact

DEFAULT_PORTS = {"pulsar": 6650, "pulsar+ssl": 6651}
CONNECT_SECONDS = 5

# Numbers from PulsarApi.proto. A command's type is also the number of the field that holds it.
_TYPE, _CONNECT, _CONNECTED, _ERROR, _LOOKUP, _FOUND = 1, 2, 3, 14, 23, 24
_CLIENT_VERSION, _AUTH_DATA, _PROTOCOL_VERSION, _AUTH_METHOD = 1, 3, 4, 5
_CODE, _MESSAGE = 2, 3
_TOPIC, _REQUEST = 1, 2
_OWNER, _BY_PROXY = {"pulsar": 1, "pulsar+ssl": 2}, 8
_BAD_LOGIN, _NOT_READY = (3, 4), 6
_PROTOCOL = 15  # A proxy hangs up on a client that names none.
_SIZES = struct.Struct(">II")
_LONGEST_ANSWER = 1 << 16
_NOT_PULSAR = "it did not answer as a Pulsar broker; check the port, scheme and client certificate"


def check_login(settings: Settings, token: str | None, topic: str | None = None) -> None:
    """Raises unless one of the URL's brokers lets us in, and so does the one that it names for the topic."""
    url = urlsplit(redact(settings.url))
    fault = BackendError()
    for address in url.netloc.split(","):
        try:
            owner = _visit(f"{url.scheme}://{address}", settings.tls, token, topic)
            break
        except RefusedError:
            raise
        except BackendError as error:
            fault = error
    else:
        raise fault
    if owner:
        try:
            _visit(owner, settings.tls, token, None)
        except BackendError as error:
            raise BackendError(f"the broker sends us on to its advertised address, {owner}: {error}") from None


def _visit(url: str, tls: Tls, token: str | None, topic: str | None) -> str | None:
    """Logs in. Returns the URL to which the client would go next for the topic."""
    login = text(_CLIENT_VERSION, "fedbus") + number(_PROTOCOL_VERSION, _PROTOCOL)
    if token:
        login += text(_AUTH_DATA, token) + text(_AUTH_METHOD, "token")
    try:
        with ExitStack() as stack:
            broker = urlsplit(url)
            address = broker.hostname or "", broker.port or DEFAULT_PORTS[broker.scheme]
            connection = stack.enter_context(socket.create_connection(address, CONNECT_SECONDS))
            if broker.scheme == "pulsar+ssl":
                context = tls.context()
                context.verify_flags &= ~ssl.VERIFY_X509_PARTIAL_CHAIN  # The client trusts only a root.
                connection = stack.enter_context(context.wrap_socket(connection, server_hostname=address[0]))
            answers = stack.enter_context(connection.makefile("rb"))
            _ask(connection, answers, _CONNECT, login, _CONNECTED)
            if topic is None:
                return None
            found = _ask(connection, answers, _LOOKUP, text(_TOPIC, topic) + number(_REQUEST, 1), _FOUND)
    except ValueError as error:  # A failed certificate check is one too.
        raise RefusedError(str(error)) from None
    except OSError as error:
        raise BackendError(str(error)) from None
    owner = found.blobs.get(_OWNER[broker.scheme], b"").decode(errors="replace")
    is_usable = owner.startswith(f"{broker.scheme}://") and owner.isprintable()
    return owner if is_usable and not found.numbers.get(_BY_PROXY) else None


def _ask(connection: socket.socket, answers: BinaryIO, kind: int, content: bytes, expected: int) -> Fields:
    command = number(_TYPE, kind) + nested(kind, content)
    with suppress(ConnectionError, ssl.SSLEOFError):  # A full broker answers and hangs up before it has heard us.
        connection.sendall(_SIZES.pack(len(command) + 4, len(command)) + command)
    try:
        _, size = _SIZES.unpack(answers.read(_SIZES.size))
        answer = decode(answers.read(size) if size <= _LONGEST_ANSWER else b"")
        if _ERROR in answer.blobs:
            raise _fault_of(decode(answer.blobs[_ERROR]))
        return decode(answer.blobs[expected])
    except (struct.error, LookupError):
        raise BackendError(_NOT_PULSAR) from None


def _fault_of(error: Fields) -> BackendError:
    """The broker's own words are left out, since they may repeat the token."""
    code, message = error.numbers.get(_CODE), error.blobs.get(_MESSAGE, b"")
    if code in _BAD_LOGIN:
        return RefusedError("the login was refused; check the token")
    if b"maximum number of connections on address" in message:
        return BackendError("it is at its connection limit for our address (brokerMaxConnectionsPerIp)")
    if b"maximum number of connections" in message:
        return BackendError("it is at its connection limit (brokerMaxConnections)")
    if code == _NOT_READY:
        return BackendError("it is not ready to serve")
    return BackendError(f"it turned us away with Pulsar's error {code}; its log says why")

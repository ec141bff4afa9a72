"""Opens and closes pulsar-client's connections, and turns its errors into the contract's."""

import os
import queue
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pulsar

from mq_backends.base import BackendError, RefusedError, TopicBusyError
from mq_backends.pulsar.authorities import system_authorities
from mq_backends.pulsar.handshake import CONNECT_SECONDS, check_login
from mq_backends.pulsar.naming import SUBSCRIPTION
from mq_backends.settings import Settings, redact

_OPERATION_SECONDS = 10
_CLOSE_SECONDS, _SHUTDOWN_SECONDS = 2, 0.5
_REFUSALS = {
    "AuthorizationError": "this role has no permission",
    "InvalidTopicName": "the tenant or namespace is not a valid name",
    "MessageTooBig": "a message is larger than the broker allows; lower max_message_size",
}
_PASSING = {
    # It was good when we connected, and may have been renewed since.
    "AuthenticationError": "the login was refused; check the token",
    "NotAllowedError": "the broker allows no more; see its maxTopicsPerNamespace and maxSubscriptionsPerTopic",
    "ProducerBusy": "the topic is at its limit of producers (maxProducersPerTopic or maxSameAddressProducersPerTopic)",
    "ProducerBlockedQuotaExceededError": "the topic's backlog quota is full",
    "ProducerBlockedQuotaExceededException": "the topic's backlog quota is full",
    "TooManyLookupRequestException": "the broker is at its limit of look-ups (maxConcurrentLookupRequest)",
}
_UNANSWERED = {
    **dict.fromkeys(
        ["ConnectError", "NotConnected", "ReadError"],
        "the broker dropped the connection, as one does that is restarting or full",
    ),
    "Timeout": "the broker did not answer in time",
}
_LONGEST_TOKEN = 1 << 20


class MissingTopicError(BackendError):
    """The namespace does not exist, or does not create topics on demand."""


class UnansweredError(BackendError):
    """The client does not say why. `explain` may find out."""

    def __init__(self, address: str, guess: str) -> None:
        super().__init__(f"{address}: {guess}")
        self.address = address


def token_of(settings: Settings) -> str | None:
    if settings.token_file is None:
        return settings.token
    try:
        with settings.token_file.open(encoding="utf-8-sig") as file:
            token = file.read(_LONGEST_TOKEN + 1).strip()
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise RefusedError(f"cannot read the token_file {settings.token_file}: {reason}") from None
    if not re.fullmatch("[!-~]+", token) or len(token) > _LONGEST_TOKEN:
        raise RefusedError(f"the token_file {settings.token_file} must hold one token and nothing else")
    return token


def connect(settings: Settings) -> pulsar.Client:
    """The broker hangs up when the token expires, and the next connection has the renewed one."""
    check_login(settings, token := token_of(settings))
    tls = settings.tls
    authorities = tls.ca or (system_authorities() if settings.url.lower().startswith("pulsar+ssl:") else None)
    try:
        return pulsar.Client(
            redact(settings.url),
            authentication=pulsar.AuthenticationToken(token) if token else None,
            operation_timeout_seconds=_OPERATION_SECONDS,
            connection_timeout_ms=CONNECT_SECONDS * 1000,
            stats_interval_in_seconds=0,
            # Its default logger writes to stdout, and a Python one can abort the interpreter's exit.
            logger=pulsar.FileLogger(pulsar.LoggerLevel.Error, os.devnull),
            tls_trust_certs_file_path=str(authorities) if authorities else None,
            tls_validate_hostname=tls.verify_hostname,
            tls_certificate_file_path=str(tls.cert) if tls.cert else None,
            tls_private_key_file_path=str(tls.key or tls.cert) if tls.cert else None,
        )
    except (ValueError, pulsar.PulsarException):
        raise RefusedError("pulsar-client does not accept the URL") from None


def explain(error: UnansweredError, settings: Settings) -> BackendError:
    """Goes the client's way again. What stops us now may pass, since it let us in before."""
    try:
        check_login(settings, token_of(settings), error.address if "://" in error.address else None)
    except BackendError as cause:
        return BackendError(str(cause))
    return BackendError(str(error))


def disconnect(client: pulsar.Client) -> None:
    """Closing sends the last acknowledgements. Only the inner client can do so without waiting on a dead broker."""
    # A native thread takes the GIL to call the callback, and again to let go of it, which aborts the process if
    # the interpreter is exiting by then. So we wait for the second, and run no Python code on that thread.
    released: queue.SimpleQueue[object] = queue.SimpleQueue()
    callback = partial(id)
    watch = weakref.ref(callback, released.put)
    client._client.close_async(callback)
    del callback
    with suppress(queue.Empty):
        released.get(timeout=_CLOSE_SECONDS)
    if watch() is not None:
        client.shutdown()
        with suppress(queue.Empty):
            released.get(timeout=_SHUTDOWN_SECONDS)


def subscribe(client: pulsar.Client, address: str, **options: Any) -> pulsar.Consumer:
    with translated(address):
        try:
            return client.subscribe(address, SUBSCRIPTION, **options)
        except pulsar.Timeout:  # The client takes that refusal for a passing one, and tries until it times out.
            command = f"pulsar-admin namespaces set-auto-subscription-creation {'/'.join(address.split('/')[2:4])} -e"
            raise UnansweredError(
                address, f"subscribing timed out; if the broker creates no subscription on demand, run {command}"
            ) from None


@contextmanager
def translated(subject: str) -> Iterator[None]:
    try:
        yield
    except pulsar.PulsarException as error:
        raise translate(type(error).__name__, subject) from None


def translate(result: str, subject: str) -> BackendError:
    """The client's exceptions and result codes have the same names."""
    if result in _REFUSALS:
        return RefusedError(f"{subject}: {_REFUSALS[result]}")
    if result in _UNANSWERED:
        return UnansweredError(subject, _UNANSWERED[result])
    if result == "ConsumerBusy":
        return TopicBusyError(f"{subject} already has a consumer")
    if result == "TopicNotFound":
        return MissingTopicError(f"{subject}: the namespace is missing, or does not create topics on demand")
    return BackendError(f"{subject}: {_PASSING.get(result, result)}")

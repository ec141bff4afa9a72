"""Finds a backend by URL scheme. A driver is imported only when its scheme is used."""

from difflib import get_close_matches
from pkgutil import resolve_name

from mq_backends.base import Backend, RefusedError

ENTRY_POINT_GROUP = "fedbus.backends"

_BUILT_IN = {
    "file": "mq_backends.local:LocalBackend",
    "http": "mq_backends.https:RelayBackend",
    "https": "mq_backends.https:RelayBackend",
    "amqp": "mq_backends.rabbitmq:RabbitBackend",
    "amqps": "mq_backends.rabbitmq:RabbitBackend",
    "pulsar": "mq_backends.pulsar:PulsarBackend",
    "pulsar+ssl": "mq_backends.pulsar:PulsarBackend",
}
_NO_PULSAR = (
    "pulsar-client, which is not installed. It comes with fedbus up to Python 3.14, so use that Python, "
    "or run `pip install pulsar-client` if it has a build for yours by now"
)


def find_backend(scheme: str) -> type[Backend]:
    known = _BUILT_IN if scheme in _BUILT_IN else _plug_ins() | _BUILT_IN
    if scheme not in known:
        hint = "".join(f" (did you mean {close}://?)" for close in get_close_matches(scheme, known, n=1))
        raise RefusedError(f"no backend serves {scheme}://{hint}; the schemes are {', '.join(sorted(known))}")
    try:
        backend: type[Backend] = resolve_name(known[scheme])
    except ModuleNotFoundError as error:
        missing = _NO_PULSAR if error.name == "pulsar" else f"{error.name}, which is not installed"
        raise RefusedError(f"{scheme}:// needs {missing}") from None
    return backend


def _plug_ins() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}

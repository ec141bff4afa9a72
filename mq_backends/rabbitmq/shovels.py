"""Links our broker to other sites'. Each far topic has an outbound queue here, which a shovel pushes to it.

Pushing, rather than being pulled from, means that no outsider ever reads from our broker.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urlsplit

from mq_backends.admin import AdminApi
from mq_backends.base import BackendError, RefusedError
from mq_backends.rabbitmq.naming import QUEUE_ARGUMENTS, inbound_exchange, outbound_queue, quoted_virtual_host
from mq_backends.settings import Replication, Settings, Topic, redact

_PREFETCH = 32  # The default of 1,000 would pull a gigabyte into the broker's memory.
_TRUSTS_SYSTEM_SINCE = 4, 1
_SYSTEM_AUTHORITIES = [
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu and Alpine.
    "/etc/pki/tls/certs/ca-bundle.crt",  # Red Hat and Amazon Linux.
    "/etc/ssl/ca-bundle.pem",  # SUSE.
    "/etc/ssl/cert.pem",  # BSD and macOS.
]


class Shovels:
    def __init__(self, admin: AdminApi, settings: Settings, replication: Replication, version: tuple[int, ...]) -> None:
        self._admin, self._settings, self._replication = admin, settings, replication
        self._vhost, self._trusts_system = quoted_virtual_host(settings.url), version >= _TRUSTS_SYSTEM_SINCE

    def create(self) -> None:
        """A shovel that is already right is left alone, since a restart would re-create a finished peer's queue."""
        present = self._admin.call("GET", f"/api/parameters/shovel/{self._vhost}")
        definitions = {parameter["name"]: parameter["value"] for parameter in present}
        for topic in self._replication.far_topics:
            full = self._definition(topic, QUEUE_ARGUMENTS[self._settings.queue_type])
            plain = self._definition(topic, {"x-queue-type": self._settings.queue_type})
            if definitions.get(self._name(topic)) not in (full, plain):
                try:
                    self._put(topic, full, plain)
                except RefusedError as error:
                    raise RefusedError(
                        f"cannot link to id {topic.site}: {error}; check its route, that the rabbitmq_shovel "
                        "plug-in is on, and that this user is a policymaker"
                    ) from None

    def delete(self) -> None:
        for topic in self._replication.far_topics:
            self._admin.call("DELETE", self._path(topic), tolerate=[404])

    def trouble(self, topic: Topic) -> str | None:
        route = self._replication.routes.get(topic.site)
        link = f"the link to id {topic.site}" + (f" at {redact(route)}" if route else "")
        try:
            statuses = self._admin.call("GET", f"/api/shovels/{self._vhost}")
        except BackendError as error:
            return f"the state of {link} is unknown: {error}"
        status: dict[str, Any] = next((each for each in statuses if each["name"] == self._name(topic)), {})
        if (state := status.get("state", "missing")) == "running":
            return None
        reason = str(status.get("reason", ""))
        for password in filter(None, (urlsplit(each).password for each in self._routes(topic))):
            reason = reason.replace(password, "***").replace(unquote(password), "***")
        details = [reason[:200]] if reason else []
        if state in ("blocked", "flow"):
            details.append("the far broker is slow, or short of memory or disk")
        elif route and self._replication.manage_links:
            details += self._likely_causes(route), "our broker's log has the cause"
        else:
            details.append(f"its operator sets up the shovel {self._name(topic)}, and our broker's log has its faults")
        return f"{link} is {state} ({'; '.join(details)})"

    def _likely_causes(self, route: str) -> str:
        """The admin API does not say why a shovel cannot connect."""
        causes = "a wrong address, login or virtual host in the route, a firewall, or a connection limit"
        if (url := urlsplit(route)).scheme != "amqps":
            return f"likely {causes}"
        options = self._tls_options(url)
        if files := [options[key] for key in ("cacertfile", "certfile", "keyfile") if key in options]:
            causes = f"that our broker cannot read {' or '.join(files)}, {causes}"
        if "cacertfile" in options:
            return f"likely a far certificate of another authority or host name, {causes}"
        return f"likely a far certificate that needs its authority in broker.tls.ca, {causes}"

    def _put(self, topic: Topic, full: dict[str, Any], plain: dict[str, Any]) -> None:
        """Older brokers, 4.1 among them, let a shovel name the type of its queues but not their delivery limit."""
        try:
            self._admin.call("PUT", self._path(topic), {"value": full})
        except RefusedError:
            self._admin.call("PUT", self._path(topic), {"value": plain})

    def _name(self, topic: Topic) -> str:
        return outbound_queue(topic, self._replication)

    def _path(self, topic: Topic) -> str:
        return f"/api/parameters/shovel/{self._vhost}/{self._name(topic)}"

    def _routes(self, topic: Topic) -> list[str]:
        first = self._replication.routes.get(topic.site)
        return [first, *self._replication.spare_routes.get(topic.site, ())] if first else []

    def _definition(self, topic: Topic, arguments: dict[str, Any]) -> dict[str, Any]:
        """A shovel uses `arguments` only for a queue that is missing, and takes one that exists as it is."""
        exchange = self._settings.exchange
        destination: dict[str, Any] = {"dest-queue": topic.name, "dest-queue-args": arguments}
        if exchange or topic.is_occasional:
            destination = {"dest-exchange": exchange and inbound_exchange(exchange), "dest-exchange-key": topic.name}
        return {
            "src-uri": f"amqp:///{self._vhost}",
            "src-queue": self._name(topic),
            "src-queue-args": arguments,  # A shovel declares its queue again if someone has deleted it.
            "src-prefetch-count": _PREFETCH,
            "dest-uri": [uri for route in self._routes(topic) for uri in self._uris(route)],
            **destination,
            "ack-mode": "on-confirm",
            "reconnect-delay": 1,
        }

    def _uris(self, route: str) -> Iterator[str]:
        """Fills in the TLS options that a route leaves out. The broker, not we, opens the files."""
        url = urlsplit(route)._replace(path=f"/{quoted_virtual_host(route)}")
        if url.scheme != "amqps":
            yield url.geturl()
            return
        options = self._tls_options(url)
        is_ours_to_name = self._settings.tls.verify_hostname and "server_name_indication" not in options
        authorities: list[dict[str, str]] = [{}]
        if "cacertfile" not in options and not self._trusts_system:
            # A shovel tries each URI, so it finds the file that its machine has, or uses its own configuration's.
            authorities += [{"cacertfile": path} for path in _SYSTEM_AUTHORITIES]
        for name in _certificate_names(url.hostname or "") if is_ours_to_name else ["disable"]:
            for authority in authorities:
                query = options | authority | {"server_name_indication": options.get("server_name_indication", name)}
                yield url._replace(query=urlencode(query, quote_via=quote, safe="/*")).geturl()

    def _tls_options(self, url: SplitResult) -> dict[str, str]:
        tls = self._settings.tls
        files = {"cacertfile": tls.ca, "certfile": tls.cert, "keyfile": tls.key}
        defaults = {"verify": "verify_peer"} | {key: str(path) for key, path in files.items() if path}
        return defaults | dict(parse_qsl(url.query))


def _certificate_names(host: str) -> list[str]:
    """Erlang matches a wildcard certificate only against that very wildcard. A shovel tries each of its URIs."""
    parent = host.partition(".")[2]
    return [host, f"*.{parent}"] if "." in parent and not parent[-1].isdigit() else [host]

"""The `broker` section of a party file."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from federation.config import values
from federation.config.sources import Node
from federation.errors import ConfigError
from federation.party import Party
from mq_backends import RefusedError, find_backend
from mq_backends.settings import is_loopback, redact

Urls = tuple[str, ...]
"""One for each node of a cluster."""

_RELAY_SCHEMES = "http", "https"


def default_state_dir() -> Path:
    root = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    if root.startswith("~/"):
        raise ConfigError("this user has no home folder; set XDG_STATE_HOME, or give state_dir and broker.url")
    return Path(root).absolute() / "fedbus"


def _default_url() -> tuple[str]:
    return ((default_state_dir() / "bus").as_uri(),)


def _broker_url(node: Node) -> str:
    url = values.url(node)
    try:
        find_backend(urlsplit(url).scheme)
    except RefusedError as error:
        raise node.error(str(error)) from None
    if (parts := urlsplit(url)).scheme in _RELAY_SCHEMES:
        if not re.fullmatch(r"[\w.:%-]+", parts.hostname or "") or parts.username or parts.query:
            raise node.error("expected a relay's address, as in https://relay.example.org; our key is the login")
        if parts.scheme == "http" and not is_loopback(parts.hostname or ""):
            raise node.error("a relay on another machine needs https://")
    return url


def _admin_url(node: Node) -> str:
    if urlsplit(url := values.url(node)).scheme not in ("http", "https"):
        raise node.error("expected an http:// or https:// URL")
    return url


_routes = values.mapping_of(values.one_or_more(values.url))


@dataclass(frozen=True)
class TlsFiles:
    ca: Annotated[Path | None, values.existing_file] = None
    cert: Annotated[Path | None, values.existing_file] = None
    key: Annotated[Path | None, values.existing_file] = None
    verify_hostname: Annotated[bool, values.boolean] = True


@dataclass(frozen=True)
class Broker:
    url: Annotated[Urls, values.one_or_more(_broker_url)] = field(default_factory=_default_url, repr=False)
    mode: Annotated[str, values.one_of("client", "replication")] = "client"
    admin_url: Annotated[Urls, values.one_or_more(_admin_url)] = field(default=(), repr=False)
    routes: Annotated[Mapping[str, Urls], _routes] = field(default_factory=dict, repr=False)
    manage_links: Annotated[bool, values.boolean] = True
    manage_queues: Annotated[bool, values.boolean] = True
    tls: Annotated[TlsFiles, values.section(TlsFiles)] = TlsFiles()
    queue_type: Annotated[str, values.one_of("classic", "quorum")] = "classic"
    tenant: Annotated[str, values.identifier] = "public"
    namespace: Annotated[str, values.identifier] = "default"
    cluster: Annotated[str | None, values.identifier] = None
    token: Annotated[str | None, values.text] = field(default=None, repr=False)
    token_file: Annotated[Path | None, values.existing_file] = None
    options: Annotated[Mapping[str, str], values.mapping_of(values.text)] = field(default_factory=dict, repr=False)

    @property
    def address(self) -> str:
        """The URLs without their logins, fit for a log or an error."""
        return ", ".join(map(redact, self.url))

    @property
    def scheme(self) -> str:
        return urlsplit(self.url[0]).scheme

    @property
    def is_relay(self) -> bool:
        return self.scheme in _RELAY_SCHEMES


def check_broker(broker: Broker, node: Node, me: Party, everyone: Sequence[Party]) -> None:
    """The checks that span several keys."""
    if broker.tls.key and not broker.tls.cert:
        raise node.child("tls").error("a key needs its cert")
    if broker.token and broker.token_file:
        raise node.child("token_file").error("give either token or token_file")
    if not broker.manage_queues and broker.scheme not in ("amqp", "amqps"):
        raise node.child("manage_queues").error("is a setting of RabbitMQ")
    _check_nodes(broker, node)
    if broker.mode != "replication":
        return
    if not find_backend(broker.scheme).can_replicate:
        raise node.child("mode").error(f"{broker.scheme}:// has no replication; use client")
    if broker.manage_links:
        if not broker.admin_url:
            raise node.child("admin_url").error("is required for replication, unless manage_links is false")
        for party in everyone:
            if party.party_id != me.party_id and party.party_id not in broker.routes:
                raise node.child("routes").error(f"there is no route for id {party.party_id}, to reach {party}")


def _check_nodes(broker: Broker, node: Node) -> None:
    """URLs that lead to different places would split the job in two, as soon as one party fell back on another."""
    for key, urls in {"url": broker.url, **{f"routes.{site}": urls for site, urls in broker.routes.items()}}.items():
        # Each relay may be under a path of its own.
        places = {(parts.scheme, "" if broker.is_relay else parts.path.strip("/")) for parts in map(urlsplit, urls)}
        if len(places) > 1:
            raise node.child(key).error("lists the nodes of one cluster, which need the same scheme and path")
    if len(broker.admin_url) not in (0, 1, len(broker.url)):
        raise node.child("admin_url").error("expected one URL, or one for each of broker.url, in the same order")

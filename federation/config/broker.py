"""The `broker` section of a party file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from federation.config import values
from federation.config.sources import Node
from federation.party import Party
from mq_backends import RefusedError, find_backend
from mq_backends.settings import redact


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state").absolute() / "fedbus"


def _broker_url(node: Node) -> str:
    url = values.url(node)
    try:
        find_backend(urlsplit(url).scheme)
    except RefusedError as error:
        raise node.error(str(error)) from None
    return url


def _admin_url(node: Node) -> str:
    if urlsplit(url := values.url(node)).scheme not in ("http", "https"):
        raise node.error("expected an http:// or https:// URL")
    return url


@dataclass(frozen=True)
class TlsFiles:
    ca: Annotated[Path | None, values.existing_file] = None
    cert: Annotated[Path | None, values.existing_file] = None
    key: Annotated[Path | None, values.existing_file] = None
    verify_hostname: Annotated[bool, values.boolean] = True


@dataclass(frozen=True)
class Broker:
    url: Annotated[str, _broker_url] = field(default_factory=lambda: (default_state_dir() / "bus").as_uri(), repr=False)
    mode: Annotated[str, values.one_of("client", "replication")] = "client"
    admin_url: Annotated[str | None, _admin_url] = field(default=None, repr=False)
    routes: Annotated[Mapping[str, str], values.mapping_of(values.url)] = field(default_factory=dict, repr=False)
    manage_links: Annotated[bool, values.boolean] = True
    tls: Annotated[TlsFiles, values.section(TlsFiles)] = TlsFiles()
    queue_type: Annotated[str, values.one_of("classic", "quorum")] = "classic"
    tenant: Annotated[str, values.identifier] = "public"
    namespace: Annotated[str, values.identifier] = "default"
    cluster: Annotated[str | None, values.identifier] = None
    token: Annotated[str | None, values.text] = field(default=None, repr=False)
    options: Annotated[Mapping[str, str], values.mapping_of(values.text)] = field(default_factory=dict, repr=False)

    @property
    def address(self) -> str:
        """The URL without its login, fit for a log or an error."""
        return redact(self.url)


def check_broker(broker: Broker, node: Node, me: Party, everyone: Sequence[Party]) -> None:
    """The checks that span several keys."""
    if broker.tls.key and not broker.tls.cert:
        raise node.child("tls").error("a key needs its cert")
    if broker.mode != "replication":
        return
    if not find_backend(scheme := urlsplit(broker.url).scheme).can_replicate:
        raise node.child("mode").error(f"{scheme}:// has no replication; use client")
    if broker.manage_links:
        if broker.admin_url is None:
            raise node.child("admin_url").error("is required for replication, unless manage_links is false")
        for party in everyone:
            if party.party_id != me.party_id and party.party_id not in broker.routes:
                raise node.child("routes").error(f"there is no route for id {party.party_id}, to reach {party}")

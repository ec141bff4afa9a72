"""Turns the routes to other sites into the clusters that our broker must know."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from mq_backends.base import RefusedError
from mq_backends.pulsar.handshake import DEFAULT_PORTS
from mq_backends.settings import Replication, Settings, redact

_BROKER_FILES = {
    "ca": "brokerClientTrustCertsFilePath",
    "cert": "brokerClientCertificateFilePath",
    "key": "brokerClientKeyFilePath",
}
_ADMIN_APIS = {"pulsar": ("serviceUrl", "http", 8080), "pulsar+ssl": ("serviceUrlTls", "https", 8443)}
"""By a route's scheme: where a cluster's entry has the admin API, its scheme, and its usual port."""
_OPTIONS = ["admin_url", "cluster", "token", "token_file", *_BROKER_FILES]


@dataclass(frozen=True)
class Route:
    cluster: str
    """The name under which our broker knows the far cluster."""
    url: str
    registration: dict[str, Any] = field(repr=False)
    """The cluster's entry, but for the admin API."""
    admin_key: str
    admin_url: str | None
    """The far admin API, as the route gives it."""
    usual_admin_url: str | None
    """Where that API is, if the far cluster keeps to Pulsar's usual ports."""
    former_cluster: str | None
    """The name under which an earlier release may have registered it. None if the route names the cluster."""


def read_routes(settings: Settings) -> dict[str, Route]:
    """By site, for the sites that we publish to."""
    if (replication := settings.replication) is None:
        return {}
    sites = sorted({topic.site for topic in replication.far_topics} & replication.routes.keys())
    routes = {site: _read(replication, site) for site in sites}
    for site, route in routes.items():
        if route.url == redact(settings.url).rstrip("/"):
            raise RefusedError(f"the route to {site} leads to our own broker")
    if settings.cluster:
        check_names(routes, settings.cluster)
    return routes


def check_names(routes: dict[str, Route], own_cluster: str) -> None:
    """A broker takes a cluster with its own name for itself, and would forward nothing to it."""
    holders = {own_cluster: "ours"}
    for site, route in routes.items():
        if route.cluster in holders:
            raise RefusedError(
                f"the cluster of {site} has the same name as {holders[route.cluster]}, {route.cluster!r}; "
                "rename one, or leave cluster= out of the route"
            )
        holders[route.cluster] = f"that of {site}"


def _read(replication: Replication, site: str) -> Route:
    """The first URL has the options. Pulsar takes a cluster's nodes as one URL, with commas between them."""
    route, spares = replication.routes[site], replication.spare_routes.get(site, ())
    parts = urlsplit(route)
    url = ",".join([redact(route).rstrip("/"), *(urlsplit(redact(spare)).netloc for spare in spares)])
    options = dict(parse_qsl(parts.query))
    if parts.scheme not in DEFAULT_PORTS:
        raise RefusedError(f"the route to {site} must start with pulsar:// or pulsar+ssl://")
    if parts.username or options.keys() - _OPTIONS:
        raise RefusedError(f"the route to {site} takes no user name, and only the options {', '.join(_OPTIONS)}")
    # The far broker tells replicators apart by both clusters' names, so an alias must be unique to the pair.
    # It covers the options too, because a broker keeps using the connection that it made for a name.
    alias = _alias(replication.site, site, route, *spares)
    if not options.keys() & {"token", "token_file"}:  # Under the former name, it may hold our broker's login.
        alias += "-2"
    former = None if "cluster" in options else _alias(replication.site, site, _without_admin_url(route), *spares)
    if not re.fullmatch(r"[-=:.\w]+", cluster := options.get("cluster", alias), re.ASCII):
        raise RefusedError(f"the route to {site} has a cluster name that Pulsar does not allow")
    registration: dict[str, Any] = {"brokerServiceUrl": url}
    if parts.scheme == "pulsar+ssl":
        registration = {"brokerServiceUrlTls": url, "brokerClientTlsEnabled": True}
        registration |= {key: options[option] for option, key in _BROKER_FILES.items() if option in options}
    if {"token", "token_file"} <= options.keys():
        raise RefusedError(f"the route to {site} takes either token or token_file")
    plugin, parameters = _login(options, is_tls=parts.scheme == "pulsar+ssl")
    registration["authenticationPlugin"] = f"org.apache.pulsar.client.impl.auth.{plugin}"
    registration["authenticationParameters"] = parameters
    admin_key, admin_scheme, _ = _ADMIN_APIS[parts.scheme]
    # The route's login goes there too, and a broker uses TLS for both addresses or for neither.
    admin_url = options.get("admin_url", "").rstrip("/") or None
    if admin_url and not re.fullmatch(rf"{admin_scheme}://[-\w.:,\[\]]+", admin_url, re.ASCII):
        raise RefusedError(f"the route to {site} needs an admin_url of the form {admin_scheme}://host:port")
    return Route(cluster, url, registration, admin_key, admin_url, _usual_admin_url(url), former)


def _alias(*parts: str) -> str:
    return f"fedbus-{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


def _without_admin_url(route: str) -> str:
    address, _, query = route.partition("?")
    others = "&".join(each for each in query.split("&") if not each.startswith("admin_url="))
    return f"{address}?{others}" if others else address


def _usual_admin_url(url: str) -> str | None:
    """Beside a broker on another port, the usual one may be a stranger's, who must not get the route's token."""
    parts = urlsplit(url)
    _, scheme, port = _ADMIN_APIS[parts.scheme]
    hosts = [node.removesuffix(f":{DEFAULT_PORTS[parts.scheme]}") for node in parts.netloc.split(",")]
    if any(re.search(r":\d+$", host) for host in hosts):
        return None
    return f"{scheme}://{','.join(f'{host}:{port}' for host in hosts)}"


def _login(options: dict[str, str], *, is_tls: bool) -> tuple[str, str]:
    """A plug-in and its parameters. Unless a cluster has both, our broker presents its own credentials to it."""
    if "token" in options:
        return "AuthenticationToken", f"token:{options['token']}"
    if "token_file" in options:
        return "AuthenticationToken", f"file://{quote(options['token_file'])}"
    if is_tls and {"cert", "key"} <= options.keys():
        return "AuthenticationTls", json.dumps({"tlsCertFile": options["cert"], "tlsKeyFile": options["key"]})
    return "AuthenticationDisabled", ""

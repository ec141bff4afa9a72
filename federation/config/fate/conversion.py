"""The one translation behind `FederationBase.from_conf` and `fedbus import-fate`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from federation.config import values
from federation.config.fate import addresses, job
from federation.config.fate.reading import Section, read
from federation.config.schema import KIB
from federation.config.sources import Node, literal
from federation.errors import ConfigError
from federation.party import Party

ENGINES = ("rabbitmq", "pulsar")

_ADMIN_PORTS = {"rabbitmq": 15672, "pulsar": 8080}
_FATE_TENANT = "fl-tenant"
_REASONS = {
    "heartbeat": "fedbus sets its own heartbeat",
    "topic_ttl": "topics last until destroy()",
    "proxy": "the route goes straight to the broker, over TLS",
    "tenant": "client mode uses public/default; set broker.tenant and broker.namespace to another that exists",
    "route_table": "client mode has no routes",
    **dict.fromkeys(["user", "password"], "Pulsar logs in with broker.token"),
    **dict.fromkeys(["sslPort", "brokerSslPort"], "the route uses the plain port; change it to pulsar+ssl:// for TLS"),
    **dict.fromkeys(["port", "brokerPort"], "the route uses the TLS port"),
}


@dataclass
class Conversion:
    party_file: dict[str, Any] = field(repr=False)
    left_out: list[str] = field(default_factory=list)
    """A line for each transport setting that was not carried over. It never gives the value."""

    @property
    def holds_password(self) -> bool:
        broker = self.party_file["broker"]
        return any(urlsplit(url).password for url in [broker["url"], *broker.get("routes", {}).values()])

    @property
    def routes_without_login(self) -> list[str]:
        """Party ids. Our own login is not lent to a route: that would show it to another organisation."""
        routes = {key: urlsplit(url) for key, url in self.party_file["broker"].get("routes", {}).items()}
        return [party_id for party_id, url in routes.items() if url.scheme == "amqp" and not url.username]

    def leave_out(self, nodes: Iterable[Node], reason: str | None = None) -> None:
        for node in nodes:
            why = reason or _REASONS.get(node.key.rpartition(".")[2], "fedbus has no such setting")
            if (line := f"{node.origin}: {node.key}: {why}") not in self.left_out:
                self.left_out.append(line)


def convert_files(
    service_conf: Path, runtime_conf: Path, *, session: str | None, party: str | None, engine: str | None
) -> Conversion:
    service, runtime = read(service_conf, "service_conf"), read(runtime_conf, "runtime_conf")
    engine = engine or service.section("default_engines").require("federation", values.one_of(*ENGINES))
    section = service.section("federation").take(engine, Section)
    section = section or service.section("fate_on_spark").take(engine, Section)
    if section is None:
        raise service.node.error(f"there is no {engine} section under federation or fate_on_spark")
    me = job.local_party(runtime) if party is None else job.given_party(party)
    return _convert(engine, section, runtime, me, session)


def convert_arguments(session: str, party: object, runtime_conf: object, sections: Mapping[str, object]) -> Conversion:
    """`sections` has each engine's part of service_conf, or None."""
    given = [engine for engine, section in sections.items() if section is not None]
    if len(given) != 1:
        raise ConfigError("from_conf needs exactly one of rabbitmq_config and pulsar_config")
    if not isinstance(session, str):
        raise ConfigError(f"federation_session_id must be text, not {type(session).__name__}")
    (engine,) = given
    service, runtime = read(sections[engine], f"{engine}_config"), read(runtime_conf, "runtime_conf")
    return _convert(engine, service, runtime, job.given_party(party), session)


def _convert(engine: str, service: Section, runtime: Section, me: Party, session: str | None) -> Conversion:
    everyone = job.parties(runtime)
    if me not in everyone:
        raise runtime.node.child("role").error(f"{me} is not among the parties: {', '.join(map(str, everyone))}")
    service = service.overridden_by(job.overrides(runtime, engine))
    party_file: dict[str, Any] = {
        "session": literal(job.default_session(everyone) if session is None else session),
        "party": literal(str(me)),
        "parties": [literal(str(party)) for party in everyone],
    }
    if size := service.take("max_message_size", values.size(at_least=4 * KIB)):
        party_file["max_message_size"] = size
    party_file["broker"] = broker = _own_broker(engine, service)
    conversion = Conversion(party_file)
    if broker["mode"] == "replication":
        broker["routes"] = {}
        service.mark_used("route_table")
        if far_ids := sorted({party.party_id for party in everyone} - {me.party_id}):
            table = addresses.read_route_table(service, engine)
            for party_id in far_ids:
                broker["routes"][party_id], entry = addresses.route(table, engine, party_id)
                conversion.leave_out(entry.unused())
    conversion.leave_out(service.unused())
    conversion.leave_out(job.overrides_by_role(runtime, engine), "settings by role are not read; move it to common")
    return conversion


def _own_broker(engine: str, service: Section) -> dict[str, Any]:
    admin_port = service.take("mng_port", addresses.port) or _ADMIN_PORTS[engine]
    broker = {
        "url": addresses.amqp_url(service) if engine == "rabbitmq" else addresses.pulsar_url(service),
        "mode": service.take("mode", values.one_of("replication", "client")) or "replication",
        "admin_url": f"http://{service.require('host', addresses.host)}:{admin_port}",
    }
    if engine == "pulsar":
        # Only replication creates namespaces, and FATE's tenant has none that outlasts a job.
        if broker["mode"] == "replication":
            broker["tenant"] = service.take("tenant", values.identifier) or _FATE_TENANT
        if cluster := service.take("cluster", values.identifier):
            broker["cluster"] = cluster
    return broker

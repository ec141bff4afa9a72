"""Turns a party file into a backend's terms: its topics and its settings."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from urllib.parse import urlsplit

from federation.config import Config
from federation.config.broker import Broker
from federation.config.key_file import read_all_keys
from federation.errors import ConfigError
from federation.party import Party
from federation.wire.envelope import party_slug
from federation.wire.frames import Lane
from mq_backends import Backend, BackendError, RefusedError, Settings, Topic, find_backend
from mq_backends.settings import Identity, Replication, Tls, redact

_PREFETCH_BYTES = 32 << 20
"""A broker delivers no more than this in a round trip, and a reader that is held up keeps it in memory."""
_SUFFIXES = {Lane.CONTROL: "dtype", Lane.DATA: "data", Lane.PROBE: "probe"}
"""Messages wait under these names, so they never change."""


class Topics(dict[tuple[Party, Lane], Topic]):
    """Each party's, named when it is first needed."""

    def __init__(self, session: str) -> None:
        self._session = session

    def __missing__(self, key: tuple[Party, Lane]) -> Topic:
        party, lane = key
        name = f"fedbus-{party_slug(self._session, party)}-{_SUFFIXES[lane]}"
        return self.setdefault(key, Topic(name, party.party_id, is_occasional=lane is Lane.PROBE))


def nodes_of(config: Config) -> list[Settings]:
    """The settings for each node of our broker."""
    broker, sign = config.broker, partial(_sign, config.private_key) if config.private_key else None
    ours = Settings(
        url="",
        replication=_replication_of(config) if broker.mode == "replication" else None,
        identity=Identity(session=config.session, party=str(config.party), sign=sign) if sign else None,
        prefetch=min(256, max(4, _PREFETCH_BYTES // config.max_message_size)),
        heartbeat=min(30, config.timeouts.broker / 8),
        exchange="" if broker.manage_queues else exchange_of(config.session),
    )
    return nodes_at(broker, ours)


def nodes_at(broker: Broker, others: Settings) -> list[Settings]:
    """The settings that a `broker` section does not hold are taken from `others`."""
    shared = replace(
        others,
        tls=Tls(**asdict(broker.tls)),
        queue_type=broker.queue_type,
        tenant=broker.tenant,
        namespace=broker.namespace,
        cluster=broker.cluster,
        token=broker.token,
        token_file=broker.token_file,
        options=broker.options,
    )
    pairs = zip(broker.url, cycle(broker.admin_url or [None]))
    return [replace(shared, url=url, admin_url=admin_url) for url, admin_url in pairs]


def exchange_of(session: str) -> str:
    return f"fedbus-{party_slug(session, Party('all', 'parties'))}"


def _sign(key_file: Path, content: bytes) -> dict[bytes, bytes]:
    try:
        return {key.public.hint: key.sign(content) for key in read_all_keys(key_file)}
    except ConfigError as error:
        raise RefusedError(str(error)) from None


def _replication_of(config: Config) -> Replication:
    topics, site, routes = Topics(config.session), config.party.party_id, config.broker.routes
    return Replication(
        site=site,
        owner=party_slug(config.session, config.party),
        routes={far: urls[0] for far, urls in routes.items()},
        spare_routes={far: urls[1:] for far, urls in routes.items()},
        far_topics=[topics[party, lane] for party in config.everyone if party.party_id != site for lane in Lane],
        manage_links=config.broker.manage_links,
    )


def open_backend(settings: Settings) -> Backend:
    return find_backend(urlsplit(settings.url).scheme)(settings)


def open_any(nodes: Sequence[Settings], open_node: Callable[[Settings], Backend] = open_backend) -> Backend:
    """The first node that lets us in. If none does, the error gives each one's reason."""
    if len(nodes) == 1:
        return open_node(nodes[0])
    errors = {}
    for node in nodes:
        try:
            return open_node(node)
        except BackendError as error:
            errors[redact(node.url)] = error
    kind = RefusedError if any(isinstance(error, RefusedError) for error in errors.values()) else BackendError
    raise kind("; ".join(f"{address}: {error}" for address, error in errors.items()))

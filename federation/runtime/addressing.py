"""Turns a party file into a backend's terms: its topics and its settings."""

from dataclasses import asdict
from urllib.parse import urlsplit

from federation.config import Config
from federation.party import Party
from federation.wire.envelope import party_slug
from federation.wire.frames import Lane
from mq_backends import Backend, Settings, Topic, find_backend
from mq_backends.settings import Replication, Tls

_PREFETCH_BYTES = 24 << 20


class Topics(dict[tuple[Party, Lane], Topic]):
    """Each party's, named when it is first needed."""

    def __init__(self, session: str) -> None:
        self._session = session

    def __missing__(self, key: tuple[Party, Lane]) -> Topic:
        party, lane = key
        name = f"fedbus-{party_slug(self._session, party)}-{lane.name.lower()}"
        return self.setdefault(key, Topic(name, party.party_id, is_occasional=lane is Lane.PROBE))


def settings_of(config: Config) -> Settings:
    broker = config.broker
    return Settings(
        url=broker.url,
        admin_url=broker.admin_url,
        tls=Tls(**asdict(broker.tls)),
        replication=_replication_of(config) if broker.mode == "replication" else None,
        prefetch=min(256, max(4, _PREFETCH_BYTES // config.max_message_size)),
        heartbeat=min(30, config.timeouts.broker / 8),
        queue_type=broker.queue_type,
        tenant=broker.tenant,
        namespace=broker.namespace,
        cluster=broker.cluster,
        token=broker.token,
        options=broker.options,
    )


def _replication_of(config: Config) -> Replication:
    topics, site = Topics(config.session), config.party.party_id
    return Replication(
        site=site,
        owner=party_slug(config.session, config.party),
        routes=config.broker.routes,
        far_topics=[topics[party, lane] for party in config.everyone if party.party_id != site for lane in Lane],
        manage_links=config.broker.manage_links,
    )


def open_backend(settings: Settings) -> Backend:
    return find_backend(urlsplit(settings.url).scheme)(settings)

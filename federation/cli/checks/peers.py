"""Turns what the peers answered, or did not, into checks."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

from federation.cli.checks.check import Check, Outcome
from federation.config import Config
from federation.party import Party
from federation.protocol.core import shared_settings
from federation.runtime.addressing import nodes_of, open_backend
from federation.runtime.probing import PeerFinding
from mq_backends import BackendError
from mq_backends.https.protocol import UNLISTED
from mq_backends.settings import is_loopback

_SAME_FILE = "use the same federation.yaml on both sides"


def check_links(config: Config, peers: Mapping[Party, PeerFinding]) -> Iterator[Check]:
    if config.broker.mode != "replication":
        yield Check("links", Outcome.SKIPPED, "the parties share one broker")
        return
    sites = dict.fromkeys(party.party_id for party in peers if party.party_id != config.party.party_id)
    with ThreadPoolExecutor(32) as pool:  # A route that leads nowhere takes seconds to try.
        yield from pool.map(partial(_check_link, config, peers), sites)


def _check_link(config: Config, peers: Mapping[Party, PeerFinding], site: str) -> Check:
    findings = [found for party, found in peers.items() if party.party_id == site]
    name, trouble = f"link to {site}", next((found.link for found in findings if found.link), None)
    if any(found.settings is not None or found.mismatch for found in findings):
        return Check(name, Outcome.OK, "messages cross in both directions")
    if trouble is None and config.broker.admin_url:
        return Check(name, Outcome.OK, "our broker reports no fault; the way back shows only once a peer there runs")
    if trouble is None or "is unknown" in trouble:
        verb = "check" if config.broker.admin_url else "set"
        advice = f"{verb} broker.admin_url, with a user who may monitor links"
        return Check(name, Outcome.WARNING, trouble or "its state is unknown", advice)
    advice = f"check the address and login in broker.routes.{site}, and that our broker can reach that one"
    if trial := _try_route(config, site):
        trouble += f"; tried from this machine, {trial}"
    return Check(name, Outcome.FAILED, trouble, advice if config.broker.manage_links else "tell the links' operator")


def _try_route(config: Config, site: str) -> str | None:
    """RabbitMQ does not tell us why a link is down, so we log in as the link does."""
    route, own = next(iter(config.broker.routes.get(site, ())), ""), nodes_of(config)[0]
    url = urlsplit(route)
    if not url.scheme.startswith("amqp") or url.query:  # A query names the broker's files.
        return None
    is_beside_broker = is_loopback(urlsplit(own.url).hostname or "")
    if not is_beside_broker and (url.scheme != "amqps" or is_loopback(url.hostname or "")):
        return None  # From here, the password would cross another network in the clear, or reach another host.
    try:
        open_backend(replace(own, url=route, admin_url=None, replication=None)).close()
    except BackendError as error:
        return f"the route fails: {error}"
    return "the route works"


def check_peer(config: Config, party: Party, found: PeerFinding) -> Check:
    name = f"peer {party}"
    if found.mismatch:
        return Check(name, Outcome.FAILED, f"it is online, but {found.mismatch}", _SAME_FILE)
    if found.link == UNLISTED:
        return Check(name, Outcome.FAILED, UNLISTED, "have the relay's operator add it, with `fedbus member add`")
    if found.settings is None:
        advice = f"if it is running, check that it uses session {config.session!r} and lists {config.party}"
        return Check(name, Outcome.WARNING, "it did not answer, so its keys and settings are unchecked", advice)
    differences = [
        f"{key} is {found.settings.get(key, 'unknown'):.80} there and {ours} here"
        for key, ours in shared_settings(config).items()
        if found.settings.get(key) != ours
    ]
    if differences:
        return Check(name, Outcome.FAILED, f"it is online, but {'; '.join(differences)}", _SAME_FILE)
    agreed = "keys and settings" if config.public_keys else "settings"
    return Check(name, Outcome.OK, f"it is online, and its {agreed} agree with ours")

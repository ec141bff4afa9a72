"""Turns what the peers answered, or did not, into checks."""

from collections.abc import Iterator, Mapping

from federation.cli.checks.check import Check, Outcome
from federation.config import Config
from federation.party import Party
from federation.protocol.core import shared_settings
from federation.runtime.probing import PeerFinding
from mq_backends.https.protocol import UNLISTED

_SAME_FILE = "use the same federation.yaml on both sides"


def check_links(config: Config, peers: Mapping[Party, PeerFinding]) -> Iterator[Check]:
    if config.broker.mode != "replication":
        yield Check("links", Outcome.SKIPPED, "the parties share one broker")
        return
    for site in dict.fromkeys(party.party_id for party in peers if party.party_id != config.party.party_id):
        yield _check_link(config, site, [found for party, found in peers.items() if party.party_id == site])


def _check_link(config: Config, site: str, findings: list[PeerFinding]) -> Check:
    name, trouble = f"link to {site}", next((found.link for found in findings if found.link), None)
    if any(found.settings is not None or found.mismatch for found in findings):
        return Check(name, Outcome.OK, "messages cross in both directions")
    if trouble is None and config.broker.admin_url:
        return Check(name, Outcome.OK, "our broker reports no fault; the way back shows only once a peer there runs")
    if trouble is None or "is unknown" in trouble:
        advice = "set broker.admin_url, with a user who may monitor links"
        return Check(name, Outcome.WARNING, trouble or "its state is unknown", advice)
    advice = f"check the address and login in broker.routes.{site}, and that our broker can reach that one"
    return Check(name, Outcome.FAILED, trouble, advice if config.broker.manage_links else "tell the links' operator")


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

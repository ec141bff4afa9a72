"""`fedbus doctor`"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import click

from federation.cli.checks.broker import explain_failure, explain_findings
from federation.cli.checks.check import Check, Outcome
from federation.cli.checks.local import check_allowed, check_key_file, check_staging
from federation.cli.checks.peers import check_links, check_peer
from federation.cli.checks.relay import follow_ways
from federation.cli.failures import Failure
from federation.cli.options import json_option, load_party_file, party_file_argument, session_option
from federation.cli.text import say, say_json
from federation.config.key_file import load_keys
from federation.errors import ConfigError, FederationError
from federation.runtime.probing import probe

_KEY_ADVICE = (
    "point private_key at this party's key, whose `fedbus keygen --show` must be its public_key; "
    "if the key is lost, make a new one and give every party its public half"
)


@click.command()
@party_file_argument
@session_option
@click.option("--wait", type=click.FloatRange(0), default=5, show_default=True, metavar="SECONDS", help="For peers.")
@json_option
def doctor(party_file: Path, session: str | None, wait: float, as_json: bool) -> None:
    """Check the file, keys, staging, broker, links and peers, and say how to mend what fails.

    It is safe beside a running job. A peer answers while its own job or doctor runs.

    Example: fedbus doctor job/guest-9999.yaml
    """
    checks = []
    for check in _examine(party_file, session, wait):
        checks.append(check)
        if not as_json:
            say(f"{check.outcome:8} {check.name}: {check.detail}")
            if check.advice:
                say(f"{'':8} To mend: {check.advice}")
    failed = [check.name for check in checks if check.outcome is Outcome.FAILED]
    if as_json:
        say_json({"ok": not failed, "checks": list(map(asdict, checks))})
    if failed:
        raise Failure(f"these checks failed: {', '.join(failed)}")


def _examine(party_file: Path, session: str | None, wait: float) -> Iterator[Check]:
    try:
        config = load_party_file(party_file, session)
    except ConfigError as error:
        advice = "correct the file; docs/party-file.md lists every key"
        if str(error).endswith("relay.pem"):
            advice = "get relay.pem from whoever ran `fedbus init`, and put it beside the party file"
        elif "which is not installed" in str(error):
            advice = "install it, or reach the broker through a relay, which needs no driver here"
        yield Check("file", Outcome.FAILED, str(error), advice)
        return
    yield Check("file", Outcome.OK, f"{config.party} of {len(config.parties)} parties, in session {config.session}")
    can_ask_peers = True
    try:
        load_keys(config)
        yield check_key_file(config)
    except ConfigError as error:
        yield Check("keys", Outcome.FAILED, str(error), _KEY_ADVICE)
        can_ask_peers = False
    yield from check_allowed(config)
    yield check_staging(config)
    usable = config if can_ask_peers else replace(config, private_key=None)
    if config.broker.is_relay:
        checks, is_open = follow_ways(usable)
        yield from checks
        if not is_open:
            yield from (Check(name, Outcome.SKIPPED, "needs a login") for name in ("size", "peers"))
            return
    try:
        findings = probe(usable, wait if can_ask_peers else 0)
    except FederationError as error:
        yield from explain_failure(config, error)
        return
    yield from explain_findings(config, findings)
    if can_ask_peers:
        yield from check_links(config, findings.peers)
        yield from (check_peer(config, party, found) for party, found in findings.peers.items())
    else:
        yield from (Check(name, Outcome.SKIPPED, "needs our key") for name in ("links", "peers"))

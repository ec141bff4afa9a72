"""Follows the way to a relay step by step."""

import re
import ssl
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from urllib.request import getproxies_environment

from federation.cli.checks.check import Check, Outcome
from federation.cli.checks.tls import advice_on_tls
from federation.config import Config
from federation.config.broker import TlsFiles
from federation.runtime.addressing import nodes_of, open_backend
from mq_backends import BackendError, Settings
from mq_backends.https.connection import CONNECT_SECONDS, Address, Connection
from mq_backends.proxies import address_of, proxy_for
from mq_backends.settings import redact

_STEPS = "proxy", "connection", "tls", "relay", "login"

# For each step, the first match counts.
_ADVICE = [
    ("proxy", "forbids", "have its operator allow this host and port; most proxies allow only port 443"),
    ("proxy", "", "correct HTTPS_PROXY, as in http://user:password@proxy:3128, or add this host to NO_PROXY"),
    ("connection", "the proxy", "check that the relay runs, and that the proxy can reach its host and port"),
    ("connection", "", "check broker.url and that the relay runs"),
    ("tls", "", "check the files in broker.tls, and the port"),
    ("relay", "upgrade", "use the same release of fedbus at the relay and here"),
    (
        "relay",
        "could not pass",
        "a proxy in front of the relay needs it running with --behind-proxy; "
        "one that inspects TLS must trust the relay's certificate",
    ),
    ("relay", "not a fedbus relay", "check the path in broker.url, and that no proxy blocks it"),
    ("relay", "", "check the port in broker.url; a relay that has a certificate needs https://"),
    (
        "login",
        "does not list",
        "have the relay's operator list what `fedbus keygen --show` prints, with `fedbus member`",
    ),
    ("login", "", "tell the relay's operator"),
]


def follow_ways(config: Config) -> tuple[list[Check], bool]:
    """Also says whether any relay lets us in. If one does, the others' failures are warnings."""
    ways = {redact(node.url): list(_follow(node, config.broker.tls)) for node in nodes_of(config)}
    is_open = any(checks[-1].outcome is Outcome.OK for checks in ways.values())
    return [
        replace(
            check,
            name=f"{check.name} for {url}" if len(ways) > 1 else check.name,
            outcome=Outcome.WARNING if is_open and check.outcome is Outcome.FAILED else check.outcome,
        )
        for url, checks in ways.items()
        for check in checks
    ], is_open


def _follow(node: Settings, tls: TlsFiles) -> Iterator[Check]:
    passed = 0
    try:
        for outcome, detail in _walk(node):
            yield Check(
                _STEPS[passed],
                outcome,
                detail,
                "remove broker.tls.verify_hostname" if outcome is Outcome.WARNING else None,
            )
            passed += 1
    except BackendError as error:
        yield Check(_STEPS[passed], Outcome.FAILED, str(error), _advice_on(_STEPS[passed], str(error), tls))
        yield from (Check(later, Outcome.SKIPPED, "needs the step before") for later in _STEPS[passed + 1 :])


def _advice_on(step: str, problem: str, tls: TlsFiles) -> str:
    advice = next(advice for name, sign, advice in _ADVICE if name == step and sign in problem)
    if step == "connection" and "the proxy" not in problem:
        remedy = "take the host out of NO_PROXY" if getproxies_environment().get("https") else "set HTTPS_PROXY"
        return f"{advice}; if only a proxy can reach it, {remedy}"
    return advice_on_tls(problem, tls, "relay") or advice


def _walk(node: Settings) -> Iterator[tuple[Outcome, str]]:
    address, failure = Address(node), None
    proxy = proxy_for(address.host, address.port) if address.has_tls else None
    target = address_of(address.host, address.port)
    try:
        plain = address.reach()
    except BackendError as error:
        if proxy and not re.search(r"answered 5\d\d", str(error)):  # Then the proxy works, and the relay does not.
            raise
        failure = error
    yield (
        (Outcome.OK, f"{proxy} serves us") if proxy else (Outcome.SKIPPED, "none applies, by HTTPS_PROXY and NO_PROXY")
    )
    if failure:
        raise BackendError(f"cannot reach {target}: {failure}")
    with plain:
        yield Outcome.OK, f"{target} answers"
        with address.secure(plain) as secured:
            if not isinstance(secured, ssl.SSLSocket):
                yield Outcome.SKIPPED, "broker.url does not ask for it"
            elif node.tls.verify_hostname:
                yield Outcome.OK, f"the certificate and host name are verified; it is signed by {_issuer(secured)}"
            else:
                yield Outcome.WARNING, "host names are not verified"
    with closing(Connection(address)) as connection:
        connection.ask("challenge", seconds=CONNECT_SECONDS)
    yield Outcome.OK, f"{redact(node.url)} is a relay that speaks our version"
    if node.identity is None:
        yield Outcome.SKIPPED, "needs our key"
    else:
        open_backend(node).close()
        yield Outcome.OK, "the relay lists our key"


def _issuer(secured: ssl.SSLSocket) -> str:
    """It shows whether a proxy inspects the connection."""
    names = (secured.getpeercert() or {}).get("issuer", ())
    return repr(", ".join(pair[1] for name in names for pair in name))

"""Turns a probe of our broker into checks."""

import re
from collections.abc import Iterator
from itertools import chain
from urllib.parse import urlsplit

from federation.cli.checks.check import Check, Outcome
from federation.cli.checks.tls import advice_on_our_certificate, advice_on_tls
from federation.cli.text import size
from federation.config import Config
from federation.errors import FederationError
from federation.runtime.probing import Findings
from federation.wire.envelope import message_capacity
from mq_backends.settings import is_loopback, redact

_TLS_SCHEMES, _PLAIN_SCHEMES = ("amqps", "pulsar+ssl", "https"), ("amqp", "pulsar", "http")

# Backends tell causes apart only in words. The first match counts.
_CAUSES = [
    (r"another check", "broker", "wait for it to end"),
    (
        r"(?<!may be at its )(connection|channel) limit",
        "broker",
        "end other jobs, or have the broker's operator raise that limit; timeouts.connect lets a job wait for room",
    ),
    (
        r"HTTPS_PROXY|the proxy at",
        "proxy",
        "correct HTTPS_PROXY, or have the proxy allow this port; NO_PROXY lists hosts that need none",
    ),
    (r"login was refused|token_file", "login", "correct the login in broker.url, or the token"),
    (r"manage_queues", "permissions", "have the broker's operator import what `fedbus permissions` prints"),
    (r"pulsar-admin", "policies", "have the broker's operator run that command"),
    (r"or later", "broker", "have the broker's operator upgrade it"),
    (
        r"admin API|cannot link|cluster",
        "links",
        "check broker.admin_url and broker.routes, and that this user may manage links (see docs/deployment.md)",
    ),
    (
        r"ACCESS_REFUSED|virtual host|[Pp]ermission|namespace",
        "permissions",
        "have this user allowed to create, write and read the topics named fedbus-* (see docs/deployment.md)",
    ),
    (r"queue_type", "broker", "make broker.queue_type the same as the other parties'"),
    (r"blocks publishers", "broker", "have the broker's operator free its memory or disk"),
]
_STEPS = "broker", "login", "permissions", "tls", "size", "policies", "links", "peers"


def explain_failure(config: Config, error: FederationError) -> Iterator[Check]:
    if config.broker.is_relay and "another check" not in str(error):  # The steps before have passed.
        yield Check("broker", Outcome.FAILED, str(error), "try again, and tell the relay's operator if it stays")
        return
    cause = str(error)
    for url in config.broker.url:
        cause = cause.replace(redact(url), "")
    otherwise = "check that the broker runs, and the scheme, host and port in broker.url"
    if config.broker.scheme in _TLS_SCHEMES:
        otherwise += f"; {advice_on_our_certificate(config.broker.tls)}"
    matches = ((name, advice) for sign, name, advice in _CAUSES if re.search(sign, cause))
    on_tls = advice_on_tls(cause, config.broker.tls, "broker")
    name, advice = ("tls", on_tls) if on_tls else next(matches, ("broker", otherwise))
    yield Check(name, Outcome.FAILED, str(error), advice)
    yield from (Check(step, Outcome.SKIPPED, "needs a connection") for step in _STEPS if step != name)


def explain_findings(config: Config, findings: Findings) -> Iterator[Check]:
    address, milliseconds = config.broker.address, findings.round_trip_seconds * 1000
    yield Check("broker", Outcome.OK, f"{address} returned a message in {milliseconds:.0f} ms")
    if not config.broker.is_relay:
        yield Check("login", Outcome.OK, "the broker let us in")
        yield Check("permissions", Outcome.OK, "we can create, write and read a topic")
        yield _check_tls(config)
    if findings.size_problem:
        advice = "have all parties lower max_message_size, or the operator raise the broker's limit"
        advice = "have the operator of that proxy raise its limit" if "(413)" in findings.size_problem else advice
        yield Check("size", Outcome.FAILED, findings.size_problem, advice)
    else:
        largest = size(message_capacity(config.max_message_size))
        yield Check("size", Outcome.OK, f"the broker carries our largest message, of {largest}")
    if not config.broker.is_relay:
        yield from _check_policies(config, findings)


def _check_policies(config: Config, findings: Findings) -> Iterator[Check]:
    if findings.review_problem:
        advice = "check broker.admin_url, and that this user may read policies (see docs/deployment.md)"
        advice = advice_on_tls(findings.review_problem, config.broker.tls, "admin API") or advice
        yield Check("policies", Outcome.WARNING, f"they are unchecked: {findings.review_problem}", advice)
    elif findings.risks:
        details, advices = zip(*findings.risks, strict=True)
        yield Check("policies", Outcome.WARNING, "; ".join(details), "; ".join(dict.fromkeys(advices)))
    elif findings.risks is not None:
        yield Check("policies", Outcome.OK, "none of them drops our messages")
    else:
        yield Check("policies", Outcome.SKIPPED, "reading them needs broker.admin_url")
    broker = config.broker
    if broker.scheme.startswith("amqp") and broker.queue_type == "classic" and findings.nodes > 1:
        detail = f"the broker has {findings.nodes} nodes, and a classic queue is unavailable while its own is down"
        yield Check("cluster", Outcome.WARNING, detail, "have all parties set broker.queue_type to quorum")


def _check_tls(config: Config) -> Check:
    broker = config.broker
    urls = list(map(urlsplit, chain(broker.url, broker.admin_url, *broker.routes.values())))
    exposed = [url for url in urls if url.scheme in _PLAIN_SCHEMES and not is_loopback(url.hostname or "")]
    if exposed:
        detail = f"logins cross the network in the clear to {', '.join(redact(url.geturl()) for url in exposed)}"
        return Check("tls", Outcome.WARNING, detail, "use amqps://, pulsar+ssl:// and https://")
    if not any(url.scheme in _TLS_SCHEMES for url in urls):
        return Check("tls", Outcome.SKIPPED, "no URL asks for it")
    if not broker.tls.verify_hostname:
        return Check("tls", Outcome.WARNING, "host names are not verified", "remove broker.tls.verify_hostname")
    if urls[0].scheme not in _TLS_SCHEMES:
        return Check("tls", Outcome.SKIPPED, "broker.url does not ask for it")
    return Check("tls", Outcome.OK, "the broker's certificate and host name are verified")

"""Metrics and spans, through the OpenTelemetry API. Nothing happens unless the program has imported that."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakSet

from federation.config import Config
from federation.protocol.context import NEVER
from federation.protocol.core import Core
from federation.protocol.peers import Peer
from federation.protocol.rows import Received
from federation.protocol.sending import Send
from federation.runtime.driver import Driver

_SCOPE = "fedbus"
_TRACE_ID, _SPAN_ID, _FLAGS = slice(16), slice(16, 24), slice(24, 25)


class _Metric(NamedTuple):
    name: str
    unit: str
    description: str
    read: Callable[[Core, Peer], float | None]
    is_counter: bool = False
    is_by_peer: bool = True


def _silence(core: Core, peer: Peer) -> float | None:
    """Only a peer that we wait for is pinged, so the time since it was last heard would say little."""
    if peer.unanswered_since is not None:
        return core.context.now - peer.unanswered_since
    return None if peer.heard_at == NEVER else 0


def _longest_wait(core: Core, _: Peer) -> float:
    return max((core.context.now - wait.began for wait in core.waits), default=0)


_METRICS = [
    _Metric("sent", "By", "Sent to the peer.", lambda _, peer: peer.stats.bytes_sent, is_counter=True),
    _Metric("received", "By", "Received from the peer.", lambda _, peer: peer.stats.bytes_received, is_counter=True),
    _Metric("resends", "", "Parts of values that were sent again.", lambda _, peer: peer.window.resent, True),
    _Metric("waited", "s", "Spent waiting for the peer.", lambda _, peer: peer.stats.seconds_waited, True),
    _Metric("backlog", "By", "Stored for the peer, and not yet acknowledged.", lambda _, peer: peer.window.used),
    _Metric("peer.up", "", "1 if the peer was heard within timeouts.peer.", lambda _, peer: int(peer.is_online())),
    _Metric("peer.silence", "s", "How long the peer has left our pings unanswered.", _silence),
    _Metric("staging.used", "By", "Taken by received values.", lambda core, _: core.space.used, is_by_peer=False),
    _Metric("staging.limit", "By", "The most that they may take.", lambda core, _: core.space.limit, is_by_peer=False),
    _Metric("longest_wait", "s", "Of the calls that are waiting now.", _longest_wait, is_by_peer=False),
    _Metric("broker.up", "", "1 if connected.", lambda core, _: int(core.broker.fault is None), is_by_peer=False),
]

_drivers: WeakSet[Driver] = WeakSet()


def is_on() -> bool:
    return "opentelemetry.trace" in sys.modules


def observe(driver: Driver) -> None:
    """Its metrics are read when the SDK asks for them, so no transfer pays for them."""
    _drivers.add(driver)
    if is_on():
        _tracer()


@cache
def _tracer() -> Any:
    """Makes the instruments too. The API hands both over to an SDK that is set up later."""
    from opentelemetry import metrics, trace

    meter = metrics.get_meter(_SCOPE)
    for metric in _METRICS:
        create: Any = meter.create_observable_counter if metric.is_counter else meter.create_observable_gauge
        create(f"{_SCOPE}.{metric.name}", [partial(_observations, metric)], metric.unit, metric.description)
    return trace.get_tracer(_SCOPE)


def _observations(metric: _Metric, _options: object) -> list[Any]:
    from opentelemetry.metrics import Observation

    def read(core: Core) -> list[Any]:
        config = core.context.config
        own = {"session": config.session, "party": str(config.party)}
        peers = core.peers.contacts() if metric.is_by_peer else [core.peers.me]
        values = [(metric.read(core, peer), {"peer": peer.name} if metric.is_by_peer else {}) for peer in peers]
        return [Observation(value, own | labels) for value, labels in values if value is not None]

    running = [driver for driver in list(_drivers) if not (driver.core.is_closed or driver.is_interrupted)]
    return [each for driver in running for each in driver.apply(read, driver.core)]


@contextmanager
def sending(config: Config, send: Send) -> Iterator[bytes]:
    """Gives what the receivers need to join their spans to this one."""
    from opentelemetry.trace import SpanKind, StatusCode

    attributes = _attributes(config, send.name, send.tag, send.attempt) | {"fedbus.peers": [p.name for p in send.peers]}
    span = _tracer().start_span("fedbus send", kind=SpanKind.PRODUCER, attributes=attributes)
    ids = span.get_span_context()
    try:
        yield ids.trace_id.to_bytes(16) + ids.span_id.to_bytes(8) + bytes([ids.trace_flags]) if ids.is_valid else b""
    except BaseException as error:
        # Only its class, since the text of a user's own error may hold data.
        span.set_status(StatusCode.ERROR, type(error).__name__)
        raise
    finally:
        span.end()


def note_fetched(config: Config, rows: Iterable[Received], seconds: float) -> None:
    """A span is the child of the caller's, and links to the sender's. If the caller has none, it is the sender's."""
    from opentelemetry import trace

    began, has_parent = time.time_ns() - int(seconds * 1e9), trace.get_current_span().get_span_context().is_valid
    for row in rows:
        ids = row.header.trace if row.header else b""
        trace_id, span_id, flags = (int.from_bytes(ids[part]) for part in (_TRACE_ID, _SPAN_ID, _FLAGS))
        sender = trace.SpanContext(trace_id, span_id, is_remote=True, trace_flags=trace.TraceFlags(flags))
        parent = None if has_parent else trace.set_span_in_context(trace.NonRecordingSpan(sender))
        attributes = _attributes(config, *row.label[1:], row.attempt)
        attributes |= {"fedbus.peers": [row.peer], "fedbus.bytes": row.extent}
        links = [trace.Link(sender)] if sender.is_valid else []
        _tracer().start_span("fedbus receive", parent, trace.SpanKind.CONSUMER, attributes, links, began).end()


def _attributes(config: Config, name: str, tag: str, attempt: bytes) -> dict[str, Any]:
    facts = {"session": config.session, "party": str(config.party), "name": name, "tag": tag, "attempt": attempt.hex()}
    return {f"{_SCOPE}.{key}": value for key, value in facts.items()}

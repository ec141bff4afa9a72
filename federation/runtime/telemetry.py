"""Metrics and spans, through the OpenTelemetry API. Nothing happens unless the program has imported that."""

import sys
import time
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

from federation.config import Config
from federation.party import Party
from federation.progress import Stats
from federation.protocol.core import Life
from federation.protocol.rows import Received
from federation.protocol.views import PeerView
from federation.runtime.driver import Driver

API = "opentelemetry.trace"
_SCOPE = "fedbus"
_TRACE_ID, _SPAN_ID, _FLAGS = slice(16), slice(16, 24), slice(24, 25)


class _Observed(Protocol):
    driver: Driver

    def stats_of(self, peer: PeerView) -> Stats: ...


class _Metric(NamedTuple):
    name: str
    unit: str
    description: str
    is_counter: bool = False


_METRICS = [
    _Metric("sent", "By", "Sent to the peer.", is_counter=True),
    _Metric("received", "By", "Received from the peer.", is_counter=True),
    _Metric("resends", "", "Parts of values that were sent again.", is_counter=True),
    _Metric("waited", "s", "Spent waiting for the peer.", is_counter=True),
    _Metric("backlog", "By", "Stored for the peer, and not yet acknowledged."),
    _Metric("peer.up", "", "1 if the peer was heard within timeouts.peer."),
    _Metric("peer.silence", "s", "How long the peer has left our pings unanswered."),
    _Metric("staging.used", "By", "Taken by received values."),
    _Metric("staging.limit", "By", "The most that they may take."),
    _Metric("longest_wait", "s", "Of the calls that are waiting now."),
    _Metric("broker.up", "", "1 if connected."),
]
_endpoints: WeakSet[_Observed] = WeakSet()


def observe(endpoint: _Observed) -> None:
    """Its metrics are read when the SDK asks for them, so no transfer pays for them."""
    _endpoints.add(endpoint)
    if API in sys.modules:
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

    found = [(values.get(metric.name), labels) for each in list(_endpoints) for values, labels in _readings(each)]
    return [Observation(value, labels) for value, labels in found if value is not None]


def _readings(endpoint: _Observed) -> Iterator[tuple[dict[str, float], dict[str, str]]]:
    """Values by metric, with their labels."""
    driver, config = endpoint.driver, endpoint.driver.config
    if driver.core.life() is Life.CLOSED or driver.is_interrupted:
        return
    view, own = driver.apply(driver.core.view), {"session": config.session, "party": str(config.party)}
    longest = max((view.now - wait.began for wait in view.waits), default=0)
    staging = {"staging.used": view.staged_bytes, "staging.limit": config.staging.limit}
    yield {**staging, "longest_wait": longest, "broker.up": int(view.broker_fault is None)}, own
    for peer in (peer for peer in view.peers if peer.is_contact):
        stats = endpoint.stats_of(peer)
        values = {"sent": stats.bytes_sent, "received": stats.bytes_received, "waited": stats.seconds_waited}
        values |= {"resends": stats.resends, "backlog": peer.backlog, "peer.up": int(peer.is_online)}
        # Only a peer that we wait for is pinged, so the time since it was last heard would say little.
        if peer.unanswered_since is not None or peer.heard_at is not None:
            values["peer.silence"] = 0 if peer.unanswered_since is None else view.now - peer.unanswered_since
        yield values, own | {"peer": str(peer.party)}


class SendSpan:
    def __init__(self, config: Config, name: str, tag: str, attempt: bytes, receivers: list[Party]) -> None:
        from opentelemetry.trace import SpanKind

        attributes = _attributes(config, name, tag, attempt) | {"fedbus.peers": list(map(str, receivers))}
        self._span = _tracer().start_span("fedbus send", kind=SpanKind.PRODUCER, attributes=attributes)
        ids = self._span.get_span_context()
        self.ids = (
            ids.trace_id.to_bytes(16) + ids.span_id.to_bytes(8) + bytes([ids.trace_flags]) if ids.is_valid else b""
        )
        """What the receivers need to join their spans to this one."""

    def end(self, failure: type[BaseException] | None) -> None:
        """It takes only the class, since the text of a user's own error may hold data."""
        from opentelemetry.trace import StatusCode

        if failure:
            self._span.set_status(StatusCode.ERROR, failure.__name__)
        self._span.end()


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

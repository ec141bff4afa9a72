"""The brokers that the benchmarks run on.

A setup gives each role its `broker` settings, and the topics that the bare client `reads` and `writes`.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from tests.testbed.proxy import Proxy
from tests.testbed.pulsar import PulsarNode
from tests.testbed.rabbitmq import RabbitNode
from tests.testbed.relay import Member, RelayNode, admit

IDS = {"guest": "9999", "host": "10000"}
_PEER_OF = {"guest": "host", "host": "guest"}

Node = RabbitNode | PulsarNode
Brokers = dict[str, dict[str, Any]]


def _start(make: Callable[[Path], Node], folder: Path, stack: ExitStack) -> Node:
    node = make(folder)
    stack.callback(node.kill)
    node.start()
    return node


def _shared(make: Callable[[Path], Node], folder: Path, stack: ExitStack) -> Brokers:
    node = _start(make, folder, stack)
    broker = {"url": node.url, "admin_url": node.admin_url}
    return {role: {"broker": broker, "reads": f"bare-{role}", "writes": f"bare-{_PEER_OF[role]}"} for role in IDS}


def _relayed(folder: Path, stack: ExitStack) -> Brokers:
    """With TLS, and the embedded bus behind it. The options tell `list_at_relay` and the memory's gauge where it is."""
    stack.callback((node := RelayNode(folder)).kill)
    node.start()
    broker = {"url": node.url, **node.settings, "options": {"file": str(node.file), "pid": str(node.pid)}}
    return {role: {"broker": broker} for role in IDS}


def list_at_relay(broker: Mapping[str, Any], members: Iterable[Member]) -> None:
    if "options" in broker:
        admit(Path(broker["options"]["file"]), members)


def _distant(role: str, setup: Callable[[Path, ExitStack], Brokers], folder: Path, stack: ExitStack) -> Brokers:
    """That role is a round trip of 50 ms away from the broker. The guest sends, and the host receives."""
    brokers = setup(folder, stack)
    near = brokers[role]["broker"]
    proxy = stack.enter_context(closing(Proxy(near["url"], delay=0.025)))
    brokers[role]["broker"] = near | {"url": proxy.url}
    return brokers


def _embedded(folder: Path, stack: ExitStack) -> Brokers:
    return {role: {"broker": {"url": folder.as_uri()}} for role in IDS}


def _replicated(make: Callable[[Path], Node], folder: Path, stack: ExitStack) -> Brokers:
    nodes = {role: _start(make, folder / role, stack) for role in IDS}
    routes = {IDS[role]: node.route for role, node in nodes.items()}
    return {
        role: {
            "broker": {"url": node.url, "admin_url": node.admin_url, "mode": "replication", "routes": routes},
            **_link_for_bare_client(role, nodes),
        }
        for role, node in nodes.items()
    }


def _link_for_bare_client(role: str, nodes: Mapping[str, Node]) -> dict[str, str]:
    near, far, theirs = nodes[role], nodes[_PEER_OF[role]], f"bare-{_PEER_OF[role]}"
    if isinstance(near, PulsarNode) and isinstance(far, PulsarNode):
        clusters = [near.cluster, far.cluster]
        near.admin("PUT", f"clusters/{far.cluster}", {"brokerServiceUrl": far.url, "serviceUrl": far.admin_url})
        near.admin("PUT", "tenants/bare", {"allowedClusters": clusters})
        near.admin("PUT", "namespaces/bare/bare", {"replication_clusters": clusters})
        return {"reads": f"persistent://bare/bare/bare-{role}", "writes": f"persistent://bare/bare/{theirs}"}
    ends = {"src-uri": "amqp://", "src-queue": f"to-{theirs}", "dest-uri": far.route, "dest-queue": theirs}
    near.admin("PUT", "parameters/shovel/%2F/bare", {"value": {**ends, "src-prefetch-count": 32}})
    return {"reads": f"bare-{role}", "writes": f"to-{theirs}"}


_rabbit, _pulsar = partial(RabbitNode, frugal=False), partial(PulsarNode, frugal=False)

SETUPS: dict[str, Callable[[Path, ExitStack], Brokers]] = {
    "rabbitmq": partial(_shared, _rabbit),
    "rabbitmq-replicated": partial(_replicated, _rabbit),
    "rabbitmq-50ms": partial(_distant, "host", partial(_shared, _rabbit)),
    "pulsar": partial(_shared, _pulsar),
    "pulsar-replicated": partial(_replicated, _pulsar),
    "embedded": _embedded,
    "relay": _relayed,
    "relay-50ms": partial(_distant, "host", _relayed),
    "relay-50ms-up": partial(_distant, "guest", _relayed),
}

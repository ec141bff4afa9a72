"""Deployments through a relay: in front of each backend, and behind each kind of proxy."""

import json
from dataclasses import dataclass
from urllib.parse import quote

import pytest

from tests.deployments import Bus, Deployment
from tests.testbed.certificates import Authority
from tests.testbed.nginx import Nginx
from tests.testbed.relay import RelayNode
from tests.testbed.squid import Squid

PROXY_LOGIN = "nurse", "p@ss word"


@dataclass
class Relayed(Deployment):
    node: RelayNode = None

    def admit(self, member):
        self.node.admit([member])


class RelayedBus(Bus):
    """The relay is the process, and the bus behind it has the messages."""

    def __init__(self, node):
        super().__init__(node.bus)
        self.kill, self.start = node.kill, node.start


def use_proxy(monkeypatch, squid, login):
    for name in "https_proxy", "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    written = f"{':'.join(quote(each, safe='') for each in login)}@" if login else ""
    monkeypatch.setenv("HTTPS_PROXY", squid.url.replace("//", f"//{written}"))


def through(node, url=None, ca=None):
    return Relayed(url or node.url, [RelayedBus(node)], {"tls": {"ca": str(ca)}} if ca else node.settings, node)


@pytest.fixture(scope="session")
def relay_node(start_server):
    return start_server(RelayNode)


@pytest.fixture(scope="session")
def relay(relay_node):
    return through(relay_node)


@pytest.fixture(scope="session")
def relay_on_rabbitmq(start_server, rabbitmq):
    node = start_server(RelayNode, "--broker", rabbitmq.url)
    return Relayed(node.url, rabbitmq.servers, node.settings, node)


@pytest.fixture(scope="session")
def relay_on_pulsar(start_server, pulsar, tmp_path_factory):
    file = tmp_path_factory.mktemp("broker") / "broker.yaml"
    file.write_text(json.dumps({"broker": pulsar.broker_for("")}))
    node = start_server(RelayNode, "--broker", str(file))
    return Relayed(node.url, pulsar.servers, node.settings, node)


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def behind_nginx(start_server, authority):
    """Gives a deployment with these directives in its `location`, and its nginx."""
    node, files = start_server(RelayNode, "--behind-proxy", tls=False), authority.issue("nginx")

    def start(directives="", upstream_path="/"):
        upstream = f"http://127.0.0.1:{node.port}{upstream_path}"
        nginx = start_server(Nginx, upstream, *files, directives=directives)
        return through(node, nginx.url, authority.ca), nginx

    return start


@pytest.fixture(scope="session")
def relay_behind_nginx(behind_nginx):
    return behind_nginx()[0]


@pytest.fixture(scope="session")
def relay_behind_old_nginx(behind_nginx):
    """Older versions speak HTTP/1.0 to the relay. This one also leaves its own path on each request."""
    return behind_nginx("proxy_http_version 1.0;", upstream_path="")[0]


@pytest.fixture(scope="session")
def relay_behind_buffers(behind_nginx):
    """As a proxy that scans each answer before it passes it on."""
    return behind_nginx("proxy_ignore_headers X-Accel-Buffering;")[0]


@pytest.fixture(scope="session")
def inspecting_squid(start_server, relay_node, authority):
    return start_server(Squid, [relay_node.port], PROXY_LOGIN, (authority, relay_node.ca))


@pytest.fixture
def relay_through_squid(inspecting_squid, relay_node, authority, monkeypatch):
    use_proxy(monkeypatch, inspecting_squid, PROXY_LOGIN)
    return through(relay_node, ca=authority.ca)


IN_FRONT_OF_BROKERS = ["relay_on_rabbitmq", "relay_on_pulsar"]
BEHIND_PROXIES = ["relay_behind_nginx", "relay_behind_old_nginx", "relay_behind_buffers", "relay_through_squid"]

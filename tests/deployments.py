"""The ways that parties can be connected. Every end-to-end test runs on each."""

import os
import shutil
from dataclasses import dataclass, field

import pytest

from tests.testbed.rabbitmq import RabbitNode


@dataclass
class Deployment:
    url: str
    servers: list = field(default_factory=list)
    """Empty when the broker is not ours to inspect."""
    settings: dict = field(default_factory=dict)

    def broker_for(self, party_id):
        return {"url": self.url, **self.settings}

    def admit(self, member):
        """A relay must list each party's key."""

    @property
    def time_to_notice_silence(self):
        """A `timeouts.broker` that is short, yet enough to notice a dead connection and open another."""
        return 120 if self.url.startswith("pulsar") else 24

    def private_servers(self):
        if not self.servers:
            pytest.skip("an existing broker is not ours to inspect or disturb")
        return self.servers

    def topics(self, session):
        return [topic for server in self.private_servers() for topic in server.topics() if session in topic]


class Replicated(Deployment):
    """One broker per party id. Each server has a `url`, an `admin_url`, and a `route` for other brokers."""

    def __init__(self, servers):
        super().__init__(servers[0].url, servers)
        self.sites = dict(zip(["9999", "10000", "10001"], servers, strict=False))

    def broker_for(self, party_id):
        own, routes = self.sites[party_id], {site: server.route for site, server in self.sites.items()}
        return {"url": own.url, "mode": "replication", "admin_url": own.admin_url, "routes": routes}


@dataclass
class Bus:
    folder: object

    def topics(self):
        return os.listdir(self.folder)

    def purge(self, session):
        for message in self.folder.glob(f"*{session}*/*.msg"):
            message.unlink(missing_ok=True)

    def delete(self, session):
        for topic in self.folder.glob(f"*{session}*"):
            shutil.rmtree(topic.rename(self.folder.parent / topic.name))

    def wipe(self):
        self.delete("fedbus")

    def kill(self):
        """There is no process to kill or start."""

    start = kill


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    """Starts a private broker that lasts until the tests end."""
    servers = []

    def start(kind, *arguments, wait=True, **options):
        servers.append(kind(tmp_path_factory.mktemp(kind.__name__), *arguments, **options))
        servers[-1].start(wait=wait)
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture(scope="session")
def rabbit_node(start_server):
    return start_server(RabbitNode)


@pytest.fixture
def local(tmp_path):
    return Deployment((tmp_path / "bus").as_uri(), [Bus(tmp_path / "bus")])


@pytest.fixture(scope="session")
def rabbitmq(request):
    if url := os.environ.get("FEDBUS_TEST_RABBITMQ_URL"):
        return Deployment(url)
    node = request.getfixturevalue("rabbit_node")
    return Deployment(node.url, [node])


@pytest.fixture(scope="session")
def far_rabbit_node(start_server):
    return start_server(RabbitNode)


@pytest.fixture
def rabbitmq_replicated(rabbit_node, far_rabbit_node):
    yield Replicated([rabbit_node, far_rabbit_node])
    rabbit_node.delete_shovels()
    far_rabbit_node.delete_shovels()


BROKERS = ["rabbitmq", "pulsar"]
SHARED = ["local", *BROKERS, "relay"]
REPLICATED = ["rabbitmq_replicated", "pulsar_replicated"]
NETWORKED = [name for name in SHARED if name != "local"]
ALL = [*SHARED, *REPLICATED]


@pytest.fixture(params=ALL)
def deployment(request):
    return request.getfixturevalue(request.param)


def on(*names):
    """Runs a test on these deployments only."""
    return pytest.mark.parametrize("deployment", names, indirect=True)
